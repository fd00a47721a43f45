"""Reads runs of rows from within uncompressed record batches, straight into the buffers of one new array.

So a shuffle can draw from anywhere, and a batch of any size takes no more memory than the rows that are wanted.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray
from pyarrow import types

from raydata_feed.columns import buffers
from raydata_feed.columns.buffers import Mask, running_total
from raydata_feed.columns.casts import normal_type
from raydata_feed.formats.numbered import Damage, Runs, check_size, read_items
from raydata_feed.storage.base import Ints, Storage

_OUTSIDE = "its offsets lie outside its batch; copy the file again"


def extent(type: pa.DataType) -> tuple[int, int] | None:
    """The nodes and the buffers that a batch has for a column. None if only pyarrow can read it, from a whole batch."""
    if isinstance(type, pa.BaseExtensionType):
        return extent(type.storage_type)
    if types.is_null(type):
        return 1, 0
    if _is_bytes(type):
        return 1, 3
    if types.is_primitive(type) or types.is_decimal(type) or types.is_fixed_size_binary(type):
        return 1, 2
    ragged = types.is_list(type) or types.is_large_list(type)
    if not (ragged or types.is_fixed_size_list(type) or types.is_struct(type)):
        return None
    nodes, count = 1, 1 + int(ragged)
    for index in range(type.num_fields):
        if (inner := extent(type.field(index).type)) is None:
            return None
        nodes, count = nodes + inner[0], count + inner[1]
    return nodes, count


class Slicer:
    """Goes through the columns of some runs in order. Each run lies in one batch, whose tables it is given."""

    def __init__(self, storage: Storage, shards: Ints, nodes: Ints, places: Ints, rows: int):
        self._storage, self._shards, self._nodes, self._places, self._rows = storage, shards, nodes, places, rows
        self._node = self._buffer = 0

    def skip(self, type: pa.DataType) -> None:
        found = extent(type)
        assert found
        self._node, self._buffer = self._node + found[0], self._buffer + found[1]

    def read(self, type: pa.DataType, firsts: Ints, counts: Ints) -> pa.Array:
        """The next column's values, with the large types for lists, text and bytes. Raises Damage."""
        if isinstance(type, pa.BaseExtensionType):
            array = self.read(type.storage_type, firsts, counts)
            same = normal_type(type) == normal_type(type.storage_type)
            return array if same else type.wrap_array(array.cast(type.storage_type))
        (lengths, nulls), total = self._nodes[:, self._node].T, int(counts.sum())
        self._node += 1
        if (counts > lengths - firsts).any():
            raise Damage(_OUTSIDE)
        if types.is_null(type):
            return pa.nulls(total)
        valid = self._valid(firsts, counts, nulls > 0)
        bits = buffers.bitmap(valid)
        if types.is_boolean(type):
            return buffers.wrap(self._bits(firsts, counts), valid)
        if types.is_struct(type):
            children = [self.read(field.type, firsts, counts) for field in type]
            made = pa.struct([(field.name, child.type) for field, child in zip(type, children, strict=True)])
            return pa.Array.from_buffers(made, total, [bits], children=children)
        if types.is_fixed_size_list(type):
            items = self.read(type.value_type, firsts * type.list_size, counts * type.list_size)
            return pa.Array.from_buffers(pa.list_(items.type, type.list_size), total, [bits], children=[items])
        if _is_bytes(type):
            sizes, starts, spans = self._offsets(type, firsts, counts)
            data = self._values(starts, spans, np.uint8)
            parts = [bits, pa.py_buffer(running_total(sizes)), pa.py_buffer(data)]
            return pa.Array.from_buffers(normal_type(type), total, parts)
        if types.is_list(type) or types.is_large_list(type):
            sizes, *inner = self._offsets(type, firsts, counts)
            return buffers.ragged(sizes, self.read(type.value_type, *inner), valid)
        data = self._values(firsts * type.byte_width, counts * type.byte_width, np.uint8)
        return pa.Array.from_buffers(type, total, [bits, pa.py_buffer(data)])

    def _values(self, firsts: Ints, counts: Ints, dtype: DTypeLike) -> NDArray[Any]:
        """From the next buffer."""
        (starts, sizes), width = self._places[:, self._buffer].T, np.dtype(dtype).itemsize
        self._buffer += 1
        if ((counts > sizes // width - firsts) & (counts > 0)).any():
            raise Damage(_OUTSIDE)
        check_size(self._storage, int(counts.sum()) * width, self._rows)
        some = counts > 0
        return read_items(self._storage, self._shards[some], (starts + firsts * width)[some], counts[some], dtype)

    def _bits(self, firsts: Ints, counts: Ints) -> NDArray[np.bool_]:
        sizes = ((firsts + counts + 7) // 8 - firsts // 8) * (counts > 0)
        bits = np.unpackbits(self._values(firsts // 8, sizes, np.uint8), bitorder="little").view(np.bool_)
        return bits[Runs(self._shards, running_total(sizes)[:-1] * 8 + firsts % 8, counts).numbers()]

    def _valid(self, firsts: Ints, counts: Ints, stored: NDArray[np.bool_]) -> Mask:
        """A batch with no nulls need not store the bits."""
        if not stored.any():
            self._buffer += 1
            return None
        bits = self._bits(firsts, counts * stored)
        valid = np.ones(counts.sum(), np.bool_)
        valid[stored.repeat(counts)] = bits
        return valid

    def _offsets(self, type: pa.DataType, firsts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """The length of each value, and each run's first item and number of items."""
        large, some = buffers.is_bytes(type) or types.is_large_list(type), counts > 0
        offsets = self._values(firsts, counts + some, "<i8" if large else "<i4").astype(np.int64, copy=False)
        ends = np.cumsum(counts[some] + 1) - 1
        sizes = np.delete(np.diff(offsets), ends[:-1])
        if (offsets < 0).any() or (sizes < 0).any():
            raise Damage(_OUTSIDE)
        starts, stops = np.zeros((2, len(counts)), np.int64)
        starts[some], stops[some] = offsets[ends - counts[some]], offsets[ends]
        return sizes, starts, stops - starts


def _is_bytes(type: pa.DataType) -> bool:
    return bool(types.is_string(type) or types.is_binary(type) or buffers.is_bytes(type))
