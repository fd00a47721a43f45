"""The distinct labels in a batch of sorted data, as a share of those that a uniform shuffle gives."""

import gzip
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.encoding import write_examples
from benchmarks.measures import Settings
from benchmarks.sides import our_sides, tf_data_epochs
from benchmarks.timing import Figures, summary
from benchmarks.workload import Data, Epochs, Side, Workload

BATCH, CLASS_ROWS, BUFFER_SHARE = 256, 512, 0.02
COLUMNS, ROW_BYTES = ("id", "label"), 16


def write_shard(path: Path, ids: range) -> Batch:
    numbers = np.array(ids, np.int64)
    return write_examples(path, {"id": numbers, "label": numbers // CLASS_ROWS})


def wide_rows(ids: range, class_rows: int) -> tuple[Batch, list[bytes]]:
    """Ids and labels, and the filling that makes a row 1 KB. A tenth is random, so the files are quick to write."""
    numbers, noise = np.array(ids, np.int64), np.random.default_rng(ids.start).bytes(100 * len(ids))
    filling = [noise[start : start + 100].ljust(1000, b"\0") for start in range(0, len(noise), 100)]
    return {"id": numbers, "label": numbers // class_rows}, filling


def write_gzip(path: Path, ids: range, class_rows: int) -> Batch:
    import raydata_feed as rf

    (columns, filling), plain = wide_rows(ids, class_rows), path.with_name("plain")
    with rf.TFRecordWriter(plain) as writer:
        for id, label, value in zip(ids, columns["label"].tolist(), filling, strict=True):
            writer.write({"id": id, "label": label, "filling": value})
    path.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1, mtime=0))
    plain.unlink()
    return columns


def write_parquet(path: Path, ids: range, group_rows: int | None) -> Batch:
    from pyarrow import parquet, table

    columns, filling = wide_rows(ids, 1000)
    parquet.write_table(table({**columns, "filling": filling}), path, row_group_size=group_rows)
    return columns


def with_default_buffer(data: Data) -> Any:
    import raydata_feed as rf

    read = rf.read_parquet if data.shards[0].endswith(".parquet") else rf.read_tfrecord
    return read(data.shards).shuffle(seed=0).batch(BATCH)


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    rows = rf.read_tfrecord(data.shards, dict.fromkeys(COLUMNS, rf.FixedLen("int64")))
    return rows.shuffle(seed=0, buffer_bytes=round(data.rows * BUFFER_SHARE) * ROW_BYTES).batch(BATCH)


def tf_data(data: Data) -> Epochs:
    """Tuned for mixing, not for speed: one record from each file in turn."""
    import tensorflow as tf

    features = dict.fromkeys(COLUMNS, tf.io.FixedLenFeature((), tf.int64))
    options = {"parallel_reads": False, "buffer_rows": round(data.rows * BUFFER_SHARE), "run_rows": 1}
    return tf_data_epochs(
        data, tf.data.TFRecordDataset, lambda run: tf.io.parse_example(run, features), BATCH, **options
    )


SIDES = {"local": our_sides(pipeline)["local"], "tf.data": tf_data}  # Ray mode gives local mode's order
SORTED = Workload("sorted", 1, 1000 * CLASS_ROWS, write_shard, shards=64)
# Each has 1,000 classes of rows of 1 KB, and is shuffled with the default buffer.
COMPRESSED = [
    Workload("sorted-256-gzip", 1, 512_000, partial(write_gzip, class_rows=512), suffix=".gz", shards=256),
    Workload("sorted-64-gzip", 1, 10**6, partial(write_gzip, class_rows=1000), suffix=".gz", shards=64),
    Workload("sorted-parquet", 1, 10**6, partial(write_parquet, group_rows=None), suffix=".parquet"),
    Workload("sorted-parquet-small-groups", 1, 10**6, partial(write_parquet, group_rows=1000), suffix=".parquet"),
]


def measure(settings: Settings) -> Figures:
    cases = {side: (SIDES[side], SORTED) for side in SIDES if side in settings.sides}
    if "local" in settings.sides:
        ours = our_sides(with_default_buffer)["local"]
        cases |= {f"local, {workload.name}": (ours, workload) for workload in COMPRESSED}
    return {
        name: summary(list(_shares(name, side, settings.data(workload), settings.rounds)), "")
        for name, (side, workload) in cases.items()
    }


def share_of_uniform(labels: np.ndarray) -> float:
    def distinct(order: np.ndarray) -> int:
        return sum(len(np.unique(order[start : start + BATCH])) for start in range(0, len(order), BATCH))

    return distinct(labels) / distinct(np.random.default_rng(0).permutation(labels))


def _shares(name: str, side: Side, data: Data, count: int) -> Iterator[float]:
    epochs = side(data)
    for _ in range(count):
        batches = [{column: batch[column].copy() for column in COLUMNS} for batch in next(epochs)]
        require_same_rows(name, digest(batches), data.digest)
        yield share_of_uniform(np.concatenate([batch["label"] for batch in batches]))
    epochs.close()
