"""Changes the types of columns. Only rounding to a float may change a value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from raydata_feed.columns import buffers
from raydata_feed.columns.buffers import is_bytes, is_json, is_list, number_dtype, validity, values_of, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.stages.column_stage import ColumnStage
from raydata_feed.stages.stage import Context

_SHOWN = 60  # characters of a value in an error


class Cast(ColumnStage):
    """Converts each named column's values, inside tensors and ragged columns too. A missing value stays missing."""

    kind = "cast"
    typed_by_schema = True

    def __init__(self, dtypes: Mapping[str, object]):
        if not dtypes:
            raise ValueError('cast names no column; write, for example, cast(label="int32")')
        self.types = {name: _target(name, dtype) for name, dtype in dtypes.items()}

    def passes_on(self, column: str) -> bool:
        return column not in self.types

    def check(self, schema: pa.Schema) -> None:
        for name, target in self.types.items():
            found = item = self._type_of(schema, name)
            while is_list(item):
                item = item.value_type
            timed = types.is_temporal(item) and not types.is_interval(item)
            if timed and not (is_bytes(target) or types.is_integer(target)):
                raise ValueError(f'column {name!r} is {found}, and a time is cast only to an integer, "str" or "bytes"')
            if types.is_nested(item) or types.is_interval(item) or is_json(item):
                raise ValueError(f"column {name!r} is {found}, which cast cannot convert; take it apart with map")

    def transform(self, rows: Rows, context: Context) -> Rows:
        columns, names = rows.columns, rows.schema.names
        for name, target in self.types.items():
            place = rows.schema.get_field_index(name)
            try:
                columns[place] = _convert(columns[place], target)
            except _Refused as refused:
                cause = f"cannot cast column {name!r} to {_name(target)}: {refused.value} {refused.reason}"
                raise context.error(rows, refused.index, cause) from None
        return pa.RecordBatch.from_arrays(columns, names=names)


