"""The coordinator: leases steps to ranks, and settles the point at which all of them stop.

Rules:
- It runs on one event loop. Loaders call it through a runtime's link; it never calls them.
- A lease is data, not permission: a rank may hold many steps that it will never take.
- To stop, it asks every connected rank to halt and say where it is. The furthest point is the stop, and the others go
  on to it. So no rank is told to stop at a point that it has passed, and prefetch does not delay the stop.
- The first error is kept, even one that comes after a clean stop.
"""

from __future__ import annotations

import asyncio
import heapq
import time
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.coordinator.budget import DELIVERY_BYTES, Budget
from raydata_feed.coordinator.figures import History, Situation, Snapshot
from raydata_feed.coordinator.loans import Borrowing, Loans
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.prefetcher import Prefetcher
from raydata_feed.coordinator.waiting import Signal, spawn
from raydata_feed.errors import DataError, FeedError, FeedTimeout, TrainerLost
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.program import Graph
from raydata_feed.plan.shuffler import ShufflerLink
from raydata_feed.protocol.coordinator import Calls
from raydata_feed.protocol.messages import FeedSpec, Lease, Point, Progress, Reply, StopState
from raydata_feed.protocol.reader import ReaderFactory

WATCH_SECONDS = 1.0  # how often an idle watch returns, and so how fresh a rank's figures are
STATES = {False: "running", True: "stopping"}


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
class Rank:
    progress: Progress
    wanted: Point  # the earliest step that it may still ask for
    connected: bool = False
    closed: bool = False
    seen: int = 0  # the number of the latest notice that it has heard
    waiter: asyncio.Future[None] | None = None
    first_wait: float | None = None  # the readers' part in its wait for the first lease
    left: set[tuple[int, int, int]] = field(default_factory=set)  # after an outage, a report may come twice


