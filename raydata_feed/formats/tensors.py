"""The tensors that Ray Data and Hugging Face's datasets write: lists, with their shape in the field's metadata.

Ray Data's lists are flat, and Hugging Face's are nested. pyarrow makes extension types of them only in a process that
has imported their library. Both forms give the same columns.
"""

from __future__ import annotations

import json
import math
import pickletools
from contextlib import suppress
from typing import TypeGuard

import numpy as np
import pyarrow as pa

from raydata_feed.columns import buffers
from raydata_feed.columns.buffers import is_list, present_items, validity
from raydata_feed.columns.casts import Misfit, cast, normal_type

_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE = "ray.data.arrow_variable_shaped_tensor"
_PICKLED = "ray.data.arrow_pickled_object"
_NESTED = tuple(f"datasets.features.features.Array{axes}DExtensionType" for axes in range(2, 6))
_MOST_AXES = 32


class _Unreadable(Exception):
    """Its text follows a column's name."""


def column_types(schema: pa.Schema) -> tuple[dict[str, pa.DataType], dict[str, str | None]]:
    """Each column's normal type, and the columns that hold such tensors, each with why it is refused, if it is."""
    types: dict[str, pa.DataType] = {}
    tensors: dict[str, str | None] = {}
    for field in schema:
        types[field.name] = normal_type(field.type)
        if _holds_tensors(field):
            try:
                types[field.name], tensors[field.name] = _type_of(field), None
            except _Unreadable as refusal:
                tensors[field.name] = str(refusal)
    return types, tensors


def with_shapes(table: pa.Table) -> pa.Table:
    """A table in memory, with its tensors as a file of it would give them. Raises Misfit."""
    for index, field in enumerate(table.schema):
        with suppress(_Unreadable):  # it stays as it is stored
            if _holds_tensors(field):
                type = _type_of(field)
                chunks = [reshaped(chunk, type) for chunk in table.column(index).chunks]
                table = table.set_column(index, field.name, pa.chunked_array(chunks, type))
    return table


def reshaped(array: pa.Array, type: pa.DataType) -> pa.Array:
    """A stored column as the type that `column_types` gave for it. Raises Misfit."""
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name in (_VARIABLE, *_NESTED):
        array = array.storage
    if normal_type(array.type) == type:
        return cast(array, type)
    valid = validity(array)
    if pa.types.is_struct(type):
        fields = zip(type, array.flatten(), strict=True)
        return buffers.struct({field.name: reshaped(each, field.type) for field, each in fields}, len(array), valid)
    if pa.types.is_struct(array.type):
        return _of_many_shapes(array, type)
    lengths, items = present_items(array)
    if not pa.types.is_fixed_size_list(type):
        return buffers.ragged(lengths, reshaped(items, type.value_type), valid)
    if is_list(inner := normal_type(items.type)) or pa.types.is_struct(inner):
        return cast(buffers.ragged(lengths, reshaped(items, type.value_type), valid), type)
    shape = []
    while pa.types.is_fixed_size_list(type):
        shape.append(type.list_size)
        type = type.value_type
    lengths = lengths if valid is None else lengths[valid]
    if (lengths != math.prod(shape)).any():
        raise Misfit(f"a tensor's values do not fill its shape, {tuple(shape)}")
    return buffers.spread(buffers.tensor(cast(items, type), (len(lengths), *shape)), valid)


