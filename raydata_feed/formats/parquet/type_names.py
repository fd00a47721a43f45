"""Arrow types as plain Python values, so that an error can give the exact `types=` to pass."""

from __future__ import annotations

import re
from contextlib import suppress

import pyarrow as pa

from raydata_feed.columns.buffers import is_list
from raydata_feed.columns.casts import normal_type
from raydata_feed.formats.declarations import declared_type

_NAMES = {
    "large_string": "str",
    "large_binary": "binary",
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
}


def spell_type(type: pa.DataType) -> object:
    """A name; a dict for a struct; `[item]` for a list, `[item, size]` for a tensor and `[key, item]` for a map."""
    if pa.types.is_struct(type):
        return {field.name: spell_type(field.type) for field in type}
    if pa.types.is_map(type):
        return [spell_type(type.key_type), spell_type(type.item_type)]
    if pa.types.is_fixed_size_list(type):
        return [spell_type(type.value_type), type.list_size]
    return [spell_type(type.value_type)] if is_list(type) else _NAMES.get(str(type), str(type))


def parse_type(column: str, given: object) -> pa.DataType:
    """The normal type for what `spell_type` gives, or for a Python, numpy, pandas or pyarrow type."""
    match given:
        case dict():
            return pa.struct({name: parse_type(column, each) for name, each in given.items()})
        case [item]:
            return pa.large_list(parse_type(column, item))
        case [item, int(size)]:
            return pa.list_(parse_type(column, item), size)
        case [key, item]:
            return pa.map_(parse_type(column, key), parse_type(column, item))
    type = declared_type(given)
    if type is None and isinstance(given, str):
        type = _by_arrow_name(given)
    if type is None:
        raise ValueError(
            f"types gives {given!r} for {column!r}, which is no type; write 'int64', ['str'], {{'x': 'bool'}} or a "
            "pyarrow type"
        )
    return type


def _by_arrow_name(name: str) -> pa.DataType | None:
    with suppress(ValueError):
        if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
            return pa.timestamp(match[1], match[2])
        if match := re.fullmatch(r"(decimal(?:32|64|128|256))\((\d+), (-?\d+)\)", name):
            return getattr(pa, match[1])(int(match[2]), int(match[3]))
        if match := re.fullmatch(r"fixed_size_binary\[(\d+)\]", name):
            return pa.binary(int(match[1]))
        return normal_type(pa.type_for_alias(name))
    return None
