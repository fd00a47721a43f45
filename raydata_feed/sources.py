"""The functions that start a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from raydata_feed.control.program import Pipeline
from raydata_feed.dataset import Dataset
from raydata_feed.formats.features import Feature
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.files import Path, Paths
from raydata_feed.formats.image_folder import ImageFolderSource
from raydata_feed.formats.live import GeneratorSource, QueueSource
from raydata_feed.formats.memory import ArraySource, ItemSource, RangeSource
from raydata_feed.formats.tfrecord import TFRecordSource
from raydata_feed.queues import Queue


def read_tfrecord(
    paths: Paths,
    features: Mapping[str, Feature] | None = None,
    sequence_features: Mapping[str, Feature] | None = None,
    raw: bool = False,
    *,
    on_error: OnError = "raise",
    key_column: str | None = None,
) -> Dataset:
    """Reads TFRecord files, plain, gzip or zlib, checking both CRCs of every record.

    Without `features` and `sequence_features`, they are inferred from the first records. `raw=True` gives each record's
    bytes in the column `record`.
    """
    source = TFRecordSource(paths, features, sequence_features, raw, on_error=on_error, key_column=key_column)
    return Dataset(Pipeline(source))


def read_images(
    root: Path, classes: Sequence[str] | None = None, *, on_error: OnError = "raise", key_column: str | None = None
) -> Dataset:
    """Reads a folder with a folder for each class, as the columns `image` (the file's bytes), `label` and `path`.

    A label is the folder's index in `classes`, by default the sorted folder names. `path` is relative to `root`.
    """
    return Dataset(Pipeline(ImageFolderSource(root, classes, on_error=on_error, key_column=key_column)))


def from_arrays(arrays: Any) -> Dataset:
    """The rows of a dict of arrays or of a pyarrow.Table. A bare array gives the column `item`. The data is copied."""
    return Dataset(Pipeline(ArraySource(arrays)))


def from_items(items: Iterable[Any]) -> Dataset:
    """A row for each dict of a list. Bare values or arrays give the column `item`. The data is copied."""
    return Dataset(Pipeline(ItemSource(items)))


def from_generator(fn: Callable[[], Iterable[Any]]) -> Dataset:
    """The rows that `fn()` yields, as for `from_items`. One reader calls it once an epoch. It cannot be resumed."""
    return Dataset(Pipeline(GeneratorSource(fn)))


def from_queue(queue: Queue) -> Dataset:
    """The items of a queue, as rows, until it is closed and empty. It cannot be resumed."""
    if not isinstance(queue, Queue):
        raise TypeError(f"from_queue takes an rf.FIFOQueue or rf.RandomShuffleQueue, not a {type(queue).__name__}")
    return Dataset(Pipeline(QueueSource(queue)))


def range(n: int) -> Dataset:
    """Rows with the column `id`, from 0 to `n - 1`."""
    return Dataset(Pipeline(RangeSource(n)))
