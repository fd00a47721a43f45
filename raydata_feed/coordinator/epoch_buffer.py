"""The chunks of one epoch that some rank may still need, and the leases cut from them."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from bisect import bisect_right

from raydata_feed.coordinator.chunks import Chunk
from raydata_feed.coordinator.pool.jobs import Output
from raydata_feed.errors import FeedError
from raydata_feed.plan.steps import RankRows, Steps
from raydata_feed.protocol.messages import ChunkRef

LEASE_STEPS = 1024
CHUNK_OVERHEAD = 16 << 10  # counted against the prefetch budget, so that tiny chunks cannot pile up


class EpochBuffer:
    def __init__(self, steps: Steps):
        self._steps = steps
        self._chunks: list[Chunk] = []
        self._firsts: list[int] = []
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._size = 0
        self.rows = 0
        self.held = 0  # bytes
        self.ended = False
        self.error: FeedError | None = None
        self.abandoned = False  # every rank has moved on

    def add(self, chunk: Chunk) -> None:
        if not self.abandoned:
            self._chunks.append(chunk)
            self._firsts.append(self.rows)
            self.held += chunk.size + CHUNK_OVERHEAD
        self.rows += chunk.rows
        self._size += chunk.size
        self._wake()

    def end(self, error: FeedError | None = None) -> None:
        self.ended, self.error = True, error
        self._wake()

    def abandon(self) -> None:
        self.abandoned, self.held = True, 0
        self._chunks.clear()
        self._firsts.clear()

    def release(self, step: int) -> None:
        """Lets go of the chunks that hold only rows of earlier steps."""
        # The step before a short last one may have lent it rows.
        keep = bisect_right(self._firsts, step * self._steps.stride - self._steps.trainers) - 1
        if keep > 0:
            self.held -= sum(chunk.size + CHUNK_OVERHEAD for chunk in self._chunks[:keep])
            del self._chunks[:keep], self._firsts[:keep]

    def ready(self, step: int) -> bool:
        return self.ended or self.rows >= self._steps.rows_needed(step)

    def when_ready(self, step: int) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (step, next(self._numbers), future))
        return future

    def steps_in(self, size: int) -> int:
        """The steps in which one rank gets about `size` bytes; at least one."""
        return max(1, min(size * self.rows // (max(self._size, 1) * self._steps.batch), LEASE_STEPS))

    def rank_rows(self, rank: int, step: int, size: int) -> tuple[RankRows | None, bool]:
        """A rank's rows in as many steps from `step` on as hold `size` bytes, and whether they end the epoch.

        After an error, every rank gets the same steps before it, and then the error.
        """
        steps = self._steps
        complete = self.ended and self.error is None
        whole = steps.shape(self.rows)[0] if complete else steps.settled(self.rows)
        total = steps.count(self.rows) if complete else None
        if step < whole:
            count = min(whole - step, self.steps_in(size))
            return steps.whole(rank, step, count), step + count == total
        if self.error is not None:
            raise self.error
        if total is None or step >= total:
            return None, True
        return steps.tail(rank, step, self.rows), step + 1 == total

    def parts(self, rank_rows: RankRows) -> list[ChunkRef]:
        """The chunks that hold the cut's rows or the last row of one of its steps."""
        span = (rank_rows.count - 1) * rank_rows.stride
        low, high = self._index(rank_rows.start), self._index(rank_rows.end + span - 1)
        if rank_rows.count > high - low:
            needed = dict.fromkeys(range(low, high + 1), True)
        else:
            needed = {self._index(rank_rows.end + shift - 1): False for shift in range(0, span + 1, rank_rows.stride)}
            for start in range(rank_rows.start, rank_rows.start + span + 1, rank_rows.stride):
                for index in range(self._index(start), self._index(start + max(rank_rows.size, 1) - 1) + 1):
                    needed[index] = True
        parts = []
        for index in sorted(needed):
            output, start, rows, _, restart, skip = self._chunks[index]
            ref = output.ref if needed[index] else None
            parts.append(ChunkRef(self._firsts[index], rows, restart, skip, ref, start, output.serial, output.node))
        return parts

    def outputs(self, parts: list[tuple[int, int]]) -> list[Output]:
        """The outputs behind parts, each given as (first, serial)."""
        return [self._chunks[self._index(first)].output for first, _ in parts]

    def _index(self, row: int) -> int:
        return bisect_right(self._firsts, row) - 1

    def _wake(self) -> None:
        while self._waiting and self.ready(self._waiting[0][0]):
            future = heapq.heappop(self._waiting)[2]
            if not future.done():
                future.set_result(None)
