"""How each library is driven, whatever the workload."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from benchmarks.workload import Data, Epochs, Side

MODES = ("local", "ray")  # the names of our sides; any other is a peer


def our_sides(pipeline: Callable[[Data], Any]) -> dict[str, Side]:
    """Both modes, with default settings."""
    return {mode: partial(_feed_epochs, pipeline, mode) for mode in MODES}


def _feed_epochs(pipeline: Callable[[Data], Any], mode: Literal["local", "ray"], data: Data) -> Epochs:
    import raydata_feed as rf

    with rf.Feed(pipeline(data), mode=mode) as feed:
        loader = feed.loader()
        while True:
            yield loader


def tf_data_epochs(
    data: Data, read: Callable[[Any], Any], parse: Callable[[Any], Any], batch: int, buffer_rows: int = 10_000
) -> Epochs:
    """`read` turns a path into a dataset of records, and `parse` turns a batch of records into a dict of tensors."""
    import tensorflow as tf

    dataset = (
        tf.data.Dataset.from_tensor_slices(data.shards)
        .shuffle(len(data.shards), seed=0)
        .interleave(read, cycle_length=len(data.shards), num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .shuffle(buffer_rows, seed=0)
        .batch(batch)
        .repeat()  # one iterator for all epochs keeps what AUTOTUNE has learnt, and prefetches across their ends
        .map(parse, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    # as_numpy_iterator() would give read-only arrays.
    batches = ({name: tensor.numpy() for name, tensor in tensors.items()} for tensors in dataset)
    steps = -(-data.rows // batch)
    while True:
        yield itertools.islice(batches, steps)
