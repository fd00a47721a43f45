"""Turns a source's blocks into rows, on a reader."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, groupby, repeat

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.joining import runs_of, trimmed
from raydata_feed.columns.origin import Rows, counts_from
from raydata_feed.formats.records.source import RecordSource
from raydata_feed.formats.source import Block, Boundaries, Edge, Report, Stream
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Ints, Lane, SliceMark, Spread, segment_of
from raydata_feed.reader.backlog import dealt, groups_of
from raydata_feed.reader.caching import Entry
from raydata_feed.reader.reader import Reader, T, in_small_calls
from raydata_feed.storage.compression import Compressible


class Blocks:
    """Decodes a source's blocks, and runs the stages that go with the read."""

    def __init__(self, reader: Reader, source: int, chain: int, epoch: Epoch, streamed: bool, proved: Boundaries):
        self._proved = proved
        self._reader, self._number, self._chain, self._epoch, self._streamed = reader, source, chain, epoch, streamed
        self._source, self._stages = reader.work.sources[source], reader.work.chains[chain].stages
        if not reader.survey.plan_sizes.rules.reads_more:
            self._source = self._source.skipping_as_version_1()
        self._layout, self._call_rows = reader.layout(source, epoch), reader.survey.plan_sizes.chain_rows[chain]
        self._row_by_row = all(stage.row_by_row for stage in self._stages)
        self._caches = reader.work.chains[chain].cache is not None and not reader.tracing
        self._caches &= not self._layout.absent  # later epochs cut other blocks

    def lane(self, lane: Lane, afresh: bool = False) -> Iterator[Rows]:
        """`afresh` says that what the cache holds of its blocks may be wrong."""
        if lane.spread is not None:
            return self._spread(lane, lane.spread, afresh)
        return self._fetched(lane.blocks, self._runs(list(map(Block._make, lane.blocks.tolist())), afresh))

    def _spread(self, lane: Lane, spread: Spread, afresh: bool) -> Iterator[Rows]:
        """This window's share of the lane's reads. What they hold for later windows waits in the reader's backlog."""
        reader, name = self._reader, (self._number, lane.number)
        with reader.backlog.turn(self._epoch, name, spread.window) as waiting:
            yield from reader.timed("shuffle", waiting.due())
            for read in np.unique(spread.reads).tolist():
                runs, age = lane.blocks[spread.reads == read], spread.window - read
                if age and waiting.whole:
                    continue
                shares = self._fetched(runs, self._shares(runs, spread, age, afresh))
                for delay, rows in _unreported(shares, reader.report) if age else shares:
                    if delay == age:
                        yield trimmed(rows)  # a slice would keep the other windows' rows in memory
                    elif delay > age:
                        with reader.timing("shuffle"):
                            waiting.add(read + delay, rows)
                    del rows
            waiting.wanted = spread.reads[-1] + spread.width > spread.window + 1

    def _shares(self, runs: Ints, spread: Spread, age: int, afresh: bool) -> Iterator[tuple[int, Rows]]:
        """A read's rows, each with the number of windows by which it is delayed. Those below `age` may be left out."""
        blocks = list(map(Block._make, runs.tolist()))
        if self._row_by_row:
            for group in groups_of(self._runs(blocks, afresh)):
                with self._reader.timing("shuffle"):
                    shares = dealt(group, spread, self._layout)
                del group[:]
                while shares:
                    yield shares.pop()
            return
        # An edit may change which rows a call makes. A resume notices that only if they all go to one window.
        for block in self._split(blocks):
            # Neighbours go to different windows, so that each gets the same amount.
            turn, place = divmod(block.start // self._layout.block, spread.width)
            shard = int(self._layout.added.numbers(np.array(block.shard)))
            if (delay := (hashing.key(spread.key, shard, turn) + place) % spread.width) >= age:
                yield from zip(repeat(delay), self._runs([block], afresh))

    def _fetched(self, runs: Ints, batches: Iterator[T]) -> Iterator[T]:
        """Has an object store send the bytes of a lane's compressed files together."""
        if self._streamed and len(runs) > 1 and self._caches:
            store, firsts = self._reader.store(self._chain), np.minimum(runs[:, 1] + self._layout.block, runs[:, 2])
            runs = runs[[(self._chain, tuple(block)) not in store for block in np.c_[runs[:, :2], firsts].tolist()]]
        if not (self._streamed and len(runs) > 1 and isinstance(self._source, Compressible)):
            yield from batches
            return
        with self._source.compressions.holding(*runs.T.copy()):
            yield from batches

    def _split(self, runs: list[Block]) -> list[Block]:
        size = self._layout.block
        return [
            Block(shard, cut, min(cut + size, stop)) for shard, start, stop in runs for cut in range(start, stop, size)
        ]

    def _runs(self, blocks: list[Block], afresh: bool) -> Iterator[Rows]:
        marks, cached = self._layout.marks, self._caches
        # A stage that sees several rows at once gets the same calls in every epoch, so they never span two blocks.
        apart = self._reader.tracing or not self._row_by_row
        if not (apart or marks or cached):
            return self.rows(blocks)
        blocks = self._split(blocks)
        for block in blocks if cached and afresh else ():
            self._reader.store(self._chain).discard((self._chain, block))
        marked = {mark[1:3] for mark in marks}
        groups = (list(group) for _, group in groupby(blocks, lambda block: (apart or block[:2] in marked) and block))
        read = partial(self._cached, apart=apart) if cached else self.rows
        return chain.from_iterable(read(group, [_left(mark, group[0]) for mark in marks]) for group in groups)

    def rows(self, blocks: list[Block], left: list[int] | None = None, stop: int | None = None) -> Iterator[Rows]:
        """`left` and `stop` are as for `Reader.apply`."""
        if self._reader.tracing:
            shard, start, end = blocks[0]
            place = self._source.error(shard, start, f"the block from {start} to {end} was decoded")
            self._reader.tell(place)
        batches = self._decode(blocks)
        if not self._stages:
            return batches
        return self._staged(runs_of(batches, self._call_rows), left, 0, stop)

    def _staged(self, calls: Iterable[Rows], left: list[int] | None, start: int, stop: int | None) -> Iterator[Rows]:
        apply = partial(self._reader.apply, self._chain, epoch=self._epoch, left=left, start=start, stop=stop)
        # A generator expression would keep its latest rows alive, in each of a window's unfinished lanes.
        return chain.from_iterable(in_small_calls(apply, rows) for rows in calls)

    def _cached(self, blocks: list[Block], left: list[int], apart: bool) -> Iterator[Rows]:
        """An entry is a block, with a message for each call, so that later stages get the same calls as without."""
        reader, chain = self._reader, self._chain
        store, cached = reader.store(chain), reader.work.chains[chain].cached

        def batches() -> Iterator[Rows]:
            for held, run in groupby(blocks, lambda block: (chain, block) in store):
                group = list(run)
                if not held and store.full:
                    reader.report.counts["cache_misses"] += len(group)
                    yield from self.rows(group, left, cached)
                elif not held and len(group) > 1 and self._source.placed and not (self._streamed or store.damaged):
                    yield from self._kept_together(group, left, cached)
                else:
                    for block in group:
                        yield from reader.remembered(chain, block, self.rows([block], left, cached))

        if cached == len(self._stages):
            return batches()
        calls = batches() if apart else runs_of(batches(), self._call_rows)
        return self._staged(calls, left, cached, None)

    def _kept_together(self, blocks: list[Block], left: list[int], cached: int) -> Iterator[Rows]:
        """Reads many blocks in one go, which an object store needs, and sorts their rows into entries by origin."""
        reader, store, entries, seen = (
            self._reader,
            self._reader.store(self._chain),
            [Entry() for _ in blocks],
            Report(),
        )
        starts = [block[:2] for block in blocks]

        def counted(batches: Iterator[Rows]) -> Iterator[Rows]:
            for rows in batches:
                for entry, records in zip(entries, counts_from(rows, starts), strict=True):
                    entry.report.records += records
                yield rows

        reader.report.counts["cache_misses"] += len(blocks)
        calls = runs_of(counted(self._decode(blocks)), self._call_rows)
        for rows in reader.reported(self._staged(calls, left, 0, cached), seen):
            with reader.timing("cache"):
                first = 0
                for entry, count in zip(entries, counts_from(rows, starts), strict=True):
                    store.write(entry, rows.slice(first, count))
                    first += count
            yield rows
        if seen.skipped or seen.ignored:  # there is no telling whose they are, so from now on each block is read alone
            store.damaged = True
            for block in blocks if store.lasts else ():  # or every run would find them missing, and end up here
                again = reader.remembered(self._chain, block, self.rows([block], left, cached))
                deque(_unreported(again, reader.report), maxlen=0)
            return
        found = {(edge[0], edge[1], edge[3] == Edge.END): edge for edge in seen.all_edges().tolist()}
        for (shard, start, stop), entry in zip(blocks, entries, strict=True):
            if edges := [found[end] for end in ((shard, start, False), (shard, stop, True)) if end in found]:
                entry.report.edges.append(np.array(edges, np.int64))
            store.keep((self._chain, Block(shard, start, stop)), entry)

    def _decode(self, blocks: list[Block]) -> Iterator[Rows]:
        report = self._reader.report
        if self._streamed:
            batches = self._from_streams(blocks)
        else:
            batches = self._source.read_proved(blocks, report, self._proved)
        skipped = report.skipped
        for rows in self._reader.timed(self._source.kind, batches):
            report.undecoded += report.skipped - skipped
            report.records += rows.num_rows
            yield rows
            skipped = report.skipped  # the stages may have added theirs, or another call may have begun
        report.undecoded += report.skipped - skipped

    def _from_streams(self, blocks: list[Block]) -> Iterator[Rows]:
        with closing(self._streams(blocks)) as reads:
            if isinstance(self._source, RecordSource):
                yield from self._source.read_streams(reads, self._reader.report)
            else:
                for stream, stop in reads:
                    yield from stream.read(stop, self._reader.report)

    def _streams(self, blocks: list[Block]) -> Generator[tuple[Stream, int], None, None]:
        """For each block its stream, moved to the block's start, and its stop. Each is read before the next is got."""
        streams = self._reader.streams
        for block in blocks:
            size = int(self._source.shards.sizes[block.shard])
            segment = Block(block.shard, *segment_of(self._layout, size, block.start))
            key = (self._epoch, (self._number, segment))
            if key in streams and streams[key][0] <= block.start:
                offset, stream = streams.pop(key)
            else:
                offset, stream = segment.start, self._source.stream(segment)
            kept = False
            try:
                if offset < block.start:
                    stream.skip(block.start)
                yield stream, block.stop
                if kept := block.stop < segment.stop:
                    if key in streams:  # that one is further on, but several earlier reads may be being made again
                        streams[key][1].close()
                    streams[key] = block.stop, stream
            finally:
                if not kept:
                    stream.close()


def _unreported(items: Iterator[T], report: Report) -> Iterator[T]:
    """For what is read a second time. Its records and damage were counted the first time."""
    while True:
        before = report.copy()
        item = next(items, None)
        report.restore(before)
        if item is None:
            return
        yield item


def _left(mark: SliceMark, block: Block) -> int:
    """The rows from the start of a block up to a mark: none if it is behind, and no end of them if it is ahead."""
    return mark.rows if mark[1:3] == block[:2] else sys.maxsize * (mark[1:3] > block[:2])
