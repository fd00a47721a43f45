"""Nested JSON as structs with the keys of the sample, for runs whose rules lack `json_as_text`.

The size of rows decides where a window is cut into parts, and a skipped line moves the rows after it. So a checkpoint
of version 1 points into an order that only these shapes give. The values that go out are not changed by them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns import buffers, json_values
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.jsonl.parser import JsonParser, Problem
from raydata_feed.formats.jsonl.shapes import (
    COLUMN_DEPTH,
    NO_SHAPE,
    SCALARS,
    Kind,
    Shape,
    by_key,
    integer_shape,
    list_shape,
    object_shape,
)
from raydata_feed.ordering import RULES_OF_VERSION_1


class Structs:
    """`sampled` has the shapes of `struct_shape` for a source's columns, and `read` those in which they are read."""

    def __init__(self, sampled: Mapping[str, Shape], read: Mapping[str, Shape]):
        self._sampled = sampled
        self._late = {name for name in read if sampled.get(name, NO_SHAPE).kind == Kind.NOTHING}

    def of(self, rows: Rows) -> Rows:
        """Rows with the sizes that these would have as structs."""
        for index, field in enumerate(rows.schema):
            column = rows.column(index)
            if field.name in self._late and column.null_count == len(column):
                rows = rows.set_column(index, field.name, pa.nulls(len(column)))
            elif buffers.is_json(field.type):
                first = column[: RULES_OF_VERSION_1.stage_sample]
                shape = self._sampled.get(field.name) or struct_shape(json_values.decode(first))
                rows = rows.set_column(index, field.name, _parsed(column, shape))
        return rows


def _parsed(column: pa.Array, shape: Shape) -> pa.Array:
    """A value that does not fit is missing."""
    lines = buffers.binary([f'{{"":{text or "null"}}}'.encode() for text in column.storage.to_pylist()])
    edges, data = buffers.offsets_of(lines), np.frombuffer(lines.buffers()[2], np.uint8)
    parsed = JsonParser(object_shape({"": shape}, False)).parse(data, edges[:-1], edges[1:])
    if not parsed.rows.num_rows:
        return pa.nulls(len(column), shape.type)
    return buffers.spread(parsed.rows.column(0), parsed.problems == Problem.FINE)


def struct_shape(values: list[Any], depth: int = 0) -> Shape:
    """The shape of most of these Python values."""
    counts = Counter(map(type, values))
    counts.pop(type(None), None)
    if float in counts:
        counts[float] += counts.pop(int, 0)
    usual = max(counts, key=counts.__getitem__, default=None)
    if usual is None or (usual in (list, dict) and depth >= COLUMN_DEPTH):
        return NO_SHAPE
    if usual in SCALARS:
        return SCALARS[usual]
    values = [value for value in values if type(value) is usual]
    if usual is list:
        return list_shape(struct_shape(list(chain.from_iterable(values)), depth + 1))
    if usual is dict:
        fields = {key: found for key, found in by_key(values).items() if key.encode(errors="replace").decode() == key}
        return object_shape({key: struct_shape(found, depth + 1) for key, found in fields.items()}, False)
    return integer_shape(values)
