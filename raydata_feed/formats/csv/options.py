"""The arguments of `read_csv`, checked where they are written."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.checks import boolean, whole
from raydata_feed.formats.csv.columns import Column, declare
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.csv.layout import Rules
from raydata_feed.formats.declarations import by_column


@dataclass(frozen=True)
class Options:
    names: Sequence[str] | None = None
    header: bool | None = None
    columns: Sequence[str] | None = None
    types: Mapping[str, Any] | Sequence[Any] | None = None
    defaults: Mapping[str, Any] | Sequence[Any] | None = None
    na_values: str | float | Sequence[str | float] | None = None
    delimiter: str | None = None
    quote: str | None = "auto"
    decimal: str | None = None
    thousands: str | None = None
    skip_rows: int | None = None
    trim: bool | None = None
    encoding: str = "utf-8"
    scan: bool = True

    def rules(self) -> Rules:
        for name in ("header", "trim"):
            if (value := getattr(self, name)) is not None:
                boolean(name, value)
        mark = '"' if self.quote == "auto" else self.quote
        for name, value in (("delimiter", self.delimiter), ("quote", mark)):
            if value is not None and not _is_mark(value, "\0\r\n+-."):
                raise ValueError(f"{name} is {value!r}; it must be one ASCII character that is not part of a number")
        if mark is not None and mark in (self.delimiter, *" \t,;|"):
            raise ValueError(f"quote is {mark!r}, which separates fields; it must be another character, or None")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal is {self.decimal!r}; it must be '.' or ','")
        group = self.thousands
        if group is not None and (not isinstance(group, str) or group[1:] or group.isalnum() or group == self.decimal):
            raise ValueError(f"thousands is {group!r}; it must be one character other than the decimal mark, or ''")
        _names("columns", self.columns)
        skip_rows = None if self.skip_rows is None else whole("skip_rows", self.skip_rows, 0)
        quote = -1 if mark is None else ord(mark)
        names, encoding = _names("names", self.names), Encoding(self.encoding)
        return Rules(names, self.header, skip_rows, quote, self.trim, encoding, self.markers() or ())

    def markers(self) -> tuple[str, ...] | None:
        if (values := self.na_values) is None:
            return None
        markers = list(values) if isinstance(values, list | tuple | set | frozenset) else [values]
        if not all(isinstance(marker, str | numbers.Real) and "\0" not in str(marker) for marker in markers):
            raise TypeError(f"na_values is {values!r}; it must be a list of strings or numbers, such as ['?', -999]")
        return tuple(map(str, markers))

    def select(self, found: Sequence[str], encoding: Encoding, complete: bool) -> list[Column]:
        """The columns to read from files that have those `found`. One whose type is yet to be inferred has null's.

        Unless `found` is `complete`, a column that has a type may lie in a file that was not looked into.
        """
        names = list(_names("columns", self.columns) or found)
        types, defaults = (_by_name(name, getattr(self, name), names, found) for name in ("types", "defaults"))
        columns = []
        for name in names:
            default, given, required = defaults.get(name), types.get(name), False
            if isinstance(default, list | tuple | np.ndarray) and np.size(default) < 2:  # as TensorFlow writes them
                given = default.dtype if given is None and isinstance(default, np.ndarray) else given
                required = not np.size(default)
                default = None if required else np.array(default, object).item()
            if isinstance(default, np.number | np.bool_):
                given, default = default.dtype if given is None else given, default.item()
            if name not in found and default is None and (complete or given is None):
                raise ValueError(f"columns has {name!r}, but the files have only {list(found)}")
            column = Column(name, pa.null(), encoding, na_values=self.markers(), default=default, required=required)
            columns.append(column if given is None else declare(column, given))
        return columns


def _is_mark(value: object, others: str) -> bool:
    return (
        isinstance(value, str) and len(value) == 1 and value.isascii() and not value.isalnum() and value not in others
    )


def _names(argument: str, names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = names.tolist() if hasattr(names, "tolist") else names  # a numpy array, or the columns of a data frame
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is {names!r}; it must be a list of column names")
    if not names:
        raise ValueError(f"{argument} is empty; name at least one column, or leave it out")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{argument} has {repeated[0]!r} twice; every column needs a name of its own")
    return tuple(names)


def _by_name(argument: str, values: object, names: Sequence[str], found: Sequence[str]) -> Mapping[str, Any]:
    given = by_column(argument, values, names)
    if unknown := set(given) - {*names, *found}:
        raise ValueError(f"{argument} has {min(map(repr, unknown))}, but the files have only {list(found)}")
    return given