def as_number_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The dtype, if it is a boolean, integer or float that a column can hold."""
    if isinstance(dtype, pa.DataType):
        return number_dtype(dtype)
    try:
        found = None if dtype is None else np.dtype(dtype)  # numpy takes None for float64
    except (TypeError, ValueError):
        return None
    return found if found is not None and found.kind in "biuf" and found.itemsize <= 8 else None


def _target(name: str, dtype: object) -> pa.DataType:
    if (number := as_number_dtype(dtype)) is not None:
        return pa.from_numpy_dtype(number.newbyteorder("="))
    word = dtype.__name__ if isinstance(dtype, type) else dtype
    if isinstance(word, str) and word in ("str", "bytes"):
        return pa.large_string() if word == "str" else pa.large_binary()
    raise ValueError(
        f'the dtype for {name!r} is {dtype!r}; it must be a number\'s, such as "int32", or "bool", "str" or "bytes"'
    )


def _name(type: pa.DataType) -> str:
    return str(number_dtype(type) or "") or ("str" if types.is_large_string(type) else "bytes")


class _Refused(Exception):
    def __init__(self, array: pa.Array, index: int, reason: str):
        value = array[index]
        if (dtype := number_dtype(array.type)) is not None:
            text = str(values_of(array, dtype)[index])
        else:
            text = str(value) if types.is_decimal(array.type) else repr(value.as_py())
        self.value = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
        self.index, self.reason = index, reason


def _convert(array: pa.Array, target: pa.DataType) -> pa.Array:
    found = array.type
    if found == target:
        return array
    if types.is_null(found):
        return pa.nulls(len(array), target)
    if is_list(found):
        return _lists(array, target)
    if types.is_temporal(found) and not is_bytes(target):
        return _convert(array.view(pa.int32() if found.bit_width == 32 else pa.int64()), target)
    if types.is_fixed_size_binary(found):
        return _convert(array.cast(pa.large_binary()), target)
    if types.is_large_binary(found):
        advice = "decode_raw reads bytes as numbers" if number_dtype(target) else "keep it as bytes"
        text = _checked(array, lambda part: part.cast(pa.large_string()), f"is not UTF-8 text; {advice}")
        return _convert(text, target)
    if is_bytes(target):
        return (array.cast(pa.float32()) if types.is_float16(found) else array).cast(pa.large_string()).cast(target)
    dtype = number_dtype(target)
    assert dtype is not None
    if types.is_decimal(found) and dtype.kind != "f":
        whole = target if dtype.kind != "b" else pa.int64()
        return _numbers(_checked(array, lambda part: part.cast(whole), _not_whole(dtype)), dtype)
    # Arrow rounds a decimal to the nearest float only by way of its digits.
    return _numbers(array if number_dtype(found) else _parsed(array.cast(pa.large_string()), dtype), dtype)


def _lists(array: pa.Array, target: pa.DataType) -> pa.Array:
    lengths, items = buffers.present_items(array)
    try:
        items = _convert(items, target)
    except _Refused as refused:
        refused.index = int(np.searchsorted(np.cumsum(lengths), refused.index, "right"))
        raise
    if types.is_large_list(array.type):
        return buffers.ragged(lengths, items, validity(array))
    present = buffers.tensor(items, (len(array) - array.null_count, array.type.list_size))
    return buffers.spread(present, validity(array))


def _numbers(array: pa.Array, dtype: np.dtype[Any]) -> pa.Array:
    values, valid = values_of(array, np.dtype(number_dtype(array.type))), validity(array)
    if valid is not None:
        values = np.where(valid, values, values.dtype.type(0))
    with np.errstate(all="ignore"):
        result = values.astype(dtype, copy=False)
        if dtype.kind == "f":
            _refuse(array, np.isinf(result) & np.isfinite(values), _too_large(dtype))
        elif not np.can_cast(values.dtype, dtype):
            low, high = _limits(dtype)
            if values.dtype.kind == "f":
                wide = values.astype(np.float64, copy=False)
                # The limit plus one is a power of two, which a float holds exactly.
                fits = (wide >= low) & (wide < float(high + 1)) & (wide == np.trunc(wide))
            else:
                fits = (values >= low) & (values <= high)
            _refuse(array, ~fits, _not_whole(dtype))
    return wrap(result, valid)


def _parsed(text: pa.Array, dtype: np.dtype[Any]) -> pa.Array:
    import pyarrow.compute as pc

    def flags(found: pa.Array) -> NDArray[np.bool_]:
        valid = validity(found)
        return values_of(found, np.bool_) if valid is None else values_of(found, np.bool_) & valid

    def integers(part: pa.Array) -> pa.Array:
        # Arrow alone would refuse "+1" and "1.0", and would read "0xff" as the int8 -1.
        if not flags(pc.invert(pc.ascii_is_decimal(part))).any():
            return part.cast(type)
        if flags(pc.invert(pc.match_substring_regex(part, r"^[+-]?\d+(\.0*)?$"))).any():
            raise pa.ArrowInvalid("not an integer")
        return pc.replace_substring_regex(part, r"^\+|\.0*$", "").cast(type)

    type = pa.float64() if dtype == np.float16 else pa.from_numpy_dtype(dtype)
    parse = integers if dtype.kind in "iu" else lambda part: part.cast(type)
    reasons = {"b": "is not true, false, 1 or 0", "f": "is not a number, such as -1.5 or 2e3"}
    reason = f"{reasons[dtype.kind]}; mend it with map" if dtype.kind in reasons else _not_whole(dtype)
    numbers = _checked(text, lambda part: parse(pc.utf8_trim_whitespace(part)), reason)
    if dtype.kind == "f" and (infinite := flags(pc.is_inf(numbers))).any():
        _refuse(text, infinite & ~flags(pc.match_substring(text, "inf", ignore_case=True)), _too_large(dtype))
    return numbers


def _checked(array: pa.Array, convert: Callable[[pa.Array], pa.Array], reason: str) -> pa.Array:
    """Arrow does not say where a conversion failed, so the first bad value is found by halving."""
    try:
        return convert(array)
    except pa.ArrowInvalid:
        low, high = 0, len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(array[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise _Refused(array, low, reason)


def _refuse(array: pa.Array, bad: NDArray[np.bool_], reason: str) -> None:
    if bad.any():
        raise _Refused(array, int(bad.argmax()), reason)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _not_whole(dtype: np.dtype[Any]) -> str:
    low, high = _limits(dtype)
    return f"is not a whole number from {low:,} to {high:,}; choose a type that holds it, or mend it with map"


def _too_large(dtype: np.dtype[Any]) -> str:
    return f"is beyond the largest {dtype}, {float(np.finfo(dtype).max):.5g}; choose a wider type, or scale it"
