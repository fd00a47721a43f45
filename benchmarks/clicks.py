"""The clicks workload: Examples of an id, 13 floats and 26 int64."""

from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.encoding import serialise_examples
from benchmarks.sides import our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 1024
FLOATS = [f"f{letter}" for letter in ascii_lowercase[:13]]
# Each category's vocabulary, in bits. Values are log-uniform within it, so varints take 1 to 9 bytes from row to row.
CATEGORIES = {f"c{letter}": bits for letter, bits in zip(ascii_lowercase, [*range(8, 32), 63, 63], strict=True)}
DTYPES = {"id": "int64"} | dict.fromkeys(FLOATS, "float32") | dict.fromkeys(CATEGORIES, "int64")


def columns(ids: range) -> Batch:
    rng = np.random.default_rng(ids.start)
    return (
        {"id": np.arange(ids.start, ids.stop, dtype=np.int64)}
        | {name: rng.standard_normal(len(ids), np.float32) for name in FLOATS}
        | {
            name: rng.integers(1 << bits, size=len(ids)) >> rng.integers(bits, size=len(ids))
            for name, bits in CATEGORIES.items()
        }
    )


def write_shard(path: Path, ids: range) -> Batch:
    import raydata_feed as rf

    values = columns(ids)
    with rf.TFRecordWriter(path) as writer:
        for record in serialise_examples(values):
            writer.write(record)
    return values


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    features = {name: rf.FixedLen(dtype) for name, dtype in DTYPES.items()}
    return rf.read_tfrecord(data.shards, features).shuffle(seed=0).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    features = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in DTYPES.items()}
    return tf_data_epochs(
        data,
        tf.data.TFRecordDataset,
        lambda records: tf.io.parse_example(records, features),
        BATCH,
        parallel_reads=parallel_reads,
    )


CLICKS = Workload("clicks", 1, 400_000, write_shard, our_sides(pipeline) | tf_data_sides(tf_data))
