"""Row dicts, taken one at a time, to the values of each column."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raydata_feed import _native
from raydata_feed.columns.buffers import NUMBER_DTYPES
from raydata_feed.columns.infer import JoinedArrays
from raydata_feed.columns.types import SchemaError

_WIDTHS = {dtype: dtype.itemsize for dtype in NUMBER_DTYPES}
# The sizes of values that cannot change. Python's own numbers are too small to count.
_SIZES = {dtype.type: dtype.itemsize for dtype in NUMBER_DTYPES} | dict.fromkeys((int, float, bool, type(None)), 0)


def _refusal(row: object) -> str:
    return f"a row is a dict of column names to values, not a {type(row).__name__}"


class RowCollector:
    """All rows have the same keys, in any order.

    Arrays of numbers are copied as they come. `keep` is called for any other value that could change, and returns what
    to hold in its place and its size. `refusal` words the error for what is no row.
    """

    def __init__(
        self,
        expected_rows: int,
        keep: Callable[[Any], tuple[Any, int]] | None = None,
        refusal: Callable[[Any], str] = _refusal,
    ):
        self._expected_rows, self._keep, self._refusal = expected_rows, keep, refusal
        self._start(())

    def add(self, row: Mapping[str, Any]) -> int:
        """Returns about how many bytes the row takes."""
        size = self._collector.add(row) if self._names else None
        return self._add_first_or_unusual(row) if size is None else size

    def columns(self) -> dict[str, list[Any] | JoinedArrays]:
        """Call it once, after the last row."""
        columns: dict[str, list[Any] | JoinedArrays] = {}
        for name, (count, dtype, rank, items, shapes, rest) in zip(self._names, self._collector.columns(), strict=True):
            if dtype is None:
                columns[name] = rest
            else:
                arrays = JoinedArrays(np.frombuffer(items, dtype), np.frombuffer(shapes, np.intp).reshape(count, rank))
                columns[name] = [*arrays, *rest] if rest else arrays
        return columns

    def _start(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._collector = _native.Collector(names, np.ndarray, _WIDTHS, _SIZES, self._keep, self._expected_rows)

    def _add_first_or_unusual(self, row: Mapping[str, Any]) -> int:
        if not isinstance(row, Mapping):
            raise TypeError(self._refusal(row))
        if not self._names:
            if not row:
                raise ValueError("a row is an empty dict. Give it at least one column")
            self._start(tuple(row))
        if (size := self._collector.add(dict(row))) is None:
            name = min(set(row) ^ set(self._names), key=str)
            raise SchemaError(
                f"column {name!r} is in some rows only: one has {list(self._names)}, and another {list(row)}. "
                "Give every row the same columns, with None for a missing value"
            )
        return size
