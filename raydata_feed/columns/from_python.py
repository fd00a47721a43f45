"""Rows from what a user gives: columns, row dicts or an Arrow table. The result shares no memory with them.

`like` is the schema that the result must have, as for `conform`. Without it, types are inferred: arrays of one shape in
every row give a tensor, and differing shapes or Python lists a ragged column. `hints` is the schema of the rows that
these were made from; a column of the same name keeps its type where the values leave that open.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns import json_values
from raydata_feed.columns.buffers import JSON, empty, is_json
from raydata_feed.columns.casts import cast, normal_type, settled
from raydata_feed.columns.collecting import RowCollector
from raydata_feed.columns.infer import UNKNOWN, JoinedArrays, from_joined, from_ndarray, from_values, is_array_like
from raydata_feed.columns.origin import OFFSET, SHARD, Rows
from raydata_feed.columns.types import SchemaError, conform, is_text

_SCALARS = (int, float, str, bytes, np.generic)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def from_columns(mapping: Mapping[str, Any], like: pa.Schema | None = None, *, hints: pa.Schema | None = None) -> Rows:
    """Each value is a column: a numpy or Arrow array, a list, or anything that numpy can read, such as a tensor."""
    columns = {name: _column(name, values, _hint(name, like, hints)) for name, values in mapping.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise ValueError(
                f"column {name!r} has {length} rows, but column {first!r} has {lengths[first]}. "
                "Give every column one value a row"
            )
    if like is not None and not any(lengths.values()):
        return empty(like)
    rows = pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))
    return rows if like is None else conform(rows, like)


def from_rows(
    rows: Sequence[Mapping[str, Any]], like: pa.Schema | None = None, *, hints: pa.Schema | None = None
) -> Rows:
    """Each dict is a row. All have the same keys, in any order."""
    collector = RowCollector(len(rows))
    for row in rows:
        collector.add(row)
    return from_columns(collector.columns(), like, hints=hints)


def from_table(table: pa.Table | pa.RecordBatch, like: pa.Schema | None = None) -> Rows:
    """One batch with all the rows of `table`."""
    names = table.schema.names
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"column {name!r} appears {names.count(name)} times. Give each column its own name")
    return from_columns(dict(zip(names, table.columns, strict=True)), like)


def from_result(made: Mapping[str, Any], like: pa.Schema | None, given: Rows, hints: pa.Schema) -> Rows:
    """As `from_columns`, for a function's result. If it was given JSON, text that does not stay text becomes JSON."""
    try:
        return from_columns(made, like, hints=hints)
    except SchemaError:
        if like is None or not any(map(is_json, given.schema.types)):
            raise
    fields = [field.with_type(JSON) if _outgrows(field, made.get(field.name)) else field for field in like]
    return from_columns(made, pa.schema(fields), hints=hints)


def _outgrows(field: pa.Field, values: Any) -> bool:
    """Whether it is text, and only JSON can hold the values."""
    if not (is_text(field.type) and _are_objects(values)) or json_values.encode(values) is None:
        return False
    try:
        from_columns({field.name: values}, pa.schema([field]))
    except SchemaError:
        return True
    return False


def hints_from(given: Rows, made: Mapping[str, Any], like: pa.Schema | None) -> pa.Schema:
    """The schema of the rows that a function was given, with no type for JSON that it has made into something else.

    JSON that it has only given another name is JSON under that name too.
    """
    hints = given.schema
    columns = [(index, field) for index, field in enumerate(hints) if like is None and is_json(field.type)]
    for index, field in columns:
        if not _still_json(given.column(index), made.get(field.name)):
            hints = hints.set(index, field.with_type(UNKNOWN))
    for index, field in columns:
        for name in _copies(given.column(index), made):
            place, copy = hints.get_field_index(name), field.with_name(name)
            hints = hints.append(copy) if place < 0 else hints.set(place, copy)
    return hints


def _copies(column: pa.Array, made: Mapping[str, Any]) -> list[str]:
    """The columns that hold just the values of this JSON column."""
    values = json_values.decode(column)
    return [
        name
        for name, after in made.items()
        if isinstance(name, str) and column.null_count < len(column) and _same_values(values, after)
    ]


def _are_objects(column: Any) -> bool:
    return isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1)


def _same_values(values: list[Any], after: Any) -> bool:
    if not _are_objects(after):
        return False
    return list(map(type, values)) == list(map(type, after)) and repr(values) == repr(list(after))


def _still_json(before: pa.Array, after: Any) -> bool:
    """Values of the kinds that it had may be followed by any other. Changed lists, such as tokens, are judged anew."""
    if not isinstance(after, list | np.ndarray) or not np.iterable(after):
        return False
    old, new = json_values.decode(before), list(after)
    kinds = set(map(type, new))
    if not kinds <= {type(None), *map(type, old)}:
        return False
    return list not in kinds or repr(old) == repr(new)


def snapshot(value: Any) -> Any:
    """A row's value as it is now, safe from code that fills the same array, tensor, list or dict for the next row."""
    if (kind := type(value)) in _PLAIN:
        return value
    if kind is dict:
        return {name: each if type(each) in _PLAIN else snapshot(each) for name, each in value.items()}
    if kind is list:
        return value.copy() if _is_flat(value) else list(map(snapshot, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(snapshot, value))
    if isinstance(value, Mapping):
        return {name: snapshot(each) for name, each in value.items()}
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return np.asarray(value).copy() if is_array_like(value) else value


def _is_flat(items: list[Any]) -> bool:
    """Lists of numbers are long, so there the ends speak for the rest."""
    if items and type(items[0]) is type(items[-1]) and isinstance(items[0], int | float | np.number):
        return True
    return _PLAIN.issuperset(map(type, items))


def _hint(name: object, like: pa.Schema | None, hints: pa.Schema | None) -> pa.DataType:
    if not isinstance(name, str):
        raise TypeError(f"a column is named {name!r}, but names must be str. Rename it")
    if name in (SHARD, OFFSET):
        raise ValueError(f"the column name {name!r} is reserved for the origin of rows. Rename it")
    wanted, earlier = (
        UNKNOWN if schema is None or schema.get_field_index(name) < 0 else schema.field(name).type
        for schema in (like, hints)
    )
    return settled(wanted, earlier)


def _column(name: str, values: Any, hint: pa.DataType) -> pa.Array:
    try:
        return _convert(values, hint)
    except TypeError as error:
        raise TypeError(f"column {name!r}: {error}") from None
    except (ValueError, RuntimeError, OverflowError) as error:
        raise SchemaError(f"column {name!r} cannot be stored under one type: {error}") from None


def _convert(values: Any, hint: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        normal = normal_type(values.type)
        chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        # Concatenation copies, even one chunk, and an Arrow array may be a view of the user's numpy array.
        array = pa.concat_arrays([cast(chunk, normal) for chunk in chunks] or [pa.nulls(0, normal)])
        return cast(array, hint) if pa.types.is_null(normal) else array
    if isinstance(values, JoinedArrays):
        return from_joined(values, hint)
    if isinstance(values, list | tuple | range):
        return from_values(values, hint if len(values) else UNKNOWN)
    if is_array_like(values) and (values := np.asanyarray(values)).ndim:
        # np.array([]) is float64 whatever it stands for.
        if values.shape == (0,) and values.dtype == np.float64 and hint != pa.float64():
            return pa.nulls(0)
        return from_ndarray(values, hint)
    found = "single value" if isinstance(values, np.ndarray) else type(values).__name__
    raise TypeError(f"it is a {found}, but a column has one value a row. Give an array or a list")
