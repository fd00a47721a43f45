"""The type of each column, as declared or as the sample shows it, and how its numbers are spelled."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import _native
from raydata_feed.columns.buffers import number_dtype, offsets_of
from raydata_feed.columns.infer import from_values
from raydata_feed.errors import Option
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.declarations import declared_type

# Without `na_values`, these are missing in every column but one of text, where NA may be Namibia.
USUAL_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
TEXT, BYTES, DATE, TIME = pa.large_string(), pa.large_binary(), pa.date32(), pa.timestamp("us")
_NAMED = {"str": TEXT, "string": TEXT, "bytes": BYTES, "date": DATE, "timestamp": TIME}
_GROUPS = ("'", "\u2019", "\u00a0", "\u202f", " ")

# Placeholders, spreadsheet errors, totals and an accountant's negatives. Among numbers they are faults, not text.
_STRAY = re.compile(rb"\s*(?:[-?.]|#[A-Z/0]+[!?]|#+|(?i:(?:grand |sub)?totals?|sum):?|\([\d.,]+\)|[\d.,]+-)\s*")
_NUMBER = re.compile(rb"\s*(?:[-+]|\xe2\x88\x92)?[\d.,]*\d(?:[eE][-+]?\d+)?\s*")


class Kind(IntEnum):
    """As in native/csv/csv.h."""

    INT = 0
    UINT = 1
    FLOAT = 2
    BOOL = 3
    DATE = 4
    TIME = 5
    UTF8 = 6
    BYTES = 7


class Ambiguous(Exception):
    """Its arguments are the cause, and the row of the sample that shows it."""


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    encoding: Encoding
    inferred: bool = False
    format: str = ""  # of a date or time; ISO 8601 if empty
    decimal: str = "."
    thousands: str = ""
    na_values: tuple[str, ...] | None = None
    default: Any = None
    required: bool = False

    @cached_property
    def kind(self) -> Kind:
        if (dtype := number_dtype(self.type)) is not None:
            return {"i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT, "b": Kind.BOOL}[dtype.kind]
        if self.type in (DATE, TIME):
            return Kind.DATE if self.type == DATE else Kind.TIME
        return Kind.UTF8 if self.type == TEXT and not self.encoding.code_page else Kind.BYTES

    @cached_property
    def size(self) -> int:
        """The bytes that the parser writes for a value."""
        return 16 if self.kind >= Kind.UTF8 else max(int(self.type.bit_width) // 8, 1)

    @cached_property
    def plan(self) -> tuple[int, int, bool, int, bytes, bytes, bytes]:
        """The column as the parser takes it."""
        markers = list(self.na_values or ())
        if self.kind < Kind.UTF8 or self.default is not None or self.required:
            markers.append("")
        if self.kind < Kind.UTF8 and self.na_values is None:
            markers += USUAL_MARKERS
        format = self.encoding.undefined if self.type == TEXT else self._encode([self.format], b"")
        thousands = self._encode([self.thousands], b"")
        return self.kind, self.size, self.inferred, ord(self.decimal), thousands, format, self._encode(markers, b"\0")

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The markers that are numbers, which match by value: -200 also stands for -200.0."""
        numbers: list[float] = []
        for marker in self.na_values or () if self.kind <= Kind.FLOAT else ():
            if re.fullmatch(r"[-+]?[0-9]+", marker):
                numbers.append(int(marker))
            elif re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?", marker := marker.replace(self.decimal, ".")):
                numbers.append(float(marker))
        return numbers

    def count(self, texts: pa.Array) -> int:
        """The number of values among these texts that are not missing, or -1 if one does not fit."""
        return _native.count_csv_values(self.plan, texts.buffers()[2], offsets_of(texts))

    def _encode(self, texts: Sequence[str], end: bytes) -> bytes:
        """Text that the encoding cannot spell is in no file, and is left out."""
        encoded = ((text, text.encode(self.encoding.parsed, "replace")) for text in texts)
        return b"".join(data + end for text, data in encoded if data.decode(self.encoding.parsed) == text)


def declare(column: Column, given: object) -> Column:
    """The column with the type that the caller names."""
    if isinstance(given, str) and "%" in given:
        fields = set(re.findall("%(.?)", given)) - {"%"}
        dated = fields & set("Yy") and fields & set("mbB") and "d" in fields
        if not dated or fields - set("YymbBdHIpMSfz") or ("I" in fields) != ("p" in fields):
            raise ValueError(
                f"the type of column {column.name!r} is {given!r}; a format needs a year (%Y, %y), a month "
                "(%m, %b, %B) and a day (%d), and may have %H, or %I with %p, and %M, %S, %f and %z"
            )
        return replace(column, type=TIME if fields & set("HIMSfz") else DATE, format=given)
    type = _NAMED[given] if isinstance(given, str) and given in _NAMED else declared_type(given)
    if given is datetime.date or given is datetime.datetime:
        type = DATE if given is datetime.date else TIME
    if type is None or type == pa.float16() or (number_dtype(type) is None and type not in _NAMED.values()):
        raise ValueError(
            f"the type of column {column.name!r} is {given!r}; it must be an integer type such as 'int64', 'float32', "
            "'float64', 'bool', 'str', 'bytes', 'date', 'timestamp', or a format such as '%d/%m/%Y'"
        )
    return replace(column, type=type)


