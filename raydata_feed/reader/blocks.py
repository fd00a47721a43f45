"""Turns a source's blocks into rows, on a reader."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby

import numpy as np

from raydata_feed.columns.joining import runs_of
from raydata_feed.columns.origin import Rows, counts_from
from raydata_feed.formats.source import Block, Boundaries, Edge, Report
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Lane, SliceMark, segment_of
from raydata_feed.reader.caching import Entry
from raydata_feed.reader.reader import Reader, in_small_calls


class Blocks:
    """Decodes a source's blocks, and runs the stages that go with the read."""

    def __init__(self, reader: Reader, source: int, chain: int, epoch: Epoch, streamed: bool, proved: Boundaries):
        self._proved = proved
        self._reader, self._number, self._chain, self._epoch, self._streamed = reader, source, chain, epoch, streamed
        self._source, self._stages = reader.work.sources[source], reader.work.chains[chain].stages
        self._layout, self._call_rows = (
            reader.survey.plan_sizes.layouts[source],
            reader.survey.plan_sizes.chain_rows[chain],
        )

    def lane(self, lane: Lane, afresh: bool = False) -> Iterator[Rows]:
        """`afresh` says that what the cache holds of its blocks may be wrong."""
        blocks = list(map(Block._make, lane.blocks.tolist()))
        marks, size = self._layout.marks, self._layout.block
        # A stage that sees several rows at once gets the same calls in every epoch, so they never span two blocks.
        apart = self._reader.tracing or not all(stage.row_by_row for stage in self._stages)
        cached = self._reader.work.chains[self._chain].cache is not None and not self._reader.tracing
        if not (apart or marks or cached):
            return self.rows(blocks)
        blocks = [
            Block(shard, cut, min(cut + size, stop))
            for shard, start, stop in blocks
            for cut in range(start, stop, size)
        ]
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
            return
        found = {(edge[0], edge[1], edge[3] == Edge.END): edge for edge in seen.all_edges().tolist()}
        for (shard, start, stop), entry in zip(blocks, entries, strict=True):
            if edges := [found[end] for end in ((shard, start, False), (shard, stop, True)) if end in found]:
                entry.report.edges.append(np.array(edges, np.int64))
            store.keep((self._chain, Block(shard, start, stop)), entry)

    def _decode(self, blocks: list[Block]) -> Iterator[Rows]:
        report = self._reader.report
        if self._streamed:
            batches: Iterator[Rows] = (rows for block in blocks for rows in self._stream(block))
        else:
            batches = self._source.read_proved(blocks, report, self._proved)
        skipped = report.skipped
        for rows in self._reader.timed(self._source.kind, batches):
            report.undecoded += report.skipped - skipped
            report.records += rows.num_rows
            yield rows
            skipped = report.skipped  # the stages may have added theirs, or another call may have begun
        report.undecoded += report.skipped - skipped

    def _stream(self, block: Block) -> Iterator[Rows]:
        streams, size = self._reader.streams, int(self._source.shards.sizes[block.shard])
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
            yield from stream.read(block.stop, self._reader.report)
            if kept := block.stop < segment.stop and key not in streams:
                streams[key] = block.stop, stream
        finally:
            if not kept:
                stream.close()


def _left(mark: SliceMark, block: Block) -> int:
    """The rows from the start of a block up to a mark: none if it is behind, and no end of them if it is ahead."""
    return mark.rows if mark[1:3] == block[:2] else sys.maxsize * (mark[1:3] > block[:2])
