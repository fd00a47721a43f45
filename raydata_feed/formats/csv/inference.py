"""The types of the columns that the caller leaves open, and the marks in their numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import offsets_of
from raydata_feed.columns.infer import from_values
from raydata_feed.errors import Option
from raydata_feed.formats.csv import spelling
from raydata_feed.formats.csv.columns import BYTES, TEXT, USUAL_MARKERS, Column, Kind

_GROUPS = ("'", "\u2019", "\u00a0", "\u202f", " ")
_GLANCE = 100  # values of a column that tell whether it has any numbers


class Ambiguous(Exception):
    """Its arguments are the cause, and the column and row of the texts that show it."""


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
            raise Ambiguous(cause + fix + Option("types", {shown[","]: "str"}), shown[","], row)
        for name in [] if shown else [column.name for column in columns]:
            for mark in ",." if self._delimiter == ";" else ",":
                if all(readings[name].values()) and self._find(name, mark) is not None:
                    row, value = self._example(name, mark)
                    cause = f"column {name!r} holds {value!r}, where {mark!r} may mark decimals or thousands"
                    raise Ambiguous(cause + fix + Option("types", {name: "str"}), name, row)
        european = "," in shown or (self._delimiter == ";" and self._groups_by_dots(readings))
        mark = "," if european and "." not in shown else "."
        typed = [self._typed(replace(column, decimal=mark), readings[column.name][mark]) for column in columns]
        self._check_lists(typed)
        return typed

    def _blank_strays(self, column: Column) -> None:
        """Keeps a few odd cells from turning numbers into text unnoticed. They fail when they are read."""
        texts = self._texts[column.name]
        if not _is_open(column) or replace(column, type=pa.float64()).count(texts) >= 0:
            return
        if any(map(spelling.is_value, _values(texts, _GLANCE))):
            values = _values(texts)
            missing = {*(USUAL_MARKERS if column.na_values is None else column.na_values), ""}
            counts = Counter(values)
            present = {value: count for value, count in counts.items() if value.strip() not in missing}
            if strays := spelling.strays(present):
                kept = [b"" if value in strays else value.encode(errors="surrogateescape") for value in values]
                self._texts[column.name] = from_values(kept)

    def _check_lists(self, columns: Sequence[Column]) -> None:
        """Refuses inferred numbers whose commas may as well separate the items of a list."""
        if not any(column.inferred for column in columns):
            return
        marked = [c for c in columns if c.kind <= Kind.FLOAT and self._find(c.name, ",") is not None]
        values = {c.name: {value.strip() for value in _values(self._texts[c.name])} for c in marked}
        shown = any(spelling.shows_decimals(values[c.name]) for c in marked if c.decimal == ",")
        for column in marked:
            if column.decimal == ",":
                doubtful = spelling.may_be_pairs(values[column.name], self._delimiter, shown)
                fix = Option("decimal", ",") + " if they are decimals"
            else:
                doubtful = self._thousands is None and spelling.may_be_triples(values[column.name])
                fix = Option("thousands", ",") + " if they group digits"
            if doubtful and column.inferred and column.default is None:
                row, value = self._example(column.name, ",")
                cause = f"column {column.name!r} holds values such as {value!r}, which may be numbers or lists; pass "
                raise Ambiguous(cause + fix + ", or " + Option("types", {column.name: "str"}), column.name, row)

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


def _is_open(column: Column) -> bool:
    return pa.types.is_null(column.type) and not isinstance(column.default, str | bytes)


def _values(texts: pa.Array, most: int | None = None) -> list[str]:
    """A column's texts; or only `most` of those that are not empty, from all over it."""
    if most is None:
        found = texts.to_pylist()  # None where a file lacks the column
    else:
        filled = np.flatnonzero(np.diff(offsets_of(texts)))
        found = [texts[row].as_py() for row in filled[:: len(filled) // most + 1].tolist()]
    return [(value or b"").decode(errors="surrogateescape") for value in found]
