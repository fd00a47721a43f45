"""The coordinator: leases steps to ranks, and carries out the stop that protocol/stopping.py decides.

Rules:
- It runs on one event loop, and uses that loop's clock. Loaders call it through a runtime's link; it never calls them.
- A lease is data, not permission: a rank may hold many steps that it will never take. So prefetch delays no stop.
"""

from __future__ import annotations

import asyncio
import heapq
import os
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.figures import History, Situation, Snapshot
from raydata_feed.coordinator.loans import Borrowing, Loans
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.prefetcher import Prefetcher
from raydata_feed.coordinator.skips import Skips
from raydata_feed.coordinator.waiting import Signal, spawn
from raydata_feed.errors import DataError, FeedError, FeedTimeout, TrainerLost
from raydata_feed.formats.source import COUNTS
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.program import Graph
from raydata_feed.plan.shuffler import ShufflerLink
from raydata_feed.protocol.coordinator import Calls
from raydata_feed.protocol.messages import FeedSpec, Lease, Point, Progress, Reply, StopState
from raydata_feed.protocol.reader import ReaderFactory
from raydata_feed.protocol.stopping import CoordinatorSide

WATCH_SECONDS = 1.0  # how often an idle watch returns, and so how fresh a rank's figures are


@dataclass(frozen=True)
class Settings:
    """What a coordinator is built from."""

    graph: Graph
    spec: FeedSpec
    readers: int
    budget: Budget
    max_skipped_share: float
    connect_timeout: float | None
    borrowing: Borrowing = field(default_factory=Borrowing)


@dataclass
class Demand:
    """What a rank has asked for, and what it has left behind."""

    wanted: Point  # the earliest step that it may still ask for
    data_rank: int = 0  # known from its first lease on
    waiter: asyncio.Future[None] | None = None
    first_wait: float | None = None  # the readers' part in its wait for the first lease
    left: set[tuple[int, ...]] = field(default_factory=set)  # after an outage, a report may come twice


