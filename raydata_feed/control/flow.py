"""Runs a pipeline's graph: each node turns an epoch and a restart point into chunks, in order, working ahead.

A node never waits on timing to decide anything. What it yields is fixed by the data, the pipeline and the epoch.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

from raydata_feed import hashing
from raydata_feed.control.budget import Budget
from raydata_feed.control.chunks import Chunk, Chunks, Position, Run
from raydata_feed.control.mixing import Mixing
from raydata_feed.control.pool import Pool
from raydata_feed.control.program import ChainNode, Graph, MixNode, Node, ReadNode, SliceNode, TapNode, reads
from raydata_feed.control.shuffler import ShufflerLink
from raydata_feed.control.survey import LEAST_CALL_ROWS, Cuts
from raydata_feed.control.tapping import Tapping
from raydata_feed.control.tasks import Transform
from raydata_feed.control.waiting import Slots, ahead
from raydata_feed.control.windows import Windows
from raydata_feed.errors import FeedError

Jobs: TypeAlias = AsyncGenerator[Callable[[], Coroutine[Any, Any, Chunk]], None]


class Flow:
    def __init__(self, graph: Graph, cuts: Cuts, budget: Budget, pool: Pool, shuffler: ShufflerLink):
        self._graph, self._cuts, self._budget, self._pool = graph, cuts, budget, pool
        self._windows = {node.source: Windows(node, graph, cuts, budget, pool, shuffler) for node in reads(graph.root)}
        self._mixes: dict[int, Mixing] = {}
        self._taps: dict[int, Tapping] = {}

    def epoch(self, run: Run, position: Position) -> Chunks:
        """An epoch's chunks from `position` on. None is empty."""
        return self._from(self._graph.root, run, position)

    async def _from(self, node: Node, run: Run, position: Position, may_end: bool = False) -> Chunks:
        restart, skip = position or (None, 0)
        async with aclosing(self._chunks(node, run, restart)) as chunks:
            async for chunk in chunks:
                if skip < chunk.rows:
                    yield chunk.after(skip) if skip else chunk
                skip = max(0, skip - chunk.rows)
                del chunk
        if skip and not may_end:
            raise FeedError(
                "the checkpoint's position lies past the rows that the pipeline gives. Either a stage now gives fewer "
                "rows than when it was taken, or the checkpoint is damaged"
            )

    def _chunks(self, node: Node, run: Run, restart: Any) -> Chunks:
        match node:
            case ReadNode():
                return self._windows[node.source].chunks(run, restart)
            case TapNode():
                return self._taps.setdefault(node.source, Tapping(node.source, self._pool)).chunks(run)
            case ChainNode(grouped=False):
                return ahead(self._calls(node, run, restart), self._call_slots())
            case ChainNode():
                return ahead(self._groups(node, run, restart), Slots(lambda: 1 + self._pool.size))
            case MixNode():
                if node.source not in self._mixes:
                    opens = [partial(self._from, input) for input in node.inputs]
                    self._mixes[node.source] = Mixing(node, opens, self._cuts.chain_rows[node.chain], self._pool)
                return ahead(self._mixes[node.source].jobs(run, restart), self._call_slots())
            case SliceNode(take=True):
                return self._take(node, run, restart)
            case SliceNode():
                # Past the skipped rows, a position is simply the input's.
                if restart is None:
                    return self._from(node.input, run, [None, node.rows], may_end=True)
                return self._chunks(node.input, run, restart)

    def _call_slots(self) -> Slots:
        return Slots(lambda: self._budget.calls(self._pool.size))

    async def _take(self, node: SliceNode, run: Run, restart: Any) -> Chunks:
        """The restart point is a position in the input, and the rows taken before it."""
        position, taken = restart or (None, 0)
        async with aclosing(self._from(node.input, run, position)) as chunks:
            while taken < node.rows and (chunk := await anext(chunks, None)):
                yield chunk.head(node.rows - taken)._replace(restart=[chunk.position(), taken], skip=0)
                taken += chunk.rows
                del chunk

    async def _calls(self, node: ChainNode, run: Run, restart: Position) -> Jobs:
        call_rows = self._cuts.chain_rows[node.chain]
        ramp = isinstance(node.input, ReadNode) and node.input.shuffle is not None
        async with aclosing(self._from(node.input, run, restart)) as chunks:
            async for chunk in chunks:
                while chunk.rows:
                    # Calls start small after each restart point, so that a slow function soon gives its first batch.
                    rows = min(call_rows, chunk.rows, max(LEAST_CALL_ROWS, 3 * chunk.skip) if ramp else call_rows)
                    yield partial(self._transform, node, run, [chunk.head(rows)])
                    chunk = chunk.after(rows)
                del chunk

    async def _groups(self, node: ChainNode, run: Run, restart: Position) -> Jobs:
        group: list[Chunk] = []
        room = group_rows = self._cuts.chain_rows[node.chain]
        async with aclosing(self._from(node.input, run, restart)) as chunks:
            async for chunk in chunks:
                while chunk.rows >= room:
                    yield partial(self._transform, node, run, [*group, chunk.head(room)])
                    chunk, group, room = chunk.after(room), [], group_rows
                if chunk.rows:
                    group.append(chunk)
                    room -= chunk.rows
                del chunk
        if group:
            yield partial(self._transform, node, run, group)

    async def _transform(self, node: ChainNode, run: Run, chunks: list[Chunk]) -> Chunk:
        # Before a cache nothing is random, so a position holds the same rows in every epoch.
        name = str(chunks[0].position()) if node.cached else None
        task = Transform(node.chain, run.epoch, [(chunk.start, chunk.rows) for chunk in chunks], name)
        inputs, lane = [chunk.output for chunk in chunks], None if name is None else hashing.key(name)
        priority = (run.epoch.number, -node.chain)
        done = run.tally.note(await self._pool.run(task, inputs, priority=priority, lane=lane, pinned=node.cached))
        return Chunk(done.outputs[0], 0, done.outcome.counts[0], done.outcome.sizes[0], chunks[0].position(), 0)
