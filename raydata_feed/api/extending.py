"""The functions that start a pipeline from a user's own format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydata_feed.api.dataset import Dataset
from raydata_feed.formats.custom.files import FileFunction, FunctionSource
from raydata_feed.formats.custom.indices import IndexSource
from raydata_feed.formats.custom.ranges import RangeReadingSource, Source
from raydata_feed.formats.file_source import OnError
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.fetch import Fetch
from raydata_feed.storage.listing import FileSystem, Paths, located


def from_files(
    paths: Paths,
    fn: FileFunction,
    *,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """The rows that `fn(file)` yields for each file, which it gets as a seekable binary file object with a `name`.

    `fn` may be called several times for a file, and must yield the same rows each time. If it raises, `on_error="skip"`
    passes over the rest of that file.
    """
    return Dataset(Pipeline(FunctionSource(located(paths, filesystem), fn, on_error=on_error, key_column=key_column)))


def from_source(source: Any, *, thread_safe: bool = False) -> Dataset:
    """The rows of an `rf.Source`, or the items of anything with `__len__` and `__getitem__`, such as a PyTorch dataset.

    A dict is a row, a tuple gives the columns `item_0`, `item_1` and so on, and any other item the column `item`. In
    local mode one thread at a time fetches items, unless `thread_safe`.
    """
    if not isinstance(thread_safe, bool):
        raise TypeError(f"thread_safe is {thread_safe!r}; it must be True or False")
    if isinstance(source, Source):
        return Dataset(Pipeline(RangeReadingSource(source)))
    if isinstance(source, type):
        raise TypeError(f"from_source takes an instance, not the class {source.__name__}. Write {source.__name__}(...)")
    kind = type(source)
    if isinstance(source, str | bytes | Mapping) or not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"from_source takes an rf.Source, or an object with __len__ and __getitem__, not a {kind.__name__}. "
            "Use from_files for paths, from_arrays for a dict of columns, and from_generator for an iterable"
        )
    return Dataset(Pipeline(IndexSource(len(source), kind.__name__), (Fetch(source, thread_safe),)))
