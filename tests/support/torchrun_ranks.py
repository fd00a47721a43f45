"""What each rank runs in test_torchrun.py: `torchrun_ranks.py SCENARIO FOLDER [ARGUMENT]`. It leaves JSON in FOLDER."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil

import raydata_feed as rf

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
SAVE_EVERY, KILLED_AT = 10, 34


def note(folder, name, value):
    (folder / f"{name}-{RANK}.json").write_text(json.dumps(value))


def run_example(folder, name, *arguments, at_step=lambda step: None):
    """Trains as the example does, and notes the ids of each training and test batch."""
    import classify_images as example

    seen = {"train": [], "test": []}
    train_step, count_right, write_shards = example.train_step, example.count_right, example.write_shards

    def watched_step(model, optimizer, batch):
        train_step(model, optimizer, batch)
        seen["train"].append(batch["id"].tolist())
        at_step(len(seen["train"]))

    def watched_count(model, batch):
        seen["test"].append(batch["id"].tolist())
        return count_right(model, batch)

    def write_once(folder, mnist):
        """A resumed run finds its shards, and is spared the import of scikit-learn."""
        if not (folder / "test").exists():
            write_shards(folder, mnist)

    with patch.multiple(example, train_step=watched_step, count_right=watched_count, write_shards=write_once):
        example.train(example.parse([str(folder / name), f"--save-every={SAVE_EVERY}", *arguments]), "cpu")
    note(folder, name, seen)


def join_group(folder):
    import torch.distributed as dist

    # A store for each attempt, since torchrun's still holds the addresses of the ranks that were killed.
    dist.init_process_group("gloo", f"file://{folder}/store-{ATTEMPT}", rank=RANK, world_size=2)
    return dist


def stop_rounds(folder, rounds):
    """Rank 0 or 1 asks for a stop, at another step in each round. A rank that went on alone would hang."""
    import torch
    import torch.distributed as dist

    ends = []
    for number in range(rounds):
        with rf.load(rf.range(40).shuffle().batch(2), readers=1) as loader:
            for _ in loader.steps(10**9):
                steps = torch.tensor([loader.step])
                dist.all_reduce(steps)
                assert steps.item() == 2 * loader.step
                if number % 2 == RANK and loader.step == 9 + number:
                    loader.request_stop()
            ends.append(loader.state_dict())
    note(folder, "stops", ends)


def killed_and_restarted(folder):
    def kill(step):
        if step == KILLED_AT and RANK == 0:
            (folder / "at-kill.pt").write_bytes((folder / "broken" / "checkpoint.pt").read_bytes())
            os.kill(os.getpid(), signal.SIGKILL)

    dist = join_group(folder)
    if ATTEMPT == 0:
        run_example(folder, "unbroken")
        run_example(folder, "broken", at_step=kill)
    else:
        run_example(folder, "broken")
        stop_rounds(folder, 2)
    dist.destroy_process_group()


def stops(folder, rounds):
    dist = join_group(folder)
    stop_rounds(folder, int(rounds))
    dist.destroy_process_group()


def alone(folder):
    run_example(folder, "alone", "--batch-size=64", at_step=lambda step: step == 40 and signal.raise_signal(15))


def careless(folder):
    """No process group. A first feed fails, and a second is never closed, by a rank 1 that outlives rank 0."""
    import ray

    data = rf.range(101).shuffle().batch(4)
    try:
        with rf.load(data, readers=1) as failing:
            for _ in failing.steps(10**9):
                if RANK == 1 and failing.step == 5:
                    raise KeyError("a trainer's own fault")
    except (KeyError, rf.FeedError) as error:
        note(folder, "error", f"{type(error).__name__}: {error}")

    note(folder, "pid", os.getpid())
    global loader
    loader = rf.load(data, epochs=1, readers=1)
    note(folder, "ids", [batch["id"].tolist() for batch in loader])
    if RANK == 1:
        leader = json.loads((folder / "pid-0.json").read_text())
        while psutil.pid_exists(leader) or ray.is_initialized():  # or else Ray kills this process in a minute
            time.sleep(0.05)
        note(folder, "outlived", [loader.step, loader.should_stop()])


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
