"""The encoded images of a column: bytes, or Hugging Face's struct of `bytes` and `path`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_bytes, offsets_of, strings, unsliced, validity, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.to_numpy import to_rows
from raydata_feed.errors import FeedError
from raydata_feed.stages.load_files import LoadFiles
from raydata_feed.stages.stage import Context


class ImageFiles(LoadFiles):
    """Reads the images that a column gives by their paths alone, if it has any."""


def may_hold_dicts(type: pa.DataType) -> bool:
    if pa.types.is_struct(type):
        return any(field.name in ("bytes", "path") for field in type)
    return isinstance(type, pa.BaseExtensionType)


def encoded(rows: Rows, files: LoadFiles, context: Context) -> list[memoryview]:
    """Each row's bytes in the column of `files`, which are empty where the value is missing."""
    column = rows.column(files.column)
    return _from_dicts(rows, files, context) if may_hold_dicts(column.type) else byte_views(column)


def byte_views(column: pa.Array) -> list[memoryview]:
    """The values of a column of bytes, with no copy."""
    column = column if is_bytes(column.type) else column.cast(pa.large_binary())
    data, offsets, valid = memoryview(column.buffers()[2] or b"").cast("B"), offsets_of(column), validity(column)
    stops = offsets[1:] if valid is None else np.where(valid, offsets[1:], 0)
    return [data[start:stop] for start, stop in zip(offsets[:-1].tolist(), stops.tolist(), strict=True)]


def _from_dicts(rows: Rows, files: LoadFiles, context: Context) -> list[memoryview]:
    name = files.column
    images: list[memoryview] = []
    paths: dict[int, str] = {}
    for index, row in enumerate(to_rows(rows.select([name]))):
        value = row[name] if isinstance(row[name], dict) else {"bytes": row[name]}
        data, path = value.get("bytes"), value.get("path")
        if not (isinstance(data, bytes | None) and isinstance(path, str | None)):
            cause = f"column {name!r} holds {row[name]!r:.80}. Give bytes, or a dict with 'bytes' or a 'path' as text"
            raise context.error(rows, index, cause)
        images.append(memoryview(data or b""))
        if path and not data:
            paths[index] = path
    if paths and context.fingerprinted:
        raise FeedError(
            f"column {name!r} gives an image by its path alone, so a named cache could go stale if that file changes. "
            "Give the cache a version=, and change that whenever the images change"
        )
    if paths:
        named = unsliced(rows).filter(wrap(np.isin(np.arange(rows.num_rows), list(paths))))
        named = named.set_column(rows.schema.names.index(name), name, strings(list(paths.values())))
        for index, image in zip(paths, byte_views(files.transform(named, context).column(name)), strict=True):
            images[index] = image
    return images
