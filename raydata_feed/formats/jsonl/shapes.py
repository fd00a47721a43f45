"""What a column of JSON Lines holds: declared by the user, or inferred from values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from raydata_feed.columns.buffers import JSON, is_json, is_list, number_dtype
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
    JSON = 7  # any value, as it is written
    LIST = 8
    OBJECT = 9


class Shape(NamedTuple):
    """The values allowed at one place in a line. A list's one child has the name ''."""

    kind: Kind
    type: pa.DataType
    children: Mapping[str, Shape] = {}
    declared: bool = False


NO_SHAPE = Shape(Kind.NOTHING, pa.null())
JSON_SHAPE = Shape(Kind.JSON, JSON)
SCALARS: dict[type, Shape] = {
    bool: Shape(Kind.FLAG, pa.bool_()),
    float: Shape(Kind.REAL, pa.float64()),
    str: Shape(Kind.STRING, pa.large_string()),
}


def list_shape(item: Shape) -> Shape:
    return Shape(Kind.LIST, pa.large_list(item.type), {"": item})


def object_shape(fields: Mapping[str, Shape], declared: bool) -> Shape:
    """A declared object passes over other keys; to an inferred one they are a fault."""
    return Shape(Kind.OBJECT, pa.struct([(name, field.type) for name, field in fields.items()]), fields, declared)


def declare(name: str, given: Any) -> Shape:
    """The shape for an entry of `types`."""
    try:
        return _declared(_type_of(given), 0)
    except TypeError:
        raise ValueError(
            f"types[{name!r}] is {given!r}; it must be 'str', 'json', 'bool', an integer dtype, 'float32', 'float64', "
            f"or a pyarrow list or struct of these at most {COLUMN_DEPTH} deep, such as pa.list_(pa.int32())"
        ) from None


def _type_of(given: Any) -> pa.DataType:
    if isinstance(given, str) and given.endswith("[]"):
        return pa.large_list(_type_of(given[:-2]))
    if (type := JSON if isinstance(given, str) and given == "json" else declared_type(given)) is None:
        raise TypeError
    return type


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
        (Kind.JSON, is_json),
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


def infer(values: list[Any], whole: bool = True) -> Shape:
    """The shape of a column that holds all these Python values. Unless they are the `whole` of it, more may follow."""
    if not all(value is None or type(value) in (int, float) for value in values):
        values = [value for value in values if value == value]  # NaN stands for a missing value
    shape = _common(values, 0)
    leaf = shape
    while leaf.kind == Kind.LIST:
        leaf = leaf.children[""]
    return JSON_SHAPE if leaf.kind == Kind.NOTHING and not whole else shape


def _common(values: list[Any], depth: int) -> Shape:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return NO_SHAPE
    if kinds == {int}:
        shape = integer_shape([value for value in values if value is not None])
        return JSON_SHAPE if depth and shape.kind == Kind.DIGITS else shape
    if kinds == {int, float} and all(abs(value) <= 1 << 53 for value in values if type(value) is int):
        return SCALARS[float]
    if kinds == {list} and depth < COLUMN_DEPTH:
        item = _common(list(chain.from_iterable(filter(None, values))), depth + 1)
        return item if item.kind == Kind.JSON else list_shape(item)
    return SCALARS.get(kinds.pop(), JSON_SHAPE) if len(kinds) == 1 else JSON_SHAPE


def integer_shape(values: list[int]) -> Shape:
    low, high = min(values), max(values)
    if low >= -(1 << 63) and high < 1 << 63:
        return Shape(Kind.INTEGER, pa.int64())
    return Shape(Kind.INTEGER, pa.uint64()) if low >= 0 and high < 1 << 64 else Shape(Kind.DIGITS, pa.large_string())


def type_name(shape: Shape) -> str:
    """What to pass in `types` for a column of this inferred shape."""
    if shape.kind == Kind.LIST and (item := type_name(shape.children[""])) != "json":
        return item + "[]"
    if shape.kind in (Kind.FLAG, Kind.INTEGER, Kind.REAL):
        return str(number_dtype(shape.type))
    return "str" if shape.kind in (Kind.STRING, Kind.DIGITS) else "json"
