"""Runs a pipeline's graph: each node turns an epoch and a restart point into chunks, in order, working ahead.

A node never waits on timing to decide anything. What it yields is fixed by the data, the pipeline and the epoch.
"""

from __future__ import annotations

from contextlib import aclosing
from functools import partial
from typing import Any

from raydata_feed.control.budget import Budget
from raydata_feed.control.chunks import Chunks, Position, Run
from raydata_feed.control.mixing import Mixing
from raydata_feed.control.pool import Pool
from raydata_feed.control.program import ChainNode, Graph, MixNode, Node, ReadNode, SliceNode, TapNode, reads
from raydata_feed.control.shuffler import ShufflerLink
from raydata_feed.control.survey import Cuts
from raydata_feed.control.tapping import Tapping
from raydata_feed.control.transforming import Transforming
from raydata_feed.control.waiting import Slots, ahead
from raydata_feed.control.windows import Windows
from raydata_feed.errors import FeedError


class Flow:
    def __init__(self, graph: Graph, cuts: Cuts, budget: Budget, pool: Pool, shuffler: ShufflerLink):
        self._graph, self._cuts, self._budget, self._pool = graph, cuts, budget, pool
        self._windows = {node.source: Windows(node, graph, cuts, budget, pool, shuffler) for node in reads(graph.root)}
        self._chains: dict[int, Transforming] = {}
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
            case ChainNode():
                made = Transforming(node, self._cuts.chain_rows[node.chain], self._budget, self._pool)
                return self._chains.setdefault(node.chain, made).chunks(run, self._from(node.input, run, restart))
            case MixNode():
                if node.source not in self._mixes:
                    opens = [partial(self._from, input) for input in node.inputs]
                    self._mixes[node.source] = Mixing(node, opens, self._cuts.chain_rows[node.chain], self._pool)
                slots = Slots(lambda: self._budget.calls(self._pool.size))
                return ahead(self._mixes[node.source].jobs(run, restart), slots)
            case SliceNode(take=True):
                return self._take(node, run, restart)
            case SliceNode():
                # Past the skipped rows, a position is simply the input's.
                if restart is None:
                    return self._from(node.input, run, [None, node.rows], may_end=True)
                return self._chunks(node.input, run, restart)

    async def _take(self, node: SliceNode, run: Run, restart: Any) -> Chunks:
        """The restart point is a position in the input, and the rows taken before it."""
        position, taken = restart or (None, 0)
        async with aclosing(self._from(node.input, run, position)) as chunks:
            while taken < node.rows and (chunk := await anext(chunks, None)):
                yield chunk.head(node.rows - taken)._replace(restart=[chunk.position(), taken], skip=0)
                taken += chunk.rows
                del chunk
