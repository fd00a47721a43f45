"""The type of each column, and how its values are spelled."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import pyarrow as pa

from raydata_feed import _native
from raydata_feed.columns.buffers import number_dtype, offsets_of
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.declarations import declared_type

# Without `na_values`, these are missing in every column but one of text, where NA may be Namibia.
USUAL_MARKERS = ("NA", "na", "N/A", "n/a", "N/a", "#N/A", "<NA>", "NULL", "null", "Null", "None", "none", "NONE", "\\N")
TEXT, BYTES, DATE, TIME = pa.large_string(), pa.large_binary(), pa.date32(), pa.timestamp("us")
_NAMED = {"str": TEXT, "string": TEXT, "bytes": BYTES, "date": DATE, "timestamp": TIME}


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
