"""How Ray Data is driven, whatever the workload."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.workload import Data, Epochs


def epochs(dataset: Callable[[], Any], batch: int, finish: Callable[[Batch], Batch]) -> Epochs:
    """`finish` runs in the consumer, and must copy: Ray Data's arrays are read-only."""
    import ray

    ray.init(address="local", include_dashboard=False)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = dataset()
        while True:
            yield map(finish, rows.iter_batches(batch_size=batch, prefetch_batches=4))
    finally:
        ray.shutdown()


def read(kind: str, data: Data, **options: Any) -> Any:
    """One block a shard, so that reading fuses with the stages that follow."""
    import ray

    if data.shards[0].endswith(".gz"):
        options["arrow_open_stream_args"] = {"compression": "gzip"}
    reader = getattr(ray.data, f"read_{kind}")
    return reader(data.shards, shuffle="files", override_num_blocks=len(data.shards), file_extensions=None, **options)


def shuffled(dataset: Any) -> Any:
    """Permutes each block in the workers. `local_shuffle_buffer_size` would leave that work to the one consumer."""
    return dataset.map_batches(_permuted, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)


def copied(batch: Batch) -> Batch:
    return {name: np.array(column) for name, column in batch.items()}


def _permuted(table: Any) -> Any:
    return table.take(np.random.default_rng().permutation(len(table)))
