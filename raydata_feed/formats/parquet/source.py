"""Parquet files as a source.

A row group belongs to the block or stream in which its first byte lies. A stream's rows are spread evenly over its
bytes. A row's offset is its number in the file, from 0.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import starmap

import numpy as np
import pyarrow as pa

from raydata_feed import ordering
from raydata_feed.checks import column_names
from raydata_feed.columns.buffers import empty, is_json
from raydata_feed.columns.casts import settled
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.columns.types import same_sizes
from raydata_feed.errors import OR_SKIP, DataError
from raydata_feed.formats.declarations import by_column
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.parquet.columns import Choice, Columns, Partitions
from raydata_feed.formats.parquet.file import Damage, Footer, Footers
from raydata_feed.formats.parquet.group import RowGroup, TooLarge, fetch_bytes
from raydata_feed.formats.parquet.tables import Tables
from raydata_feed.formats.source import Block, Report, Sample, Shards, Stream
from raydata_feed.storage.base import SMALL_FILES
from raydata_feed.storage.compression import spread
from raydata_feed.storage.listing import Found, Paths
from raydata_feed.storage.tuning import tuning_of

_COUNTED_FILES = 256  # on local storage; elsewhere, no more than give the schema


class ParquetSource(FileSource):
    kind = "read_parquet"

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        defaults: Mapping[str, object] | Sequence[object] | None = None,
        *,
        types: Mapping[str, object] | Sequence[object] | None = None,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        chosen = None if columns is None else column_names("columns", columns)
        fills = by_column("defaults", defaults, chosen)
        declared = by_column("types", types, chosen)
        self._tables = Tables(tuning_of(paths))
        super().__init__(paths, on_error=on_error, key_column=key_column)
        self.shards = Shards(self.names, self.storage.sizes, np.zeros(len(self.names), np.bool_))
        self._footers = Footers(self.storage)
        self._surveyed = self._survey(chosen)
        typed = self._typed_files()
        footers = ((self.storage.paths[shard], self._footers[shard]) for shard in typed)
        partitions = Partitions(self.storage.paths, self.names, self._tables.partitions)
        self._columns = Columns(footers, partitions, chosen, fills, declared, self._tables.types)
        if not len(self._columns.schema):
            raise DataError("the file has no columns", self.storage.paths[self._surveyed[0]])
        self.set_columns(self._columns.schema)
        for shard in typed:
            self._choose(shard, self._footers[shard])
        if not self._typed_as_version_1(chosen, fills, declared):
            self.changed_since_version_1 = "its columns now have other types"

    def choose_files(self, found: list[Found]) -> list[Found]:
        return super().choose_files(self._tables.live_files(found))

    def check_formats(self) -> None:
        """A file of another format has no footer, and is named when that is read."""

    def decode_only(self, columns: pa.Schema) -> bool:
        self._columns = self._columns.narrowed(columns)
        return True

    def known_count(self) -> int | None:
        return self._count

    def row_counts(self) -> np.typing.NDArray[np.int64] | None:
        if len(self.names) > SMALL_FILES:
            return None
        counts, filled = np.zeros_like(self.storage.sizes), np.flatnonzero(self.storage.sizes).tolist()
        for first in range(0, len(filled), _COUNTED_FILES):
            self._footers.fetch(shards := filled[first : first + _COUNTED_FILES])
            for shard in shards:
                try:
                    counts[shard] = self._footers[shard].first_rows[-1]
                except Damage:
                    counts[shard] = -1
        return counts

    def rows_before(self, shard: int, start: int) -> int:
        footer = self._footers[shard]
        return int(footer.first_rows[footer.starts.searchsorted(start)])

    def sample(self) -> Sample:
        parts: list[Rows] = []
        size, extents = 0.0, [np.zeros(1, np.int64)]
        filled = np.array([shard for shard in self._surveyed if self._footers[shard].first_rows[-1]], np.int64)
        shards = spread(filled, ordering.PARQUET_SAMPLE_FILES).tolist()
        allowance = float(self.storage.sizes.sum()) * ordering.PARQUET_SAMPLE_SHARE
        for shard in shards:
            footer, file_size = self._footers[shard], int(self.storage.sizes[shard])
            extents.append(np.diff(footer.starts, append=file_size - footer.stored_size).clip(0))
            # On an object store the sample is downloaded a second time, so it stays a small share of the data.
            if allowance > 0 or not parts:
                head, cost = self._head(shard, footer, len(shards))
                parts += head
                size += sum(rows.num_rows for rows in head) * file_size / int(footer.first_rows[-1])
                allowance -= 2 * cost
        ordered = np.sort(np.concatenate(extents))
        grain = ordered[np.cumsum(ordered).searchsorted(ordered.sum() / 2)]  # the group that the median byte is in
        return Sample(join(parts) if parts else self._number(empty(self._columns.schema), 0, 0), size, int(grain))

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        for block in blocks:
            with closing(self.stream(block)) as stream:
                yield from stream.read(block.stop, report)

    def stream(self, segment: Block) -> Stream:
        try:
            return _Groups(self, segment, self._footers[segment.shard])
        except Damage as damage:
            return _Unreadable(self, segment, damage)

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(f"row {offset}: " + cause, self.storage.paths[shard])

    def decode(self, shard: int, footer: Footer, index: int, fetch: int, wanted: int | None = None) -> Generator[Rows]:
        """A row group's finished rows; it may stop after the `wanted` first. Raises Damage."""
        choice, row = self._choose(shard, footer), int(footer.first_rows[index])

        def finished(count: int, stored: Rows | None) -> Rows:
            nonlocal row
            row += count
            return self._number(self._columns.conform(choice, count, stored), shard, row - count)

        with closing(self._group(shard, footer, index, choice).batches(fetch, wanted)) as batches:
            yield from starmap(finished, batches)  # a loop's variable would keep each batch until the next

    def file_error(self, shard: int, damage: Damage) -> DataError:
        fix = "the whole file is lost" if self.on_error == "skip" else "mend or remove it" + OR_SKIP
        return DataError(f"{damage}; " + fix, self.storage.paths[shard])

    @cached_property
    def _count(self) -> int | None:
        filled = np.flatnonzero(self.storage.sizes).tolist()
        most = _COUNTED_FILES if self.storage.local else ordering.PARQUET_SCHEMA_FILES
        if self.on_error == "raise" and len(filled) <= most:
            with suppress(Damage):  # it is raised when the file's turn comes
                return sum(int(self._footers[shard].first_rows[-1]) for shard in filled)
        return None

    def _survey(self, chosen: Sequence[str] | None) -> list[int]:
        """The files that give the sample: a few, and more while no row or no type for some column has been seen."""
        filled = np.flatnonzero(self.storage.sizes)
        first = spread(filled, ordering.PARQUET_SCHEMA_FILES).tolist()
        found, rows, failure = [], 0, None
        types: dict[str, pa.DataType] = {}
        for shard in dict.fromkeys(first + spread(filled, ordering.PARQUET_SEARCHED_FILES).tolist()):
            if shard not in first and rows and not any(map(_untyped, types.values())):
                break
            try:
                footer = self._footers[shard]
            except Damage as damage:
                failure = failure or self.file_error(shard, damage)
                if self.on_error == "raise":
                    raise failure from None
                continue
            found.append(shard)
            rows += int(footer.first_rows[-1])
            for name, type in footer.types.items():
                if chosen is None or name in chosen:
                    types[name] = settled(types.get(name, type), type)
        if not found:
            raise failure or DataError("the file is empty, so it has no schema; write it again", self.storage.paths[0])
        return sorted(found)

    def _typed_files(self) -> list[int]:
        """The files whose columns make up the schema: all of small data, and otherwise those of the survey."""
        filled = np.flatnonzero(self.storage.sizes).tolist()
        if not self.storage.small:
            return self._surveyed
        self._footers.fetch(filled)
        sound = []
        for shard in filled:
            with suppress(Damage):  # it is raised when the file's turn comes
                self._footers[shard]
                sound.append(shard)
        return sound

    def _typed_as_version_1(
        self, chosen: Sequence[str] | None, fills: Mapping[str, object], declared: Mapping[str, object]
    ) -> bool:
        """Version 1 went by the surveyed files alone, and knew nothing of Delta's log, libraries' tensors or JSON."""
        footers = [(self.storage.paths[shard], self._footers[shard]) for shard in self._surveyed]
        try:
            then = Columns(footers, Partitions(self.storage.paths, self.names, {}), chosen, fills, declared, {}).schema
        except (ValueError, DataError):
            return False
        tensors = any(name in then.names for _, footer in footers for name in footer.tensors)
        return same_sizes(then, self._columns.schema) and not tensors and not any(map(is_json, then.types))

    def _head(self, shard: int, footer: Footer, files: int) -> tuple[list[Rows], int]:
        """This file's share of the sample, and about how many bytes were read for it."""
        index = int(np.flatnonzero(np.diff(footer.first_rows))[0])
        parts, count, room, cost = [], ordering.PARQUET_SAMPLE_ROWS // files, ordering.PARQUET_SAMPLE_BYTES // files, 0
        with suppress(Damage), closing(self.decode(shard, footer, index, 256 << 10, count)) as batches:
            ranges = self._group(shard, footer, index, self._choose(shard, footer)).ranges
            cost = sum(min(stop - start, ordering.PARQUET_FIRST_PAGES) for start, stop in ranges)
            for rows in batches:
                parts.append(rows.slice(0, count))
                count, room = count - parts[-1].num_rows, room - total_size(parts[-1])
                if count <= 0 or room <= 0:
                    break
        return parts, cost

    def _choose(self, shard: int, footer: Footer) -> Choice:
        return self._columns.choose(self.storage.paths[shard], shard, footer)

    def _group(self, shard: int, footer: Footer, index: int, choice: Choice) -> RowGroup:
        return RowGroup(self.storage, shard, footer, index, choice.leaves, self._columns.added)

    def _number(self, rows: Rows, shard: int, first: int) -> Rows:
        return self.finish(rows, np.full(rows.num_rows, shard), np.arange(first, first + rows.num_rows))


