"""The clicks and clicks-gzip workloads: Examples of an id, 13 floats and 26 int64."""

import gzip
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from benchmarks import bare, data_loader, ray_data
from benchmarks.digest import Batch
from benchmarks.encoding import write_examples
from benchmarks.sides import TF_DATA, our_sides, tf_data_epochs, tf_data_sides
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
    return write_examples(path, columns(ids))


def write_gzip_shard(path: Path, ids: range) -> Batch:
    plain = path.with_name("plain")
    values = write_shard(plain, ids)
    path.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=6, mtime=0))
    plain.unlink()
    return values


def source(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_tfrecord(data.shards, {name: rf.FixedLen(dtype) for name, dtype in DTYPES.items()})


def pipeline(data: Data) -> Any:
    return source(data).shuffle(seed=0).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    features = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in DTYPES.items()}
    return tf_data_epochs(
        data,
        partial(tf.data.TFRecordDataset, compression_type="GZIP" if data.shards[0].endswith(".gz") else ""),
        lambda records: tf.io.parse_example(records, features),
        BATCH,
        parallel_reads=parallel_reads,
    )


def typed(batch: Batch) -> Batch:
    return {name: np.array(batch[name], dtype) for name, dtype in DTYPES.items()}


def on_ray_data(data: Data) -> Epochs:
    return ray_data.epochs(lambda: ray_data.shuffled(ray_data.read("tfrecords", data)), BATCH, typed)


def collate(examples: list[Any]) -> Batch:
    return {name: np.array([row[name].float_list.value[0] for row in examples], np.float32) for name in FLOATS} | {
        name: np.array([row[name].int64_list.value[0] for row in examples], np.int64) for name in ["id", *CATEGORIES]
    }


def on_data_loader(data: Data) -> Epochs:
    return data_loader.epochs(data, partial(data_loader.example_batches, collate, BATCH))


SIDES = our_sides(pipeline) | tf_data_sides(tf_data) | {"ray-data": on_ray_data, "dataloader": on_data_loader}
CLICKS = Workload("clicks", 1, 400_000, write_shard, SIDES, TF_DATA, partial(bare.records, source))
CLICKS_GZIP = replace(CLICKS, name="clicks-gzip", write_shard=write_gzip_shard, suffix=".gz")
