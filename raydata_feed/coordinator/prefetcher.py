"""Keeps the epochs' buffers filled: runs epoch after epoch, as far ahead of the slowest rank as the budget allows."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.chunks import EpochRun, Tally
from raydata_feed.coordinator.epoch_buffer import EpochBuffer
from raydata_feed.coordinator.loans import Loans
from raydata_feed.coordinator.nodes.graph import GraphRunner
from raydata_feed.coordinator.nodes.proving import Scanners
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.source_counts import SourceCounts
from raydata_feed.coordinator.waiting import Signal, spawn
from raydata_feed.errors import FeedError, portable
from raydata_feed.plan.checkpoint import EPOCH_END, Checkpoint
from raydata_feed.plan.outer_mixture import outer_mixture
from raydata_feed.plan.positions import Position
from raydata_feed.plan.program import Graph
from raydata_feed.plan.shuffler import Epoch, ShufflerLink
from raydata_feed.plan.sizes import UNSURVEYED, Survey
from raydata_feed.protocol.messages import FeedSpec, Point
from raydata_feed.reader.tasks.find_slices import FindSlices
from raydata_feed.reader.tasks.survey import MakeSurvey

UNLOGGED_LINES = 100_000  # that may wait for rank 0, which logs them
COUNTING_SECONDS = 1.0  # an epoch that all ranks have left runs on for this long, in case its end is near


@dataclass
class Account:
    """An epoch's rows. It is closed when all ranks have left the epoch and its total is known."""

    tally: Tally
    total: int | None = None
    taken: int = 0
    ranks: int = 0


