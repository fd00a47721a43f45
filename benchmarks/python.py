"""The python workload: a map of about 0.3 ms of pure Python, into a model of many small torch operations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH, WIDTH = 64, 16
TURNS = 450  # of a random number generator, for each of a row's values
OPERATIONS = 2000  # in a step. Each lets go of the GIL, and must get it back


def features(state: Any) -> list[Any]:
    """Of one id, or of an array of them."""
    values = []
    for _ in range(WIDTH):
        for _ in range(TURNS):
            state = (state * 75 + 74) % 65537
        values.append(state)
    return values


def make_row(row: dict[str, Any]) -> dict[str, Any]:
    return {"id": row["id"], "x": np.array(features(int(row["id"])), np.float32)}


def write_shard(path: Path, ids: range) -> Batch:
    """There are no files."""
    numbers = np.array(ids, np.int64)
    return {"id": numbers, "x": np.stack(features(numbers), axis=1).astype(np.float32)}


def model() -> Callable[[Batch], object]:
    import torch

    torch.set_num_threads(1)
    weights = torch.eye(WIDTH)

    def step(batch: Batch) -> object:
        hidden = torch.from_numpy(batch["x"])
        for _ in range(OPERATIONS // 2):
            hidden = torch.tanh(hidden @ weights)
        return hidden

    return step


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.range(data.rows).shuffle(seed=0).map(make_row).batch(BATCH)


def on_data_loader(data: Data) -> Epochs:
    from torch.utils.data import DataLoader

    def collate(ids: list[int]) -> Batch:
        return {"id": np.array(ids, np.int64), "x": np.stack([make_row({"id": number})["x"] for number in ids])}

    pool = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(range(data.rows), BATCH, shuffle=True, collate_fn=collate, **pool)
    while True:
        yield loader


SIDES = our_sides(pipeline) | {"dataloader": on_data_loader}
PYTHON = Workload("python", 1, 8192, write_shard, SIDES, ("dataloader",), model=model)