class Coordinator(Calls):
    def __init__(self, settings: Settings, factory: ReaderFactory, shuffler: ShufflerLink):
        """Must be called on the event loop."""
        self._settings, spec = settings, settings.spec
        self._first = Point(0, spec.start.epoch, -1)
        wanted = self._first._replace(step=0)
        idle = Progress(-1, self._first, False, False, 0, 0.0, 0.0, {}, [])
        self._ranks = [Rank(idle, wanted) for _ in range(spec.steps.trainers)]
        self._wanted = [(wanted, rank) for rank in range(len(self._ranks))]  # a heap, with stale entries
        self._starts = {0: spec.start}
        self._notice = StopState()
        self._halting: set[int] = set()  # ranks that have yet to answer the request to halt
        self._noticed, self._progressed = Signal(), Signal()
        self._awaiting_ranks: asyncio.Task[None] | None = None
        self._functions: bytes | FeedError = b""  # those after `batch`, pickled, once a rank has asked for them
        self._functions_wanted, self._functions_provided = asyncio.Event(), asyncio.Event()
        self._pool = Pool(factory, settings.readers, self.fail, settings.connect_timeout)
        self._history = History(self._snapshot())
        self._loans = Loans(settings.borrowing, spec.steps, self._pool)
        self._prefetcher = Prefetcher(
            settings.graph,
            spec,
            settings.budget,
            settings.max_skipped_share,
            self._pool,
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
        if self._ranks[rank].connected:
            raise FeedError(f"rank {rank} has connected to this feed already. Each rank takes one loader, once")
        self._ranks[rank].connected = True
        if self._notice.stopping and self._notice.stop is None:
            self._halting.add(rank)
        self._start_awaiting_ranks()
        return self._notice

    async def lease(self, rank: int, point: Point, lost: list[tuple[int, int]]) -> Lease | None:
        state = self._ranks[rank]
        if point < state.wanted or state.closed:
            return None
        self._want(rank, point)
        buffer = self._prefetcher.buffer(point)
        if lost and not self._notice.urgent:
            await self._pool.restore(buffer.outputs(lost), {serial for _, serial in lost})
        asked = time.monotonic()
        if not buffer.ready(point.step) and not self._notice.urgent:
            state.waiter = buffer.when_ready(point.step)
            await state.waiter
        if state.first_wait is None:
            state.first_wait = min(time.monotonic() - asked, self._pool.seconds.total() / self._pool.size)
        if state.wanted != point or state.closed or self._notice.urgent:
            return None
        rank_rows, last = buffer.rank_rows(rank, point.step, self._settings.budget.lease_bytes)
        lease, survey = (
            Lease(rank_rows, last, buffer.parts(rank_rows) if rank_rows else [], buffer.steps_in(DELIVERY_BYTES)),
            self._pool.survey,
        )
        return (
            lease
            if point.step or survey is None
            else lease._replace(plan_sizes=survey.plan_sizes, schema=survey.schema)
        )

    async def seek(self, rank: int, generation: int, start: Checkpoint) -> None:
        if self._starts.setdefault(generation, start) != start:
            error = FeedError(
                f"rank {rank} loaded another checkpoint than a rank before it. All must load the same one"
            )
            self.fail(error)
            raise error
        self._want(rank, Point(generation, start.epoch, 0))

    async def watch(self, rank: int, progress: Progress, seen: int) -> Reply:
        self._note(rank, progress)
        self._ranks[rank].seen = seen
        if self._notice.urgent:
            self._progressed.notify()
        await self._noticed.until(lambda: self._notice.number > seen or self._ranks[rank].closed, WATCH_SECONDS)
        return self._reply(rank)

    async def report(self, rank: int, progress: Progress) -> Reply:
        self._note(rank, progress)
        await self._loans.sent()
        return self._reply(rank)

    def _reply(self, rank: int) -> Reply:
        lines = self._prefetcher.lines
        count = 0 if rank or self._ranks[rank].closed else len(lines)
        return Reply(self._notice, [lines.popleft() for _ in range(count)])

    def _note(self, rank: int, progress: Progress) -> None:
        state = self._ranks[rank]
        if self._history.due(time.monotonic()):
            self._history.add(self._snapshot())
        self._loans.note(rank, progress)
        for left in progress.left:
            if left not in state.left:
                state.left.add(left)
                self._prefetcher.leave(*left)
        if progress.left:
            generation, epoch, _ = progress.left[-1]
            self._want(rank, Point(generation, epoch + 1, 0))
        if progress.number > state.progress.number:
            state.progress = progress
            if progress.halted:
                self._halted(rank)
            if progress.done:
                self._rank_finished()

    def _rank_finished(self) -> None:
        if self._settings.borrowing.loans and not self._unfinished():
            self._loans.end()
        self._progressed.notify()

    async def request_stop(self, error: FeedError | None = None, urgent: bool = False) -> None:
        if error is not None and self._notice.error is None:
            self._announce(error=error)
        if urgent and not self._notice.urgent:
            self.fail(error or FeedError("the feed was stopped"))
        self._begin_stop()

    async def disconnect(self, rank: int, progress: Progress, error: FeedError | None, urgent: bool) -> Reply:
        self._note(rank, progress)
        reply = self._reply(rank)
        self._ranks[rank].closed = True
        await self.request_stop(error, urgent)
        self._halted(rank)
        self._want(rank, self._ranks[rank].wanted)
        self._noticed.notify()
        self._rank_finished()
        await self._loans.sent()
        return reply

    async def falls_silent(self, rank: int, seconds: float) -> bool:
        """Returns True once a rank has sent no progress for `seconds`, or False once it has closed."""
        state, latest = self._ranks[rank], None
        while not state.closed and state.progress is not latest:
            latest = state.progress
            await asyncio.sleep(seconds)
        return not state.closed

    def lose(self, rank: int) -> None:
        """Takes note that a rank's process has ended."""
        state = self._ranks[rank]
        if not state.closed and not state.progress.done:
            self.fail(TrainerLost(rank, f"the trainer of rank {rank} died, at epoch {state.progress.point.epoch}"))
        spawn(self.disconnect(rank, state.progress._replace(left=[]), None, False))

    def fail(self, error: FeedError, closed: bool = False) -> None:
        """Ends the feed at once."""
        if not self._notice.urgent:
            self._announce(stopping=True, error=self._notice.error or error, urgent=True, closed=closed)
            self._prefetcher.close()
            for state in self._ranks:
                _wake(state)

    async def resize(self, readers: int) -> None:
        if not self._notice.urgent:
            await self._pool.roster.resize(readers)

    async def hear(self, place: DataError) -> None:
        self._pool.last_place = place

    async def stopping(self) -> bool:
        return self._notice.stopping or not self._unfinished()

    async def join(self, timeout: float | None, patient: bool = False) -> None:
        self._start_awaiting_ranks()

        def over() -> bool:
            return bool(self._notice.urgent or (self._notice.error and not patient) or not self._unfinished())

        if not await self._progressed.until(over, timeout):
            ranks = ", ".join(
                f"{rank}{'' if self._ranks[rank].connected else ' (not connected)'}" for rank in self._unfinished()
            )
            raise FeedTimeout(f"after {timeout:g} s, these ranks have not finished: {ranks}")
        await self._loans.sent()
        if self._notice.error is not None and not (self._notice.closed and not self._unfinished()):
            raise self._notice.error

    async def parted(self, timeout: float | None) -> bool:
        return await self._progressed.until(
            lambda: all(state.closed or not state.connected for state in self._ranks), timeout
        )

    async def finish_without_absent(self, timeout: float) -> bool:
        if not all(state.connected for state in self._ranks) and not await self.parted(timeout):
            return False
        for rank, state in enumerate(self._ranks):
            if not state.connected:
                await self.disconnect(rank, state.progress, None, False)
        return True

    async def stats(self, exact: bool = True) -> dict[str, Any]:
        prefetcher, shards = self._prefetcher, self._settings.graph.shards
        if exact and not self._notice.urgent:
            await self._pool.roster.started()
            await prefetcher.counted()
        situation = Situation(
            self._pool.size,
            self._settings.budget.local,
            sum(len(streamed) for _, streamed in shards) * all(streamed.all() for _, streamed in shards),
            [rank for rank, state in enumerate(self._ranks) if not state.connected],
            [state.first_wait or 0.0 for state in self._ranks],
        )
        over = "failed" if self._notice.error and not self._notice.closed else "finished"
        furthest = max(self._first._replace(step=0), *(state.progress.point for state in self._ranks))
        tallies = [account.tally for key, account in prefetcher.accounts.items() if key <= furthest[:2]]
        return {
            "state": over if not self._unfinished() or self._notice.urgent else STATES[self._notice.stopping],
            "epoch": furthest.epoch,
            "rows_delivered": sum(state.progress.rows for state in self._ranks),
            "rows_dropped": prefetcher.dropped,
            "rows_skipped": prefetcher.skipped + sum(tally.skipped for tally in tallies),
            "rows_ignored": prefetcher.ignored + sum(tally.ignored for tally in tallies),
            "epochs_not_counted": prefetcher.uncounted,
            "readers": [slot.host._asdict() for slot in self._pool.roster.slots if slot.host],
            "readers_lost": self._pool.roster.lost,
            "buffer_bytes": prefetcher.held,
            "prefetch_bytes": self._settings.budget.prefetch,
            **self._history.figures(self._snapshot(), situation),
        }

    async def end(self) -> tuple[dict[str, Any], FeedError | None]:
        if not self._notice.urgent:
            await self._prefetcher.counted()
        error, stats = self._notice.error, await self.stats(exact=False)
        self.fail(FeedError("the feed was closed"), closed=error is None)
        return {**stats, "state": "failed" if error else "finished"}, error

    async def close(self) -> None:
        self.fail(FeedError("the feed was closed"), closed=self._notice.error is None)
        self._pool.roster.close()
        # A rank that had not heard the cause would know only that the coordinator is gone.
        await self._progressed.until(
            lambda: all(
                state.closed or not state.connected or state.seen >= self._notice.number for state in self._ranks
            ),
            WATCH_SECONDS,
        )
        await self._loans.close()

    def _snapshot(self) -> Snapshot:
        return Snapshot(time.monotonic(), [state.progress for state in self._ranks], dict(self._pool.seconds))

    def _want(self, rank: int, point: Point) -> None:
        state = self._ranks[rank]
        if point > state.wanted or state.closed:
            _wake(state)
            state.wanted = point
            heapq.heappush(self._wanted, (point, rank))
        before = self._wanted[0] if self._wanted else None
        while self._wanted and (
            self._ranks[self._wanted[0][1]].closed or self._ranks[self._wanted[0][1]].wanted != self._wanted[0][0]
        ):
            heapq.heappop(self._wanted)
        if self._wanted and before and self._wanted[0][0] != before[0] and not self._notice.urgent:
            slowest = self._wanted[0][0]
            self._prefetcher.move(slowest, self._starts[slowest.generation])

    def _begin_stop(self) -> None:
        if not self._notice.stopping:
            self._halting = {rank for rank, state in enumerate(self._ranks) if state.connected and not state.closed}
            self._announce(stopping=True)
            self._halted(None)

    def _halted(self, rank: int | None) -> None:
        self._halting.discard(rank)
        if self._notice.stopping and self._notice.stop is None and not self._halting:
            self._announce(stop=max(state.progress.point for state in self._ranks))

    def _announce(self, **changes: Any) -> None:
        self._notice = self._notice._replace(number=self._notice.number + 1, **changes)
        self._noticed.notify()
        self._progressed.notify()

    def _unfinished(self) -> list[int]:
        nothing_taken = self._notice.stop is not None and self._notice.stop <= self._first._replace(step=0)
        return [
            rank
            for rank, state in enumerate(self._ranks)
            if not (state.closed or state.progress.done or (nothing_taken and not state.connected))
        ]

    def _start_awaiting_ranks(self) -> None:
        if self._awaiting_ranks is None and self._settings.connect_timeout is not None:
            self._awaiting_ranks = spawn(self._await_ranks(self._settings.connect_timeout))

    async def _await_ranks(self, timeout: float) -> None:
        await asyncio.sleep(timeout)
        if absent := [rank for rank in self._unfinished() if not self._ranks[rank].connected]:
            who = f"rank {absent[0]}" if len(absent) == 1 else f"ranks {', '.join(map(str, absent))}"
            message = (
                f"{who} of {len(self._ranks)} did not connect within {timeout:g} s. Start every trainer, "
                "or raise connect_timeout="
            )
            self.fail(TrainerLost(absent[0], message))


def _wake(state: Rank) -> None:
    if state.waiter is not None and not state.waiter.done():
        state.waiter.set_result(None)