class Prefetcher:
    def __init__(
        self,
        graph: Graph,
        spec: FeedSpec,
        budget: Budget,
        max_skipped_share: float,
        pool: Pool,
        shuffler: ShufflerLink,
        fail: Callable[[FeedError], None],
        loans: Loans,
    ):
        self._graph, self._spec, self._pool, self._shuffler, self._fail = graph, spec, pool, shuffler, fail
        self._budget, self._share, self._loans = budget, max_skipped_share, loans
        self._records = 0.0  # an estimate of an epoch's
        self._buffers: defaultdict[tuple[int, int], EpochBuffer] = defaultdict(lambda: EpochBuffer(spec.steps))
        self._survey = spawn(self._make_survey())
        self._slowest = self._fastest = Point(0, spec.start.epoch, 0)
        self._changed = Signal()
        self._repeated = False  # whether a rank has been through more than one epoch
        self.sources = SourceCounts(graph.root)
        mix = outer_mixture(graph.root)
        self._schedule_rows = mix.schedule[-1].rows if mix else 0  # after which a mixture's weights stay as they are
        self._passed: dict[tuple[int, int], int] = {}  # the rows delivered in each epoch that the schedule waits for
        self._running = spawn(self._run(0, spec.start))
        self.lines: deque[str] = deque(maxlen=UNLOGGED_LINES)
        self._scanners = Scanners(pool, self.lines.append, graph.tuning)
        self._counting: set[asyncio.Task[int | None]] = set()  # of what the mixtures of settled epochs left
        self.accounts: defaultdict[tuple[int, int], Account] = defaultdict(lambda: Account(Tally(self.lines.append)))
        self.dropped = self.skipped = self.ignored = self.uncounted = 0
        self.counts: Counter[str] = Counter()
        self.epoch_rows = graph.rows  # as known beforehand, or of the latest epoch read from its start to its end

    @property
    def held(self) -> int:
        return sum(buffer.held for buffer in self._buffers.values())

    def buffer(self, point: Point) -> EpochBuffer:
        """The buffer that a rank asks for a step."""
        if point[:2] > self._fastest[:2]:
            self._fastest = point
            self._changed.notify()
        return self._buffers[point.generation, point.epoch]

    def move(self, slowest: Point, start: Checkpoint) -> None:
        """Takes note that no rank needs a step before `slowest`, whose generation began at `start`."""
        before, self._slowest = self._slowest, slowest
        if slowest.generation > before.generation:
            self._running.cancel()
            self.sources.close((slowest.generation, -1))
            self._running = spawn(self._run(slowest.generation, start))
            for key in [key for key in self.accounts if key[0] < slowest.generation]:
                account = self.accounts.pop(key)
                self.skipped += account.tally.skipped
                self.ignored += account.tally.ignored
                self.counts += account.tally.counts
                for count in account.tally.counting:
                    count.cancel()
                self.uncounted += account.ranks == self._spec.steps.ranks
        for key in [key for key in self._buffers if key < slowest[:2]]:
            self._buffers.pop(key).abandon()
        self.buffer(slowest).release(slowest.step)
        self._changed.notify()

    def leave(self, generation: int, epoch: int, rows: int, delivered: int = 0) -> None:
        """Takes note that a rank has left an epoch, having taken `rows` of the `delivered` rows of all ranks."""
        if generation < self._slowest.generation:
            return
        dropped = delivered % self._spec.steps.stride if self._spec.steps.remainder == "drop" else 0
        self.sources.note((generation, epoch), delivered - dropped)
        self.sources.close((generation, epoch))
        if self._schedule_rows:
            self._passed.setdefault((generation, epoch), delivered)
            self._changed.notify()
        account = self.accounts[generation, epoch]
        self._repeated |= epoch > self._spec.start.epoch
        account.taken += rows
        account.ranks += 1
        self._settle((generation, epoch))

    async def counted(self) -> None:
        """Waits, briefly, for the totals of the epochs that all ranks have left."""
        ranks = self._spec.steps.ranks
        await self._changed.until(
            lambda: not self._counting and all(account.ranks < ranks for account in self.accounts.values()),
            2 * COUNTING_SECONDS,
        )

    def close(self) -> None:
        self._survey.cancel()
        self._running.cancel()
        self._scanners.close()
        for count in [*self._counting, *(count for each in self.accounts.values() for count in each.tally.counting)]:
            count.cancel()
        for buffer in self._buffers.values():
            buffer.abandon()

    async def _make_survey(self) -> Survey:
        done = await self._pool.run(MakeSurvey())
        if self._graph.live and self._pool.roster.lost:
            raise FeedError("a reader died while it read a generator or a queue, which cannot be replayed")
        self._pool.roster.surveyor = done.reader
        survey: Survey = done.value
        return survey

    async def _run(self, generation: int, start: Checkpoint) -> None:
        fills: set[asyncio.Task[None]] = set()
        try:
            survey = await asyncio.shield(self._survey)
            plan_sizes = survey.plan_sizes
            if self._graph.marked and (start.plan_sizes is None or UNSURVEYED in start.plan_sizes.layouts):
                plan_sizes = (await self._pool.run(FindSlices(survey))).value
            plan_sizes = plan_sizes if start.plan_sizes is None else start.plan_sizes.completed(plan_sizes)
            self._pool.survey = survey = replace(survey, plan_sizes=plan_sizes)
            self._records = survey.records
            parts = self._budget, self._pool, self._shuffler, self._scanners
            flow = GraphRunner(self._graph, plan_sizes.at(start.epoch), *parts)
            epoch, position, delivered, previous = start.epoch, start.position, start.rows, None
            while self._spec.epochs is None or epoch < self._spec.epochs:
                key = (generation, epoch)
                await self._changed.until(partial(self._is_near, key))
                run = EpochRun(Epoch(epoch), self.accounts[key].tally, delivered=delivered)
                run.mix_log = self.sources.open(key)
                run.claims = await self._loans.begin(epoch, run.tally)
                fills.add(previous := spawn(self._fill(flow, key, run, position, previous)))
                previous.add_done_callback(fills.discard)
                await run.all_read.wait()
                if delivered < self._schedule_rows:  # a `break` would leave it short of the epoch's rows
                    await self._changed.until(partial(self._passed.__contains__, key))
                    delivered += self._passed.pop(key)
                if plan_sizes.earlier and epoch == start.epoch:
                    flow = GraphRunner(self._graph, plan_sizes, *parts)
                epoch, position = epoch + 1, None
            await asyncio.gather(*fills)
        except Exception as error:
            self._fail(portable(error, "The coordinator"))
        finally:
            for fill in list(fills):
                fill.cancel()

    def _is_near(self, key: tuple[int, int]) -> bool:
        """Whether an epoch may begin. Short ones need a lead of two, which a loop over one epoch would only waste."""
        lead = 2 if self._repeated and not self._graph.live else 1
        return key <= (self._fastest.generation, self._fastest.epoch + lead)

    async def _fill(
        self,
        flow: GraphRunner,
        key: tuple[int, int],
        run: EpochRun,
        position: Position,
        previous: asyncio.Task[None] | None,
    ) -> None:
        buffer = self._buffers[key]
        if key < self._slowest[:2]:
            self._buffers.pop(key).abandon()
        pump = spawn(self._pump(flow, key, buffer, run, position, previous))
        pump.add_done_callback(lambda _: self._changed.notify())
        del previous
        try:
            await self._changed.until(lambda: pump.done() or buffer.abandoned)
            if not self._graph.live and (position is not None or self.epoch_rows is None):
                await self._changed.until(pump.done, COUNTING_SECONDS)
            if buffer.error is not None:
                # Reading on is of use only to ranks that leave the epoch before they come to the error.
                await self._changed.until(lambda: buffer.abandoned)
        finally:
            pump.cancel()
            run.all_read.set()
        total = buffer.rows
        if buffer.ended and buffer.error is None:
            self.epoch_rows = total if position is None else self.epoch_rows
        elif position is None and self.epoch_rows is not None and not self._graph.live:
            total = max(total, self.epoch_rows)
        else:
            self.uncounted += 1
        self.accounts[key].total = total
        self._settle(key)

    async def _pump(
        self,
        flow: GraphRunner,
        key: tuple[int, int],
        buffer: EpochBuffer,
        run: EpochRun,
        position: Position,
        previous: asyncio.Task[None] | None,
    ) -> None:
        def has_room() -> bool:
            # The slowest rank's next step is made whatever the budget, or a step larger than it would never come.
            needed = key == self._slowest[:2] and not buffer.ready(self._slowest.step)
            return needed or buffer.abandoned or self.held < self._budget.prefetch

        try:
            if position != EPOCH_END:
                async with aclosing(flow.epoch(run, await flow.settled(run.epoch, position))) as chunks:
                    async for chunk in chunks:
                        if previous is not None:
                            # The epoch has been set going, but the budget belongs to the one before until that ends.
                            await asyncio.wait([previous])
                            previous = None
                        run.tally.check(self._share, 2 * self._records)  # the estimate may be low
                        buffer.add(chunk)
                        if run.mix_log:
                            run.mix_log.add(chunk.rows, chunk.position())
                        del chunk
                        await self._changed.until(has_room)
            run.tally.check(self._share, None if position is None else self._records)
            buffer.end()
            if run.mix_log:
                run.mix_log.ended = True
        except Exception as error:
            buffer.end(portable(error, "The coordinator"))

    def _settle(self, key: tuple[int, int]) -> None:
        account = self.accounts[key]
        if account.total is not None and account.ranks == self._spec.steps.ranks:
            self.dropped += account.total - account.taken // self._spec.steps.replicas + account.tally.left_over
            self.skipped += account.tally.skipped
            self.ignored += account.tally.ignored
            self.counts += account.tally.counts
            if counts := account.tally.counting:
                self.uncounted += 1
                self._counting.update(counts)
                spawn(self._add_counts(counts))
            del self.accounts[key]
            self._changed.notify()

    async def _add_counts(self, counts: list[asyncio.Task[int | None]]) -> None:
        try:
            found = await asyncio.gather(*counts)
            self.dropped += sum(filter(None, found))
            self.uncounted -= None not in found
        finally:
            self._counting.difference_update(counts)
            self._changed.notify()