def _untyped(type: pa.DataType) -> bool:
    return pa.types.is_null(type) or any(_untyped(type.field(index).type) for index in range(type.num_fields))


def _kept(rows: Rows, wide: int) -> Callable[[], Rows]:
    """Gives the rows back when called. Wide ones wait as bytes, since Arrow's objects outweigh a few rows' values."""
    if rows.num_columns <= wide:
        return lambda: rows
    return partial(pa.ipc.read_record_batch, rows.serialize(), rows.schema)


class _Groups(Stream):
    """The row groups that start in a segment. Rows that damage takes keep their places, so no later row moves."""

    def __init__(self, source: ParquetSource, segment: Block, footer: Footer):
        self._source, self._segment, self._footer = source, segment, footer
        groups = footer.groups(segment.start, segment.stop)
        self._first, self._end = footer.first_rows[[groups.start, groups.stop]].tolist()
        self._row: int = self._first  # the next to be decoded or taken from `_held`
        self._group_end, self._offset = self._row, segment.start
        self._batches: Generator[Rows] | None = None
        self._held: Callable[[], Rows] | None = None

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        source, shard, target = self._source, self._segment.shard, self._row_at(stop)
        fetch, self._offset = fetch_bytes(source.storage, stop - self._offset), stop
        while self._row < target:
            try:
                rows = self._next(fetch) if self._held is None else self._held()
            except Damage as damage:
                lost = self._group_end - self._row
                mend = "write smaller rows" if isinstance(damage, TooLarge) else "copy the file again"
                fix = f"its remaining {lost:,} rows are lost" if source.on_error == "skip" else mend + OR_SKIP
                source.reject(shard, self._row, f"{damage}; " + fix, report, lost)
                self._row = self._group_end
                continue
            self._held = None
            if rows.num_rows > target - self._row:
                self._held = _kept(rows.slice(target - self._row), source.storage.tuning.wide_leaves)
                rows = rows.slice(0, target - self._row)
            self._row += rows.num_rows
            if self._row == self._group_end:
                self.close()
            yield rows

    def skip(self, stop: int) -> None:
        first_rows = self._footer.first_rows
        start = int(first_rows[first_rows.searchsorted(self._row_at(stop), "right") - 1])
        if start > self._row:
            self.close()
            self._row = self._group_end = start
        for _ in self.read(stop, Report()):  # any damage was counted when this part was first read
            pass

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = self._held = None

    def _row_at(self, offset: int) -> int:
        _, start, stop = self._segment
        return int(self._first + (self._end - self._first) * (offset - start) // max(stop - start, 1))

    def _next(self, fetch: int) -> Rows:
        if self._batches is None or self._row == self._group_end:
            index = int(self._footer.first_rows.searchsorted(self._row, "right")) - 1
            self._group_end = int(self._footer.first_rows[index + 1])
            self._batches = self._source.decode(self._segment.shard, self._footer, index, fetch)
        return next(self._batches)


class _Unreadable(Stream):
    """A segment of a file without a sound footer. The file's first block counts it, as one row."""

    def __init__(self, source: ParquetSource, segment: Block, damage: Damage):
        self._error = source.file_error(segment.shard, damage)
        self._due = segment.start == 0
        if source.on_error == "raise":
            raise self._error from None

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        if self._due:
            report.skip(self._error)
        self._due = False
        return iter(())

    def skip(self, stop: int) -> None:
        self._due = False

    def close(self) -> None:
        """Nothing is open."""
