"""The functions that start a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydata_feed.control.program import Pipeline
from raydata_feed.dataset import Dataset
from raydata_feed.formats.features import Feature
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.files import Paths
from raydata_feed.formats.memory import ArraySource, RangeSource
from raydata_feed.formats.tfrecord import TFRecordSource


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


def from_arrays(arrays: Any) -> Dataset:
    """The rows of a dict of arrays or of a pyarrow.Table. A bare array gives the column `item`. The data is copied."""
    return Dataset(Pipeline(ArraySource(arrays)))


def range(n: int) -> Dataset:
    """Rows with the column `id`, from 0 to `n - 1`."""
    return Dataset(Pipeline(RangeSource(n)))
