"""Sources side by side, as one source whose row i has the columns of row i of each.

Its unit is the row, and a row's offset is its number in its shard. If all members can be read at any place, there is
one shard. Otherwise each shard is a stream, which starts where a segment of the member with the longest ones does.
Where a member skips a bad record, the other members' rows of that number are left out too.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from raydata_feed import hashing, ordering
from raydata_feed.columns.buffers import empty, unsliced, wrap
from raydata_feed.columns.joining import join, trimmed
from raydata_feed.columns.origin import OFFSET, SHARD, Rows, with_origin
from raydata_feed.errors import DataError
from raydata_feed.formats.combined.row_index import Numbered, RowIndex
from raydata_feed.formats.numbered import Runs
from raydata_feed.formats.source import BATCH_BYTES, Block, Report, Sample, Shards, Source, Stream, block_table
from raydata_feed.storage.base import Ints


@dataclass(frozen=True)
class Side:
    index: RowIndex
    first: int  # the number there of its row in the first pair
    names: Mapping[str, str]  # what its columns are called in a pair. They may include its origin


class Pairs(Source):
    kind, placed = "zip", True

    def __init__(self, sides: Sequence[Side], count: int):
        self.sides, self._count = tuple(sides), count
        self.members = tuple(side.index.source for side in sides)
        self.user_code = any(member.user_code for member in self.members)
        self.code = sum(member.code for member in self.members)
        hidden = {SHARD: pa.int32(), OFFSET: pa.int64()}
        self.schema = pa.schema(
            (name, hidden.get(own) or side.index.source.schema.field(own).type)
            for side in sides
            for own, name in side.names.items()
        )
        entries = [side.index.entries - side.first for side in sides if not side.index.seeks]
        cuts = [np.union1d([0], each[(each > 0) & (each < count)]) for each in entries]
        self._starts: Ints = min(cuts, key=len, default=np.zeros(1, np.int64))  # by shard, its first pair's number
        sizes = np.diff(self._starts, append=count)
        self.shards = Shards([str(start) for start in self._starts.tolist()], sizes, np.full(len(sizes), bool(cuts)))
        self._row_bytes = sum(side.index.walker.row_bytes for side in sides)
        self._batch_rows = max(1, int(BATCH_BYTES / self._row_bytes))

    def arguments(self) -> dict[str, object]:
        def described(member: Source, first: int) -> list[object]:
            files = hashing.key(*member.shards.names, *member.shards.sizes.tolist())
            return [member.kind, files, sorted(member.bound_columns()), member.arguments(), first]

        return {"members": [described(side.index.source, side.first) for side in self.sides]}

    def known_count(self) -> int | None:
        return self._count if all(side.index.complete for side in self.sides) else None

    def row_counts(self) -> Ints:
        return self.shards.sizes

    def locate(self, shard: int, offset: int) -> list[tuple[Source, int, int]]:
        """For each side of a pair: the member, the number of the file there, and the row's number in that file."""
        number = int(self._starts[shard]) + offset
        return [(side.index.source, *side.index.place(side.first + number)) for side in self.sides]

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        member, inner, _ = self.locate(shard, offset)[0]
        return DataError(f"row {self._starts[shard] + offset} of zip: " + cause, member.error(inner, 0, cause).path)

    def sample(self) -> Sample:
        parts: list[Rows] = []
        count = max(1, int(min(ordering.RECORD_SAMPLE_ROWS, ordering.RECORD_SAMPLE_BYTES / self._row_bytes)))
        with closing(self.stream(Block(0, 0, count))) as stream, suppress(DataError):
            parts += stream.read(min(count, self._count), Report())
        rows = trimmed(join(parts)) if parts else with_origin(empty(self.schema), 0, np.zeros(0, np.int64))
        return Sample(
            rows, rows.num_rows, 0 if self.shards.streamed[0] else max(side.index.grain for side in self.sides)
        )

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        shards, starts, stops = block_table(blocks).T
        for _, firsts, counts in Runs(shards, starts, stops - starts).batches(self._batch_rows):
            said = Report()
            feeds = [side.index.runs(side.first + firsts, side.first + firsts + counts, said) for side in self.sides]
            yield from self.paired(feeds, 0, int(counts.sum()), said, report)

    def stream(self, segment: Block) -> Stream:
        return _PairStream(self, segment, int(self._starts[segment.shard]), self._batch_rows)

    def paired(
        self, feeds: Sequence[Iterator[Numbered]], shard: int, wanted: int, said: Report, report: Report
    ) -> Iterator[Rows]:
        """Joins the rows that all sides give for the same numbers. The rest of the `wanted` pairs count as skipped."""
        held = [next(feed, None) for feed in feeds]
        while len(ready := [each for each in held if each is not None]) == len(feeds):
            last = min(int(each.numbers[-1]) - side.first for each, side in zip(ready, self.sides, strict=True))
            ends = [
                int(each.numbers.searchsorted(last + side.first, "right"))
                for each, side in zip(ready, self.sides, strict=True)
            ]
            rows = self._joined([each.cut(0, end) for each, end in zip(ready, ends, strict=True)], shard)
            if rows.num_rows:
                wanted -= rows.num_rows
                yield rows
            held = [
                each.cut(end) if end < len(each.numbers) else next(feed, None)
                for each, end, feed in zip(ready, ends, feeds, strict=True)
            ]
        for feed in feeds:  # to their ends, where they check their counts
            for _ in feed:
                pass
        report.skipped += wanted
        report.errors += said.errors
        said.clear()

    def _joined(self, parts: list[Numbered], shard: int) -> Rows:
        start = int(self._starts[shard])
        offsets = [part.numbers - (side.first + start) for part, side in zip(parts, self.sides, strict=True)]
        batches = [part.rows for part in parts]
        if not all(np.array_equal(offsets[0], other) for other in offsets[1:]):
            shared = reduce(np.intersect1d, offsets)
            batches = [
                unsliced(rows).take(wrap(own.searchsorted(shared))) for rows, own in zip(batches, offsets, strict=True)
            ]
            offsets = [shared]
        columns = [rows[own] for rows, side in zip(batches, self.sides, strict=True) for own in side.names]
        return with_origin(pa.RecordBatch.from_arrays(columns, names=self.schema.names), shard, offsets[0])