def _of_many_shapes(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Structs of `data` and `shape` as lists of lists."""
    axes = 0
    while pa.types.is_large_list(type):
        axes, type = axes + 1, type.value_type
    fields, valid = dict(zip(array.type.names, array.flatten(), strict=True)), validity(array)
    (lengths, items), (ranks, sizes) = present_items(fields["data"]), present_items(fields["shape"])
    lengths, ranks = (lengths, ranks) if valid is None else (lengths[valid], ranks[valid])
    if (ranks != axes).any():
        raise Misfit(f"a tensor does not have {axes} axes")
    shapes = buffers.values_of(cast(sizes, pa.int64()), np.int64).reshape(-1, axes)
    if (shapes < 0).any() or (shapes.prod(axis=1, dtype=np.float64) != lengths).any():
        raise Misfit("a tensor's values do not fill its shape")
    result = cast(items, type)
    for axis in reversed(range(axes)):
        result = buffers.ragged(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)), result)
    return buffers.spread(result, valid)


def _extension(field: pa.Field) -> tuple[str, bytes, pa.DataType]:
    """The name and the metadata of a field's extension type, which are empty if it has none, and what is stored."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__(), field.type.storage_type
    marks = field.metadata or {}
    name = marks.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, marks.get(b"ARROW:extension:metadata", b""), field.type


def _holds_tensors(field: pa.Field) -> bool:
    inner = (field.type.field(index) for index in range(field.type.num_fields))
    return _extension(field)[0] in (*_FIXED, *_NESTED, _VARIABLE, _PICKLED) or any(map(_holds_tensors, inner))


def _type_of(field: pa.Field) -> pa.DataType:
    name, metadata, stored = _extension(field)
    if not _holds_tensors(field):
        return normal_type(field.type)
    if name == _PICKLED:
        raise _Unreadable("holds Python objects that Ray Data pickled, which could run any code; save plain values")
    if name in _NESTED:
        return _nested_type(normal_type(stored), metadata)
    numbers = _numbers_in(metadata)
    if name in _FIXED and is_list(normal_type(stored)) and 0 < len(numbers) <= _MOST_AXES:
        type = normal_type(stored.value_type)
        for size in reversed(numbers):
            type = pa.list_(type, size)
        return type
    is_pair = pa.types.is_struct(stored) and stored.names == ["data", "shape"]
    is_pair = is_pair and all(is_list(normal_type(each.type)) for each in stored)
    if name == _VARIABLE and is_pair and len(numbers) == 1 and 0 < numbers[0] <= _MOST_AXES:
        type = normal_type(stored.field("data").type.value_type)
        for _ in range(numbers[0]):
            type = pa.large_list(type)
        return type
    if not name and pa.types.is_struct(stored):
        return pa.struct([(each.name, _type_of(each)) for each in stored])
    if not name and (pa.types.is_list(stored) or pa.types.is_large_list(stored)):
        return pa.large_list(_type_of(stored.value_field))
    if not name and pa.types.is_fixed_size_list(stored):
        return pa.list_(_type_of(stored.value_field), stored.list_size)
    raise _Unreadable("holds tensors whose shape cannot be told; save them as Arrow's own tensors or lists")


def _nested_type(stored: pa.DataType, metadata: bytes) -> pa.DataType:
    """Of an `Array2D` to `Array5D`, whose metadata is `[shape, dtype]`. An axis with no size stays ragged."""

    def sized(type: pa.DataType, shape: list[object]) -> pa.DataType:
        if not shape or not is_list(type):
            return type
        item = sized(type.value_type, shape[1:])
        return pa.list_(item, shape[0]) if _is_size(shape[0]) else pa.large_list(item)

    with suppress(ValueError):
        match json.loads(metadata):
            case [list(shape), _]:
                return sized(stored, shape)
    return stored  # the lists still hold every value


def _numbers_in(metadata: bytes) -> list[int]:
    """A shape or a number of axes; empty if it is neither. Ray 2.49 to 2.54 wrote a pickle, which is never run."""
    found: object = None
    with suppress(ValueError):
        if not metadata.startswith(b"\x80"):
            found = json.loads(metadata)
        else:
            steps = [(code.name, value) for code, value, _ in pickletools.genops(metadata)]
            plain = ("PROTO", "FRAME", "MARK", "BININT", "TUPLE", "EMPTY_LIST", "APPEND", "MEMOIZE", "BINPUT", "STOP")
            if all(name.startswith(plain) for name, _ in steps):
                found = [value for name, value in steps if name.startswith("BININT")]
    numbers = found if isinstance(found, list) else [found]
    sound = [number for number in numbers if _is_size(number)]
    return sound if len(sound) == len(numbers) else []


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 31
