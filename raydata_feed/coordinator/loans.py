"""The coordinator's side of what a feed has borrowed from queues.

Rules:
- A queue lends its items to a feed, and keeps them until it is told that they are used up (see claims.py).
- When all ranks have left an epoch, the rest goes back to the queue. Only then does the next epoch borrow.
- When all ranks have finished, or the feed closes, the rest goes back for good.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from raydata_feed.coordinator.chunks import Tally
from raydata_feed.coordinator.claims import Claims, Lineage
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import Signal
from raydata_feed.errors import FeedError
from raydata_feed.formats.live import Loan, QueueSource
from raydata_feed.plan.program import Work
from raydata_feed.plan.steps import Steps
from raydata_feed.protocol.messages import Progress

SETTLE_SECONDS = 0.1  # how often queues hear of items that stages have dropped


@dataclass(frozen=True)
class Borrowing:
    """What a coordinator knows of a pipeline's queues."""

    loans: dict[int, Loan] = field(default_factory=dict)  # by source
    lineages: tuple[Lineage, ...] = ()  # by chain

    def end(self) -> None:
        """Gives back all that is not settled. Any thread may call it, any number of times."""
        for loan in self.loans.values():
            with contextlib.suppress(FeedError):  # the queue is gone
                loan.end()


def borrow(work: Work) -> tuple[Work, Borrowing]:
    """Opens a loan on each queue of a pipeline, for one feed. The readers must be given the work that it returns."""
    queues = {index: source.lent() for index, source in enumerate(work.sources) if isinstance(source, QueueSource)}
    if not queues:
        return work, Borrowing()
    sources = tuple(queues.get(index, source) for index, source in enumerate(work.sources))
    chains = tuple(replace(chain, keep_origin=True) for chain in work.chains)  # rows are matched by it
    loans = {index: source.loan for index, source in queues.items()}
    lineages = tuple(Lineage.of(chain.stages) for chain in chains)
    return replace(work, sources=sources, chains=chains), Borrowing(loans, lineages)


class Loans:
    """It runs on the coordinator's event loop. A call to a queue may block, so a thread makes those, in order."""

    def __init__(self, borrowing: Borrowing, steps: Steps, pool: Pool):
        self._borrowing, self._steps, self._pool = borrowing, steps, pool
        self._claims: Claims | None = None  # of the epoch that has items out
        self._epoch = self._rounds = 0
        self._rows = [0] * steps.trainers  # that each data rank has been handed, in all epochs
        self._epochs = [0] * steps.ranks  # the first that each rank has not left
        self._returned = Signal()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        # Not an executor, which takes no work once the interpreter is exiting.
        self._thread = threading.Thread(target=self._serve, name="raydata-feed-loans", daemon=True)
        self._open = bool(borrowing.loans)
        if self._open:
            self._thread.start()
            self._settle_regularly()

    async def begin(self, epoch: int, tally: Tally) -> Claims | None:
        """Waits until an epoch may borrow. None if the feed has no queue."""
        if not self._borrowing.loans:
            return None
        await self._returned.until(lambda: self._claims is None)
        claims = Claims(self._rounds, self._borrowing.loans, self._borrowing.lineages, self._steps, self._pool, tally)
        self._claims, self._epoch, self._rounds = claims, epoch, self._rounds + 1
        self._settle()  # the ranks may have left it already
        await self.sent()
        return claims

    def note(self, rank: int, data_rank: int, progress: Progress) -> None:
        """Takes note of what a rank has been handed. Messages may come out of order."""
        if not self._open:
            return
        rows = progress.rows + progress.skipped_rows
        if self._claims is not None:
            self._claims.handed(data_rank, rows - self._rows[data_rank])
        self._rows[data_rank] = max(self._rows[data_rank], rows)
        self._epochs[rank] = max(self._epochs[rank], progress.point.epoch, *(left[1] + 1 for left in progress.left))
        self._settle()

    def end(self) -> None:
        """For when no rank will take another step."""
        self._settle()
        self._calls.put(self._borrowing.end)

    async def sent(self) -> None:
        """Waits until the queues have heard all that is known here."""
        if self._open:
            done: Future[None] = Future()
            done.set_running_or_notify_cancel()  # so that a cancelled wait leaves it be
            self._calls.put(partial(done.set_result, None))
            await asyncio.wrap_future(done)

    async def close(self) -> None:
        if self._open:
            self.end()
            await self.sent()
            self._open = False
            self._calls.put(None)
            self._thread.join()

    def _settle(self) -> None:
        claims, loans = self._claims, self._borrowing.loans
        if claims is None:
            return
        while claims.used:
            source, numbers = claims.used.popitem()
            self._calls.put(partial(loans[source].settle, numbers))
        if min(self._epochs) > self._epoch:
            for source, loan in loans.items():
                # Or else every further epoch over a drained queue would give the same rows, cut at the same place.
                self._calls.put(partial(loan.renew, claims.partly_used(source) if source in claims.drained else []))
            self._claims = None
            self._returned.notify()

    def _settle_regularly(self) -> None:
        if self._open:
            self._settle()
            asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._settle_regularly)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            with contextlib.suppress(FeedError):  # the queue is gone, which the trainers hear from its reader
                call()
