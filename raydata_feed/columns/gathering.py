"""Reorders the rows of many batches into chunks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.buffers import is_bytes, is_list, number_dtype, offsets_of, running_total, values_of, wrap
from raydata_feed.columns.joining import alike
from raydata_feed.columns.origin import Rows

WIDE_BYTES = 64  # a value; a narrower column is joined first, and is then small enough for the processor's cache


def gather(batches: Sequence[Rows], order: NDArray[np.uint32], chunk_rows: int) -> list[Rows]:
    """The batches' rows in `order`, cut into chunks that share no buffer."""
    batches = alike(batches)
    cuts = [order[start : start + chunk_rows] for start in range(0, len(order), chunk_rows)]
    indices = [wrap(cut) for cut in cuts]
    columns = []
    for arrays in zip(*(rows.columns for rows in batches), strict=True):
        if (wide := _Wide.of(arrays)) is not None:
            columns.append([wide.take(cut) for cut in cuts])
        else:
            joined = pa.concat_arrays(arrays)
            columns.append([joined.take(cut) for cut in indices])
    return [pa.RecordBatch.from_arrays(list(chunk), schema=batches[0].schema) for chunk in zip(*columns, strict=True)]


class _Wide:
    """A column each of whose values is one run of bytes: text, a tensor, or a ragged row of numbers or tensors."""

    def __init__(self, type: pa.DataType, runs: list[tuple[NDArray[np.uint8], NDArray[np.int64]]]):
        self._type, self._pieces = type, tuple(data for data, _ in runs)
        self._which = np.repeat(np.arange(len(runs)), [len(offsets) - 1 for _, offsets in runs])
        self._starts = np.concatenate([offsets[:-1] for _, offsets in runs])
        self._stops = np.concatenate([offsets[1:] for _, offsets in runs])

    @staticmethod
    def of(arrays: Sequence[pa.Array]) -> _Wide | None:
        type = arrays[0].type
        if not (is_list(type) or is_bytes(type)) or 0 < _width(type) < WIDE_BYTES:
            return None
        runs = [run for run in map(_runs, arrays) if run is not None]
        size = sum(int(offsets[-1] - offsets[0]) for _, offsets in runs)
        return _Wide(type, runs) if len(runs) == len(arrays) and size > WIDE_BYTES * sum(map(len, arrays)) else None

    def take(self, rows: NDArray[np.uint32]) -> pa.Array:
        starts, stops, type = self._starts[rows], self._stops[rows], self._type
        offsets = running_total(stops - starts)
        data = pa.allocate_buffer(int(offsets[-1]))
        _native.gather_runs(self._pieces, self._which[rows], starts, stops, data)
        if is_bytes(type):
            return pa.Array.from_buffers(type, len(rows), [None, pa.py_buffer(offsets), data])
        if _width(type):
            return _fixed(type, data)
        buffers = [None, pa.py_buffer(offsets // _width(type.value_type))]
        return pa.Array.from_buffers(type, len(rows), buffers, children=[_fixed(type.value_type, data)])


def _width(type: pa.DataType) -> int:
    """The bytes of a number or a tensor of numbers; 0 for any other value."""
    if pa.types.is_fixed_size_list(type):
        return int(type.list_size) * _width(type.value_type)
    dtype = number_dtype(type)
    return 0 if dtype is None or dtype.kind == "b" else dtype.itemsize


def _runs(array: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]] | None:
    """The bytes behind an array, and where each value starts in them. None if it has gaps or another layout."""
    if array.null_count:
        return None
    if is_bytes(array.type):
        return np.frombuffer(array.buffers()[2] or b"", np.uint8), offsets_of(array)
    items, width = array.values, _width(array.type.value_type)
    while width and not items.null_count and is_list(items.type):
        items = items.values.slice(items.offset * items.type.list_size, len(items) * items.type.list_size)
    if not width or items.null_count:
        return None
    return values_of(items, f"u{_width(items.type)}").view(np.uint8), offsets_of(array) * width


def _fixed(type: pa.DataType, data: pa.Buffer) -> pa.Array:
    count = data.size // _width(type)
    if is_list(type):
        return pa.Array.from_buffers(type, count, [None], children=[_fixed(type.value_type, data)])
    return pa.Array.from_buffers(type, count, [None, data])
