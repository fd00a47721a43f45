"""The cifar workload: records of a label byte and 3,072 bytes of pixels."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data_loader, ray_data
from benchmarks.digest import Batch
from benchmarks.sides import our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 128
SHAPE = (3, 32, 32)
RECORD = np.dtype([("label", "u1"), ("image", "u1", SHAPE)])


def columns(records: np.ndarray) -> Batch:
    return {"label": records["label"], "image": records["image"]}


def write_shard(path: Path, ids: range) -> Batch:
    rng = np.random.default_rng(ids.start)
    records = rng.integers(256, size=len(ids) * RECORD.itemsize, dtype=np.uint8).view(RECORD)
    records["label"] %= 10
    records.tofile(path)
    return columns(records)


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_fixed_length(data.shards, RECORD).shuffle(seed=0).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    def parse(records: Any) -> Any:
        octets = tf.io.decode_raw(records, tf.uint8)
        return {"label": octets[:, 0], "image": tf.reshape(octets[:, 1:], (-1, *SHAPE))}

    return tf_data_epochs(
        data,
        lambda path: tf.data.FixedLengthRecordDataset(path, RECORD.itemsize),
        parse,
        BATCH,
        parallel_reads=parallel_reads,
    )


def on_ray_data(data: Data) -> Epochs:
    def mixed(files: Batch) -> Batch:
        records = np.frombuffer(b"".join(files["bytes"]), RECORD)
        order = np.random.default_rng().permutation(len(records))
        return {name: column[order] for name, column in columns(records).items()}

    return ray_data.epochs(
        lambda: ray_data.read("binary_files", data).map_batches(mixed, batch_size=None), BATCH, ray_data.copied
    )


def read_shard(path: str) -> Batch:
    return columns(np.asarray(np.memmap(path, RECORD, "r")))


def bare(data: Data) -> Iterator[int]:
    """Reads a run of records that fits the processor's cache, and copies its columns apart."""
    buffer = np.empty(BATCH, RECORD)
    for path in itertools.cycle(data.shards):
        with open(path, "rb", buffering=0) as file:
            while rows := file.readinto(buffer.view(np.uint8)) // RECORD.itemsize:
                yield len(ray_data.copied(columns(buffer[:rows]))["label"])


SIDES = our_sides(pipeline) | tf_data_sides(tf_data) | {"ray-data": on_ray_data}
SIDES |= data_loader.whole_shard_sides(read_shard, BATCH)
CIFAR = Workload("cifar", 1, 48_000, write_shard, SIDES, ("tf.data", "dataloader-serial"), bare)
