"""The tokens workload: Examples of 16 to 511 token ids, padded to the longest in the batch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bare, data_loader, ray_data
from benchmarks.digest import Batch, WrongRows
from benchmarks.sides import TF_DATA, our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 256
VOCABULARY = 50_000


def write_shard(path: Path, ids: range) -> Batch:
    import raydata_feed as rf

    rng = np.random.default_rng(ids.start)
    # Ids follow Zipf's law, as in text. None is 0, so the digest tells padding from tokens.
    rows = [(VOCABULARY ** rng.random(length)).astype(np.int64) for length in rng.integers(16, 512, len(ids))]
    with rf.TFRecordWriter(path) as writer:
        for row in rows:
            writer.write({"tokens": row})
    return padded(rows)


def padded(rows: Sequence[Any]) -> Batch:
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(tokens, rows, strict=True):
        line[: len(row)] = row
    return {"tokens": tokens}


def exact(data: Data, batch: Batch) -> Batch:
    """Only raydata_feed adds the lengths."""
    lengths = np.count_nonzero(batch["tokens"], axis=1)
    if not np.array_equal(batch.get("tokens_length", lengths), lengths):
        raise WrongRows("tokens_length does not match the tokens")
    return {"tokens": batch["tokens"]}


def source(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_tfrecord(data.shards, {"tokens": rf.VarLen("int64")})


def pipeline(data: Data) -> Any:
    return source(data).shuffle(seed=0).padded_batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    features = {"tokens": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True)}  # pads as it parses
    return tf_data_epochs(
        data,
        tf.data.TFRecordDataset,
        lambda records: tf.io.parse_example(records, features),
        BATCH,
        parallel_reads=parallel_reads,
    )


def on_ray_data(data: Data) -> Epochs:
    return ray_data.epochs(
        lambda: ray_data.shuffled(ray_data.read("tfrecords", data)), BATCH, lambda batch: padded(batch["tokens"])
    )


def collate(examples: list[Any]) -> Batch:
    return padded([row["tokens"].int64_list.value for row in examples])


def on_data_loader(data: Data) -> Epochs:
    return data_loader.epochs(data, partial(data_loader.example_batches, collate, BATCH), shared_memory=True)


SIDES = our_sides(pipeline) | tf_data_sides(tf_data) | {"ray-data": on_ray_data, "dataloader": on_data_loader}
TOKENS = Workload("tokens", 1, 100_000, write_shard, SIDES, TF_DATA, partial(bare.records, source), exact)
