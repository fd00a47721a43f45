"""Turns CSV records into rows, and says what is wrong with those that give none."""

from __future__ import annotations

import codecs
import datetime
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.buffers import bitmap, number_dtype, values_of, wrap
from raydata_feed.columns.infer import from_values
from raydata_feed.errors import DOTS, OR_SKIP, Option
from raydata_feed.formats.csv.columns import TEXT, Column, Kind
from raydata_feed.formats.csv.framing import QUOTES_OR_TEXT, Dialect
from raydata_feed.formats.csv.layout import Layout
from raydata_feed.formats.records.framing import Records
from raydata_feed.formats.records.source import Decoded
from raydata_feed.storage.base import Bytes, Ints

_KEPT_PLANS = 1024

_LayoutPlan: TypeAlias = tuple[bytes, int, int, int, bool, bytes, bool]


class Outcome(IntEnum):
    """As in native/csv/csv.h."""

    ROW = 0
    NO_ROW = 1
    UNCLOSED = 2
    AFTER_QUOTE = 3
    FIELD_COUNT = 4
    MISFIT = 5
    HOLDS_ROWS = 6


class Parsed(NamedTuple):
    """What the parser made of some records."""

    rows: int
    buffers: list[pa.Buffer]  # one a column
    missing: NDArray[np.bool_]  # by column and row
    outcomes: NDArray[np.int32]  # one a record
    fields: NDArray[np.int32]  # for each record at fault, the field


