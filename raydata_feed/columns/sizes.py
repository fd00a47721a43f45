"""The decoded size of rows. It shapes the order, so it depends on types and values alone, never on their storage.

A value costs its type's fixed part: its width (a byte for a boolean), or 8 where its length varies. A value of varying
length that is not missing costs its content too. A row costs at least 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from raydata_feed.columns.buffers import PerSchema, is_bytes, items_of, offsets_of, running_total, validity
from raydata_feed.columns.casts import cast, normal_type
from raydata_feed.columns.origin import OFFSET, SHARD, Rows


def row_sizes(rows: Rows) -> NDArray[np.int64]:
    """The bytes of each row's visible columns."""
    plan = _plan(rows.schema)
    sizes = np.full(rows.num_rows, plan.fixed, np.int64)
    for index, type in plan.varying:
        sizes += _contents(cast(rows.column(index), type))
    return sizes


def total_size(rows: Rows) -> int:
    """The sum of `row_sizes`. It visits single rows only in a column of varying length that has nulls."""
    plan = _plan(rows.schema)
    total: int = plan.fixed * rows.num_rows
    for index, type in plan.varying:
        total += _content(cast(rows.column(index), type))
    return total


def value_size(value: Any) -> int:
    """About how many bytes a Python value takes once it is in a column."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, (list, tuple)):
        return 8 * len(value) if value and isinstance(value[0], (int, float)) else sum(map(value_size, value))
    if isinstance(value, dict):
        return sum(map(value_size, value.values()))
    return int(getattr(value, "nbytes", 8))


class _Plan(NamedTuple):
    fixed: int
    varying: list[tuple[int, pa.DataType]]


@PerSchema
def _plan(schema: pa.Schema) -> _Plan:
    columns = [(i, normal_type(field.type)) for i, field in enumerate(schema) if field.name not in (SHARD, OFFSET)]
    return _Plan(max(1, sum(_fixed(type) for _, type in columns)), [pair for pair in columns if _varies(pair[1])])


def _fixed(type: pa.DataType) -> int:
    if types.is_null(type):
        return 0
    if types.is_fixed_size_list(type):
        return int(type.list_size) * _fixed(type.value_type)
    if types.is_struct(type):
        return sum(_fixed(field.type) for field in type)
    if is_bytes(type) or types.is_nested(type):
        return 8
    return (int(type.bit_width) + 7) // 8


def _varies(type: pa.DataType) -> bool:
    if types.is_fixed_size_list(type) or types.is_struct(type):
        return any(_varies(type.field(index).type) for index in range(type.num_fields))
    return bool(is_bytes(type) or types.is_large_list(type) or types.is_map(type))


def _contents(array: pa.Array) -> NDArray[np.int64]:
    """What each value costs beyond its type's fixed part."""
    type = array.type
    sizes = np.zeros(len(array), np.int64)
    if not _varies(type):
        return sizes
    if is_bytes(type):
        sizes += np.diff(offsets_of(array))
    elif types.is_struct(type):
        for index in range(type.num_fields):
            sizes += _contents(array.field(index))
    else:
        offsets, items = items_of(array)
        if not types.is_fixed_size_list(type):
            sizes += np.diff(offsets) * _fixed(items.type)
        if _varies(items.type):
            sizes += np.diff(running_total(_contents(items))[offsets])
    valid = validity(array)
    return sizes if valid is None else sizes * valid


def _content(array: pa.Array) -> int:
    type = array.type
    if not _varies(type):
        return 0
    if array.null_count:
        return int(_contents(array).sum())
    if types.is_struct(type):
        return sum(_content(array.field(index)) for index in range(type.num_fields))
    if types.is_fixed_size_list(type):
        return _content(array.values.slice(array.offset * type.list_size, len(array) * type.list_size))
    offsets = offsets_of(array)
    first, count = int(offsets[0]), int(offsets[-1] - offsets[0])
    if is_bytes(type):
        return count
    items = array.values.slice(first, count)
    return count * _fixed(items.type) + _content(items)
