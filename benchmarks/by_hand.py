"""Peers that are a plain loop on one thread. They give Python's own values, and are spared making arrays of them."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.workload import Data, Epochs

BATCH = 256
ROWS = "rows"  # the only key of a batch that is a list of row dicts

ReadShard = Callable[[str, np.random.Generator], Iterator[Any]]  # yields a shard's batches, shuffled


def epochs(read_shard: ReadShard, data: Data) -> Epochs:
    """A shard at a time, in a new order for each epoch."""
    shards, rng = data.shards, np.random.default_rng(0)
    while True:
        random.Random(int(rng.integers(1 << 32))).shuffle(shards)
        yield (batch for path in shards for batch in read_shard(path, rng))


def as_arrays(data: Data, batch: Any) -> Batch:
    """Any side's batch as the digest takes it."""
    if ROWS in batch:
        batch = {name: [row[name] for row in batch[ROWS]] for name in batch[ROWS][0]}
    return {name: column(values) if isinstance(values, list) else values for name, values in batch.items()}


def column(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object) if isinstance(values[0], str | list | dict) else np.array(values)