class Decoder:
    """Raises ValueError for a default that its column cannot hold.

    With `doubts_quotes`, a record is bad if its lines would each be a row were quotes plain text.
    """

    def __init__(self, dialect: Dialect, columns: Sequence[Column], doubts_quotes: bool = False):
        self.doubts_quotes = doubts_quotes
        self._dialect, self.columns = dialect, {column.name: column for column in columns}
        self.schema = pa.schema([(column.name, column.type) for column in columns])
        self._defaults = {column.name: _default(column) for column in columns if column.default is not None}
        self._column_plans = tuple(column.plan for column in columns)
        self._layout_plans: dict[Layout, _LayoutPlan] = {}

    def parse(self, records: Records, layouts: Sequence[Layout], which: Ints) -> Parsed:
        """Record i comes from a file with `layouts[which[i]]`."""
        columns, count = list(self.columns.values()), len(which)
        # A row takes at least a byte a field, so a run of empty lines reserves no memory.
        least = min((len(layout.names) for layout in layouts), default=1)
        room = min(count, int((records.stops - records.starts).sum()) // least + 1)
        buffers = [pa.allocate_buffer(room * column.size) for column in columns]
        missing, results = np.zeros((len(columns), room), np.bool_), np.empty((2, count), np.int32)
        table = np.array([records.starts, records.stops, records.offsets, which], np.int64)
        plans = tuple(map(self._layout_plan, layouts))
        rows = _native.parse_csv(
            self._dialect, self._column_plans, plans, records.data, table, tuple(buffers), missing, results
        )
        return Parsed(rows, buffers, missing[:, :rows], *results)

    def arrays(self, parsed: Parsed, data: Bytes) -> list[pa.Array]:
        gapped = np.asarray(parsed.missing.any(axis=1)).tolist()
        return [
            self._array(column, buffer, parsed.rows, parsed.missing[index] if gapped[index] else None, data)
            for index, (column, buffer) in enumerate(zip(self.columns.values(), parsed.buffers, strict=True))
        ]

    def decode(self, records: Records, layouts: Sequence[Layout], which: Ints) -> Decoded:
        columns, count = list(self.columns.values()), len(which)
        rows, _, _, outcomes, fields = parsed = self.parse(records, layouts, which)
        arrays = self.arrays(parsed, records.data)
        batch = pa.RecordBatch.from_arrays(arrays, schema=self.schema)
        errors = [
            (index, self._explain(_record(records, index), layouts[which[index]], outcomes[index], int(fields[index])))
            for index in np.flatnonzero(outcomes > Outcome.NO_ROW).tolist()
        ]
        required = [(c, array) for c, array in zip(columns, arrays, strict=True) if c.required and array.null_count]
        if required:
            keep, indices = np.ones(rows, np.bool_), np.flatnonzero(outcomes == Outcome.ROW)
            for column, array in required:
                lost = keep & values_of(array.is_null(), np.bool_)
                cause = (
                    f"column {column.name!r} is missing, and its default is [], which requires it; give it a default"
                )
                errors += [(index, cause) for index in indices[lost].tolist()]
                keep &= ~lost
            batch = batch.filter(wrap(keep))
        if rows == count:
            return Decoded(batch, errors)
        omitted = np.flatnonzero(outcomes == Outcome.NO_ROW)
        bodies, widths = np.array([(layout.body, len(layout.names)) for layout in layouts])[which[omitted]].T
        # An empty line is no row, unless the file has one column: there it may stand for a missing value.
        empty = np.isin(records.data[records.starts[omitted]], list(b"\r\n\x1a")) & (widths > 1)
        return Decoded(batch, errors, omitted, omitted[(records.offsets[omitted] >= bodies) & ~empty])

    def _layout_plan(self, layout: Layout) -> _LayoutPlan:
        if (plan := self._layout_plans.get(layout)) is None:
            places = {name: index for index, name in enumerate(self.columns)}
            targets = [places.pop(name, -1) for name in layout.names]
            packed = np.array([*targets, *places.values()], np.int32).tobytes()
            plan = packed, len(layout.names), layout.most, layout.body, layout.trim, layout.header, self.doubts_quotes
            if len(self._layout_plans) < _KEPT_PLANS:
                self._layout_plans[layout] = plan
        return plan

    def _array(
        self, column: Column, buffer: pa.Buffer, rows: int, missing: NDArray[np.bool_] | None, data: Bytes
    ) -> pa.Array:
        default = self._defaults.get(column.name)
        if column.kind >= Kind.UTF8:
            array = self._text(column, np.frombuffer(buffer, np.int64, 2 * rows), missing, data)
            return array if default is None or missing is None else array.fill_null(default[0])
        if missing is None and not column.missing_numbers and column.kind != Kind.BOOL:
            return pa.Array.from_buffers(column.type, rows, [None, buffer.slice(0, rows * column.size)])
        values = np.frombuffer(buffer, number_dtype(column.type) or f"i{column.size}", rows)
        for number in column.missing_numbers:
            with np.errstate(over="ignore"):
                missing = (values == number) if missing is None else missing | (values == number)
        if missing is not None and default is not None:
            values[missing], missing = default, None
        return wrap(values, None if missing is None else ~missing, column.type)

    def _text(self, column: Column, places: Ints, missing: NDArray[np.bool_] | None, data: Bytes) -> pa.Array:
        offsets, text = np.empty(len(places) // 2 + 1, np.int64), pa.allocate_buffer(int(places[1::2].sum()))
        _native.join_csv_text(self._dialect, data, places, offsets, text)
        text = text.slice(0, int(offsets[-1]))
        if column.kind == Kind.BYTES and column.type == TEXT:
            converted, offsets = column.encoding.to_utf8(memoryview(text), offsets)
            text = pa.py_buffer(converted)
        valid = None if missing is None else bitmap(~missing)
        return pa.Array.from_buffers(column.type, len(offsets) - 1, [valid, pa.py_buffer(offsets), text])

    def _explain(self, record: bytes, layout: Layout, outcome: int, field: int) -> str:
        fields = self._dialect.split(record)
        if outcome == Outcome.HOLDS_ROWS:
            return holds_rows(record)
        if outcome == Outcome.FIELD_COUNT:
            return (
                f"the row has {len(fields)} fields separated by {chr(self._dialect.delimiter)!r}, but the file has "
                f"{len(layout.names)} columns (it starts with {_shown(record)}); quote values that hold the delimiter, "
                "check " + Option("delimiter") + ", " + Option("names") + " and " + Option("skip_rows") + OR_SKIP
            )
        name, value = layout.names[field] if field < len(layout.names) else field + 1, fields[field]
        if outcome != Outcome.MISFIT:
            fault = "is never closed" if outcome == Outcome.UNCLOSED else "has text after its closing quote"
            return (
                f"column {name!r} holds {_shown(value)}, which opens with a quote but {fault}; write a quote in a "
                "quoted value twice, or pass " + Option("quote", None) + " if the file's quotes are plain text"
            )
        column = self.columns[str(name)]
        if column.kind >= Kind.UTF8 or b"\0" in value:
            return f"in column {name!r}, " + column.encoding.refusal(value)
        return f"column {name!r} holds {_shown(value, column.encoding.parsed)}, " + _misfit(column, value)


def holds_rows(record: bytes) -> str:
    return (
        f"the {len(record.splitlines())} lines that start with {_shown(record.splitlines()[0])} are one row if quotes "
        "enclose values, and a row each if they do not; " + QUOTES_OR_TEXT
    )


def _misfit(column: Column, value: bytes) -> str:
    def types(name: str) -> Option:
        return Option("types", {column.name: name})

    def fits(**changes: Any) -> bool:
        return replace(column, **changes).count(from_values([value])) > 0

    markers = [*(column.na_values or ()), value.decode(column.encoding.parsed, "replace").strip()]
    marker = ", or " + Option("na_values", markers if len(value) <= 60 else [DOTS]) + " if it means a missing value"
    if column.kind in (Kind.DATE, Kind.TIME):
        return f"which is no date in the form {column.format or 'ISO 8601'}; pass its form, as in " + types("%d/%m/%Y")
    type = "bool" if column.kind == Kind.BOOL else str(number_dtype(column.type))
    rule = f"but other rows made it {type}" if column.inferred else f"which is no {type}"
    if column.kind == Kind.BOOL:
        return f"{rule}; pass " + types("bool" if fits(inferred=False) else "str") + marker
    real = pa.float64()
    if column.inferred and fits(type=real, inferred=False) and not fits(type=real):
        return f"{rule}, which would change its digits; pass " + types("str") + " to keep them, or " + types(type)
    if fits(type=real, inferred=True):
        return f"{rule}; pass " + types("float64")
    for decimal, thousands in ((",", ""), (".", ","), (",", ".")):
        if fits(type=real, inferred=True, decimal=decimal, thousands=thousands):
            marks = Option("decimal", decimal) + " and " + Option("thousands", thousands)
            as_text = ", or pass " + types("str") + " if it is text"
            return f"{rule}; say how numbers are spelled with " + marks + ", and pass " + types("float64") + as_text
    skip = Option("on_error", "skip") + " to leave out such rows"
    return f"{rule}; pass " + types("str") + marker + ", or " + skip


def _default(column: Column) -> Any:
    """Text as an array of one value, and anything else as a number."""
    value, dtype = column.default, number_dtype(column.type)
    try:
        if column.kind >= Kind.UTF8 and isinstance(value, str | bytes):
            data = value.encode() if isinstance(value, str) else value
            return from_values([data.decode() if column.type == TEXT else data])
        if column.kind in (Kind.DATE, Kind.TIME):
            # numpy alone would take "" for NaT, and "20240131" for a year.
            given = datetime.datetime.fromisoformat(value) if isinstance(value, str) else value
            moment = np.datetime64(given, "D" if column.kind == Kind.DATE else "us")
            if isinstance(moment.item(), datetime.date):
                return moment.astype(np.int64)
        if dtype is not None and isinstance(value, int | float):
            with np.errstate(over="raise"):
                number = dtype.type(value)
            if dtype.kind == "f" or number == value:
                return number
    except (ValueError, ArithmeticError):
        pass
    dated = column.kind in (Kind.DATE, Kind.TIME)
    wanted = "a date, a datetime or ISO 8601 text such as '2024-01-31'" if dated else f"a value of type {column.type}"
    raise ValueError(f"the default of column {column.name!r} is {value!r}; it must be {wanted}")


def _record(records: Records, index: int) -> bytes:
    return records.data[records.starts[index] : records.stops[index]].tobytes().removeprefix(codecs.BOM_UTF8)


def _shown(value: bytes, encoding: str = "utf-8") -> str:
    return repr(value[:60].decode(encoding, "replace").strip()) + "..." * (len(value) > 60)
