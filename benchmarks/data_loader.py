"""How PyTorch's DataLoader is driven, whatever the workload. It reads no format, so each workload brings the code."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.digest import Batch, count_rows
from benchmarks.sides import BUFFER_ROWS
from benchmarks.workload import Data, Epochs, Side, cores

Batches = Callable[[list[str]], Iterator[Batch]]  # one worker's epoch, from its shards


def epochs(data: Data, batches: Batches, *, workers: bool = True, shared_memory: bool = False) -> Epochs:
    """Workers make whole batches. Small arrays travel faster pickled, and large ones as tensors in shared memory."""
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Shards(IterableDataset):
        def __iter__(self) -> Iterator[Batch]:
            worker = get_worker_info()
            shards = data.shards[worker.id :: worker.num_workers] if worker else data.shards
            return batches(random.sample(shards, len(shards)))

    pool = {"persistent_workers": True, "prefetch_factor": 4, "multiprocessing_context": "fork"}
    options = pool | {"num_workers": min(cores(), len(data.shards))} if workers else {}
    loader = DataLoader(Shards(), batch_size=None, collate_fn=None if shared_memory else dict, **options)
    while True:
        yield ({name: np.asarray(column) for name, column in batch.items()} for batch in loader)


def whole_shard_sides(read: Callable[[str], Batch], batch: int) -> dict[str, Side]:
    """Reads a shard whole and permutes it. Sending batches can cost more than making them, so both ways run."""
    side = partial(epochs, batches=partial(_shard_batches, read, batch))
    return {"dataloader": side, "dataloader-serial": partial(side, workers=False)}


def example_batches(
    collate: Callable[[list[Any]], Batch], batch: int, shards: list[str], buffer_rows: int = BUFFER_ROWS
) -> Iterator[Batch]:
    """`collate` gets each Example's map of features. The `tfrecord` package verifies no checksums."""
    from tfrecord import example_pb2, reader

    compression = "gzip" if shards[0].endswith(".gz") else None
    records = (bytes(view) for path in shards for view in reader.tfrecord_iterator(path, compression_type=compression))
    mixed = _mixed(records, buffer_rows)
    while run := list(itertools.islice(mixed, batch)):
        yield collate([example_pb2.Example.FromString(record).features.feature for record in run])


def _mixed(records: Iterator[bytes], buffer_rows: int) -> Iterator[bytes]:
    buffer = list(itertools.islice(records, buffer_rows))
    for record in records:
        place = random.randrange(buffer_rows)
        yield buffer[place]
        buffer[place] = record
    yield from random.sample(buffer, len(buffer))


def _shard_batches(read: Callable[[str], Batch], batch: int, shards: list[str]) -> Iterator[Batch]:
    for shard in map(read, shards):
        order = np.random.default_rng().permutation(count_rows(shard))
        columns = {name: column[order] for name, column in shard.items()}
        for start in range(0, len(order), batch):
            yield {name: column[start : start + batch] for name, column in columns.items()}
