"""The functions that start a pipeline from files of arrays: tokens, numpy's and Arrow's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from raydata_feed.api.dataset import Dataset
from raydata_feed.formats.arrow.source import ArrowSource
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numpy.source import NumpySource
from raydata_feed.formats.tokens.documents import IndexedDocuments, SeparatedDocuments
from raydata_feed.formats.tokens.windows import TokenWindows
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.storage.listing import FileSystem, Paths, located


def read_tokens(
    paths: Paths,
    length: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    overlap: int = 0,
    eos: int | None = None,
    bos: int | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads the token files of Megatron, nanoGPT, llm.c and OLMo into the column `tokens`.

    With `length`, a row is a window of that many tokens, which shares `overlap` with the one before it. What is left at
    a file's end is no row, and counts in `rows_ignored`. Otherwise a row is a document: as Megatron's index says, or
    ending in `eos`, or starting with `bos`. Files that do not state their dtype need `dtype`.
    """
    given = [name for name, value in {"length": length, "eos": eos, "bos": bos}.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} are two ways to cut tokens into rows; give only one")
    if overlap and length is None:
        raise ValueError("overlap applies to windows; give length too")
    paths = located(paths, filesystem)
    options: dict[str, Any] = {"dtype": dtype, "on_error": on_error, "key_column": key_column}
    if length is not None:
        return Dataset(Pipeline(TokenWindows(paths, length, overlap, **options)))
    if (separator := bos if eos is None else eos) is not None:
        return Dataset(Pipeline(SeparatedDocuments(paths, given[0], separator, **options)))
    return Dataset(Pipeline(IndexedDocuments(paths, **options)))


def read_numpy(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads `.npy` and `.npz` files, as a row for each index of the first axis. Nothing is unpickled.

    A `.npy` file gives the column `item`, or a column for each field. A `.npz` file gives one for each array.
    """
    source = NumpySource(located(paths, filesystem), columns, on_error=on_error, key_column=key_column)
    return Dataset(Pipeline(source))


def read_arrow(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads Arrow IPC files and streams, Feather files, and folders from `datasets.save_to_disk`.

    `split` chooses among those of a saved DatasetDict.
    """
    source = ArrowSource(located(paths, filesystem), columns, split, on_error=on_error, key_column=key_column)
    return Dataset(Pipeline(source))
