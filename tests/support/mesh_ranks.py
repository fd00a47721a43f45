"""What each of four ranks runs in test_meshes.py. It leaves JSON in the folder that it is given."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import raydata_feed as rf

ROWS, STEP_ROWS = 100, 8


def data(data_ranks):
    return rf.range(ROWS).shuffle(seed=3).batch(STEP_ROWS // data_ranks)


def main(folder):
    found = {}
    inner = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
    outer = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with rf.load(data(2), mesh=inner["dp"], readers=1) as loader:
        found["dp inner"] = [batch["id"].tolist() for batch in loader.steps(5)]
        dcp.save({"feed": loader}, checkpoint_id=folder / "middle")
        found["dp inner"] += [batch["id"].tolist() for batch in loader.steps(13)]
        dcp.save({"feed": loader}, checkpoint_id=folder / "edge")
        for _ in loader.steps(10**6):
            dist.barrier()
            if dist.get_rank() == 3 and loader.step == 20:
                loader.request_stop()
        found["stop"] = loader.step
    for name, options, ranks in [("dp outer", {"mesh": outer["dp"]}, 2), ("one model", {"replicas": 4}, 1)]:
        with rf.load(data(ranks), readers=1, **options) as loader:
            for saved in ("middle", "edge"):
                dcp.load({"feed": loader}, checkpoint_id=folder / saved)
                found[f"{name}, {saved}"] = [batch["id"].tolist() for batch in loader.steps(20)]
            dist.barrier()
    try:
        rf.load(data(2), mesh=outer)
    except ValueError as error:
        found["whole mesh"] = str(error)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