class _PairStream(Stream):
    def __init__(self, source: Pairs, segment: Block, start: int, batch_rows: int):
        """`start` is the number of the shard's first pair."""
        self._source, self._shard, self._start, self._batch_rows = source, segment.shard, start, batch_rows
        self._offset, self._said = segment.start, Report()
        self._cursors = [_Cursor(side.index, self._said) for side in source.sides]

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        while (first := self._offset) < stop:
            self._offset = min(first + self._batch_rows, stop)
            feeds = [
                cursor.read(side.first + self._start + first, side.first + self._start + self._offset)
                for cursor, side in zip(self._cursors, self._source.sides, strict=True)
            ]
            yield from self._source.paired(feeds, self._shard, self._offset - first, self._said, report)

    def skip(self, stop: int) -> None:
        self._offset = stop

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()


class _Cursor:
    """Gives one side's rows for ascending ranges of numbers, and keeps its place between them."""

    def __init__(self, index: RowIndex, report: Report):
        self._index, self._report = index, report
        self._rest: Generator[Numbered] | None = None
        self._held: Numbered | None = None

    def read(self, first: int, stop: int) -> Iterator[Numbered]:
        if self._index.seeks:
            yield from self._index.runs(np.array([first]), np.array([stop]), self._report)
            return
        self._rest = self._rest or self._index.onward(first, self._report)
        while (found := self._held or next(self._rest, None)) is not None:
            start, end = found.numbers.searchsorted([first, stop]).tolist()
            self._held = found.cut(end) if end < len(found.numbers) else None
            if start < end:
                yield found.cut(start, end)
            if found.numbers[-1] >= stop - 1:
                return

    def close(self) -> None:
        if self._rest is not None:
            self._rest.close()
        self._rest = self._held = None
