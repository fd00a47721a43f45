"""The node that reads a source, window by window, and mixes each window if the source is shuffled.

A window that comes out too large is mixed in several parts. The restart point is `[window, part, edges]`, where `edges`
is the hash of the record boundaries found before the window.

A part goes out only once the boundaries that its blocks start at are proved. If one is not, its file is scanned and the
window is read again.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import replace
from functools import partial, reduce
from operator import xor
from typing import Any, cast

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.chunks import Chunk, Chunks, EpochRun
from raydata_feed.coordinator.nodes.lanes import LaneRunner
from raydata_feed.coordinator.nodes.proving import Frontier, Scanners
from raydata_feed.coordinator.nodes.window import Gathering, OpenLane, OpenWindow, PieceRows, merge_edges
from raydata_feed.coordinator.pool.jobs import Output, Priority, ReaderSlot
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.sharing import TASKS_A_READER, ReadCost
from raydata_feed.coordinator.waiting import Limiter, ahead, spawn
from raydata_feed.errors import FeedError, Option, afresh
from raydata_feed.formats.source import Proof
from raydata_feed.plan.positions import with_digest
from raydata_feed.plan.program import Graph, ReadNode
from raydata_feed.plan.shuffler import Shuffler, ShufflerLink
from raydata_feed.plan.sizes import PlanSizes
from raydata_feed.plan.windows import Lane, Plan
from raydata_feed.reader.tasks.diagnose import Blame
from raydata_feed.reader.tasks.gather import Gather
from raydata_feed.reader.tasks.read import Read, Release, Share
from raydata_feed.reader.tasks.recheck import RecheckLane

QUICK_SECONDS = 0.05  # a window that takes each reader less than this goes before all other work

HUGE_ROW_BYTES = 8 << 20


class ReadRunner:
    def __init__(
        self,
        node: ReadNode,
        graph: Graph,
        plan_sizes: PlanSizes,
        budget: Budget,
        pool: Pool,
        shuffler: ShufflerLink,
        scanners: Scanners,
    ):
        self._node, self._budget, self._pool, self._shuffler = node, budget, pool, shuffler
        self._layout, self._rules, self._buffers = plan_sizes.layouts[node.source], plan_sizes.rules, graph.buffers
        self._plan = Plan(*graph.shards[node.source], self._layout, self._rules.lanes)
        self._sizes = self._layout, self._rules.lanes  # for the shuffler
        self._buffer = (self._layout.buffer or node.shuffle.buffer(self._rules)) if node.shuffle else 0
        self._stage_rows = 0 if node.next_chain is None else plan_sizes.chain_rows[node.next_chain]
        self._scanner = scanners.of(node.source, self._plan)
        self._scans_first = node.proof == Proof.SCAN or (node.proof == Proof.CONFIRM and self._plan.scattered)
        self._chained = node.proof in (Proof.CONFIRM, Proof.TRUST) and not self._plan.scattered
        # Counted from the window's start, a position stays right when an edit changes the size of rows.
        self._counts_whole = not node.shuffle and plan_sizes.rules.whole_windows
        self._holders: set[ReaderSlot] = set()
        self._oversized = not node.bare  # whether the latest window had several parts, or the first may have
        # Stages that make rows of many megabytes keep every reader busy with one window, and hold much besides it.
        blocks = max(self._layout.window // self._layout.block, 1)
        self._huge_rows = not node.bare and self._plan.windows > 1 and self._buffer >= HUGE_ROW_BYTES * blocks
        self._tuning = graph.tuning
        self._lanes = LaneRunner(
            node,
            self._rules,
            pool,
            self._scanner,
            buffer=self._buffer,
            chained=self._chained,
            counts_whole=self._counts_whole,
            streams_go_on=bool(node.shuffle) and self._plan.windows > 1,
            may_end_early=self._may_end_early,
        )
        self._cost = ReadCost()  # of the latest window
        # Epochs share the slots, so reading ahead into the next one takes no more memory than reading within one.
        self._limiter = Limiter(self._under_way)

    def _under_way(self) -> int:
        if not self._node.shuffle:
            return self._budget.calls(self._pool.size, self._node.share)
        # Not before the first window is out, which more would only hold up.
        gathers_limit = self._node.bare and self._node.next_chain is None and self._cost.seconds > 0
        if self._oversized or self._huge_rows:
            return 1
        windows = self._budget.windows(self._useful_readers(), self._buffers, gathers_limit)
        return max(1, windows // 2) if self._is_wide() else windows

    def _is_wide(self) -> bool:
        """Whether Arrow's objects for the columns of a window's pieces take about as much memory as their values."""
        schema = self._pool.survey.schema if self._pool.survey else None
        return self._budget.local and schema is not None and len(schema) > self._tuning.thread_columns

    def _may_end_early(self) -> bool:
        """Whether a part may end after a few lanes, so that the pieces of later ones would wait beside it.

        A mixture's many sources have lanes too small for that to matter.
        """
        return self._oversized and self._budget.local and not self._node.bare and self._node.share == 1

    def _useful_readers(self) -> int:
        return self._cost.useful_readers(self._pool.size, self._budget.cores)

    async def chunks(self, run: EpochRun, restart: list[int] | None) -> Chunks:
        if restart is not None and not (isinstance(restart, list) and restart[0] < self._plan.windows):
            raise FeedError("the checkpoint is damaged: its position is not in this dataset")
        first, first_part, edges = restart or (0, 0, 0)
        unmatched: dict[int, int] = {}
        frontier = await self._frontier(run, first, edges)
        async with aclosing(ahead(self._jobs(run, first, first_part), self._limiter)) as windows:
            async for window in windows:
                found: dict[int, int] = {}
                async with aclosing(self._parts(run, window, frontier, edges, found)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                        del chunk
                edges = reduce(xor, found.values(), edges)
                merge_edges(unmatched, found)
        if edges and self._node.proof == Proof.TRUST and not self._chained:
            await self._disagree(unmatched, whole_epoch=first == 0)

    async def began_with(self, run: EpochRun, window: int, skip: int, digest: int) -> bool:
        """Whether a window's first rows have this digest, however they are cut into pieces. Never under a shuffle."""
        if not self._counts_whole:
            return False
        [lane] = self._plan.in_order(window)
        if self._node.proof != Proof.NOT_NEEDED and not lane.streamed and lane.blocks[0, 1]:
            await self._scanner.scan([int(lane.blocks[0, 0])])
        task = RecheckLane(self._node.chain, run.epoch, skip, digest, lane, self._scanner.proved([lane]))
        return bool((await self._pool.run(task)).value)

    async def _frontier(self, run: EpochRun, window: int, edges: int) -> Frontier:
        node = self._node
        if not (window and self._chained):
            return Frontier()
        if node.shuffle:
            cuts = await self._shuffler(
                Shuffler.open_cuts, node.source, self._sizes, node.shuffle.seed, run.epoch, window
            )
        else:
            cuts = self._plan.open_cuts(0, window)
        return await self._scanner.resumed(cuts, edges) if len(cuts) else Frontier()

    async def _jobs(
        self, run: EpochRun, first: int, first_part: int
    ) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, OpenWindow]], None]:
        node, ends = self._node, dict[int, asyncio.Future[ReaderSlot]]()
        for number in range(first, self._plan.windows):
            if node.shuffle:
                lanes = await self._shuffler(
                    Shuffler.window, node.source, self._sizes, node.shuffle.seed, run.epoch, number
                )
            else:
                lanes = self._plan.in_order(number)
            if self._scans_first:
                inner = (lane.blocks[lane.blocks[:, 1] > 0, 0].tolist() for lane in lanes if not lane.streamed)
                await self._scanner.scan({shard for shards in inner for shard in shards})
            size = sum(lane.size for lane in lanes)
            priority: Priority = (run.priority, number)
            if node.shuffle and 0 < self._cost.seconds < QUICK_SECONDS * self._pool.size and not run.background:
                # Behind the stages' calls it would be read only once they ran out, and most readers would then idle.
                priority = (-1, *priority)
            window = OpenWindow(number, [self._lane(lane, size, ends) for lane in lanes], priority)
            yield partial(self._next_part, run, window, first_part if number == first else 0)
        run.all_read.set()

    def _lane(self, lane: Lane, size: int, ends: dict[int, asyncio.Future[ReaderSlot]]) -> OpenLane:
        node = self._node
        budget = self._buffer * lane.size / size if node.shuffle else self._rules.call_bytes
        # In file order one stream follows another, so they all count as one lane here.
        line = lane.number if node.shuffle else 0
        after = ends.get(line) if lane.continues(self._layout) else None
        ended = asyncio.get_running_loop().create_future()
        if lane.streamed:
            ends[line] = ended
        return OpenLane(Share(lane, max(1, int(budget * self._rules.piece_slack))), after, ended)

    async def _parts(
        self, run: EpochRun, window: OpenWindow, frontier: Frontier, edges: int, found: dict[int, int]
    ) -> Chunks:
        """The window's chunks. Leaves the hashes of its boundaries in `found`."""
        node = self._node
        whole, first_part, before = self._counts_whole, window.part, 0
        while True:
            window = await self._proved(run, window, frontier)
            part = first_part if whole else window.part
            digest = window.digest if node.shuffle or node.selects or part else None
            chunks, restart = window.chunks, with_digest([window.number, part, edges], digest)
            window.chunks, following = deque(), None
            try:
                while chunks or window.gathers:
                    if not chunks:
                        chunks.extend(await window.gathers.popleft()())
                    # Any sooner, two parts would be in memory.
                    if window.lanes and len(chunks) == 1 and not window.gathers:
                        following = spawn(self._next_part(run, window, window.part + 1))
                    skip, before = chunks[0].skip + before, before + chunks[0].rows if whole else 0
                    yield chunks.popleft()._replace(restart=restart, skip=skip)
                if following is None and not window.lanes:
                    found.update(window.edges)
                    return
                await (following or self._next_part(run, window, window.part + 1))
            finally:
                if following:
                    following.cancel()

    async def _proved(self, run: EpochRun, window: OpenWindow, frontier: Frontier) -> OpenWindow:
        """The window, read again if its latest part rests on a guess that nothing confirms. Raises its error."""
        while unproved := frontier.advance(window.loose):
            await self._scanner.scan(unproved)
            window = await self._next_part(run, window.afresh(), window.part)
        if window.error is not None:
            raise window.error
        for outcome in window.outcomes:
            run.tally.note(outcome)
        window.loose, window.outcomes = [], []
        return window

    async def _next_part(self, run: EpochRun, window: OpenWindow, part: int) -> OpenWindow:
        """Reads on to the end of `part`, and leaves its chunks in `window.chunks`, or its error in `window.error`."""
        window.tasks = self._tasks()
        holder = window.holder = None if part else self._holder(window)
        try:
            pieces: list[PieceRows] = []
            while window.part < part:
                window.part += 1
                pieces.clear()
                window.outcomes.clear()
                await self._lanes.read_part(run, window, pieces)
            if self._node.shuffle:
                self._oversized = bool(window.part or window.lanes)
                self._limiter.resized()
            if pieces and self._node.shuffle:
                first, *rest = await self._gathers(run, window, self._node.shuffle.seed, pieces)
                window.chunks.extend(await first())
                window.gathers.extend(rest)
            else:  # there is one lane, and so at most one piece
                window.chunks.extend(Chunk(cast(Output, one.place), 0, one.rows, one.size, None, 0) for one in pieces)
        except FeedError as error:
            window.part, window.error = part, afresh(error)
            window.loose += error._guesses
        except asyncio.CancelledError:
            if window.holder is not None and not window.holder.gone:
                spawn(self._pool.run(Release(self._node.source, run.epoch, window.number), reader=window.holder))
            raise
        finally:
            self._holders.discard(holder)
        self._cost = ReadCost(window.seconds, window.cpu_seconds)
        self._limiter.resized()
        return window

    def _tasks(self) -> int:
        """All readers share the first windows, since a trainer waits for them, and any window with stages to run."""
        if not (self._cost.seconds and self._node.bare):
            return TASKS_A_READER * self._pool.size
        windows = min(self._limiter.size(), 2 * self._plan.windows)  # prefetching runs only two epochs ahead
        return self._cost.tasks(self._useful_readers(), windows)

    def _holder(self, window: OpenWindow) -> ReaderSlot | None:
        """A reader that reads a whole window gathers it too, and so need not store its pieces."""
        if not self._node.shuffle or window.tasks > 1:
            return None
        idle = [slot for slot in self._pool.roster.slots if slot.host and slot not in self._holders]
        if not idle or any(map(self._lanes.is_bound, window.lanes)):
            return None
        self._holders.add(idle[0])
        return idle[0]

    async def _gathers(self, run: EpochRun, window: OpenWindow, seed: int, pieces: list[PieceRows]) -> list[Gathering]:
        """The calls that make a part's chunks, in order. Until the last has ended, the pieces stay in memory."""
        rows, size = sum(piece.rows for piece in pieces), sum(piece.size for piece in pieces)
        order = await self._shuffler(
            Shuffler.permute, seed, run.epoch, window.number, window.part, rows, size, self._stage_rows, self._rules
        )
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
        output_rows = order.chunk_rows * max(1, most * rows // (size * order.chunk_rows))
        oversized = bool(window.part or window.lanes) or size > rows * self._rules.call_bytes
        task = Gather(order.key, output_rows, spans, held, oversized)
        tasks = [task]
        # If each output is made only when it is asked for, the part is not in memory twice. That costs little where
        # the rows are few, all readers share their memory, and no other window could be gathered meanwhile.
        alone = self._oversized or self._huge_rows
        if alone and self._budget.local and held is None and size >= rows * self._tuning.large_row_bytes:
            tasks = [replace(task, only=number, oversized=not number) for number in range(task.output_count())]
        return [partial(self._gather, each, inputs, order.chunk_rows, window.priority, window.holder) for each in tasks]

    async def _gather(
        self, task: Gather, inputs: list[Output], chunk_rows: int, priority: Priority, reader: ReaderSlot | None
    ) -> list[Chunk]:
        done = await self._pool.run(task, inputs, priority=priority, reader=reader)
        chunks, before = [], (task.only or 0) * task.output_rows
        for skip in range(0, task.rows, chunk_rows):
            number, first = divmod(skip, task.output_rows)
            whole = Chunk(done.outputs[number], 0, done.outcome.counts[number], done.outcome.sizes[number], None, 0)
            chunks.append(whole.after(first).head(chunk_rows)._replace(skip=before + skip))
        return chunks

    async def _disagree(self, unmatched: dict[int, int], whole_epoch: bool) -> None:
        cause = (
            "two neighbouring blocks disagree on where a record starts, so this epoch has wrong or missing rows. "
            "A record holds text or bytes that look like other records: leave out " + Option("scan", False)
        )
        if not whole_epoch:
            cause = "in this file or another of the source, " + cause
        await self._pool.run(Blame(self._node.source, min(unmatched, default=0), cause))
