"""What a column of JSON Lines holds: declared by the user, or inferred from the sample."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from raydata_feed.columns.buffers import is_list
from raydata_feed.formats.declarations import declared_type

COLUMN_DEPTH = 48  # Arrow cannot send a column nested 64 deep between processes


class Kind(IntEnum):
    """As in native/lines/lines_json.c."""

    NOTHING = 0
    FLAG = 1
    INTEGER = 2
    REAL = 3
    STRING = 4
    DIGITS = 5  # integers too long for 64 bits, as text
    ANYTHING = 6  # a string's text, or any other value's JSON
    LIST = 7
    OBJECT = 8


class Shape(NamedTuple):
    """The values allowed at one place in a line. A list's one child has the name ''."""

    kind: Kind
    type: pa.DataType
    children: Mapping[str, Shape] = {}
    declared: bool = False


def object_shape(fields: Mapping[str, Shape], declared: bool) -> Shape:
    """A declared object passes over other keys; to an inferred one they are a fault."""
    return Shape(Kind.OBJECT, pa.struct([(name, field.type) for name, field in fields.items()]), fields, declared)


def declare(name: str, given: Any) -> Shape:
    """The shape for an entry of `types`."""
    try:
        if (type := declared_type(given)) is None:
            raise TypeError
        return _declared(type, 0)
    except TypeError:
        raise ValueError(
            f"types[{name!r}] is {given!r}; it must be 'str', 'bool', an integer dtype, 'float32', 'float64', or a "
            f"pyarrow list or struct of these at most {COLUMN_DEPTH} deep, such as pa.list_(pa.int32())"
        ) from None


def _declared(type: pa.DataType, depth: int) -> Shape:
    if depth < COLUMN_DEPTH and is_list(type):
        return Shape(Kind.LIST, type, {"": _declared(type.value_type, depth + 1)}, True)
    if depth < COLUMN_DEPTH and types.is_struct(type):
        return object_shape({field.name: _declared(field.type, depth + 1) for field in type}, True)
    for kind, test in (
        (Kind.FLAG, types.is_boolean),
        (Kind.INTEGER, types.is_integer),
        (Kind.REAL, types.is_float32),
        (Kind.REAL, types.is_float64),
        (Kind.ANYTHING, types.is_large_string),
    ):
        if test(type):
            return Shape(kind, type, declared=True)
    raise TypeError


def by_key(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values, with keys in the order in which they first appear."""
    values = defaultdict(list)
    for item in objects:
        for key, value in item.items():
            values[key].append(value)
    return dict(values)


def infer(values: list[Any], depth: int = 0) -> Shape:
    """The shape of most of these Python values. Any others are faults when their lines are read."""
    counts = Counter(map(type, values))
    counts.pop(type(None), None)
    if float in counts:
        counts[float] += counts.pop(int, 0)
    usual = max(counts, key=counts.__getitem__, default=None)
    if usual is None or (usual in (list, dict) and depth >= COLUMN_DEPTH):
        return Shape(Kind.NOTHING, pa.null())
    if usual in _SCALARS:
        return _SCALARS[usual]
    if counts[usual] < len(values):
        values = [value for value in values if type(value) is usual]
    if usual is list:
        item = infer(list(chain.from_iterable(values)), depth + 1)
        return Shape(Kind.LIST, pa.large_list(item.type), {"": item})
    if usual is dict:
        return object_shape({key: infer(found, depth + 1) for key, found in by_key(values).items()}, False)
    low, high = min(values), max(values)
    if low >= -(1 << 63) and high < 1 << 63:
        return Shape(Kind.INTEGER, pa.int64())
    return Shape(Kind.INTEGER, pa.uint64()) if low >= 0 and high < 1 << 64 else Shape(Kind.DIGITS, pa.large_string())


_SCALARS = {
    bool: Shape(Kind.FLAG, pa.bool_()),
    float: Shape(Kind.REAL, pa.float64()),
    str: Shape(Kind.STRING, pa.large_string()),
}
