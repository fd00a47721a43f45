"""The flat-tokens workload: files of uint16 token ids, read as rows of 2,048."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data_loader
from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.tokens import VOCABULARY
from benchmarks.workload import Data, Epochs, Workload

BATCH = 32
ROW = np.dtype((np.uint16, 2048))


def write_shard(path: Path, ids: range) -> Batch:
    tokens = np.random.default_rng(ids.start).integers(VOCABULARY, size=(len(ids), *ROW.shape), dtype=ROW.base)
    tokens.tofile(path)
    return {"item": tokens}


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_fixed_length(data.shards, ROW).shuffle(seed=0).batch(BATCH)


def on_memmap(data: Data) -> Epochs:
    files = [np.memmap(path, ROW, "r") for path in data.shards]
    places = [(file, row) for file in files for row in range(len(file))]

    def batch(indices: np.ndarray) -> Batch:
        return {"item": np.stack([file[row] for file, row in map(places.__getitem__, indices.tolist())])}

    while True:
        order = np.random.default_rng().permutation(len(places))
        yield (batch(order[start : start + BATCH]) for start in range(0, len(order), BATCH))


def read_shard(path: str) -> Batch:
    return {"item": np.asarray(np.memmap(path, ROW, "r"))}


SIDES = our_sides(pipeline) | {"memmap": on_memmap} | data_loader.whole_shard_sides(read_shard, BATCH)
FLAT_TOKENS = Workload("flat-tokens", 1, 48_000, write_shard, SIDES, ("memmap", "dataloader-serial"))
