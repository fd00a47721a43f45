"""Proves the record boundaries at which blocks start, before any of their rows goes out.

A block starts at an arbitrary byte, and a record can hold bytes that look like other records. So a reader's guess at a
block's first boundary counts only once one of these has proved it:

- The block before it, itself proved, ended there. That costs no reading, but needs a file's blocks in their own order.
- A scan of the file from its start, for boundaries alone. All readers share it, and the coordinator keeps the result.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import aclosing
from functools import partial, reduce
from operator import xor
from typing import Any

import numpy as np

from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import Limiter, ahead, spawn
from raydata_feed.errors import Option
from raydata_feed.formats.source import Boundaries, Edge
from raydata_feed.plan.tuning import Tuning
from raydata_feed.plan.windows import Ints, Lane, Layout, Plan
from raydata_feed.reader.tasks.scan import Boundary, GuessCuts, ScanSpan, ScanSpans, hash_edges


class Frontier:
    """The proved ends of blocks whose next blocks are still to come, in one pass over a source."""

    def __init__(self, ends: Iterable[Sequence[int]] = ()):
        self._ends = {(shard, cut): offset for shard, cut, offset in ends}

    def advance(self, edges: Sequence[Boundary]) -> set[int]:
        """Takes a window's boundaries. If some guesses meet no end, it takes none, and returns their shards."""
        ends = self._ends | {edge[:2]: edge.offset for edge in edges if edge.side == Edge.END}
        unproved = set()
        for edge in edges:
            if edge.side != Edge.END and ends.pop(edge[:2], None) != edge.offset and edge.side == Edge.GUESSED_START:
                unproved.add(edge.shard)
        if not unproved:
            self._ends = ends
        return unproved


class _Progress:
    """Logs how far the scans that are under way have come."""

    def __init__(self, log: Callable[[str], object], tuning: Tuning):
        self.tuning = tuning
        self._log, self._total, self._done, self._due = log, 0, 0, 0.0

    def begin(self, size: int) -> None:
        if self._done == self._total:
            self._total, self._done, self._due = 0, 0, time.monotonic() + self.tuning.progress_seconds
        self._total += size

    def advance(self, size: int) -> None:
        self._done += size
        # A small scan that takes long has only waited for a reader.
        if time.monotonic() > self._due and self._total > 4 * self.tuning.scan_bytes:
            self._due = time.monotonic() + self.tuning.progress_seconds
            self._log(
                f"scanning files for record boundaries: {self._done / 1e9:,.1f} of {self._total / 1e9:,.1f} GB. "
                "If no record holds others, " + Option("scan", False) + " starts at once"
            )


class Scanners:
    """A feed's scanners. They outlast a move to another checkpoint, which need not scan again."""

    def __init__(self, pool: Pool, log: Callable[[str], object], tuning: Tuning):
        self._pool, self._progress = pool, _Progress(log, tuning)
        self._made: dict[tuple[int, Layout], Scanner] = {}

    def of(self, source: int, plan: Plan) -> Scanner:
        return self._made.setdefault((source, plan.layout), Scanner(source, plan, self._pool, self._progress))

    def close(self) -> None:
        for scanner in self._made.values():
            scanner.close()


class Scanner:
    """Scans a source's files for the coordinator, each at most once, and keeps a number for each of their blocks."""

    def __init__(self, source: int, plan: Plan, pool: Pool, progress: _Progress):
        self._source, self._plan, self._pool, self._progress = source, plan, pool, progress
        self._block = plan.layout.block
        self._past_cuts: dict[int, Ints] = {}  # by shard, how far past each cut its boundary lies
        self._scans: dict[int, asyncio.Task[None]] = {}  # by shard, while it is not done

    def proved(self, lanes: Iterable[Lane]) -> Boundaries:
        """The first boundaries of those of the lanes' blocks that lie in scanned files."""
        if not (past := self._past_cuts):
            return {}
        starts = (block for lane in lanes for block in lane.blocks[:, :2].tolist())
        return {(shard, cut): cut + past[shard].item(cut // self._block) for shard, cut in starts if shard in past}

    async def scan(self, shards: Collection[int]) -> None:
        """Returns once these shards, which have several blocks each, have been scanned."""
        shards = [shard for shard in shards if shard not in self._past_cuts]
        if new := sorted(shard for shard in shards if shard not in self._scans):
            self._scans.update(dict.fromkeys(new, spawn(self._scan(new))))
        for scan in {self._scans[shard] for shard in shards}:
            await asyncio.shield(scan)  # other windows may wait for it too

    async def resumed(self, cuts: Ints, edges: int) -> Frontier:
        """The frontier at these cuts, if guesses there give the checkpoint's hash. If not, their files get scanned."""
        found: Ints = (await self._pool.run(GuessCuts(self._source, cuts))).value
        right = reduce(xor, hash_edges(found, self._plan.layout).values(), 0) == edges
        return Frontier(found.tolist() if right else ())

    def close(self) -> None:
        for scan in self._scans.values():
            scan.cancel()

    async def _scan(self, shards: list[int]) -> None:
        lasts = {shard: (self._plan.stop_of(shard) - 1) // self._block for shard in shards}
        self._progress.begin(sum(lasts.values()) * self._block)
        parts = [np.zeros(1, np.int64)]  # of the shard under way
        try:
            async with aclosing(ahead(self._jobs(lasts), Limiter(lambda: 2 * self._pool.size))) as tasks:
                async for results in tasks:
                    for span, found in results:
                        if found[0] != parts[-1][-1]:  # the span began with a wrong guess
                            [(_, found)] = await self._run([span._replace(offset=int(parts[-1][-1]))])
                        parts.append(found[1:])
                        self._progress.advance((span.last - span.first) * self._block)
                        if span.last == lasts[span.shard]:
                            self._keep(span.shard, np.concatenate(parts))
                            del parts[1:]
        finally:
            for shard in shards:
                del self._scans[shard]

    def _keep(self, shard: int, boundaries: Ints) -> None:
        past = boundaries - np.arange(len(boundaries)) * self._block
        self._past_cuts[shard] = past.astype(np.min_scalar_type(past.max()))

    async def _jobs(
        self, lasts: dict[int, int]
    ) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, list[tuple[ScanSpan, Ints]]]], None]:
        """A large file is cut into spans that start with a guess, and small files share a task."""
        step = max(1, self._progress.tuning.scan_bytes // self._block)
        spans, room = list[ScanSpan](), step
        for shard, last in lasts.items():
            for first in range(0, last, step):
                spans.append(span := ScanSpan(shard, first, min(first + step, last), None if first else 0))
                if (room := room - (span.last - first)) <= 0:
                    yield partial(self._run, spans)
                    spans, room = [], step
        if spans:
            yield partial(self._run, spans)

    async def _run(self, spans: list[ScanSpan]) -> list[tuple[ScanSpan, Ints]]:
        done = await self._pool.run(ScanSpans(self._source, spans, self._block))
        return list(zip(spans, done.value, strict=True))
