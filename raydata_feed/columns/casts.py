"""The normal form of a type, and the casts that lose nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from raydata_feed.columns import buffers, json_values
from raydata_feed.columns.buffers import JSON, is_json, is_list, number_dtype, present_items, validity, wrap

_TENSORS = ("arrow.fixed_shape_tensor", "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_UNITS = ("s", "ms", "us", "ns")


class Misfit(ValueError):
    """Values that a type cannot hold as they are."""


class ShapeMisfit(Misfit):
    """Values of another shape than a tensor type's."""


def normal_type(type: pa.DataType) -> pa.DataType:
    """The one type that stands for all the ways in which Arrow can store the same values."""
    if is_json(type):
        return JSON
    if isinstance(type, pa.BaseExtensionType):
        if type.extension_name not in _TENSORS:
            return normal_type(type.storage_type)
        result = normal_type(type.storage_type.value_type)
        for axis in reversed(_axes(type)):
            result = pa.list_(result, type.shape[axis])
        return result
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return normal_type(type.value_type)
    if types.is_string(type) or types.is_string_view(type):
        return pa.large_string()
    if types.is_binary(type) or types.is_binary_view(type):
        return pa.large_binary()
    if types.is_fixed_size_list(type):
        return pa.list_(normal_type(type.value_type), type.list_size)
    if types.is_map(type):
        return pa.map_(normal_type(type.key_type), normal_type(type.item_type))
    if types.is_list(type) or types.is_large_list(type) or _is_list_view(type):
        return pa.large_list(normal_type(type.value_type))
    if types.is_struct(type):
        return pa.struct([(field.name, normal_type(field.type)) for field in type])
    return type


