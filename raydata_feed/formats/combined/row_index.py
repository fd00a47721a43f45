"""Reads a source's rows by their number, whatever its format.

Rows are numbered in file order from 0. A bad record that is skipped keeps its number, so it moves no other row. Damage
that hides how many records it took is an error, even on request, since no later number would be sure.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from raydata_feed import ordering
from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, origin
from raydata_feed.errors import DataError
from raydata_feed.formats.numbered import Runs
from raydata_feed.formats.records.framing import Break
from raydata_feed.formats.records.source import RecordSource
from raydata_feed.formats.source import Block, Report, Source
from raydata_feed.formats.walking import Walker
from raydata_feed.storage.base import Ints

MARK_BYTES = 4 << 10  # of a file of records, between the records whose numbers are kept
MOST_MARKS = 1 << 20  # larger data has them further apart
_UNSURE = ". zip cannot skip this: it does not show how many rows are lost, so later rows might get wrong partners"


class Numbered(NamedTuple):
    rows: Rows
    numbers: Ints  # ascending

    def cut(self, start: int, stop: int | None = None) -> Numbered:
        numbers = self.numbers[start:stop]
        return Numbered(self.rows.slice(start, len(numbers)), numbers)

    def within(self, firsts: Ints, stops: Ints) -> Iterator[Numbered]:
        """Those of the rows whose numbers lie in these ranges, if there are any."""
        edges = zip(*(self.numbers.searchsorted(side).tolist() for side in (firsts, stops)), strict=True)
        if parts := [self.cut(start, stop) for start, stop in edges if start < stop]:
            yield Numbered(join([part.rows for part in parts]), np.concatenate([part.numbers for part in parts]))


class RowIndex:
    """Made where a pipeline is written, and pickled to readers. It reads a source that cannot tell its rows.

    A mark is a place from which rows can be read: a segment's start, or a record every few KiB of a plain file.
    """

    def __init__(self, source: Source):
        self.source = source
        self.walker = walker = Walker(source, source.sample())
        counts = source.row_counts()
        self._told = counts is not None  # whether each row's origin has its number in its shard
        of_records = isinstance(source, RecordSource) and source.placed
        # Whether a run of rows can be read at any place. If not, its segment is read from the start.
        self.seeks = bool(source.placed and (self._told or of_records) and not walker.streamed.any())
        self._lost = np.zeros(0, np.int64)  # the numbers of skipped records, unless the origin tells them
        if counts is None:
            self._marks, self._firsts = self._count()
        else:
            for shard in np.flatnonzero(counts < 0)[:1].tolist():
                raise self._unsure(int(walker.firsts[shard]))
            shards, starts, _ = walker.segments.T
            inner = np.flatnonzero(starts)
            before = np.zeros(len(shards), np.int64)
            before[inner] = [source.rows_before(shard, start) for shard, start, _ in walker.segments[inner].tolist()]
            self._marks = walker.segments
            self._firsts = np.append(running_total(counts)[shards] + before, counts.sum())
        # The number of each shard's first row.
        self._starts = self._firsts[self._marks[:, 0].searchsorted(np.arange(len(source.shards.sizes) + 1))]
        self.total = int(self._firsts[-1])
        # A small stream, such as a file of labels, would make the other members streams too, which mix less well.
        held = not self.seeks and self.total * walker.row_bytes <= ordering.ZIP_HELD_BYTES
        self._held = _Held() if held else None
        self.seeks |= held

    @property
    def complete(self) -> bool:
        """Whether each number is sure to have its row."""
        return self.source.known_count() is not None if self._told else not len(self._lost)

    @property
    def grain(self) -> int:
        """The fewest rows that are worth a read of their own, if it `seeks`."""
        return self.walker.grain if self._held is None else 0

    @property
    def entries(self) -> Ints:
        """The numbers at which reading can start with no waste, unless it `seeks`."""
        return self._firsts[:-1]

    def place(self, number: int) -> tuple[int, int]:
        """A row's shard, and its number there."""
        shard = min(int(self._starts.searchsorted(number, "right")), len(self._starts) - 1) - 1
        return shard, number - int(self._starts[shard])

    def runs(self, firsts: Ints, stops: Ints, report: Report) -> Iterator[Numbered]:
        """The rows of these ascending ranges of numbers, if it `seeks`. No range is empty."""
        if self._held is not None:
            yield from self._held.runs(self, firsts, stops, report)
            return
        lows, highs = self._firsts.searchsorted(firsts, "right") - 1, self._firsts.searchsorted(stops)
        owner, marks = np.arange(len(lows)).repeat(highs - lows), _ranges(lows, highs)
        if self._told:  # each mark is a shard
            shards, starts = self._marks[marks, 0], self._firsts[marks]
            begins, ends = np.maximum(firsts[owner], starts), np.minimum(stops[owner], self._firsts[marks + 1])
            blocks = self.source.blocks_of(np.column_stack([shards, begins - starts, ends - starts])[begins < ends])
            for rows in self.source.read(list(map(Block._make, blocks.tolist())), report):
                if rows.num_rows:
                    yield self._with_numbers(rows)
            return
        marks = np.unique(marks)
        table = self._marks[marks]
        opens = np.flatnonzero(np.append(True, (np.diff(marks) > 1) | (np.diff(table[:, 0]) > 0)))
        closes = np.append(opens[1:], len(marks)) - 1
        joined = list(map(Block._make, np.column_stack([table[opens, :2], table[closes, 2]]).tolist()))
        numbers = self._kept(_ranges(self._firsts[marks[opens]], self._firsts[marks[closes] + 1]))
        for rows in self.source.read_proved(joined, report, {block[:2]: block.start for block in joined}):
            found, numbers = Numbered(rows, numbers[: rows.num_rows]), numbers[rows.num_rows :]
            if len(found.numbers) < rows.num_rows:
                raise self._changed(joined[0].shard)
            yield from found.within(firsts, stops)
        if len(numbers):
            raise self._changed(joined[-1].shard)

    def onward(self, first: int, report: Report) -> Generator[Numbered]:
        """The rows from the start of the segment that holds `first` on, where marks are segments."""
        for segment in range(int(self._firsts.searchsorted(first, "right")) - 1, len(self._marks)):
            number, stop = self._firsts[segment : segment + 2].tolist()
            with closing(self.walker.rows(segment, report)) as runs:
                for rows, _ in runs:
                    if self._told:
                        yield self._with_numbers(rows)
                        continue
                    lost = np.diff(self._lost.searchsorted([number, stop])).item()
                    numbers = self._kept(np.arange(number, min(number + rows.num_rows + lost, stop)))[: rows.num_rows]
                    if len(numbers) < rows.num_rows:
                        raise self._changed(self.walker.segment(segment).shard)
                    number = int(numbers[-1]) + 1
                    yield Numbered(rows, numbers)
            if not self._told and len(self._kept(np.arange(number, stop))):
                raise self._changed(self.walker.segment(segment).shard)

    def _with_numbers(self, rows: Rows) -> Numbered:
        shards, offsets = origin(rows)
        return Numbered(rows, self._starts[shards] + self.source.row_numbers(offsets))

    def _kept(self, numbers: Ints) -> Ints:
        return numbers[~np.isin(numbers, self._lost)] if len(self._lost) else numbers

    def _count(self) -> tuple[Ints, Ints]:
        """Each mark's (shard, start, stop), and the number of the first record of each, followed by the total."""
        spacing = max(MARK_BYTES, int(self.source.shards.sizes.sum()) // MOST_MARKS)
        marks, firsts, lost, total = [], [], [self._lost], 0
        for segment, (shard, start, stop) in enumerate(self.walker.segments.tolist()):
            starts, numbers = [np.array([start])], [np.array([total])]
            for offsets, bad in self._records(segment):
                if self.seeks:
                    chosen = np.unique(offsets.searchsorted(np.arange(offsets[0] + spacing, offsets[-1] + 1, spacing)))
                    chosen = np.append(0, chosen) if offsets[0] >= starts[-1][-1] + spacing else chosen
                    starts += [offsets[chosen]] if len(chosen) else []
                    numbers.append(total + chosen)
                lost.append(total + offsets.searchsorted(bad))
                total += len(offsets)
            cuts = np.concatenate([*starts, [stop]])
            marks.append(np.column_stack([np.full(len(cuts) - 1, shard), cuts[:-1], cuts[1:]]))
            firsts += numbers
        self._lost = np.concatenate(lost)
        return np.concatenate(marks), np.concatenate([*firsts, [total]])

    def _records(self, segment: int) -> Iterator[tuple[Ints, Ints]]:
        """The offsets of a segment's rows and bad records, a run at a time, each with those of the bad ones."""
        source, report = self.source, Report()
        if not (isinstance(source, RecordSource) and source.placed):
            for rows, _ in self.walker.rows(segment, report):
                yield origin(rows)[1], self._lost
            if report.skipped:
                raise _refusal(report.errors[0])
            return
        shard = self.walker.segment(segment).shard
        source.compressions.check(np.array([shard]))
        with closing(source.scan(shard)) as scan:
            for found in scan:
                report.clear()
                offsets = [origin(rows)[1] for rows in source.deliver(shard, [found], report)]
                if isinstance(found, Break):
                    raise _refusal(report.errors[0])
                bad = np.array([error.offset for error in report.errors], np.int64)
                for error, at in zip(report.errors, found.offsets.searchsorted(bad).tolist(), strict=True):
                    text = found.data[found.starts[at] : found.stops[at]].tobytes().rstrip(b"\r\n")
                    if source.framing.is_text and (b"\n" in text or b"\0" in text):  # it may have swallowed lines
                        raise _refusal(error)
                if offsets or len(bad):
                    yield np.sort(np.concatenate([*offsets, bad])) if len(bad) else offsets[0], bad

    def _unsure(self, segment: int) -> DataError:
        """The error for a file whose rows cannot be counted, if reading it does not raise one."""
        report = Report()
        for _ in self.walker.rows(segment, report):
            pass
        shard = self.walker.segment(segment).shard
        return _refusal(report.errors[0] if report.errors else self.source.error(shard, 0, "the file is damaged"))

    def _changed(self, shard: int) -> DataError:
        cause = "this file, or one beside it, no longer has the rows that zip counted. Make the dataset again"
        return DataError(cause, self.source.error(shard, 0, cause).path)


class _Held:
    """All the rows of a small source, read once in each process that needs them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: list[Numbered] | None = None
        self._errors: list[DataError] = []
        self._lost = np.zeros(0, np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def runs(self, index: RowIndex, firsts: Ints, stops: Ints, report: Report) -> Iterator[Numbered]:
        with self._lock:
            if self._runs is None:
                said, lost = Report(), np.ones(index.total, np.bool_)
                runs = list(index.onward(0, said))
                for run in runs:
                    lost[run.numbers] = False
                self._runs, self._errors, self._lost = runs, said.errors, np.flatnonzero(lost)
        if len(missing := _ranges(self._lost.searchsorted(firsts), self._lost.searchsorted(stops))):
            one_each = len(self._errors) == len(self._lost)
            report.errors += [self._errors[each] for each in missing.tolist()] if one_each else self._errors
        for run in self._runs:
            if run.numbers[0] < stops[-1] and firsts[0] <= run.numbers[-1]:
                yield from run.within(firsts, stops)


def _ranges(firsts: Ints, stops: Ints) -> Ints:
    return Runs(firsts, firsts, stops - firsts).numbers()


def _refusal(error: DataError) -> DataError:
    return DataError(error.cause + _UNSURE, error.path, error.offset, error.line)
