"""Serialized tf.train.Example and SequenceExample messages to Arrow, on the compiled path."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.errors import Option
from raydata_feed.formats.tfrecord.example_encoding import encode_feature, message_class
from raydata_feed.formats.tfrecord.features import Feature, FixedLen, VarLen

LIST_SUFFIX = "_list"
_NOT_AN_EXAMPLE = "the record is not a tf.train.Example or SequenceExample"
_READ_RAW = "; pass " + Option("raw", True) + " to read the records as bytes"
MALFORMED_MESSAGE = f"{_NOT_AN_EXAMPLE} (as one, it is a malformed protobuf message)" + _READ_RAW
FOREIGN_MESSAGE = f"{_NOT_AN_EXAMPLE} (it looks like another kind of protobuf message)" + _READ_RAW

_TYPES = {
    "int64": pa.int64(),
    "float32": pa.float32(),
    "number": pa.float32(),
    "bytes": pa.large_binary(),
    "str": pa.large_string(),
}
_KINDS = {"bytes": 1, "str": 1, "float32": 2, "int64": 3, "number": 4}
_DTYPES = {1: "bytes", 2: "float32", 3: "int64"}
_KEYS_SHOWN = 8


class _Problem(enum.IntEnum):
    """As in native/example/example.h."""

    MALFORMED = 1
    FOREIGN = 2
    UNEXPECTED = 3
    MISSING = 4
    WRONG_KIND = 5
    WRONG_SIZE = 6
    NOT_UTF8 = 7


class RecordError(Exception):
    """The record at `index` among those given cannot be parsed."""

    def __init__(self, index: int, cause: str):
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"record {self.index}: {self.cause}"


class _Column(NamedTuple):
    key: str
    feature: Feature
    listed: bool
    type: pa.DataType
    nullable: bool
    width: int  # bytes a row for a direct column, which is one number a row; else 0


class ExampleParser:
    """Parses records into one column a feature: `features` in their order, then `sequence_features` in theirs.

    A feature list whose name is also in `features` gives the column `<name>_list`. `exhaustive` is for inferred
    features: a record with any other key is then an error, and errors leave the fix to the caller. A parser can be
    pickled, and used by many threads at once.
    """

    def __init__(
        self,
        features: Mapping[str, Feature] | None,
        sequence_features: Mapping[str, Feature] | None = None,
        *,
        exhaustive: bool = False,
    ):
        self.features = _checked("features", features)
        self.sequence_features = _checked("sequence_features", sequence_features)
        self.exhaustive = self._refuses_others = exhaustive
        self._columns = [_column(key, feature, False) for key, feature in self.features.items()]
        self._columns += [_column(key, feature, True) for key, feature in self.sequence_features.items()]
        self._plan = tuple(map(_plan, self._columns))
        names = list(self.features)
        for key in self.sequence_features:
            name = key
            while name in names or (name != key and name in self.sequence_features):
                name += LIST_SUFFIX
            names.append(name)
        self.schema = pa.schema([(name, column.type) for name, column in zip(names, self._columns, strict=True)])

    def narrowed(self, schema: pa.Schema) -> ExampleParser:
        """A parser of just these columns, which passes over any other key."""
        parser = copy.copy(self)
        parser._columns = [self._columns[self.schema.get_field_index(name)] for name in schema.names]
        parser._plan, parser.schema, parser._refuses_others = tuple(map(_plan, parser._columns)), schema, False
        return parser

    def parse(
        self, data: Any, starts: NDArray[np.int64], stops: NDArray[np.int64], *, skip: bool = False
    ) -> tuple[pa.RecordBatch, list[RecordError]]:
        """Parses the records `data[starts[i]:stops[i]]` of any contiguous buffer. The rows never refer to `data`.

        The first bad record raises RecordError. With `skip`, bad records are left out and listed in order.
        """
        starts, stops = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(stops, np.int64)
        count, buffers, places, faults = _native.parse_examples(
            self._plan, data, starts, stops, self._refuses_others, skip, pa.allocate_buffer
        )
        errors = [
            RecordError(index, self._cause(memoryview(data).cast("B")[starts[index] : stops[index]], *fault))
            for index, *fault in faults
        ]
        if errors and not skip:
            raise errors[0]
        return self._assemble(count, iter(buffers), iter(places)), errors

    def misfits(self, data: Any, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[int]:
        """The index of one record for each way in which Examples among these differ from the features."""
        starts, stops = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(stops, np.int64)
        *_, faults = _native.parse_examples(self._plan, data, starts, stops, self.exhaustive, True, pa.allocate_buffer)
        ways = {
            (problem, key, listed, found if problem == _Problem.WRONG_KIND else 0): index
            for index, problem, key, listed, found, _ in faults
            if problem not in (_Problem.MALFORMED, _Problem.FOREIGN)
        }
        return sorted(ways.values())

    def _assemble(self, count: int, buffers: Iterator[pa.Buffer], places: Iterator[int]) -> pa.RecordBatch:
        wrap, cut = pa.Array.from_buffers, next(buffers).slice
        if not self._columns:
            return pa.RecordBatch.from_struct_array(wrap(pa.struct([]), count, [None], children=[]))
        arrays = [
            wrap(type, count, [next(buffers) if nullable else None, cut(next(places), count * width)])
            if width
            else None
            for _, _, _, type, nullable, width in self._columns
        ]
        for index, column in enumerate(self._columns):
            if not column.width:
                arrays[index] = _array(column.type, count, column.nullable, buffers)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _cause(self, record: memoryview, *fault: Any) -> str:
        problem, key, listed, found, element = fault
        if problem in (_Problem.MALFORMED, _Problem.FOREIGN):
            return MALFORMED_MESSAGE if problem == _Problem.MALFORMED else FOREIGN_MESSAGE
        name = key.decode()
        subject = f"feature list {name!r}" if listed else f"feature {name!r}"
        if problem == _Problem.UNEXPECTED:
            return f"{subject} is not among the features that were inferred from other records"
        feature = (self.sequence_features if listed else self.features)[name]
        if element >= 0:
            subject = f"element {element} of {subject}"
        if problem == _Problem.MISSING:
            finding = "is missing" + (_keys_found(record, key, listed) if element < 0 else "")
            nullable = " or nullable=True" if isinstance(feature, FixedLen) and not feature.shape else ""
            fix = f"give it a default={nullable}, or use {VarLen(feature.dtype)}"
        elif problem == _Problem.WRONG_KIND:
            finding, fix = f"has type {_DTYPES[found]}", f'use the dtype "{_DTYPES[found]}" if all records have it'
        elif problem == _Problem.WRONG_SIZE:
            finding = f"has {found} value{'' if found == 1 else 's'}"
            fix = f"use {VarLen(feature.dtype)} if the number varies, or a shape that fits"
        else:
            finding, fix = "is not valid UTF-8", 'use the dtype "bytes"'
        if self.exhaustive:
            return f"{subject} " + finding + f", but was inferred from other records as {feature}"
        return f"{subject} " + finding + f", but is declared as {feature}; {fix}"


def _checked(argument: str, features: Mapping[str, Feature] | None) -> dict[str, Feature]:
    if features is None:
        return {}
    if not isinstance(features, Mapping):
        raise TypeError(f'{argument} is {features!r}, but must be a dict such as {{"label": FixedLen("int64")}}')
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, FixedLen | VarLen):
            raise TypeError(f"{argument} has {name!r}: {feature!r}, but must map each name to a FixedLen or a VarLen")
    return dict(features)


def _column(key: str, feature: Feature, listed: bool) -> _Column:
    type = _TYPES[feature.dtype]
    if isinstance(feature, VarLen):
        type = pa.large_list(type)
    else:
        for size in reversed(feature.shape):
            type = pa.list_(type, size)
    if listed:
        type = pa.large_list(type)
    width = type.byte_width if pa.types.is_primitive(type) else 0
    return _Column(key, feature, listed, type, isinstance(feature, FixedLen) and feature.nullable, width)


def _plan(column: _Column) -> tuple[bytes, int, int, bytes, bool, bool, bool, bool]:
    feature, length, default = column.feature, -1, b""
    if isinstance(feature, FixedLen):
        length = feature.size
        if feature.default is not None:
            values = feature.default if isinstance(feature.default, tuple) else [feature.default] * length
            default = encode_feature(column.key, values)
    kind, text = _KINDS[feature.dtype], feature.dtype == "str"
    return column.key.encode(), kind, length, default, column.listed, text, column.nullable, column.width > 0


def _array(type: pa.DataType, length: int, nullable: bool, buffers: Iterator[pa.Buffer]) -> pa.Array:
    """Wraps a column's buffers, which come outermost first. Only the innermost values can be null."""
    if pa.types.is_large_list(type):
        offsets = next(buffers)
        values = _array(type.value_type, int(np.frombuffer(offsets, np.int64)[length]), nullable, buffers)
        return pa.Array.from_buffers(type, length, [None, offsets], children=[values])
    if pa.types.is_fixed_size_list(type):
        values = _array(type.value_type, length * type.list_size, nullable, buffers)
        return pa.Array.from_buffers(type, length, [None], children=[values])
    own = [next(buffers) if nullable else None, *(next(buffers) for _ in range(type.num_buffers - 1))]
    return pa.Array.from_buffers(type, length, own)


def _keys_found(record: memoryview, key: bytes, listed: bool) -> str:
    """What the record has in place of a missing key, since the cause is often a misspelt name."""
    from google.protobuf.message import DecodeError

    try:
        message = message_class("SequenceExample").FromString(bytes(record))
    except DecodeError:  # in a field that an Example does not have
        return ""
    context, lists = ({entry.key for entry in part.entries} for part in (message.context, message.feature_lists))
    same, other = (lists, context) if listed else (context, lists)
    if key in same:
        return " (its key has no value)"
    if key in other:
        return " (the record has that name for " + Option("features" if listed else "sequence_features") + ")"
    if not same and not other:
        return " (the record has no features; if the records are not Examples, pass " + Option("raw", True) + ")"
    names = [repr(name.decode(errors="replace")[:60]) for name in sorted(same | other)[:_KEYS_SHOWN]]
    more = len(same | other) - len(names)
    return f" (the record has {', '.join(names)}{f' and {more} more' if more else ''})"
