"""Lightning on two ranks. `python lightning_ranks.py FOLDER JOB` writes what each rank saw to FOLDER/JOB-RANK.json."""

import json
import sys
from pathlib import Path

import torch
from lightning_runs import Model, SaveEverywhere, data, ids, pl, trainer

import raydata_feed as rf
from raydata_feed.integrations.lightning import DataModule

ROWS = 35
DDP = {"strategy": "ddp", "devices": 2, "max_epochs": 2}


class Split(Model):
    def configure_model(self):
        pass


def fit(given, resume=None, model=None, **options):
    model = model or Model()
    trainer(**{**DDP, **options}).fit(model, given, ckpt_path=resume)
    return model


def under_torchrun(folder):
    saver, found = SaveEverywhere(folder, ["batch_end", "epoch_end"]), {}
    whole = fit(DataModule(data(rows=ROWS), data(rows=11), readers=1), callbacks=[saver])
    found["whole"], found["validations"] = whole.seen, whole.validations[1:]
    found["mean"] = whole.trainer.callback_metrics["mean"].item()
    module = DataModule(data(rows=ROWS), data(rows=11), readers=1)
    found["resumed"] = [(done, fit(module, path).seen) for path, done in saver.saved[3:7]]

    with rf.load(data(False, ROWS), format="torch", readers=1) as loader:
        (folder / "unknown").mkdir(exist_ok=True)
        saver = SaveEverywhere(folder / "unknown", ["batch_end", "epoch_end"])
        found["no length"] = fit(loader, callbacks=[saver]).seen
        found["resumed, no length"] = [(done, fit(loader, path).seen) for path, done in saver.saved[3:7]]

        try:
            fit(loader, model=Split(), strategy=tensor_parallel())
        except rf.FeedError as error:
            found["no mesh"] = str(error)
    found["split"] = fit(DataModule(data(rows=ROWS), readers=1), model=Split(), strategy=tensor_parallel()).seen

    found["fabric"] = with_fabric(folder)
    return found


def tensor_parallel():
    return pl.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)


def with_fabric(folder):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    with rf.load(data(rows=ROWS), format="torch", device=fabric.device, epochs=3, readers=1) as loader:
        state, seen = {"feed": loader}, []
        for batch in loader.steps(10):
            seen.append(ids(batch))
            fabric.save(folder / f"fabric-{loader.step}.ckpt", state)
        runs = [(0, seen)]
        for done in (2, 5):
            fabric.load(folder / f"fabric-{done}.ckpt", state)
            runs.append((done, [ids(batch) for batch in loader.steps(10)]))
    return runs


def on_its_own(folder):
    """Lightning starts the second rank, and both go on from a checkpoint of one."""
    return fit(DataModule(data(rows=ROWS), readers=1), folder / "one.ckpt").seen


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), sys.argv[2]
    found = globals()[job](folder)
    (folder / f"{job}-{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