class Coordinator(Calls):
    def __init__(self, settings: Settings, factory: ReaderFactory, shuffler: ShufflerLink):
        """Must be called on the event loop."""
        self._settings, spec = settings, settings.spec
        self._now = asyncio.get_running_loop().time
        self._stop = CoordinatorSide(spec.steps.ranks, spec.start.epoch)
        self._ranks = self._stop.ranks
        self._demands = [Demand(self._stop.start) for _ in self._ranks]
        self._wanted = [(self._stop.start, rank) for rank in range(len(self._ranks))]  # a heap, with stale entries
        self._starts = {0: spec.start}
        self._skips = Skips()
        self._announced = self._stop.state
        self._news, self._progressed = Signal(), Signal()  # for the ranks, and for those who wait for them
        self._awaiting_ranks: asyncio.Task[None] | None = None
        self._functions: bytes | FeedError = b""  # those after `batch`, pickled, once a rank has asked for them
        self._functions_wanted, self._functions_provided = asyncio.Event(), asyncio.Event()
        self.pool = Pool(factory, settings.readers, self.fail, settings.connect_timeout)
        self._history = History(self._snapshot())
        self._loans = Loans(settings.borrowing, spec.steps, self.pool)
        self._prefetcher = Prefetcher(
            settings.graph,
            spec,
            settings.budget,
            settings.max_skipped_share,
            self.pool,
            shuffler,
            self.fail,
            self._loans,
        )

    async def spec(self) -> FeedSpec:
        return self._settings.spec

    async def functions(self) -> bytes:
        self._functions_wanted.set()
        await self._functions_provided.wait()
        if isinstance(self._functions, FeedError):
            raise self._functions
        return self._functions

    async def functions_wanted(self) -> None:
        await self._functions_wanted.wait()

    async def provide_functions(self, functions: bytes | FeedError) -> None:
        self._functions = functions
        self._functions_provided.set()

    async def connect(self, rank: int) -> StopState:
        self._stop.connect(rank)
        self._start_awaiting_ranks()
        return self._stop.state

    async def lease(
        self, rank: int, point: Point, lost: list[tuple[int, int]], data_rank: int | None = None
    ) -> Lease | None:
        demand, status = self._demands[rank], self._ranks[rank]
        if point < demand.wanted or status.closed:
            return None
        demand.data_rank = rank if data_rank is None else data_rank
        self._want(rank, point)
        buffer = self._prefetcher.buffer(point)
        if lost and not self._stop.state.urgent:
            await self.pool.restore(buffer.outputs(lost), {serial for _, serial in lost})
        asked = self._now()
        if not buffer.ready(point.step) and not self._stop.state.urgent:
            if demand.waiter is None or demand.waiter.done():  # or else this call has come twice
                demand.waiter = buffer.when_ready(point.step)
            await demand.waiter
        if demand.first_wait is None:
            demand.first_wait = min(self._now() - asked, self.pool.seconds.total() / self.pool.size)
        if demand.wanted != point or status.closed or self._stop.state.urgent:
            return None
        rank_rows, last = buffer.rank_rows(demand.data_rank, point.step, self._settings.budget.lease_bytes)
        at_once = buffer.steps_in(self._settings.graph.tuning.delivery_bytes)
        lease = Lease(rank_rows, last, buffer.parts(rank_rows) if rank_rows else [], at_once)
        lease = lease._replace(total=buffer.rows) if last else lease
        if point.step or (survey := self.pool.survey) is None:
            return lease
        return lease._replace(plan_sizes=survey.plan_sizes, schema=survey.schema)

    async def seek(self, rank: int, generation: int, start: Checkpoint) -> None:
        if self._starts.setdefault(generation, start) != start:
            error = FeedError(
                f"rank {rank} loaded another checkpoint than a rank before it. All must load the same one"
            )
            self.fail(error)
            raise error
        self._want(rank, Point(generation, start.epoch, 0))

    async def watch(self, rank: int, progress: Progress, seen: int) -> Reply:
        self._note(rank, progress, seen)
        await self._news.until(lambda: self._stop.state.number > seen or self._ranks[rank].closed, WATCH_SECONDS)
        return self._reply(rank)

    async def report(self, rank: int, progress: Progress) -> Reply:
        self._note(rank, progress)
        await self._loans.sent()
        return self._reply(rank)

    def _reply(self, rank: int) -> Reply:
        lines = self._prefetcher.lines
        count = 0 if rank or self._ranks[rank].closed else len(lines)
        return Reply(self._stop.state, [lines.popleft() for _ in range(count)])

    def _note(self, rank: int, progress: Progress, seen: int = 0) -> None:
        if self._history.due(self._now()):
            self._history.add(self._snapshot())
        self._loans.note(rank, self._demands[rank].data_rank, progress)
        for left in progress.left:
            if left not in self._demands[rank].left:
                self._demands[rank].left.add(left)
                self._prefetcher.leave(*left)
        self._prefetcher.sources.note(progress.point[:2], progress.point.step * self._settings.spec.steps.stride)
        if progress.left:
            generation, epoch, *_ = progress.left[-1]
            self._want(rank, Point(generation, epoch + 1, 0))
        self._stop.report(rank, progress, seen)
        if (error := self._skips.note(rank, progress)) is not None:
            self._stop.fail(error)
        self._announce()
        if self._ranks[rank].progress.done or self._stop.state.urgent:
            self._rank_finished()

    def _rank_finished(self) -> None:
        if self._settings.borrowing.loans and not self._stop.unfinished():
            self._loans.end()
        self._progressed.notify()

    async def request_stop(self, error: FeedError | None = None, urgent: bool = False) -> None:
        self._stop.request(error, urgent)
        self._announce()

    async def disconnect(self, rank: int, progress: Progress, error: FeedError | None, urgent: bool) -> Reply:
        self._note(rank, progress)
        reply = self._reply(rank)
        self._stop.disconnect(rank, error, urgent)
        self._announce()
        self._want(rank, self._demands[rank].wanted)
        self._news.notify()
        self._rank_finished()
        await self._loans.sent()
        return reply

    async def falls_silent(self, rank: int, seconds: float) -> bool:
        """Returns True once a rank has sent no progress for `seconds`, or False once it has closed."""
        status, latest = self._ranks[rank], None
        while not status.closed and status.progress is not latest:
            latest = status.progress
            await asyncio.sleep(seconds)
        return not status.closed

    def lose(self, rank: int) -> None:
        """Takes note that a rank's process has ended."""
        self._stop.lose(rank)
        self._announce()
        spawn(self.disconnect(rank, self._ranks[rank].progress._replace(left=[]), None, False))

    def fail(self, error: FeedError) -> None:
        """Ends the feed at once."""
        self._stop.fail(error)
        self._announce()

    async def resize(self, readers: int) -> None:
        if not self._stop.state.urgent:
            await self.pool.roster.resize(readers)

    async def hear(self, place: DataError) -> None:
        self.pool.last_place = place

    async def stopping(self) -> bool:
        return self._stop.phase() != "running"

    async def join(self, timeout: float | None, patient: bool = False) -> None:
        self._start_awaiting_ranks()
        if not await self._progressed.until(lambda: self._stop.is_over(patient), timeout):
            ranks = ", ".join(
                f"{rank}{'' if self._ranks[rank].connected else ' (not connected)'}" for rank in self._stop.unfinished()
            )
            raise FeedTimeout(f"after {timeout:g} s, these ranks have not finished: {ranks}")
        await self._loans.sent()
        if (error := self._stop.error()) is not None:
            raise error

    async def parted(self, timeout: float | None) -> bool:
        return await self._progressed.until(lambda: not any(status.present for status in self._ranks), timeout)

    async def finish_without_absent(self, timeout: float) -> bool:
        if not all(status.connected for status in self._ranks) and not await self.parted(timeout):
            return False
        for rank, status in enumerate(self._ranks):
            if not status.connected:
                await self.disconnect(rank, status.progress, None, False)
        return True

    async def stats(self, exact: bool = True) -> dict[str, Any]:
        prefetcher, shards = self._prefetcher, self._settings.graph.shards
        if exact and not self._stop.state.urgent:
            await self.pool.roster.started()
            await prefetcher.counted()
        hosts = [slot.host for slot in self.pool.roster.slots if slot.host]
        on_threads = self._settings.budget.local and all(host.pid == os.getpid() for host in hosts)
        situation = Situation(
            self.pool.size,
            on_threads,
            sum(len(streamed) for _, streamed in shards) * all(streamed.all() for _, streamed in shards),
            [rank for rank, status in enumerate(self._ranks) if not status.connected],
            [demand.first_wait or 0.0 for demand in self._demands],
        )
        furthest = max(self._stop.start, self._stop.furthest())
        tallies = [account.tally for key, account in prefetcher.accounts.items() if key <= furthest[:2]]
        return {
            "state": self._stop.phase(),
            "epoch": furthest.epoch,
            "steps_skipped": self._skips.steps,
            "rows_delivered": sum(status.progress.rows for status in self._ranks) // self._settings.spec.steps.replicas,
            "rows_dropped": prefetcher.dropped,
            "rows_skipped": prefetcher.skipped + sum(tally.skipped for tally in tallies),
            "rows_ignored": prefetcher.ignored + sum(tally.ignored for tally in tallies),
            **{key: prefetcher.counts[key] + sum(tally.counts[key] for tally in tallies) for key in COUNTS},
            "epochs_not_counted": prefetcher.uncounted,
            "sources": prefetcher.sources.figures(),
            "readers": [host._asdict() for host in hosts],
            "readers_in": "threads" if on_threads else "processes",
            "readers_lost": self.pool.roster.lost,
            "buffer_bytes": prefetcher.held,
            "prefetch_bytes": self._settings.budget.prefetch,
            **self._history.figures(self._snapshot(), situation),
        }

    async def end(self) -> tuple[dict[str, Any], FeedError | None]:
        if not self._stop.state.urgent:
            await self._prefetcher.counted()
        error, stats = self._stop.state.error, await self.stats(exact=False)
        self._stop.close()
        self._announce()
        return {**stats, "state": "failed" if error else "finished"}, error

    async def close(self) -> None:
        self._stop.close()
        self._announce()
        self.pool.roster.close()
        # A rank that had not heard the cause would know only that the coordinator is gone.
        await self._progressed.until(self._stop.all_heard, WATCH_SECONDS)
        self.pool.close()
        await self._loans.close()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._now(), [status.progress for status in self._ranks], dict(self.pool.seconds))

    def _want(self, rank: int, point: Point) -> None:
        demand = self._demands[rank]
        if point > demand.wanted or self._ranks[rank].closed:
            _wake(demand)
            demand.wanted = point
            heapq.heappush(self._wanted, (point, rank))
        before = self._wanted[0][0]
        while self._wanted and self._is_stale(*self._wanted[0]):
            heapq.heappop(self._wanted)
        if self._wanted and (slowest := self._wanted[0][0]) != before and not self._stop.state.urgent:
            self._prefetcher.move(slowest, self._starts[slowest.generation])

    def _is_stale(self, point: Point, rank: int) -> bool:
        return self._ranks[rank].closed or self._demands[rank].wanted != point

    def _announce(self) -> None:
        """Acts on a change in the state of the stop. It follows every event that may make one."""
        before, self._announced = self._announced, self._stop.state
        if self._announced is not before:
            self._news.notify()
            self._progressed.notify()
        if self._announced.urgent and not before.urgent:
            self._prefetcher.close()
            for demand in self._demands:
                _wake(demand)

    def _start_awaiting_ranks(self) -> None:
        if self._awaiting_ranks is None and self._settings.connect_timeout is not None:
            self._awaiting_ranks = spawn(self._await_ranks(self._settings.connect_timeout))

    async def _await_ranks(self, timeout: float) -> None:
        await asyncio.sleep(timeout)
        if absent := [rank for rank in self._stop.unfinished() if not self._ranks[rank].connected]:
            who = f"rank {absent[0]}" if len(absent) == 1 else f"ranks {', '.join(map(str, absent))}"
            message = (
                f"{who} of {len(self._ranks)} did not connect within {timeout:g} s. Start every trainer, "
                "or raise connect_timeout="
            )
            self.fail(TrainerLost(absent[0], message))


def _wake(demand: Demand) -> None:
    if demand.waiter is not None and not demand.waiter.done():
        demand.waiter.set_result(None)
