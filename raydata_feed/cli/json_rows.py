"""Rows as strict JSON that keeps every value and is safe to show on a terminal."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from raydata_feed.columns.buffers import is_json
from raydata_feed.columns.origin import Rows

_RUN = 256  # rows that are Python objects at one time
# What json leaves as it is, but a terminal obeys or a reader takes for a line end: DEL, C1, and the marks of direction.
# And half a surrogate pair, which UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def json_lines(rows: Rows) -> Iterator[str]:
    for start in range(0, rows.num_rows, _RUN):
        run = rows.slice(start, _RUN)
        for row in _objects(run.schema.names, run.columns, run.num_rows):
            line = json.dumps(row, ensure_ascii=False, allow_nan=False)
            yield _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def _objects(names: list[str], columns: list[pa.Array], count: int) -> list[dict[str, Any]]:
    values = dict(zip(names, map(_values, columns), strict=True))
    return [{name: column[index] for name, column in values.items()} for index in range(count)]


def _values(array: pa.Array) -> list[Any]:
    type = array.type
    if is_json(type):
        return _each(array, json.JSONDecoder(parse_constant=str, parse_float=lambda text: _number(float(text))).decode)
    if types.is_struct(type):
        objects = _objects([field.name for field in type], array.flatten(), len(array))
        return [each if valid else None for each, valid in zip(objects, array.is_valid().to_pylist(), strict=True)]
    if types.is_map(type):
        return _values(array.cast(pa.large_list(pa.struct([type.key_field, type.item_field]))))
    if types.is_nested(type):
        import pyarrow.compute as pc

        items = iter(_values(array.flatten()))
        return _each(pc.list_value_length(array), lambda length: list(islice(items, length)))
    if types.is_floating(type):
        narrow = np.dtype(f"f{type.byte_width}").type  # whose text has the fewest digits that tell the value
        return _each(array.cast(pa.float64()), lambda value: _number(float(str(narrow(value)))))
    if types.is_decimal(type):
        return _each(array, lambda value: f"{value:f}")
    # Python's own times stop at microseconds and at the year 9999.
    if types.is_timestamp(type):
        return _each(array.view(pa.int64()), lambda value: f"{np.datetime64(value, type.unit)}{'Z' * bool(type.tz)}")
    if types.is_date(type):
        return _each(array.cast(pa.date32()).view(pa.int32()), lambda value: str(np.datetime64(value, "D")))
    if types.is_time(type):
        return _each(array.cast(pa.string()), str)
    if types.is_duration(type):
        digits = 3 * ("s", "ms", "us", "ns").index(type.unit)
        return _each(array.view(pa.int64()), lambda n: f"{'-' * (n < 0)}PT{Decimal(abs(n)).scaleb(-digits):f}S")
    return _each(array, lambda value: _bytes(value) if isinstance(value, bytes) else value)


def _each(array: pa.Array, convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


def _bytes(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}
