"""One schema for all of a dataset's rows.

In a normal schema, variable-size types are the large ones, a tensor is nested fixed-size lists, a ragged value is a
large list, and there are no encodings, metadata or extensions but JSON. The null type stands for a type that is not yet
known.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa

from raydata_feed.columns.buffers import is_json, is_list
from raydata_feed.columns.casts import Misfit, ShapeMisfit, cast, common_type, normal_type, settled
from raydata_feed.columns.origin import OFFSET, SHARD, Rows, has_origin, visible


class SchemaError(ValueError):
    """Rows whose columns or types differ from those of the other rows."""


def conform(rows: Rows, schema: pa.Schema) -> Rows:
    """The same values with the column order and types of a normal `schema`, and the origin if they had one.

    Where `schema` has the null type, the rows keep their own. Raises SchemaError if any value would change.
    """
    if rows.schema.equals(schema) or visible(rows).schema.equals(schema):
        return rows
    fields = [field for field in schema if field.name not in (SHARD, OFFSET)]
    names = [field.name for field in fields]
    _check_names(visible(rows).schema.names, names)
    columns = []
    for field in fields:
        column = rows.column(field.name)
        try:
            same = column.type == field.type
            columns.append(column if same else cast(column, settled(field.type, normal_type(column.type))))
        except Misfit as misfit:
            raise _mismatch(field.name, column.type, field.type, misfit) from None
    hidden = [SHARD, OFFSET] if has_origin(rows) else []
    return pa.RecordBatch.from_arrays(columns + [rows.column(name) for name in hidden], names=names + hidden)


def unify(schemas: Iterable[pa.Schema], any_shape: bool = False) -> pa.Schema:
    """The schema to conform rows of all these normal schemas to, with the first one's column order.

    The null type gives way to any other, a narrow number to a wide one, and a tensor to a ragged type. Tensors of
    two shapes are an error, or with `any_shape`, ragged.
    """
    result = None
    for schema in schemas:
        if result is None:
            result = schema
        elif not schema.equals(result):
            _check_names(schema.names, result.names)
            fields = []
            for field in result:
                found = schema.field(field.name).type
                try:
                    fields.append((field.name, common_type(field.type, found, any_shape=any_shape)))
                except Misfit as misfit:
                    raise _mismatch(field.name, found, field.type, misfit) from None
            result = pa.schema(fields)
    return pa.schema([]) if result is None else result


def is_text(type: pa.DataType) -> bool:
    """Text, or ragged lists of it. Python sees the same values if they are stored as JSON."""
    return is_text(type.value_type) if pa.types.is_large_list(type) else bool(pa.types.is_large_string(type))


def with_json_of(schema: pa.Schema, found: pa.Schema) -> pa.Schema:
    """`schema`, with JSON for each text column that `found` has as JSON.

    Text that a function takes out of JSON may be followed by any other value. The calls that give one give JSON.
    """
    for index, field in enumerate(schema):
        place = found.get_field_index(field.name) if is_text(field.type) else -1
        if place >= 0 and is_json(found.field(place).type):
            schema = schema.set(index, found.field(place))
    return schema


def same_sizes(one: pa.Schema, other: pa.Schema) -> bool:
    """Whether the same values take the same room under both schemas."""
    return one.names == other.names and all(
        first == second
        or (pa.types.is_primitive(first) and pa.types.is_primitive(second) and first.bit_width == second.bit_width)
        for first, second in zip(one.types, other.types, strict=True)
    )


def _check_names(found: Sequence[str], expected: Sequence[str]) -> None:
    if sorted(found) != sorted(expected):
        faults = [f"column {name!r} is missing" for name in expected if name not in found]
        faults += [f"column {name!r} is new" for name in found if name not in expected]
        raise SchemaError(
            f"{', '.join(faults) or 'a column is repeated'}: these rows have {list(found)}, but others have "
            f"{list(expected)}. Give every row the same columns, with None for a missing value"
        )


def _text_or_json(type: pa.DataType) -> bool:
    return _text_or_json(type.value_type) if is_list(type) else is_json(type) or pa.types.is_large_string(type)


def _mismatch(name: str, found: pa.DataType, expected: pa.DataType, misfit: Misfit) -> SchemaError:
    fix = "Give it one type that holds every value, such as np.float64(value) or array.astype(...), in every row"
    if isinstance(misfit, ShapeMisfit):
        fix = "If its shape varies, return a list (array.tolist()) for every row to make it ragged"
    elif _text_or_json(found) or _text_or_json(expected):
        fix = (
            "Make every value text, or return each in a dict, such as {'value': value}, "
            "which may hold text in one row and a list in the next"
        )
    return SchemaError(
        f"column {name!r} is {found} here, but {expected} in other rows ({misfit}). "
        f"A column has one type in every batch. {fix}"
    )
