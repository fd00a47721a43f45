"""Arrow rows to serialized Examples and SequenceExamples. A column's type decides how it is stored."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from raydata_feed.columns import buffers
from raydata_feed.columns.buffers import (
    is_bytes,
    is_json,
    is_list,
    number_dtype,
    present_items,
    running_total,
    validity,
)
from raydata_feed.columns.casts import Misfit, typed
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import Option
from raydata_feed.formats.tfrecord.example_encoding import checked_kind, message_class


def encode_rows(rows: Rows, sequence_columns: Collection[str] = ()) -> list[bytes]:
    """One message a row. Raises TypeError or ValueError, with the column's name, for what a message cannot hold.

    The feature lists are `sequence_columns`, and the columns of lists of lists other than tensors.
    """
    context: dict[str, list[bytes]] = {}
    lists: dict[str, list[bytes]] = {}
    for column, whole in zip(rows.schema.names, rows.columns, strict=True):
        for name, array in _fields(column, whole):
            if name in context or name in lists:
                raise ValueError(f"two columns or struct fields would be the feature {name!r}; rename one")
            if types.is_null(array.type):
                continue
            if column in sequence_columns or _is_sequence(array.type):
                lists[name] = _feature_lists(name, array)
            else:
                context[name] = _features(name, array)
    # A repeated field's entries, serialized one by one and joined, are the field's bytes.
    blank = [b""] * rows.num_rows
    parts = [
        map(b"".join, zip(blank, *(part[name] for name in sorted(part)), strict=True)) for part in (context, lists)
    ]
    message = message_class("SerializedParts")
    return [
        message(context=features, feature_lists=feature_lists or None).SerializeToString()
        for features, feature_lists in zip(*parts, strict=True)
    ]


def _fields(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The column with its structs and maps taken apart, at any depth."""
    type = array.type
    if is_json(type):
        try:
            array = typed(array)
        except Misfit as misfit:
            raise TypeError(f"column {name!r} cannot be a feature: {misfit}; make it text with json.dumps") from None
        yield from _fields(name, array)
    elif types.is_struct(type):
        for field, values in zip(type, array.flatten(), strict=True):
            yield from _fields(f"{name}/{field.name}", values)
    elif types.is_map(type) or (is_list(type) and _has_fields(type)):
        lengths, items = present_items(array)
        for inner, values in _fields(name, items):
            yield inner, buffers.ragged(lengths, values, validity(array))
    else:
        yield name, array


def _has_fields(type: pa.DataType) -> bool:
    if is_list(type):
        return _has_fields(type.value_type)
    return bool(types.is_struct(type) or types.is_map(type) or is_json(type))


def _is_ragged(type: pa.DataType) -> bool:
    return is_list(type) and (types.is_large_list(type) or _is_ragged(type.value_type))


def _is_sequence(type: pa.DataType) -> bool:
    return _is_ragged(type) and is_list(type.value_type)


def _features(name: str, array: pa.Array) -> list[bytes]:
    """For each row, a Features message with this one feature, or nothing if the value is missing."""
    kind, cells = _cells(name, array, "fill it, or name the column in " + Option("sequence_columns"))
    if kind is None:
        return [b""] * len(array)
    # One message is filled again for each row: building one costs several times as much.
    message = message_class("Features")()
    stored = getattr(message.entries.add(key=name.encode()).value, kind)
    stored.SetInParent()
    values, serialize, single = stored.value, message.SerializeToString, not is_list(array.type)
    place: int | slice = 0 if single else slice(None)
    if single:
        values.append(b"" if kind == "bytes_list" else 0)
    encoded = []
    for cell in cells:
        if cell is None:
            encoded.append(b"")
        else:
            values[place] = cell
            encoded.append(serialize())
    return encoded


def _feature_lists(name: str, array: pa.Array) -> list[bytes]:
    """As `_features`, for a FeatureLists message."""
    if not is_list(array.type):
        raise TypeError(f"column {name!r} is {array.type}, but a feature list is a list; take it off sequence_columns")
    lengths, elements = present_items(array)
    kind, cells = _cells(name, elements, "fill it")
    single, valid = not is_list(elements.type), validity(array)
    encoded = []
    for row, (start, stop) in enumerate(pairwise(running_total(lengths).tolist())):
        message = message_class("FeatureLists")()
        if valid is None or valid[row]:
            stored = message.entries.add(key=name.encode()).value
            stored.SetInParent()
            for cell in cells[start:stop]:
                feature = stored.features.add()
                if kind and cell is not None:
                    getattr(feature, kind).SetInParent()
                    getattr(feature, kind).value.extend([cell] if single else cell)
        encoded.append(message.SerializeToString())
    return encoded


def _cells(name: str, array: pa.Array, fix: str) -> tuple[str | None, list[Any]]:
    """The Feature field for these values, and each as one value, a flat list, or None."""
    if not is_list(array.type):
        return _scalars(name, array)
    if _is_ragged(array.type.value_type):
        raise TypeError(
            f"column {name!r} has more ragged dimensions than the two that a feature list holds; "
            "make the inner ones an array of fixed shape, or write Parquet"
        )
    lengths, items = present_items(array)
    while is_list(items.type) and not items.null_count:
        lengths, items = lengths * items.type.list_size, present_items(items)[1]
    if items.null_count:
        raise ValueError(f"column {name!r} has a missing value inside a list, which a feature cannot hold; " + fix)
    kind, flat = _scalars(name, items)
    cells = [flat[start:stop] for start, stop in pairwise(running_total(lengths).tolist())]
    return kind, _with_missing(cells, array)


def _scalars(name: str, array: pa.Array) -> tuple[str | None, list[Any]]:
    type = array.type
    if types.is_null(type):
        return None, [None] * len(array)
    if (dtype := number_dtype(type)) is not None:
        values, valid = buffers.values_of(array, dtype), validity(array)
        values = values if valid is None else np.where(valid, values, dtype.type(0))
        kind = checked_kind(name, values)
        return kind, _with_missing((values.view(np.uint8) if dtype.kind == "b" else values).tolist(), array)
    if types.is_timestamp(type) or types.is_date(type) or types.is_time(type) or types.is_decimal(type):
        # In UTC, since a zone's offset may have seconds that the text would leave out.
        zoned = types.is_timestamp(type) and type.tz
        array = (array.cast(pa.timestamp(type.unit, "UTC")) if zoned else array).cast(pa.large_string())
    elif not (is_bytes(type) or types.is_fixed_size_binary(type)):
        fix = f'store its count of {type.unit} by casting it to "int64"' if types.is_duration(type) else "convert it"
        raise TypeError(f"column {name!r} is {type}, which an Example cannot hold; {fix}, or write Parquet")
    return "bytes_list", array.cast(pa.large_binary()).to_pylist()


def _with_missing(cells: list[Any], array: pa.Array) -> list[Any]:
    if (valid := validity(array)) is not None:
        for index in np.flatnonzero(~valid).tolist():
            cells[index] = None
    return cells
