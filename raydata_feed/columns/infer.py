"""One Arrow array, of a normal type and with memory of its own, from numpy or Python values.

A hint is the type that the values probably had, or should have. It settles only what they leave open: the width of
Python's numbers, whether arrays of one shape are ragged, the zone of numpy's times, and the type of missing values. A
numpy dtype is the user's choice, and stands.

Plain dicts, lists that hold them, and values of several kinds are kept as JSON, so that they come back as they were.
"""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import chain, pairwise
from operator import iadd
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from raydata_feed import _native
from raydata_feed.columns import buffers, json_values
from raydata_feed.columns.buffers import Mask, is_json, is_list, number_dtype, wrap
from raydata_feed.columns.casts import Misfit, cast, common_type, normal_type

UNKNOWN = pa.null()
_SUPPORTED = "numbers, booleans, text, bytes, times, decimals, None, and arrays, lists or dicts of these"
_JSON_KINDS = ((bool, int, float), (str,), (list, tuple), (dict,))


@dataclass(frozen=True)
class JoinedArrays:
    """Arrays of one dtype and rank, one after another."""

    items: NDArray[Any]  # one-dimensional
    shapes: NDArray[np.integer]  # a row for each array

    def __iter__(self) -> Iterator[NDArray[Any]]:
        bounds = pairwise(buffers.running_total(self.shapes.prod(axis=1)).tolist())
        for (start, stop), shape in zip(bounds, self.shapes.tolist(), strict=True):
            yield self.items[start:stop].reshape(shape)


def from_ndarray(values: NDArray[Any], hint: pa.DataType = UNKNOWN) -> pa.Array:
    """A row for each index of the first axis."""
    for _ in values.shape[1:]:
        hint = _item(hint)
    flat = values.flatten() if isinstance(values, np.ma.MaskedArray) else np.asarray(values).flatten()
    return buffers.tensor(_flat(flat, hint), values.shape)


