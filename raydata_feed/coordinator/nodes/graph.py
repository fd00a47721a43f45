"""Runs a pipeline's graph: each node turns an epoch and a restart point into chunks, in order, working ahead.

A node never waits on timing to decide anything. What it yields is fixed by the data, the pipeline and the epoch.
"""

from __future__ import annotations

from contextlib import aclosing
from typing import Any

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.chunks import Chunks, EpochRun, Tally
from raydata_feed.coordinator.nodes.live import LiveRunner
from raydata_feed.coordinator.nodes.mix import MixRunner
from raydata_feed.coordinator.nodes.proving import Scanners
from raydata_feed.coordinator.nodes.read import ReadRunner
from raydata_feed.coordinator.nodes.transform import ChainRunner, first_rows
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import Limiter, ahead
from raydata_feed.errors import FeedError
from raydata_feed.plan.outer_mixture import below, course_in, mixture_row, with_course
from raydata_feed.plan.positions import Position, digest_in, without_digest
from raydata_feed.plan.program import ChainNode, Graph, LiveNode, MixNode, Node, ReadNode, SliceNode
from raydata_feed.plan.shuffler import Epoch, ShufflerLink
from raydata_feed.plan.sizes import PlanSizes


class GraphRunner:
    def __init__(
        self,
        graph: Graph,
        plan_sizes: PlanSizes,
        budget: Budget,
        pool: Pool,
        shuffler: ShufflerLink,
        scanners: Scanners,
    ):
        self._graph, self._plan_sizes, self._budget, self._pool = graph, plan_sizes, budget, pool
        self._shuffler, self._scanners = shuffler, scanners
        self._windows: dict[int, ReadRunner] = {}
        self._chains: dict[int, ChainRunner] = {}
        self._mixes: dict[int, MixRunner] = {}
        self._taps: dict[int, LiveRunner] = {}

    def epoch(self, run: EpochRun, position: Position) -> Chunks:
        """An epoch's chunks from `position` on. None is empty."""
        chunks = self._from(self._graph.root, run, position)
        return run.claims.finished(chunks) if run.claims else chunks

    async def settled(self, epoch: Epoch, position: Position) -> Position:
        """The position, with the row at which a change to its mixture takes hold, if that is yet to be found.

        The calls that the stages after the mixture have under way must get the rows that they had. So the mixture is
        run as it was, to see where those end.
        """
        root = node = self._graph.root
        course, end, ended = course_in(root, position), position, False
        if course is None or not course.unsettled:
            return position
        while isinstance(node, ChainNode | SliceNode):
            if isinstance(node, ChainNode) and end[1]:
                rows = self._plan_sizes.chain_rows[node.chain]
                input = self._apart(node.input, EpochRun(epoch, Tally(lambda line: None)), without_digest(end[0]))
                if not (call := await first_rows(input, rows, one_chunk=not node.grouped)):
                    raise FeedError(_moved(node))
                ended |= node.grouped and sum(chunk.rows for chunk in call) < rows  # more rows would join the group
                end = call[-1].position(call[-1].rows)
            else:
                end = below(node, end)
            node = node.input
        return with_course(root, position, course, mixture_row(node, end), ended)

    async def _from(self, node: Node, run: EpochRun, position: Position, may_end: bool = False) -> Chunks:
        restart, skip = position or (None, 0)
        expected = digest_in(restart)
        async with aclosing(self._chunks(node, run, without_digest(restart))) as chunks:
            async for chunk in chunks:
                # The position may lie between two chunks, and have the digest of either.
                if expected is not None and digest_in(chunk.restart) in (expected, None):
                    expected = None
                if skip and run.claims:
                    run.claims.skipped(chunk.head(skip))
                if skip < chunk.rows:
                    if expected is not None:
                        await self._recheck(node, run, position, expected)
                        expected = None
                    yield chunk.after(skip) if skip else chunk
                skip = max(0, skip - chunk.rows)
                del chunk
        if expected is not None:
            await self._recheck(node, run, position, expected)
        if skip and not may_end:
            raise FeedError(
                "the checkpoint's position lies past the rows that the pipeline gives. Either a stage now gives fewer "
                "rows than when it was taken, or the checkpoint is damaged"
            )

    async def _recheck(self, node: Node, run: EpochRun, position: Position, digest: int) -> None:
        """No chunk had the position's digest. Raises, unless the rows are the same and only cut into other chunks."""
        restart, skip = without_digest(position[0]), position[1]
        while isinstance(node, SliceNode):  # past skipped rows, a position is the input's
            node = node.input
        if isinstance(node, ReadNode) and await self._windows[node.source].began_with(run, restart[0], skip, digest):
            return
        if isinstance(node, ChainNode) and not node.grouped:
            input = self._apart(node.input, EpochRun(run.epoch, Tally(lambda line: None)), restart)
            if await self._chains[node.chain].began_with(run, input, skip, digest):
                return
        raise FeedError(_moved(node))

    def _apart(self, node: Node, run: EpochRun, position: Position) -> Chunks:
        """Chunks that are only looked at. They come from nodes of their own, and so take no epoch's slots."""
        apart = GraphRunner(self._graph, self._plan_sizes, self._budget, self._pool, self._shuffler, self._scanners)
        return apart._from(node, run, position)

    def _chunks(self, node: Node, run: EpochRun, restart: Any) -> Chunks:
        match node:
            case ReadNode():
                if node.source not in self._windows:
                    parts = self._graph, self._plan_sizes, self._budget, self._pool, self._shuffler, self._scanners
                    self._windows[node.source] = ReadRunner(node, *parts)
                return self._windows[node.source].chunks(run, restart)
            case LiveNode():
                return self._taps.setdefault(node.source, LiveRunner(node.source, self._pool)).chunks(run)
            case ChainNode():
                made = ChainRunner(node, self._plan_sizes, self._graph.tuning, self._budget, self._pool)
                return self._chains.setdefault(node.chain, made).chunks(run, self._from(node.input, run, restart))
            case MixNode():
                if node.source not in self._mixes:
                    self._mixes[node.source] = MixRunner(node, self._from, self._apart, self._plan_sizes, self._pool)
                mix = self._mixes[node.source]
                limiter = Limiter(lambda: self._budget.blends(self._pool.size, node.share, mix.call_bytes))
                return ahead(mix.jobs(run, restart), limiter)
            case SliceNode(take=True):
                return self._take(node, run, restart)
            case SliceNode():
                # Past the skipped rows, a position is simply the input's.
                if restart is None:
                    return self._from(node.input, run, [None, node.rows], may_end=True)
                return self._chunks(node.input, run, restart)

    async def _take(self, node: SliceNode, run: EpochRun, restart: Any) -> Chunks:
        """The restart point is a position in the input, and the rows taken before it."""
        position, taken = restart or (None, 0)
        async with aclosing(self._from(node.input, run, position)) as chunks:
            while taken < node.rows and (chunk := await anext(chunks, None)):
                yield chunk.head(node.rows - taken)._replace(restart=[chunk.position(), taken], skip=0)
                taken += chunk.rows
                del chunk


def _moved(node: Node) -> str:
    if isinstance(node, ReadNode) and node.shuffle:
        cause = (
            "a stage before shuffle now keeps other rows or makes them another size, so they would be mixed otherwise"
        )
    elif isinstance(node, ChainNode) and node.grouped:
        cause = "other rows, or rows of other lengths, now reach pack or bucket_by_length"
    else:
        cause = "a filter or map_batches now keeps other rows"
    return (
        f"the checkpoint cannot be resumed without losing or repeating rows: at its position, {cause}. Undo that edit, "
        "or start afresh. A checkpoint from an epoch's end allows such an edit"
    )
