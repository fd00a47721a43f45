"""How raydata_feed and tf.data are driven, whatever the workload."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from benchmarks.workload import Data, Epochs, Side

MODES = ("local", "ray")  # the names of our sides; any other is a peer
TF_DATA = ("tf.data", "tf.data-serial")  # so close that either may lead
BUFFER_ROWS = 10_000  # of a peer's shuffle


def our_sides(pipeline: Callable[[Data], Any]) -> dict[str, Side]:
    """Both modes, with default settings."""
    return {mode: OurSide(pipeline, mode) for mode in MODES}


class OurSide(NamedTuple):
    pipeline: Callable[[Data], Any]
    mode: Literal["local", "ray"]

    def __call__(self, data: Data, **options: Any) -> Epochs:
        import raydata_feed as rf

        with rf.Feed(self.pipeline(data), mode=self.mode, **options) as feed:
            loader = feed.loader()
            while True:
                yield loader


def tf_data_sides(side: Callable[..., Epochs]) -> dict[str, Side]:
    """Reading shards on threads of their own can cost more than it gains where cores are few, so both ways run."""
    parallel, serial = TF_DATA
    return {parallel: partial(side, parallel_reads=True), serial: partial(side, parallel_reads=False)}


def tf_data_epochs(
    data: Data,
    read: Callable[[Any], Any],
    parse: Callable[[Any], Any],
    batch: int,
    *,
    parallel_reads: bool,
    buffer_rows: int = BUFFER_ROWS,
    run_rows: int = 64,
    decode: Callable[[Any], Any] | None = None,
) -> Epochs:
    """`read` turns a path into a dataset of records, and `parse` turns a batch of records into a dict of tensors.

    `decode` is for work that TensorFlow can only do on one record at a time.
    """
    import tensorflow as tf

    threads = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False} if parallel_reads else {}
    dataset = (
        tf.data.Dataset.from_tensor_slices(data.shards)
        .shuffle(len(data.shards), seed=0)
        .interleave(read, cycle_length=len(data.shards), block_length=run_rows, **threads)
        .shuffle(buffer_rows, seed=0)
    )
    if decode:
        dataset = dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    dataset = (
        dataset.batch(batch)
        .repeat()  # one iterator for all epochs keeps what AUTOTUNE has learnt, and prefetches across their ends
        .map(parse, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    # as_numpy_iterator() would give read-only arrays.
    batches = ({name: tensor.numpy() for name, tensor in tensors.items()} for tensors in dataset)
    steps = -(-data.rows // batch)
    while True:
        yield itertools.islice(batches, steps)