def from_values(values: Sequence[Any], hint: pa.DataType = UNKNOWN) -> pa.Array:
    """A row for each value. Raises TypeError for an unsupported one, and ValueError if no type holds them all."""
    if is_json(hint) and (encoded := json_values.encode(values, numpy_scalars=True)) is not None:
        return encoded
    if type(values) is list and values and (first := type(values[0])) in (int, float):
        numbers = np.empty(len(values), np.float64 if first is float else np.int64)
        if _native.pack_numbers(values, first is float, numbers):
            return _narrowed(numbers, hint)
    classes = set(map(type, values))
    if _needs_json(values, classes, hint) and (encoded := json_values.encode(values)) is not None:
        return encoded
    if len(classes) > 1:
        return _mixed(values, list(map(type, values)), hint)
    kind = classes.pop() if classes else type(None)
    if kind is type(None):
        return pa.nulls(len(values), hint)
    if issubclass(kind, str):
        offsets = np.empty(len(values) + 1, np.int64)
        text = _native.pack_strings(tuple(values), offsets, pa.allocate_buffer)
        return pa.Array.from_buffers(pa.large_string(), len(values), [None, pa.py_buffer(offsets), text])
    if issubclass(kind, bytes | bytearray | memoryview):
        array = buffers.binary(values if kind is bytes else list(map(bytes, values)))
        return _if_fits(array, hint) if types.is_fixed_size_binary(hint) else array
    if issubclass(kind, np.generic):
        return _flat(np.array(values), hint)
    if issubclass(kind, int | float):
        return _numbers(values, kind, hint)
    if issubclass(kind, np.ndarray):
        return pa.nulls(len(values), hint) if values[0] is np.ma.masked else _arrays(values, hint)
    if issubclass(kind, Mapping | list | tuple) and types.is_map(hint):
        return _maps(values, hint)
    if issubclass(kind, list | tuple | range):
        return _lists(values, hint)
    if issubclass(kind, Mapping):
        return _structs(values, hint)
    if issubclass(kind, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return _by_arrow(values, hint)
    if issubclass(kind, pa.Scalar):
        array = pa.array(values)
        return cast(array, normal_type(array.type))
    if is_array_like(values[0]):
        return _arrays([np.asarray(value) for value in values], hint)
    raise TypeError(f"it holds a {kind.__name__}, but a column holds only {_SUPPORTED}. Convert it to one of them")


def is_array_like(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _needs_json(values: Sequence[Any], classes: set[type], hint: pa.DataType) -> bool:
    """Whether another type would change or refuse the values. Dicts with just the fields of a struct stay one."""
    if types.is_map(hint):
        return False
    if sum(not classes.isdisjoint(kind) for kind in _JSON_KINDS) > 1:
        return True
    if dict in classes and types.is_struct(hint):
        names = hint.names
        return any(list(value) != names for value in values if type(value) is dict)
    return dict in classes


def _lists(values: Sequence[Any], hint: pa.DataType) -> pa.Array:
    items = from_values(reduce(iadd, values, []), _item(hint))
    if is_json(items.type) and not is_list(hint) and (encoded := json_values.encode(values)) is not None:
        return encoded
    return buffers.ragged(list(map(len, values)), items)


def _item(hint: pa.DataType) -> pa.DataType:
    return hint.value_type if is_list(hint) else UNKNOWN


def _if_fits(array: pa.Array, type: pa.DataType) -> pa.Array:
    with suppress(Misfit):
        return cast(array, type)
    return array


def _mixed(values: Sequence[Any], keys: Sequence[Hashable], hint: pa.DataType) -> pa.Array:
    """Converts the values of each key apart, and joins them under one type."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    parts = {key: from_values([values[index] for index in places], hint) for key, places in groups.items()}
    known = {key: part for key, part in parts.items() if part.null_count < len(part)} or parts
    # As in numpy, Python's numbers take the width of the numpy numbers beside them.
    loose = [key for key in (int, float, list, tuple) if key in known]
    if loose and len(loose) < len(known):
        firm = _common([part for key, part in known.items() if key not in loose])
        for key in loose:
            leaf = _leaf(known[key].type)  # null for empty lists, which fit beside arrays of any rank
            if not types.is_null(leaf) and (not types.is_floating(leaf) or types.is_floating(_leaf(firm))):
                known[key] = _if_fits(known[key], _with_leaf(known[key].type, _leaf(firm)))
    type = _common(list(known.values()))
    joined = pa.concat_arrays([cast(known.get(key, part), type) for key, part in parts.items()])
    return joined.take(wrap(np.argsort(np.concatenate(list(groups.values())))))


def _common(parts: list[pa.Array]) -> pa.DataType:
    return reduce(lambda one, other: common_type(one, other, any_shape=True), [part.type for part in parts])


def _leaf(type: pa.DataType) -> pa.DataType:
    return _leaf(type.value_type) if is_list(type) else type


def _with_leaf(type: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return pa.large_list(_with_leaf(type.value_type, leaf)) if is_list(type) else leaf


def _numbers(values: Sequence[Any], kind: type, hint: pa.DataType) -> pa.Array:
    if kind is bool:
        return wrap(np.array(values, np.bool_))
    if issubclass(kind, float):
        return _narrowed(np.array(values, np.float64), hint)
    for dtype in (np.int64, np.uint64):
        with suppress(OverflowError):
            return _narrowed(np.array(values, dtype), hint)
    raise ValueError(f"no 64-bit integer type holds both {min(values)} and {max(values)}. Convert them to float or str")


def _narrowed(numbers: NDArray[Any], hint: pa.DataType) -> pa.Array:
    """Python's numbers take the hint's width, if it is of their kind and holds them."""
    same_kind = types.is_floating(hint) if numbers.dtype.kind == "f" else types.is_integer(hint)
    return _if_fits(wrap(numbers), hint) if same_kind else wrap(numbers)


def _flat(values: NDArray[Any], hint: pa.DataType) -> pa.Array:
    """Converts a one-dimensional array, and may keep its memory."""
    dtype = values.dtype
    if dtype.names is not None:
        hints = {field.name: field.type for field in hint} if types.is_struct(hint) else {}
        fields = {name: from_ndarray(values[name], hints.get(name, UNKNOWN)) for name in dtype.names}
        return buffers.struct(fields, len(values))
    if dtype.kind in "OSUTV":
        text = {"O": hint, "S": pa.large_binary(), "V": pa.large_binary()}.get(dtype.kind, pa.large_string())
        return from_values(values.tolist(), hint if types.is_fixed_size_binary(hint) else text)
    valid = ~np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    values = np.asarray(values, dtype.newbyteorder("="))
    if dtype.kind in "mM":
        return _times(values, valid, hint)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"it has the dtype {dtype}, but a column holds only {_SUPPORTED}. Convert it with astype")
    return wrap(values, valid)


def _times(values: NDArray[Any], valid: Mask, hint: pa.DataType) -> pa.Array:
    valid = ~np.isnat(values) if valid is None else valid & ~np.isnat(values)
    unit, instant = np.datetime_data(values.dtype)[0], values.dtype.kind == "M"
    if unit == "generic" and not valid.any():
        return pa.nulls(len(values), hint)
    if instant and unit in ("Y", "M", "W", "D"):
        return cast(wrap(values.astype("M8[D]").view(np.int64), valid), pa.int32()).view(pa.date32())
    if unit not in ("W", "D", "h", "m", "s", "ms", "us", "ns"):
        raise TypeError(f"it has the dtype {values.dtype}, whose unit Arrow lacks. Convert it to s, ms, us or ns")
    unit = unit if unit.endswith("s") else "s"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]").view(np.int64)
    if instant:
        if types.is_date64(hint) and unit == "ms" and not (ticks[valid] % 86_400_000).any():
            return wrap(ticks, valid, hint)
        return wrap(ticks, valid, pa.timestamp(unit, hint.tz if types.is_timestamp(hint) else None))
    if types.is_time(hint) and hint.unit == unit:
        day = 86_400 * 1000 ** ("s", "ms", "us", "ns").index(unit)
        if ((ticks[valid] >= 0) & (ticks[valid] < day)).all():
            return wrap(ticks.astype(f"i{hint.byte_width}"), valid, hint)
    return wrap(ticks, valid, pa.duration(unit))


def _by_arrow(values: Sequence[Any], hint: pa.DataType) -> pa.Array:
    if len({getattr(value, "tzinfo", None) is None for value in values}) > 1:
        raise ValueError("it mixes times with and without a zone. Give all of them one")
    array = pa.array(values)
    if types.is_decimal128(array.type):
        # Later values may have more digits than these.
        array = array.cast(pa.decimal128(38, array.type.scale))
    return array if number_dtype(hint) is not None else _if_fits(array, hint)


def _arrays(values: Sequence[NDArray[Any]], hint: pa.DataType) -> pa.Array:
    forms = [(value.dtype.kind if value.dtype.kind in "SU" else value.dtype, value.ndim) for value in values]
    if len(set(forms)) > 1:
        # np.array([]) is float64 and flat whatever it stands for, so an empty array has no say beside full ones.
        full = {form for form, value in zip(forms, values, strict=True) if value.size}
        blank = [bool(full) and form not in full and not len(value) for form, value in zip(forms, values, strict=True)]
        values = [[] if is_blank else value for value, is_blank in zip(values, blank, strict=True)]  # type: ignore[misc]
        return _mixed(values, [list if is_blank else form for form, is_blank in zip(forms, blank, strict=True)], hint)
    rank = values[0].ndim
    concatenate: Any = np.ma.concatenate if isinstance(values[0], np.ma.MaskedArray) else np.concatenate
    flat = concatenate(values if rank == 1 else [value.ravel() for value in values])
    shapes = np.array([value.shape for value in values], np.int64).reshape(len(values), rank)
    return from_joined(JoinedArrays(np.asarray(flat).ravel() if isinstance(flat, np.matrix) else flat, shapes), hint)


def from_joined(arrays: JoinedArrays, hint: pa.DataType = UNKNOWN) -> pa.Array:
    """A row for each array. It may keep their memory."""
    shapes, rank, levels = arrays.shapes, arrays.shapes.shape[1], [hint]
    while len(levels) <= rank and is_list(levels[-1]):
        levels.append(levels[-1].value_type)
    if len(levels) <= rank or (is_list(levels[-1]) and arrays.items.dtype.kind != "O"):
        levels = [UNKNOWN] * (rank + 1)
    items = _flat(arrays.items, levels[-1])
    varies = (shapes != shapes[0]).any(axis=0)
    for axis in reversed(range(rank)):
        counts = shapes[:, :axis].prod(axis=1)
        if varies[axis:].any() or types.is_large_list(levels[axis]):
            items = buffers.ragged(np.repeat(shapes[:, axis], counts), items)
        else:
            items = buffers.tensor(items, (int(counts.sum()), int(shapes[0, axis])))
    return items


def _structs(values: Sequence[Mapping[Any, Any]], hint: pa.DataType) -> pa.Array:
    hints = {field.name: field.type for field in hint} if types.is_struct(hint) else {}
    fields = {}
    for name in dict.fromkeys(chain.from_iterable(values)):
        if not isinstance(name, str):
            raise TypeError(f"it holds a dict with the key {name!r}, but such keys must be str. Convert it with str()")
        fields[name] = from_values([value.get(name) for value in values], hints.get(name, UNKNOWN))
    return buffers.struct(fields, len(values))


def _maps(values: Sequence[Any], hint: pa.DataType) -> pa.Array:
    pairs = [pair for value in values for pair in (value.items() if isinstance(value, Mapping) else value)]
    lengths = list(map(len, values))
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        return buffers.ragged(lengths, from_values(pairs))
    keys = from_values([key for key, _ in pairs], hint.key_type)
    return buffers.mapping(lengths, keys, from_values([item for _, item in pairs], hint.item_type))