class Inference:
    """Settles types and the decimal mark from the sample's texts, by column name."""

    def __init__(self, texts: Mapping[str, pa.Array], delimiter: str, decimal: str | None, thousands: str | None):
        self._texts, self._delimiter, self._decimal, self._thousands = dict(texts), delimiter, decimal, thousands

    def settle(self, columns: Sequence[Column], others: Sequence[Column]) -> list[Column]:
        """A column of the null type is inferred. `others` are not read, but may show which decimal mark is in use."""
        for column in columns:
            self._blank_strays(column)
        if self._decimal or self._thousands in (".", ","):
            mark = self._decimal or ("," if self._thousands == "." else ".")
            return [self._typed(column, self._reading(column, mark)) for column in columns]
        readings = {c.name: {mark: self._reading(c, mark) for mark in ".,"} for c in (*columns, *others)}
        shown: dict[str, str] = {}  # by mark, a column that only it can read
        for name, reading in readings.items():
            for mark, other in (".,", ",."):
                if reading[mark] and not reading[other] and self._find(name, mark) is not None:
                    shown.setdefault(mark, name)
        fix = "; pass " + Option("decimal", ".") + " or " + Option("decimal", ",") + ", or read it as text with "
        if len(shown) == 2 and any(readings[c.name][","] and not readings[c.name]["."] for c in columns):
            row, value = self._example(shown[","], ",")
            cause = f"column {shown[',']!r} holds {value!r}, but column {shown['.']!r} has decimal points"
            raise Ambiguous(cause + fix + Option("types", {shown[","]: "str"}), row)
        for name in [] if shown else [column.name for column in columns]:
            for mark in ",." if self._delimiter == ";" else ",":
                if all(readings[name].values()) and self._find(name, mark) is not None:
                    row, value = self._example(name, mark)
                    cause = f"column {name!r} holds {value!r}, where {mark!r} may mark decimals or thousands"
                    raise Ambiguous(cause + fix + Option("types", {name: "str"}), row)
        european = "," in shown or (self._delimiter == ";" and self._groups_by_dots(readings))
        mark = "," if european and "." not in shown else "."
        return [self._typed(replace(column, decimal=mark), readings[column.name][mark]) for column in columns]

    def _blank_strays(self, column: Column) -> None:
        """Keeps a few odd cells from turning numbers into text unnoticed. They fail when they are read."""
        texts = self._texts[column.name]
        if not pa.types.is_null(column.type) or replace(column, type=pa.float64()).count(texts) >= 0:
            return
        if any(_NUMBER.fullmatch(value or b"") for value in texts[:100].to_pylist()):
            values = [value or b"" for value in texts.to_pylist()]  # null where a file lacks the column
            strays = {value for value in set(values) if _STRAY.fullmatch(value)}
            self._texts[column.name] = from_values([b"" if value in strays else value for value in values])

    def _groups_by_dots(self, readings: Mapping[str, Mapping[str, Column | None]]) -> bool:
        return any(found[","] and found[","].thousands == "." and not found["."] for found in readings.values())

    def _reading(self, column: Column, mark: str) -> Column | None:
        """The column as numbers with this decimal mark, if its sample can be read so."""
        if not pa.types.is_null(column.type) and column.kind > Kind.FLOAT:
            return None
        texts = self._texts[column.name]
        return next((found for found in self._candidates(column, mark) if found.count(texts) > 0), None)

    def _candidates(self, column: Column, mark: str) -> Iterator[Column]:
        inferred = pa.types.is_null(column.type)
        groups = [self._thousands] if self._thousands is not None else ["", "," if mark == "." else ".", *_GROUPS]
        for group in groups:
            if group and self._thousands is None:
                # "101 202 303" may as well be three ids, unless something else says that it is European.
                spaced = group == " " and inferred and self._delimiter != ";" and self._find(column.name, mark) is None
                if spaced or self._find(column.name, group) is None:
                    continue
            for type in (pa.int64(), pa.float64()) if inferred else (column.type,):
                yield replace(column, type=type, inferred=inferred, decimal=mark, thousands=group)

    def _typed(self, column: Column, numbers: Column | None) -> Column:
        if not pa.types.is_null(column.type):
            return numbers or replace(column, decimal=self._decimal or column.decimal, thousands=self._thousands or "")
        default = column.default
        if isinstance(default, bytes | str):
            return replace(column, type=BYTES if isinstance(default, bytes) else TEXT)
        if isinstance(default, bool):
            return replace(column, type=pa.bool_())
        if isinstance(default, int | float):
            whole = isinstance(default, int) and not (numbers and numbers.kind == Kind.FLOAT)
            column = numbers or self._typed(replace(column, type=pa.int64()), None)
            return replace(column, type=pa.int64() if whole else pa.float64(), inferred=True)
        flags = replace(column, type=pa.bool_(), inferred=True)
        return numbers or (flags if flags.count(self._texts[column.name]) > 0 else replace(column, type=TEXT))

    def _find(self, name: str, text: str) -> int | None:
        """The first row of a column that holds this text."""
        texts = self._texts[name]
        offsets = offsets_of(texts)
        data = texts.buffers()[2].to_pybytes()[: offsets[-1]]
        found = [at for encoding in ("utf-8", "cp1252") if (at := data.find(text.encode(encoding, "replace"))) >= 0]
        return int(np.searchsorted(offsets, min(found), "right")) - 1 if found else None

    def _example(self, name: str, text: str) -> tuple[int, str]:
        row = self._find(name, text) or 0
        return row, self._texts[name][row].as_py().decode(errors="replace").strip()
