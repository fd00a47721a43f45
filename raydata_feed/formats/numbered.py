"""The base of formats whose files say how many rows they have, and where each lies: numpy, Arrow and token files.

Their unit is the row, so a block is a range of row numbers and a row's offset is its number in its file. A *run* is
`counts[i]` rows from number `firsts[i]` of `shards[i]`. A file with a fault or a tail is one row longer than its count,
so that exactly one block reports it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from raydata_feed import ordering
from raydata_feed.columns.buffers import allocate, empty, running_total
from raydata_feed.columns.casts import Misfit, cast, common_type
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import OR_SKIP, DataError, message_of
from raydata_feed.formats.file_source import FileSource
from raydata_feed.formats.source import Block, Report, Sample, Shards, Stream, block_table
from raydata_feed.storage.base import Ints, Storage
from raydata_feed.storage.compression import spread
from raydata_feed.storage.remote.requests import side_by_side

RECORD_LIMIT = 1 << 30
ORIGIN_BYTES = 32  # what a row costs besides its values while a batch is made

T = TypeVar("T")
# Gives one file's rows from a first number up to a stop. Calls ascend, so it may keep what it has decoded.
Cursor: TypeAlias = Callable[[int, int, Report], Iterator[Rows]]


class Damage(Exception):
    """Bytes that were read, but are not what the format says. `rows` is how many are lost with a whole file."""

    def __init__(self, cause: str, rows: int = 1):
        super().__init__(cause)
        self.rows = max(rows, 1)


class Runs(NamedTuple):
    shards: Ints
    firsts: Ints
    counts: Ints

    def numbers(self) -> Ints:
        """Of every row."""
        bounds = running_total(self.counts)
        return np.repeat(self.firsts - bounds[:-1], self.counts) + np.arange(bounds[-1])

    def batches(self, most: int) -> Iterator[Runs]:
        """The same rows, `most` at a time, with no empty run."""
        bounds = running_total(self.counts)
        for low in range(0, int(bounds[-1]), most):
            part = np.clip(bounds, low, low + most)
            counts, firsts = np.diff(part), self.firsts + part[:-1] - bounds[:-1]
            yield Runs(self.shards[counts > 0], firsts[counts > 0], counts[counts > 0])

    def split(self, kinds: Ints) -> Iterator[Runs]:
        """Neighbouring runs together whose files are of one kind."""
        edges = np.flatnonzero(np.diff(kinds[self.shards])) + 1
        return map(Runs, *(np.split(column, edges) for column in self))

    @staticmethod
    def one(shard: int, first: int, stop: int) -> Runs:
        return Runs(*np.array([[shard], [first], [stop - first]], np.int64))


def read_items(storage: Storage, shards: Ints, starts: Ints, counts: Ints, dtype: DTypeLike) -> NDArray[Any]:
    """`counts[i]` values from byte `starts[i]` of `shards[i]`, side by side, with one read for them all."""
    sizes = counts * np.dtype(dtype).itemsize
    places = running_total(sizes)
    data = allocate([int(places[-1])])
    storage.read_ranges(shards, starts, starts + sizes, data, places[:-1])
    return data.view(dtype)


def check_size(storage: Storage, size: int, rows: int) -> None:
    """Raises Damage for one row that is too large, or for several that should be read in smaller batches."""
    if size > (RECORD_LIMIT if rows == 1 else 2 * storage.tuning.batch_bytes):
        raise Damage(f"it has {size:,} bytes, and the limit is {RECORD_LIMIT:,}")


class NumberedSource(FileSource):
    """A subclass finds its files' layouts with `examine`, calls `set_rows` once, and implements `read_runs`."""

    placed = True
    grain = 0  # as in `Sample`, in rows

    def examine(self, layout_of: Callable[[int], T]) -> dict[int, T]:
        """The layouts of the sound files. A file for which it raises Damage is an error, or on request is skipped."""

        def attempt(shard: int) -> T | Damage:
            try:
                return layout_of(shard)
            except Damage as damage:
                return damage

        shards, layouts = list(range(len(self.names))), {}
        self._faults: dict[int, tuple[DataError, int]] = {}
        for shard, found in enumerate(map(attempt, shards) if self.storage.local else side_by_side(attempt, shards)):
            if not isinstance(found, Damage):
                layouts[shard] = found
                continue
            self.storage.confirm(shard)
            fix = "; the whole file is lost" if self.on_error == "skip" else OR_SKIP
            self._faults[shard] = DataError(message_of(found) + fix, self.storage.paths[shard]), found.rows
            if self.on_error == "raise":
                break
        if self._faults and (self.on_error == "raise" or not layouts):
            raise next(iter(self._faults.values()))[0]
        return layouts

    def shared_columns(self, schemas: Mapping[int, pa.Schema]) -> pa.Schema:
        """Every column of these files' normal schemas, with a type that holds its values in all of them."""
        types: dict[str, pa.DataType] = {}
        for shard, schema in schemas.items():
            for name, type in zip(schema.names, schema.types, strict=True):
                try:
                    types[name] = common_type(types.get(name, type), type)
                except Misfit as misfit:
                    raise self._mismatch(shard, name, type, types[name], misfit) from None
        return pa.schema(types.items())

    def set_rows(
        self,
        columns: pa.Schema,
        counts: Mapping[int, int],
        row_bytes: int,
        *,
        streamed: Iterable[int] = (),
        tails: Iterable[int] = (),
    ) -> None:
        """`row_bytes` is the usual size of a row. `tails` are the files that end in less than a row."""
        self.columns, self._tails = columns, set(tails)
        self.set_columns(columns)
        self.counts = self.by_shard(counts)
        sizes, streams = self.counts.copy(), np.zeros(len(self.names), np.bool_)
        sizes[[*self._faults, *self._tails]] += 1
        streams[list(streamed)] = True
        self.shards = Shards(self.names, sizes, streams)
        self.batch_rows = max(self.storage.tuning.batch_bytes // (row_bytes + ORIGIN_BYTES), 1)
        self.sample_rows = max(min(ordering.FIXED_SAMPLE_ROWS, ordering.FIXED_SAMPLE_BYTES // max(row_bytes, 1)), 1)
        self.sample_files = min(
            ordering.FIXED_SAMPLE_FILES, max(ordering.FIXED_SAMPLE_TOTAL_BYTES // (row_bytes + 1), 2)
        )

    def by_shard(self, numbers: Mapping[int, int]) -> Ints:
        """An entry for each file, which is 0 for one that is skipped."""
        return np.array([numbers.get(shard, 0) for shard in range(len(self.names))], np.int64)

    @abstractmethod
    def read_runs(self, runs: Runs) -> Rows:
        """Finished rows. If it raises Damage, the rows are tried again in halves."""

    def cursor(self, shard: int) -> Cursor:
        return lambda first, stop, report: self._read(Runs.one(shard, first, stop), report)

    def rows_of(self, segment: Block) -> tuple[int, int]:
        """The first row and the stop of those that belong to a segment."""
        count = int(self.counts[segment.shard])
        return min(segment.start, count), min(segment.stop, count)

    def arguments(self) -> dict[str, object]:
        return {"bytes": int(self.storage.sizes.sum())}

    def known_count(self) -> int | None:
        return int(self.counts.sum()) if self.on_error == "raise" else None

    def row_counts(self) -> Ints | None:
        counts = self.counts.copy()
        counts[list(self._faults)] = -1
        return counts

    def rows_before(self, shard: int, start: int) -> int:
        return self.rows_of(Block(shard, start, int(self.shards.sizes[shard])))[0]

    def sample(self) -> Sample:
        parts: list[Rows] = []
        for shard in spread(np.flatnonzero(self.counts), self.sample_files).tolist():
            with suppress(DataError):
                found = self.cursor(shard)(0, min(self.sample_rows, int(self.counts[shard])), Report())
                parts += [pa.concat_batches([rows]) for rows in found]  # a slice would keep all that was decoded
        count, none = sum(rows.num_rows for rows in parts), np.zeros(0, np.int64)
        return Sample(join(parts) if count else self.finish(empty(self.columns), none, none), count, self.grain)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        shards, starts, stops = block_table(blocks).T
        counts = self.counts[shards]
        for shard in shards[(starts <= counts) & (counts < stops)].tolist():
            self.report_end(shard, report)
        yield from self._read(Runs(shards, starts, np.maximum(np.minimum(stops, counts) - starts, 0)), report)

    def stream(self, segment: Block) -> Stream:
        return _Segment(self, segment)

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(f"row {offset}: " + cause, self.storage.paths[shard])

    def report_end(self, shard: int, report: Report) -> None:
        if shard in self._faults:
            report.skip(*self._faults[shard])
        else:
            report.ignored += 1

    def numbered(self, columns: Mapping[str, pa.Array], runs: Runs) -> Rows:
        """Finished rows from the columns that the files store. Any other column is missing."""
        numbers, fitted = runs.numbers(), []
        for name, type in zip(self.columns.names, self.columns.types, strict=True):
            try:
                fitted.append(cast(columns[name], type) if name in columns else pa.nulls(len(numbers), type))
            except Misfit as misfit:
                raise self._mismatch(int(runs.shards[0]), name, columns[name].type, type, misfit) from None
        return self.finish(
            pa.RecordBatch.from_arrays(fitted, schema=self.columns), runs.shards.repeat(runs.counts), numbers
        )

    def _read(self, runs: Runs, report: Report, most: int | None = None) -> Iterator[Rows]:
        for batch in runs.batches(most or self.batch_rows):
            try:
                rows = self.read_runs(batch)
            except Damage as damage:
                cause = message_of(damage)
            else:
                if rows.num_rows:
                    yield rows
                continue
            if (count := int(batch.counts.sum())) > 1:
                yield from self._read(batch, report, (count + 1) // 2)
            else:
                self.reject(int(batch.shards[0]), int(batch.firsts[0]), cause, report)

    def _mismatch(self, shard: int, name: str, found: pa.DataType, expected: pa.DataType, misfit: Misfit) -> DataError:
        return DataError(
            f"column {name!r} is {found} here, but {expected} in other files ({misfit}); "
            "save the files with one type and shape for it, or read them as separate datasets",
            self.storage.paths[shard],
        )


class _Segment(Stream):
    """The rows that belong to a segment, spread evenly over it."""

    def __init__(self, source: NumberedSource, segment: Block):
        self._source, self._segment, self._offset = source, segment, segment.start
        self._first, self._end = source.rows_of(segment)
        self._cursor: Cursor | None = None

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        shard, start, self._offset = self._segment.shard, self._offset, stop
        if start <= self._source.counts[shard] < stop:
            self._source.report_end(shard, report)
        if self._row_at(start) < self._row_at(stop):
            self._cursor = self._cursor or self._source.cursor(shard)
            yield from self._cursor(self._row_at(start), self._row_at(stop), report)

    def skip(self, stop: int) -> None:
        self._offset = stop

    def close(self) -> None:
        self._cursor = None

    def _row_at(self, offset: int) -> int:
        _, start, stop = self._segment
        return self._first + (self._end - self._first) * (offset - start) // max(stop - start, 1)
