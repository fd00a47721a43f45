"""The node that reads a source, window by window, and mixes each window if the source is shuffled.

A window is read in lanes. A lane whose rows decode to more than its share of the buffer comes in several pieces, and a
window that comes out too large is mixed in several parts, each with the next piece of every lane. The restart point is
`[window, part, edges]`, where `edges` is the hash of the record boundaries found before the window.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import xor
from typing import Any, NamedTuple

from raydata_feed.control.budget import Budget
from raydata_feed.control.chunks import Chunk, Chunks, Run
from raydata_feed.control.plan import CALL_BYTES, Lane, Plan
from raydata_feed.control.pool import Member, Output, Pool
from raydata_feed.control.program import Graph, ReadNode
from raydata_feed.control.reading import Piece, Read, Reads
from raydata_feed.control.shuffler import ShufflerLink
from raydata_feed.control.survey import Cuts
from raydata_feed.control.tasks import Blame, Gather
from raydata_feed.control.waiting import Slots, ahead, all_of, spawn
from raydata_feed.errors import FeedError

# The sample's estimate is never exact. These two shape the order.
PIECE_SLACK = 1.5  # a piece may hold this much of its lane's share of the buffer
PART_SLACK = 1.25  # a part takes more pieces until it holds this much of the buffer

CALLS_A_READER = 2  # in a window, where it has that many lanes


class _Rows(NamedTuple):
    output: Output
    rows: int
    size: int
    place: int | None = None  # within the output, if that holds several pieces


@dataclass
class _Lane:
    """A lane that is being read."""

    task: Read
    after: asyncio.Future[Member] | None  # the reader that has its stream open, once the call before has ended
    ended: asyncio.Future[Member]
    reader: Member | None = None


@dataclass
class _Window:
    """A window that is being read."""

    number: int
    lanes: list[_Lane]  # those with pieces left
    part: int = -1
    outputs: list[_Rows] = field(default_factory=list)  # of the latest part
    edges: dict[int, int] = field(default_factory=dict)


class Windows:
    def __init__(self, node: ReadNode, graph: Graph, cuts: Cuts, budget: Budget, pool: Pool, shuffler: ShufflerLink):
        self._node, self._pool, self._shuffler = node, pool, shuffler
        self._layout = cuts.layouts[node.source]
        self._plan = Plan(*graph.shards[node.source], self._layout)
        self._stage_rows = 0 if node.next_chain is None else cuts.chain_rows[node.next_chain]
        # Epochs share the slots, so reading ahead into the next one takes no more memory than reading within one.
        self._slots = Slots(
            lambda: budget.windows(pool.size, graph.buffers) if node.shuffle else budget.calls(pool.size)
        )

    async def chunks(self, run: Run, restart: list[int] | None) -> Chunks:
        if restart is not None and not (isinstance(restart, list) and restart[0] < self._plan.windows):
            raise FeedError("the checkpoint is damaged: its position is not in this dataset")
        first, first_part, edges = restart or (0, 0, 0)
        unmatched: dict[int, int] = {}
        async with aclosing(ahead(self._jobs(run, first, first_part), self._slots)) as windows:
            async for window in windows:
                async with aclosing(self._parts(run, window, edges)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                        del chunk
                edges = reduce(xor, window.edges.values(), edges)
                _merge(unmatched, window.edges)
        if edges:
            await self._disagree(unmatched, whole_epoch=first == 0)

    async def _jobs(
        self, run: Run, first: int, first_part: int
    ) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, _Window]], None]:
        node, ends = self._node, dict[int, asyncio.Future[Member]]()
        for number in range(first, self._plan.windows):
            if node.shuffle:
                lanes = await self._shuffler("window", node.source, self._layout, node.shuffle.seed, run.epoch, number)
            else:
                lanes = self._plan.in_order(number)
            size = sum(lane.size for lane in lanes)
            window = _Window(number, [self._lane(run, number, lane, size, ends) for lane in lanes])
            yield partial(self._next_part, run, window, first_part if number == first else 0)
        run.all_read.set()

    def _lane(self, run: Run, window: int, lane: Lane, size: int, ends: dict[int, asyncio.Future[Member]]) -> _Lane:
        node = self._node
        budget = node.shuffle.buffer_bytes * lane.size / size if node.shuffle else CALL_BYTES
        task = Read(
            node.source, node.chain, run.epoch, window, lane, max(1, int(budget * PIECE_SLACK)), bool(node.shuffle)
        )
        # In file order one stream follows another, so they all count as one lane here.
        line = lane.number if node.shuffle else 0
        after = ends.get(line) if lane.continues(self._layout) else None
        ended = asyncio.get_running_loop().create_future()
        if lane.streamed:
            ends[line] = ended
        return _Lane(task, after, ended)

    async def _parts(self, run: Run, window: _Window, edges: int) -> Chunks:
        while True:
            outputs, restart, skip = window.outputs, [window.number, window.part, edges], 0
            window.outputs = []
            following = spawn(self._next_part(run, window, window.part + 1)) if window.lanes else None
            try:
                while outputs:
                    rows, size = outputs[0][1:3]
                    yield Chunk(outputs.pop(0)[0], 0, rows, size, restart, skip)
                    skip += rows
                if following is None:
                    return
                await following
            finally:
                if following:
                    following.cancel()

    async def _next_part(self, run: Run, window: _Window, part: int) -> _Window:
        """Reads on to the end of `part`, and leaves its chunks in `window.outputs`."""
        pieces: list[_Rows] = []
        while window.part < part:
            window.part += 1
            pieces.clear()
            await self._read_part(run, window, pieces)
        if pieces and self._node.shuffle:
            rows, size = sum(piece.rows for piece in pieces), sum(piece.size for piece in pieces)
            seed = self._node.shuffle.seed
            mix = await self._shuffler("mix", seed, run.epoch, window.number, part, rows, size, self._stage_rows)
            priority = (run.epoch.number, window.number)
            inputs = {output: number for number, output in enumerate(dict.fromkeys(each.output for each in pieces))}
            task = Gather(rows, mix, [(inputs[piece.output], piece.place) for piece in pieces])
            done = await self._pool.run(task, list(inputs), priority=priority)
            pieces = list(map(_Rows, done.outputs, done.outcome.counts, done.outcome.sizes))
        window.outputs = pieces
        return window

    async def _read_part(self, run: Run, window: _Window, pieces: list[_Rows]) -> None:
        enough = self._node.shuffle.buffer_bytes * PART_SLACK if self._node.shuffle else 1
        size = 0
        by_lane: dict[tuple[bool, int], list[_Rows]] = {}
        while window.lanes and size < enough:
            calls = await all_of(self._read_pieces(run, lanes) for lanes in self._calls(window.lanes))
            lanes, window.lanes = window.lanes, []
            for lane, (rows, piece) in zip(lanes, (read for call in calls for read in call), strict=True):
                _merge(window.edges, piece.edges)
                if piece.rows:
                    by_lane.setdefault((lane.task.lane.streamed, lane.task.lane.number), []).append(rows)
                    size += piece.size
                if piece.more:
                    window.lanes.append(lane)
        # In file order, so that the mix of data that fits one window does not depend on how it was cut or compressed.
        pieces += [piece for _, lane_pieces in sorted(by_lane.items()) for piece in lane_pieces]

    def _calls(self, lanes: list[_Lane]) -> list[list[_Lane]]:
        """Lanes share a call where readers are few, unless one has state on a reader. The order does not change."""
        if self._node.cached or any(lane.task.lane.streamed or lane.task.piece for lane in lanes):
            return [[lane] for lane in lanes]
        count = min(len(lanes), CALLS_A_READER * self._pool.size)
        return [lanes[len(lanes) * call // count : len(lanes) * (call + 1) // count] for call in range(count)]

    async def _read_pieces(self, run: Run, lanes: list[_Lane]) -> list[tuple[_Rows, Piece]]:
        first, alone = lanes[0], len(lanes) == 1
        if first.after is not None:
            first.reader, first.after = await asyncio.shield(first.after), None
        task = first.task
        done = await self._pool.run(
            task if alone else Reads([lane.task for lane in lanes]),
            priority=(run.epoch.number, task.window),
            lane=task.lane.number if alone else None,
            pinned=self._node.cached or (task.lane.streamed and bool(self._node.shuffle) and self._plan.windows > 1),
            reader=first.reader,
        )
        reads = []
        for place, (lane, piece) in enumerate(zip(lanes, run.tally.note(done).outcome.value, strict=True)):
            lane.task, lane.reader = replace(lane.task, piece=lane.task.piece + 1), done.reader
            if not piece.more:
                lane.ended.set_result(done.reader)
            reads.append((_Rows(done.outputs[0], piece.rows, piece.size, None if alone else place), piece))
        return reads

    async def _disagree(self, unmatched: dict[int, int], whole_epoch: bool) -> None:
        cause = (
            "two neighbouring blocks disagree on where a record starts, so this epoch has wrong or missing rows. "
            "Either the file changed during the run, or a record longer than a block holds text or bytes that look "
            "like records. Pass scan=True for a CSV file; compress any other with gzip, so that it is read in order"
        )
        if not whole_epoch:
            cause = f"in this file or another of the source, {cause}"
        await self._pool.run(Blame(self._node.source, min(unmatched, default=0), cause))


def _merge(hashes: dict[int, int], more: dict[int, int]) -> None:
    for shard, value in more.items():
        if value := hashes.pop(shard, 0) ^ value:
            hashes[shard] = value
