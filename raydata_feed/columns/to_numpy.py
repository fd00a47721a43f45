"""Rows as a trainer or a user's function sees them: numpy columns, or a dict a row."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from raydata_feed import _native
from raydata_feed.columns import json_values
from raydata_feed.columns.buffers import (
    Mask,
    PerSchema,
    is_json,
    is_list,
    items_of,
    number_dtype,
    offsets_of,
    validity,
    values_of,
)
from raydata_feed.columns.casts import cast, normal_type
from raydata_feed.columns.origin import OFFSET, SHARD, Rows

_PYTHON_DTYPES = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_), np.dtype(object))


def to_numpy(rows: Rows, *, owned: bool = False) -> dict[str, NDArray[Any]]:
    """The visible columns as writable, C-contiguous arrays that share memory with nothing else.

    `owned` promises that nothing else uses the buffers of `rows`, so that mutable ones need no copy. A tensor column
    has shape (rows, ...). Ragged values, bytes, text, decimals, JSON, structs (dicts) and maps (lists of pairs) come in
    object arrays. A ragged value is an array, or a list if it holds text or dicts. A timestamp with a zone is in UTC,
    and a time of day is a timedelta64 since midnight. A missing value is NaN, NaT, None, or masked in an integer or
    boolean column.
    """
    count, result = rows.num_rows, {}
    columns = _columns(rows.schema)
    # All the buffers at once cost a seventh of what a Python object for each column does.
    buffers = rows.to_struct_array().buffers() if owned and count and len(columns) > 2 else None
    for name, index, type, dtype, slot in columns:
        if dtype is not None:
            if buffers and slot and buffers[slot] is None:
                data = buffers[slot + 1]
                # A buffer with no room to spare leaves none for a slice's offset.
                if data.size == count * dtype.itemsize and data.is_mutable:
                    result[name] = np.ndarray(count, dtype, data)
                    continue
            column = rows.column(index)
            if count and not column.null_count:
                data = column.buffers()[1]
                values = np.ndarray(count, dtype, data, column.offset * dtype.itemsize)
                result[name] = values if owned and data.is_mutable else values.copy()
                continue
        result[name] = _array(cast(rows.column(index), type), owned)
    return result


def to_rows(rows: Rows) -> list[dict[str, Any]]:
    """A dict for each row, with None for a missing value and writable arrays for tensors and ragged numbers.

    int64, float64, bool, text and bytes are Python's own. Other numbers and times are numpy scalars, so that they keep
    their type on the way back.
    """
    columns = {name: _values(cast(rows.column(index), type)) for name, index, type, _, _ in _columns(rows.schema)}
    return _native.make_dicts(columns, rows.num_rows)


class _Column(NamedTuple):
    name: str
    place: int
    type: pa.DataType
    dtype: np.dtype[Any] | None  # where numpy can read the buffer as it is
    slot: int | None  # the index of its first buffer among those of the rows as one struct, where that is fixed


@PerSchema
def _columns(schema: pa.Schema) -> list[_Column]:
    columns = []
    slot: int | None = 1
    for index, field in enumerate(schema):
        type = normal_type(field.type)
        if type != field.type or "_view" in str(type):  # a union may hold views, whose buffers vary in number
            slot = None
        dtype = number_dtype(field.type)
        if field.name not in (SHARD, OFFSET):
            columns.append(_Column(field.name, index, type, None if types.is_boolean(type) else dtype, slot))
        if slot is not None:
            slot += len(pa.nulls(0, type).buffers())
    return columns


def _array(array: pa.Array, owned: bool) -> NDArray[Any]:
    type = array.type
    owned = owned and not array.null_count  # Arrow lets one buffer of zeros serve all parts of a missing column
    if types.is_fixed_size_list(type):
        size = type.list_size
        items = _array(array.values.slice(array.offset * size, len(array) * size), owned)
        values = items.reshape(len(array), size, *items.shape[1:])
    elif types.is_large_list(type):
        values = _objects(_ragged(array, owned), len(array))
    elif (dtype := number_dtype(type)) is not None:
        values = values_of(array, dtype)
        if dtype.kind != "b" and not (owned and values.flags.writeable):
            values = values.copy()
    elif (time := _time_dtype(type)) is not None:
        values = values_of(array, f"i{type.byte_width}").astype(np.int64).view(time)
    else:
        return _objects(_values(array), len(array))
    valid = validity(array)
    if valid is None:
        return values
    if values.dtype.kind in "biu":
        mask = np.ma.getmaskarray(values)
        mask[~valid] = True
        values = np.asarray(values)
        values[~valid] = 0
        return np.ma.MaskedArray(values, mask)
    values[~valid] = {"f": np.nan, "O": None}.get(values.dtype.kind, "NaT")
    return values


def _time_dtype(type: pa.DataType) -> str | None:
    if types.is_timestamp(type):
        return f"M8[{type.unit}]"
    if types.is_date(type):
        return "M8[D]" if types.is_date32(type) else "M8[ms]"
    return f"m8[{type.unit}]" if types.is_duration(type) or types.is_time(type) else None


def _values(array: pa.Array) -> list[Any]:
    """Each value as it stands in a row."""
    type = array.type
    values: list[Any]
    if is_json(type):
        return json_values.decode(array)
    if types.is_large_list(type):
        values = _ragged(array, False)
    elif types.is_struct(type):
        values = _native.make_dicts({field.name: _values(array.field(i)) for i, field in enumerate(type)}, len(array))
    elif types.is_map(type):
        offsets, entries = items_of(array)
        pairs = list(zip(_values(entries.field(0)), _values(entries.field(1)), strict=True))
        values = [pairs[start:stop] for start, stop in pairwise(offsets.tolist())]
    elif is_list(type):
        tensors = _array(array, False)
        values = list(tensors) if tensors.__class__ is np.ndarray else [unmasked(row) for row in tensors]
    elif number_dtype(type) is not None or _time_dtype(type) is not None:
        numbers = np.asarray(_array(array, False))
        values = numbers.tolist() if numbers.dtype in _PYTHON_DTYPES else list(numbers)
    elif types.is_large_string(type) and len(array) and not array.null_count:
        return _native.make_strings(array.buffers()[2] or b"", offsets_of(array))
    else:
        return list(array.to_pylist())
    if (valid := validity(array)) is not None:
        return [value if present else None for value, present in zip(values, valid.tolist(), strict=True)]
    return values


def _ragged(array: pa.Array, owned: bool) -> list[Any]:
    """A value for each list, whether or not it is null. Arrays are views of one array that do not overlap."""
    offsets, items = items_of(array)
    if _comes_as_list(items.type):
        values = _values(items)
        return [values[start:stop] for start, stop in pairwise(offsets.tolist())]
    levels: list[tuple[NDArray[np.int64], Mask]] = []
    while types.is_large_list(items.type):
        valid = validity(items)
        inner, items = items_of(items)
        levels.append((inner, valid))
    flat = _array(items, owned)
    bounds = pairwise(offsets.tolist())
    if not levels and type(flat) is np.ndarray:
        return [flat[start:stop] for start, stop in bounds]
    return [_element(flat, levels, start, stop) for start, stop in bounds]


def _comes_as_list(item: pa.DataType) -> bool:
    if types.is_large_list(item):
        return _comes_as_list(item.value_type)
    return bool(types.is_large_string(item) or types.is_struct(item) or is_json(item) or types.is_null(item))


def _element(flat: NDArray[Any], levels: list[tuple[NDArray[np.int64], Mask]], start: int, stop: int) -> NDArray[Any]:
    """Items `start` to `stop` of the outermost level: one regular array if they are rectangular."""
    shape, low, high = [stop - start], start, stop
    for offsets, valid in levels:
        lengths = np.diff(offsets[low : high + 1])
        if (lengths != lengths[:1]).any() or (valid is not None and not valid[low:high].all()):
            break
        shape.append(int(lengths[0]) if len(lengths) else 0)
        low, high = int(offsets[low]), int(offsets[high])
    else:
        return unmasked(flat[low:high].reshape(*shape, *flat.shape[1:]))
    offsets, valid = levels[0]
    parts = (
        _element(flat, levels[1:], int(offsets[index]), int(offsets[index + 1]))
        if valid is None or valid[index]
        else None
        for index in range(start, stop)
    )
    return _objects(parts, stop - start)


def unmasked(values: NDArray[Any]) -> NDArray[Any]:
    """Drops a mask that hides nothing, so that a value does not depend on its neighbours."""
    return values if type(values) is np.ndarray or np.ma.is_masked(values) else np.asarray(values)


def _objects(values: Iterable[Any], count: int) -> NDArray[Any]:
    return np.fromiter(values, object, count)
