"""Runs a pipeline's graph: each node turns an epoch and a restart point into chunks, in order, working ahead.

A node never waits on timing to decide anything. What it yields is fixed by the data, the pipeline and the epoch.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

from raydata_feed.control.chunks import Chunk, Chunks, Position, Run
from raydata_feed.control.pool import Pool
from raydata_feed.control.program import ChainNode, Graph, Node, ReadNode
from raydata_feed.control.shuffler import ShufflerLink
from raydata_feed.control.survey import LEAST_CALL_ROWS, Cuts
from raydata_feed.control.tasks import Transform
from raydata_feed.control.waiting import Slots, ahead
from raydata_feed.control.windows import Windows
from raydata_feed.errors import FeedError


class Flow:
    def __init__(self, graph: Graph, cuts: Cuts, pool: Pool, shuffler: ShufflerLink):
        self._graph, self._cuts, self._pool = graph, cuts, pool
        self._windows = partial(Windows, graph=graph, cuts=cuts, pool=pool, shuffler=shuffler)
        self._sources: dict[int, Windows] = {}

    def epoch(self, run: Run, position: Position) -> Chunks:
        """An epoch's chunks from `position` on. None is empty."""
        return self._from(self._graph.root, run, position)

    async def _from(self, node: Node, run: Run, position: Position) -> Chunks:
        restart, skip = position or (None, 0)
        async with aclosing(self._chunks(node, run, restart)) as chunks:
            async for chunk in chunks:
                if skip < chunk.rows:
                    yield chunk.after(skip) if skip else chunk
                skip = max(0, skip - chunk.rows)
                del chunk
        if skip:
            raise FeedError(
                "the checkpoint's position lies past the rows that the pipeline gives. Either a stage now gives fewer "
                "rows than when it was taken, or the checkpoint is damaged"
            )

    def _chunks(self, node: Node, run: Run, restart: Any) -> Chunks:
        match node:
            case ReadNode():
                if node.source not in self._sources:
                    self._sources[node.source] = self._windows(node)
                return self._sources[node.source].chunks(run, restart)
            case ChainNode():
                return ahead(self._transforms(node, run, restart), Slots(lambda: 3 * self._pool.size))

    async def _transforms(
        self, node: ChainNode, run: Run, restart: Position
    ) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, Chunk]], None]:
        call_rows = self._cuts.chain_rows[node.chain]
        ramp = isinstance(node.input, ReadNode) and node.input.shuffle is not None
        async with aclosing(self._from(node.input, run, restart)) as chunks:
            async for chunk in chunks:
                while chunk.rows:
                    # Calls start small after each restart point, so that a slow function soon gives its first batch.
                    rows = min(call_rows, chunk.rows, max(LEAST_CALL_ROWS, 3 * chunk.skip) if ramp else call_rows)
                    yield partial(self._transform, node, run, chunk.head(rows))
                    chunk = chunk.after(rows)
                del chunk

    async def _transform(self, node: ChainNode, run: Run, chunk: Chunk) -> Chunk:
        task = Transform(node.chain, run.epoch, chunk.start, chunk.rows)
        done = run.tally.note(await self._pool.run(task, [chunk.output], priority=(run.epoch.number, -node.chain)))
        return Chunk(done.outputs[0], 0, done.outcome.counts[0], done.outcome.sizes[0], chunk.position(), 0)
