"""The distinct labels in a batch of sorted data, as a share of those that a uniform shuffle gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.encoding import write_examples
from benchmarks.measures import Settings
from benchmarks.sides import our_sides, tf_data_epochs
from benchmarks.timing import Figures, summary
from benchmarks.workload import Data, Epochs, Workload

BATCH, CLASS_ROWS, BUFFER_SHARE = 256, 512, 0.02
COLUMNS, ROW_BYTES = ("id", "label"), 16


def write_shard(path: Path, ids: range) -> Batch:
    numbers = np.array(ids, np.int64)
    return write_examples(path, {"id": numbers, "label": numbers // CLASS_ROWS})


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


def measure(settings: Settings) -> Figures:
    data = settings.data(SORTED)
    return {side: summary(list(_shares(side, data, settings.rounds)), "") for side in SIDES if side in settings.sides}


def share_of_uniform(labels: np.ndarray) -> float:
    def distinct(order: np.ndarray) -> int:
        return sum(len(np.unique(order[start : start + BATCH])) for start in range(0, len(order), BATCH))

    return distinct(labels) / distinct(np.random.default_rng(0).permutation(labels))


def _shares(side: str, data: Data, count: int) -> Iterator[float]:
    epochs = SIDES[side](data)
    for _ in range(count):
        batches = list(next(epochs))
        require_same_rows(side, digest(batches), data.digest)
        yield share_of_uniform(np.concatenate([batch["label"] for batch in batches]))
    epochs.close()