def cast(array: pa.Array, type: pa.DataType) -> pa.Array:
    """The same values as the normal type `type`. Raises Misfit if any would change."""
    found = array.type
    if found.equals(type, check_metadata=True):
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), type)
    if is_json(found):
        array = pa.ExtensionArray.from_storage(JSON, array.storage.cast(JSON.storage_type))
        return array if is_json(type) else cast(typed(array), type)
    if isinstance(found, pa.BaseExtensionType):
        return cast(_tensors(array) if found.extension_name in _TENSORS else array.storage, type)
    if types.is_dictionary(found):
        return cast(buffers.unsliced(cast(array.dictionary, normal_type(found))).take(array.indices), type)
    if types.is_run_end_encoded(found):
        places = np.arange(array.offset, array.offset + len(array))
        ends = buffers.values_of(array.run_ends, f"i{found.run_end_type.byte_width}")
        runs = buffers.unsliced(cast(array.values, normal_type(found)))
        return cast(runs.take(wrap(np.searchsorted(ends, places, "right"))), type)
    if is_json(type):
        if (encoded := json_values.encode(array.to_pylist())) is None:
            raise Misfit(f"JSON cannot hold {found}")
        return encoded
    source, target = number_dtype(found), number_dtype(type)
    if source is not None and target is not None and target.kind != "b":
        values, valid = buffers.values_of(array, source), validity(array)
        return wrap(_numbers(values if valid is None else np.where(valid, values, source.type(0)), target), valid)
    if is_list(type) and is_list(normal_type(found)):
        return _lists(array, type)
    if types.is_struct(found) and types.is_struct(type):
        given = dict(zip(found.names, array.flatten(), strict=True))
        if len(given) < found.num_fields:
            raise Misfit(f"its fields {found.names} repeat a name")
        if extra := [name for name in given if name not in type.names]:
            raise Misfit(f"the field {extra[0]!r} is new")
        fields = {field.name: cast(given.get(field.name, pa.nulls(len(array))), field.type) for field in type}
        return buffers.struct(fields, len(array), validity(array))
    if types.is_map(found) and types.is_map(type):
        lengths, entries = present_items(array)
        keys, items = cast(entries.field(0), type.key_type), cast(entries.field(1), type.item_type)
        return buffers.mapping(lengths, keys, items, validity(array))
    if _family(normal_type(found)) == _family(type) or (types.is_integer(found) and types.is_decimal(type)):
        try:
            return array.cast(type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise Misfit(str(error)) from None
    raise Misfit(f"{found} and {type} are different kinds of value")


def typed(array: pa.Array) -> pa.Array:
    """A JSON array's values under one Arrow type, in which each object has all keys. Raises Misfit if none fits."""
    try:
        values = pa.array(json_values.decode(array))
    except (pa.ArrowException, OverflowError, ValueError):
        raise Misfit("its values are of several kinds") from None
    return cast(values, normal_type(values.type))


def settled(type: pa.DataType, found: pa.DataType) -> pa.DataType:
    """`type`, with the parts that are not yet known (the null type, at any depth) taken from `found`."""
    if types.is_null(type):
        return found
    if is_list(type) and is_list(found):
        item = settled(type.value_type, found.value_type)
        return pa.list_(item, type.list_size) if _fixed(type) else pa.large_list(item)
    if types.is_struct(type) and types.is_struct(found):
        given = {field.name: field.type for field in found}
        return pa.struct([(field.name, settled(field.type, given.get(field.name, pa.null()))) for field in type])
    if types.is_map(type) and types.is_map(found):
        return pa.map_(settled(type.key_type, found.key_type), settled(type.item_type, found.item_type))
    return type


def common_type(one: pa.DataType, other: pa.DataType, *, any_shape: bool = False) -> pa.DataType:
    """The type for values of two normal types. Tensors of two shapes are ragged if `any_shape`, else a Misfit."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if is_json(one) or is_json(other):
        return JSON
    first, second = number_dtype(one), number_dtype(other)
    if first is not None and second is not None:
        return pa.from_numpy_dtype(np.result_type(first, second))
    if is_list(one) and is_list(other):
        item = common_type(one.value_type, other.value_type, any_shape=any_shape)
        if _fixed(one) and _fixed(other):
            if one.list_size == other.list_size:
                return pa.list_(item, one.list_size)
            if not any_shape:
                raise ShapeMisfit(f"an axis has length {other.list_size}, not {one.list_size}")
        return pa.large_list(item)
    if types.is_struct(one) and types.is_struct(other):
        fields: dict[str, pa.DataType] = {}
        for field in (*one, *other):
            fields[field.name] = common_type(fields.get(field.name, pa.null()), field.type, any_shape=any_shape)
        return pa.struct(fields.items())
    if types.is_map(one) and types.is_map(other):
        item = common_type(one.item_type, other.item_type, any_shape=any_shape)
        return pa.map_(common_type(one.key_type, other.key_type), item)
    if _family(one) != _family(other):
        raise Misfit(f"{one} and {other} are different kinds of value")
    if types.is_decimal(one):
        wide = max(one.precision, other.precision) > 38
        return (pa.decimal256 if wide else pa.decimal128)(76 if wide else 38, max(one.scale, other.scale))
    if hasattr(one, "unit"):
        return max(one, other, key=lambda type: _UNITS.index(type.unit))
    return pa.date64() if types.is_date(one) else pa.large_binary()


def _family(type: pa.DataType) -> object:
    """Equal for types whose values Arrow's own checked cast carries over."""
    if types.is_timestamp(type):
        return "timestamp", type.tz is None
    if types.is_large_binary(type) or types.is_fixed_size_binary(type):
        return "bytes"
    tests = (types.is_date, types.is_time, types.is_duration, types.is_decimal)
    return next((test for test in tests if test(type)), str(type))


def _numbers(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype.kind in "iu" and dtype.kind in "iu" and len(values):
        limits = np.iinfo(dtype)
        if limits.min <= int(values.min()) and int(values.max()) <= limits.max:
            return values.astype(dtype)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        same = (result.astype(values.dtype) == values) | ((result != result) & (values != values))
        # A round trip can wrap or saturate its way back to where it began.
        for numbers, kind in ((values, dtype), (result, values.dtype)):
            if kind.kind in "iu":
                limits = np.iinfo(kind)
                wide = numbers.astype(np.float64) if numbers.dtype.kind in "fb" else numbers
                same &= (wide >= limits.min) & (wide < limits.max + 1)
    if not same.all():
        raise Misfit(f"{dtype} cannot hold {values[np.argmin(same)].item()!r}")
    return result


def _lists(array: pa.Array, type: pa.DataType) -> pa.Array:
    valid = validity(array)
    if _is_list_view(array.type):
        lengths = buffers.values_of(array.sizes, f"i{array.sizes.type.byte_width}") * (1 if valid is None else valid)
        items = array.flatten()
    else:
        lengths, items = present_items(array)
    items = cast(items, type.value_type)
    if not _fixed(type):
        return buffers.ragged(lengths, items, valid)
    lengths = lengths if valid is None else lengths[valid]
    if (wrong := lengths[lengths != type.list_size]).size:
        raise ShapeMisfit(f"an axis has length {wrong[0]}, not {type.list_size}")
    return buffers.spread(buffers.tensor(items, (len(lengths), type.list_size)), valid)


def _tensors(array: pa.Array) -> pa.Array:
    shape, axes, storage = array.type.shape, _axes(array.type), array.storage
    count, size = len(array) - array.null_count, math.prod(shape)
    items = present_items(storage)[1]
    if axes != sorted(axes):
        places = np.arange(count * size).reshape(count, *shape).transpose(0, *(axis + 1 for axis in axes))
        items = items.take(wrap(places.ravel()))
    return buffers.spread(buffers.tensor(items, (count, *(shape[axis] for axis in axes))), validity(storage))


def _axes(type: pa.DataType) -> list[int]:
    return list(getattr(type, "permutation", None) or range(len(type.shape)))


def _fixed(type: pa.DataType) -> bool:
    return bool(types.is_fixed_size_list(type))


def _is_list_view(type: pa.DataType) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))
