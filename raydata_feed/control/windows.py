"""The node that reads a source, window by window, and mixes each window if the source is shuffled.

A window is read in lanes. A lane whose rows decode to more than its share of the buffer comes in several pieces, and a
window that comes out too large is mixed in several parts, each with the next piece of every lane. The restart point is
`[window, part, edges]`, where `edges` is the hash of the record boundaries found before the window.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import xor
from typing import Any, NamedTuple, cast

from raydata_feed.control.budget import Budget
from raydata_feed.control.chunks import Chunk, Chunks, Run
from raydata_feed.control.jobs import Member, Output, Priority
from raydata_feed.control.plan import CALL_BYTES, Lane, Plan
from raydata_feed.control.pool import Pool
from raydata_feed.control.program import Graph, ReadNode
from raydata_feed.control.reading import Gather, Hold, Piece, Read, Release, Share
from raydata_feed.control.shuffler import ShufflerLink
from raydata_feed.control.survey import Cuts
from raydata_feed.control.tasks import Blame
from raydata_feed.control.waiting import Slots, ahead, all_of, spawn
from raydata_feed.errors import FeedError

# The sample's estimate is never exact. These two shape the order.
PIECE_SLACK = 1.5  # a piece may hold this much of its lane's share of the buffer
PART_SLACK = 1.25  # a part takes more pieces until it holds this much of the buffer

CALLS_A_READER = 2  # in a window, where it has that many lanes
QUICK_SECONDS = 0.05  # a window that takes each reader less than this goes before all other work


class _Rows(NamedTuple):
    """Rows within an output, or within what a reader holds."""

    place: Output | Read
    first: int
    rows: int
    size: int


@dataclass
class _Lane:
    """A lane that is being read."""

    share: Share  # its next piece
    after: asyncio.Future[Member] | None  # the reader that has its stream open, once the call before has ended
    ended: asyncio.Future[Member]
    reader: Member | None = None


@dataclass
class _Window:
    """A window that is being read."""

    number: int
    lanes: list[_Lane]  # those with pieces left
    priority: Priority
    seconds: float = 0  # that readers have spent on it
    part: int = -1
    holder: Member | None = None  # the reader that both reads and gathers its first part, if one does
    chunks: deque[Chunk] = field(default_factory=deque)  # of the latest part, as yet without their restart point
    edges: dict[int, int] = field(default_factory=dict)


class Windows:
    def __init__(self, node: ReadNode, graph: Graph, cuts: Cuts, budget: Budget, pool: Pool, shuffler: ShufflerLink):
        self._node, self._budget, self._pool, self._shuffler = node, budget, pool, shuffler
        self._layout = cuts.layouts[node.source]
        self._plan = Plan(*graph.shards[node.source], self._layout)
        self._stage_rows = 0 if node.next_chain is None else cuts.chain_rows[node.next_chain]
        self._streams_go_on = bool(node.shuffle) and self._plan.windows > 1  # from one window into the next
        self._holders: set[Member] = set()
        self._begun = False
        self._seconds = float("inf")  # spent on reading the latest window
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
            priority: Priority = (run.epoch.number, number)
            if node.shuffle and self._seconds < QUICK_SECONDS * self._pool.size:
                # Behind the stages' calls it would be read only once they ran out, and most readers would then idle.
                priority = (-1, *priority)
            window = _Window(number, [self._lane(lane, size, ends) for lane in lanes], priority)
            yield partial(self._next_part, run, window, first_part if number == first else 0)
        run.all_read.set()

    def _lane(self, lane: Lane, size: int, ends: dict[int, asyncio.Future[Member]]) -> _Lane:
        node = self._node
        budget = node.shuffle.buffer_bytes * lane.size / size if node.shuffle else CALL_BYTES
        # In file order one stream follows another, so they all count as one lane here.
        line = lane.number if node.shuffle else 0
        after = ends.get(line) if lane.continues(self._layout) else None
        ended = asyncio.get_running_loop().create_future()
        if lane.streamed:
            ends[line] = ended
        return _Lane(Share(lane, max(1, int(budget * PIECE_SLACK))), after, ended)

    async def _parts(self, run: Run, window: _Window, edges: int) -> Chunks:
        while True:
            chunks, restart = window.chunks, [window.number, window.part, edges]
            window.chunks = deque()
            following = spawn(self._next_part(run, window, window.part + 1)) if window.lanes else None
            try:
                while chunks:
                    yield chunks.popleft()._replace(restart=restart)
                if following is None:
                    return
                await following
            finally:
                if following:
                    following.cancel()

    async def _next_part(self, run: Run, window: _Window, part: int) -> _Window:
        """Reads on to the end of `part`, and leaves its chunks in `window.chunks`."""
        holder = window.holder = None if part else self._holder(window)
        try:
            pieces: list[_Rows] = []
            while window.part < part:
                window.part += 1
                pieces.clear()
                await self._read_part(run, window, pieces)
            if pieces and self._node.shuffle:
                window.chunks.extend(await self._mix(run, window, self._node.shuffle.seed, pieces))
            else:  # there is one lane, and so at most one piece
                window.chunks.extend(Chunk(cast(Output, one.place), 0, one.rows, one.size, None, 0) for one in pieces)
        except asyncio.CancelledError:
            if window.holder is not None and not window.holder.gone:
                spawn(self._pool.run(Release(self._node.source, run.epoch, window.number), reader=window.holder))
            raise
        finally:
            self._holders.discard(holder)
        self._seconds = window.seconds
        return window

    def _holder(self, window: _Window) -> Member | None:
        """Where there is a window under way for each reader, none need store its pieces for another to gather.

        The first window is shared all the same, since a trainer waits for it; and so is any with stages to run.
        """
        node, begun, self._begun = self._node, self._begun, True
        if not (begun and node.shuffle and node.bare) or self._pool.size > self._slots.size():
            return None
        idle = [member for member in self._pool.roster.members if member.host and member not in self._holders]
        if not idle or any(map(self._is_bound, window.lanes)):
            return None
        self._holders.add(idle[0])
        return idle[0]

    async def _mix(self, run: Run, window: _Window, seed: int, pieces: list[_Rows]) -> list[Chunk]:
        rows, size = sum(piece.rows for piece in pieces), sum(piece.size for piece in pieces)
        mix = await self._shuffler("mix", seed, run.epoch, window.number, window.part, rows, size, self._stage_rows)
        inputs = list(dict.fromkeys(piece.place for piece in pieces if isinstance(piece.place, Output)))
        held = next((piece.place for piece in pieces if isinstance(piece.place, Read)), None)
        spans: list[tuple[int, int, int]] = []
        for place, first, count, _ in pieces:
            input = inputs.index(place) if isinstance(place, Output) else len(inputs)
            if spans and spans[-1][0] == input and sum(spans[-1][1:]) == first:
                first, count = spans[-1][1], spans.pop()[2] + count
            spans.append((input, first, count))
        # Each output has a cost, but one of several chunks would be sent whole to every node that needs one of them.
        most = self._budget.output_bytes if self._pool.roster.on_one_node else 0
        task = Gather(mix.key, mix.chunk_rows * max(1, most * rows // (size * mix.chunk_rows)), spans, held)
        done = await self._pool.run(task, inputs, priority=window.priority, reader=window.holder)
        chunks = []
        for skip in range(0, rows, mix.chunk_rows):
            number, first = divmod(skip, task.output_rows)
            whole = Chunk(done.outputs[number], 0, done.outcome.counts[number], done.outcome.sizes[number], None, 0)
            chunks.append(whole.after(first).head(mix.chunk_rows)._replace(skip=skip))
        return chunks

    async def _read_part(self, run: Run, window: _Window, pieces: list[_Rows]) -> None:
        enough = self._node.shuffle.buffer_bytes * PART_SLACK if self._node.shuffle else 1
        size = 0
        by_lane: dict[tuple[bool, int], list[_Rows]] = {}
        while window.lanes and size < enough:
            calls = await all_of(self._read_pieces(run, window, lanes) for lanes in self._calls(window))
            lanes, window.lanes = window.lanes, []
            for lane, (rows, piece) in zip(lanes, (read for call in calls for read in call), strict=True):
                if piece.rows:
                    by_lane.setdefault((lane.share.lane.streamed, lane.share.lane.number), []).append(rows)
                    size += piece.size
                if piece.more:
                    window.lanes.append(lane)
        # In file order, so that the mix of data that fits one window does not depend on how it was cut or compressed.
        pieces += [piece for _, lane_pieces in sorted(by_lane.items()) for piece in lane_pieces]

    def _is_bound(self, lane: _Lane) -> bool:
        """Whether a lane has state on one reader."""
        return self._node.cached or bool(lane.share.piece) or (lane.share.lane.streamed and self._streams_go_on)

    def _calls(self, window: _Window) -> list[list[_Lane]]:
        """Lanes share a call where readers are few. The order does not change."""
        lanes = window.lanes
        if any(map(self._is_bound, lanes)):
            return [[lane] for lane in lanes]
        count = 1 if window.holder else min(len(lanes), CALLS_A_READER * self._pool.size)
        return [lanes[len(lanes) * call // count : len(lanes) * (call + 1) // count] for call in range(count)]

    async def _read_pieces(self, run: Run, window: _Window, lanes: list[_Lane]) -> list[tuple[_Rows, Piece]]:
        node, first = self._node, lanes[0]
        if first.after is not None:
            first.reader, first.after = await asyncio.shield(first.after), None
        holds = window.holder is not None and not first.share.piece
        shares = [lane.share for lane in lanes]
        read = Read(node.source, node.chain, run.epoch, window.number, shares, bool(node.shuffle))
        done = await self._pool.run(
            Hold(read) if holds else read,
            priority=window.priority,
            lane=first.share.lane.number if len(lanes) == 1 else None,
            pinned=node.cached or (first.share.lane.streamed and self._streams_go_on),
            reader=window.holder if holds else first.reader,
        )
        pieces, edges = run.tally.note(done).outcome.value
        _merge(window.edges, edges)
        window.seconds += sum(done.outcome.seconds.values())
        if holds:
            window.holder = done.reader
        reads, row = [], 0
        for lane, piece in zip(lanes, pieces, strict=True):
            lane.share, lane.reader = lane.share._replace(piece=lane.share.piece + 1), done.reader
            if not piece.more:
                lane.ended.set_result(done.reader)
            reads.append((_Rows(read if holds else done.outputs[0], row, piece.rows, piece.size), piece))
            row += piece.rows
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
