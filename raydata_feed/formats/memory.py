"""Sources that have no files: arrays in memory, and a range. Each is one shard, measured in rows."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import running_total, wrap
from raydata_feed.columns.digest import digest
from raydata_feed.columns.from_python import from_columns, from_rows, from_table
from raydata_feed.columns.origin import Rows, with_origin
from raydata_feed.columns.sizes import row_sizes, total_size
from raydata_feed.formats.source import BATCH_BYTES, Block, Report, Sample, Shards, Source, block_table
from raydata_feed.formats.tensors import with_shapes
from raydata_feed.ordering import MEMORY_SAMPLE_BYTES, MEMORY_SAMPLE_ROWS

BATCH_ROWS = 1 << 20


class _CountedSource(Source):
    placed = True

    def __init__(self, count: int, schema: pa.Schema):
        self._count = count
        self.schema = schema
        self.shards = Shards([self.kind], np.array([count], np.int64), np.zeros(1, np.bool_))

    def known_count(self) -> int:
        return self._count

    def row_counts(self) -> NDArray[np.int64]:
        return self.shards.sizes


class ArraySource(_CountedSource):
    """A copy of a dict of arrays, of an Arrow table, or of one array, which gives the column `item`."""

    kind = "from_arrays"

    def __init__(self, arrays: object):
        if isinstance(arrays, pa.Table | pa.RecordBatch):
            self._rows = from_table(with_shapes(pa.table(arrays)))
        elif isinstance(arrays, Mapping):
            self._rows = from_columns(arrays)
        elif isinstance(arrays, tuple):
            raise TypeError("from_arrays was given a tuple, which has no column names. Pass {'x': x, 'y': y}")
        elif hasattr(arrays, "columns"):
            # As one array, a data frame would lose its names and have its numbers brought to one dtype.
            raise TypeError(
                f"from_arrays takes a dict of arrays, a pyarrow.Table or one array, not a {type(arrays).__name__}. "
                "Pass pyarrow.table(frame)"
            )
        else:
            self._rows = from_columns({"item": arrays})
        if not self._rows.num_columns:
            raise ValueError("from_arrays was given no columns. Give it at least one, such as {'x': array}")
        self._measure()

    def narrowed(self, names: Sequence[str]) -> ArraySource:
        source = copy.copy(self)
        source._rows = self._rows.select(names)
        source._measure()
        source.shards = self.shards  # by which `split` knows that the records are the same
        vars(source).pop("_digest", None)
        return source

    def _measure(self) -> None:
        super().__init__(self._rows.num_rows, self._rows.schema)
        sizes = row_sizes(self._rows)
        self._largest = int(sizes.max(initial=1))
        self._sizes = None if total_size(self._rows) == self._largest * len(sizes) else sizes

    def arguments(self) -> dict[str, object]:
        return {"content": self._digest}

    @cached_property
    def _digest(self) -> str:
        return digest(self._rows, as_structs=True)

    def sample(self) -> Sample:
        numbers = np.arange(min(self._count, MEMORY_SAMPLE_ROWS))
        rows = self._take(next(self._cut(numbers, MEMORY_SAMPLE_BYTES), numbers))
        return Sample(rows, rows.num_rows)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        for numbers in _row_numbers(blocks):
            yield from map(self._take, self._cut(numbers, BATCH_BYTES))

    def _cut(self, numbers: NDArray[np.int64], limit: int) -> Iterator[NDArray[np.int64]]:
        """Runs of at most `limit` bytes, or of one row."""
        totals = (
            np.arange(len(numbers) + 1) * self._largest if self._sizes is None else running_total(self._sizes[numbers])
        )
        start = 0
        while start < len(numbers):
            stop = max(start + 1, int(np.searchsorted(totals, totals[start] + limit, "right")) - 1)
            yield numbers[start:stop]
            start = stop

    def _take(self, numbers: NDArray[np.int64]) -> Rows:
        # Never a bare slice: that would be pickled with all of the arrays behind it.
        if len(numbers) and numbers[-1] - numbers[0] != len(numbers) - 1:
            rows = self._rows.take(wrap(numbers))
        else:
            rows = pa.concat_batches([self._rows.slice(int(numbers[0]) if len(numbers) else 0, len(numbers))])
        return with_origin(rows, 0, numbers)


class ItemSource(ArraySource):
    kind = "from_items"

    def __init__(self, items: Iterable[object]):
        if isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable):
            raise TypeError(f"from_items takes a list of rows, not a {type(items).__name__}. Wrap one row in a list")
        rows = [as_row(item) for item in items]
        super().__init__(from_rows(rows) if rows else {"item": []})


def as_row(item: Any) -> Mapping[str, Any]:
    """A dict or a named tuple is a row. Any other value is the column `item`."""
    if isinstance(item, dict | Mapping):
        return item
    if not isinstance(item, tuple):
        return {"item": item}
    if hasattr(item, "_fields"):
        return dict(zip(item._fields, item, strict=True))
    raise TypeError("a row is a tuple, whose values have no column names. Make it a dict, such as {'x': x, 'y': y}")


class RangeSource(_CountedSource):
    """The column `id`, from 0 to `n - 1`, made as it is read."""

    kind = "range"

    def __init__(self, n: int):
        if isinstance(n, bool) or not isinstance(n, int | np.integer):
            raise TypeError(f"range takes an integer, not {n!r}. Convert it with int()")
        if not 0 <= n < 2**63:
            raise ValueError(f"range takes a count from 0 to 2**63 - 1, not {n}")
        super().__init__(int(n), pa.schema([("id", pa.int64())]))

    def sample(self) -> Sample:
        rows = self._ids(np.arange(min(self._count, MEMORY_SAMPLE_ROWS)))
        return Sample(rows, rows.num_rows)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        return map(self._ids, _row_numbers(blocks))

    def _ids(self, numbers: NDArray[np.int64]) -> Rows:
        return with_origin(pa.RecordBatch.from_arrays([wrap(numbers.copy())], schema=self.schema), 0, numbers)


def _row_numbers(blocks: Sequence[Block]) -> Iterator[NDArray[np.int64]]:
    """The rows of `blocks`, at most BATCH_ROWS at a time."""
    _, starts, stops = block_table(blocks).T
    totals = running_total(stops - starts)
    count = int(totals[-1])
    for low in range(0, count, BATCH_ROWS):
        high = min(low + BATCH_ROWS, count)
        yield np.arange(low, high) + np.repeat(starts - totals[:-1], np.diff(totals.clip(low, high)))
