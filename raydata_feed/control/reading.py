"""The task that reads a lane of a window, in pieces of bounded size."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import row_sizes, total_size
from raydata_feed.control.plan import Lane, segment_of
from raydata_feed.control.reader import Reader, Task
from raydata_feed.control.shuffler import Epoch
from raydata_feed.formats.source import Block, Report


class Piece(NamedTuple):
    more: bool  # whether the lane has another piece
    edges: dict[int, int]  # by shard, a hash of the boundaries found; each is found twice an epoch, and so cancels


@dataclass(frozen=True)
class Read(Task):
    """Gives piece number `piece` of a lane, where a piece is the longest run of rows within `limit` bytes."""

    source: int
    chain: int
    epoch: Epoch
    window: int
    lane: Lane
    limit: int
    piece: int = 0

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Piece]:
        reader.forget(before=self.epoch.number - 1)
        name = (self.source, self.window, self.lane.number, self.lane.streamed)
        pieces = reader.unfinished.pop((self.epoch, (name, self.piece)), None)
        if pieces is None:
            pieces = _pieces(self._rows(reader), self.limit)
            for _ in range(self.piece):
                next(pieces)
            reader.report.clear()
        rows, more = next(pieces)
        if more:
            reader.unfinished[self.epoch, (name, self.piece + 1)] = pieces
        return [reader.finish(self.chain, rows)], Piece(more, _hash_edges(reader.report))

    def _rows(self, reader: Reader) -> Iterator[Rows]:
        stages = reader.work.chains[self.chain].stages
        call_rows = reader.survey.cuts.chain_rows[self.chain]
        # A stage that sees several rows at once gets the same calls in every epoch, so they never span two blocks.
        apart = not all(stage.row_by_row for stage in stages)
        for blocks in self._groups(reader, apart):
            batches = self._decode(reader, blocks)
            if stages:
                batches = (reader.apply(self.chain, rows, self.epoch) for rows in _calls(batches, call_rows))
            yield from batches

    def _groups(self, reader: Reader, apart: bool) -> Iterator[list[Block]]:
        blocks = list(map(Block._make, self.lane.blocks.tolist()))
        if not apart:
            yield blocks
            return
        size = reader.survey.cuts.layouts[self.source].block
        for shard, start, stop in blocks:
            for offset in range(start, stop, size):
                yield [Block(shard, offset, min(offset + size, stop))]

    def _decode(self, reader: Reader, blocks: list[Block]) -> Iterator[Rows]:
        source = reader.work.sources[self.source]
        if self.lane.streamed:
            batches: Iterator[Rows] = (rows for block in blocks for rows in self._stream(reader, block))
        else:
            batches = source.read(blocks, reader.report)
        while True:
            with reader.timing(source.kind):
                rows = next(batches, None)
            if rows is None:
                return
            yield rows

    def _stream(self, reader: Reader, block: Block) -> Iterator[Rows]:
        source = reader.work.sources[self.source]
        layout = reader.survey.cuts.layouts[self.source]
        segment = Block(block.shard, *segment_of(layout, int(source.shards.sizes[block.shard]), block.start))
        key = (self.epoch, (self.source, segment))
        if key in reader.streams and reader.streams[key][0] <= block.start:
            offset, stream = reader.streams.pop(key)
        else:
            offset, stream = segment.start, source.stream(segment)
        kept = False
        try:
            if offset < block.start:
                stream.skip(block.start)
            yield from stream.read(block.stop, reader.report)
            if kept := block.stop < segment.stop and key not in reader.streams:
                reader.streams[key] = block.stop, stream
        finally:
            if not kept:
                stream.close()


def _calls(batches: Iterable[Rows], count: int) -> Iterator[Rows]:
    """Cuts rows into runs of `count`, wherever the format happened to cut them."""
    held: list[Rows] = []
    room = count
    for rows in batches:
        while rows.num_rows >= room:
            yield join([*held, rows.slice(0, room)])
            rows, held, room = rows.slice(room), [], count
        if rows.num_rows:
            held.append(rows)
            room -= rows.num_rows
    if held:
        yield join(held)


def _pieces(batches: Iterable[Rows], limit: int) -> Generator[tuple[Rows, bool], None, None]:
    """Cuts rows by their decoded size alone, and says with each piece whether another follows."""
    held: list[Rows] = []
    room = limit
    for rows in batches:
        if not rows.num_rows:
            continue
        size, start, used = total_size(rows), 0, 0
        if size > room:
            ends = np.cumsum(row_sizes(rows))
            # A piece holds at least one row, however large.
            while (stop := max(int(np.searchsorted(ends, used + room, "right")), start + (not held))) < rows.num_rows:
                yield join([*held, rows.slice(start, stop - start)]), True
                start, used, held, room = stop, int(ends[stop - 1]) if stop else 0, [], limit
        held.append(rows.slice(start))
        room -= size - used
    yield join(held), False


def _hash_edges(report: Report) -> dict[int, int]:
    if not report.edges:
        return {}
    shards, cuts, found = (np.concatenate(column) for column in zip(*report.edges, strict=True))
    hashes: dict[int, int] = {}
    for shard, value in zip(shards.tolist(), hashing.scramble(0, shards, cuts, found).tolist(), strict=True):
        hashes[shard] = hashes.get(shard, 0) ^ (value >> 32)
    return hashes
