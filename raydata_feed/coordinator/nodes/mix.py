"""The node that blends a mixture's inputs, by a schedule that depends on their weights alone.

The restart point has, for each input, `[turn, position, rows]`: how often it has been gone through in this epoch, the
position within that turn, and the rows that it has given. After those comes the `Course`, which says by what
weights the next rows are picked.
"""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from raydata_feed import hashing
from raydata_feed.coordinator.chunks import Chunk, Chunks, EpochRun, Tally
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.source_counts import Blended
from raydata_feed.coordinator.waiting import all_of, spawn
from raydata_feed.errors import FeedError
from raydata_feed.plan.outer_mixture import bottom
from raydata_feed.plan.positions import Position, digests_within, with_digest
from raydata_feed.plan.program import MixNode, Node
from raydata_feed.plan.shares import Course, Picks, Stretch
from raydata_feed.plan.sizes import PlanSizes
from raydata_feed.reader.tasks.blend import Blend

COUNTED_BYTES = 256 << 20  # of what is left of an input when the epoch ends, this much is read just to count it
SLOW_SECONDS = 0.25  # nothing is read to count it where a task's stages take this long: a trainer might wait behind one
MOST_COUNTS = 8  # epochs whose counts may be under way

Open: TypeAlias = Callable[[Node, EpochRun, Position], Chunks]


class _Taken(NamedTuple):
    input: int
    turn: int
    chunk: Chunk


class _Input:
    """Reads one input ahead of the schedule."""

    def __init__(
        self, open: Callable[[EpochRun, Position], Chunks], run: EpochRun, restart: list[Any] | None, limit: int
    ):
        """It reads no further ahead than `limit` bytes and a chunk."""
        self._open, self._run, self._limit = open, run, limit
        restart = restart or [0, None, 0]
        self._turn: int = restart[0]
        self.position: Position = restart[1]  # after the rows that it has read
        self.count: int = restart[2]
        self._chunks: Chunks | None = None
        self._held: deque[tuple[int, Chunk]] = deque()  # each with its turn
        self.rows = 0  # held
        self._size = 0  # of those
        self.ended = False  # whether the turn has no more than what is held

    @property
    def unseen(self) -> int | None:
        """The rows left of its first turn, where that is known."""
        if self._turn == 0 and not self.ended:
            return None
        return sum(chunk.rows for turn, chunk in self._held if turn == 0)

    @property
    def held(self) -> list[Chunk]:
        return [chunk for _, chunk in self._held]

    @property
    def most(self) -> int:
        """The rows that it gives to one call. Only rows far larger than the sample's come to this limit."""
        rows = size = 0
        for _, chunk in self._held if self._size > self._limit else ():
            rows, size = rows + chunk.rows, size + chunk.size
            if size > self._limit:
                return rows
        return sys.maxsize

    def restart(self) -> list[Any]:
        if self._held:
            return [self._held[0][0], self._held[0][1].position(), self.count]
        return [self._turn, self.position, self.count]

    async def fill(self, rows: int, repeat: bool) -> None:
        """Reads until it holds `rows` rows, or `most`, and knows whether the turn has more."""
        while self.rows <= (rows := min(rows, self.most)):
            if self.ended:
                if self.rows == rows or not repeat or self.position is None:
                    return
                self._turn, self.position, self._chunks, self.ended = self._turn + 1, None, None, False
            if (chunk := await self._next()) is not None:
                self._held.append((self._turn, chunk))
                self.rows, self._size = self.rows + chunk.rows, self._size + chunk.size

    def restarts(self, rows: int) -> list[Any]:
        """The restart points of the chunks that hold the next rows."""
        found = []
        for _, chunk in self._held:
            if rows <= 0:
                break
            found.append(chunk.restart)
            rows -= chunk.rows
        return found

    def take(self, rows: int) -> list[tuple[int, Chunk]]:
        """The next rows, in chunks, each with its turn."""
        taken = []
        self.rows, self.count = self.rows - rows, self.count + rows
        while rows:
            turn, chunk = self._held.popleft()
            self._size -= chunk.size
            if chunk.rows > rows:
                self._held.appendleft((turn, chunk.after(rows)))
                self._size += self._held[0][1].size
            taken.append((turn, chunk.head(rows)))
            rows -= min(rows, chunk.rows)
        return taken

    async def close(self) -> None:
        if self._chunks is not None:
            await self._chunks.aclose()

    async def _next(self) -> Chunk | None:
        if self._chunks is None:
            # With an `all_read` of its own: if one input let the next epoch begin, that would take the others' slots.
            epoch = self._run.epoch
            turn = epoch._replace(turn=(epoch.turn << 32) + self._turn)
            self._chunks = self._open(replace(self._run, epoch=turn, all_read=asyncio.Event()), self.position)
        chunks, self._chunks = self._chunks, None  # cancelled here, it ends by itself, and `close` must not meet it
        chunk, self._chunks = await anext(chunks, None), chunks
        if chunk is None:
            self.ended = True
        else:
            self.position = chunk.position(chunk.rows)
        return chunk


class MixRunner:
    def __init__(self, node: MixNode, open: Open, open_apart: Open, plan_sizes: PlanSizes, pool: Pool):
        """`open_apart` gives an input's chunks with no effect on those of `open`."""
        self._node, self._open, self._open_apart, self._pool = node, open, open_apart, pool
        self._call_rows, self._rules = plan_sizes.chain_rows[node.chain], plan_sizes.rules
        layouts = enumerate(plan_sizes.layouts[bottom(input).source] for input in node.inputs)
        self._grown = {number: layout for number, layout in layouts if layout.absent}
        self._totals = [None if number in self._grown else total for number, total in enumerate(node.totals)]
        self._too_large = {number for number, live in enumerate(node.live) if live}
        self._counts: set[asyncio.Task[int | None]] = set()
        self._counting = asyncio.Lock()
        self.call_bytes = 0  # of the latest call

    async def jobs(self, run: EpochRun, restart: Any) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, Chunk]], None]:
        node = self._node
        starts, limit = restart or [None] * len(node.inputs), self._rules.call_limit // 4 or sys.maxsize
        starts, saved = starts[: len(node.inputs)], starts[len(node.inputs) :]
        opens = (partial(self._open, input) for input in node.inputs)
        inputs = [_Input(open, run, start, limit) for open, start in zip(opens, starts, strict=True)]
        counts = [each.count for each in inputs]
        if saved:
            course = Course.loaded(saved[0], counts)
        else:  # the epoch's start, or a checkpoint of version 1, which has one stretch
            clock = min(run.delivered, node.schedule[-1].rows)
            first = Stretch.at(node.schedule, clock)
            course = Course(clock, [first._replace(counts=[counts[input] for input in first.inputs])])
        async with AsyncExitStack() as stack:
            for each in inputs:
                stack.push_async_callback(each.close)
            while True:
                counts = [each.count for each in inputs]
                course = course.going_on(node.schedule, sum(counts))
                if not course.stretches:
                    raise FeedError(
                        "the mixture cannot change at this checkpoint, since the rows that are under way pass a point "
                        "of its old schedule. Change it at a later one"
                    )
                stretch, *later = course.stretches
                if not stretch.inputs:
                    break
                picks, digest, last = await self._call(inputs, stretch)
                if len(picks):
                    point = with_digest([*(each.restart() for each in inputs), course.saved(counts)], digest)
                    needs = np.bincount(picks).tolist()
                    chunks = [_Taken(n, *taken) for n, need in enumerate(needs) for taken in inputs[n].take(need)]
                    if run.mix_log and not node.source:
                        spans = [(number, turn, chunk.rows) for number, turn, chunk in chunks]
                        run.mix_log.calls.append(Blended(sum(counts), len(picks), stretch, spans))
                    self.call_bytes = sum(each.chunk.size for each in chunks)
                    yield partial(self._blend, run, stretch, chunks, point)
                    del chunks
                if last:
                    break
                course = course._replace(stretches=[stretch.after(picks), *later])
            if not node.until_all:
                self._count_rest(run, inputs)

    async def _call(self, inputs: list[_Input], stretch: Stretch) -> tuple[Picks, int | None, bool]:
        """Reads for the next call. Returns its picks, its digest, and whether it ends the epoch."""
        until_all = self._node.until_all
        picks = stretch.picks(min(self._call_rows, stretch.room or self._call_rows))
        needs = np.bincount(picks, minlength=len(inputs)).tolist()
        await all_of(inputs[number].fill(needs[number], until_all) for number in stretch.inputs)
        picks = picks[: _first_past(picks, needs, [each.most for each in inputs])]
        needs = np.bincount(picks, minlength=len(inputs)).tolist()
        out = _first_out(inputs, picks, needs)
        end = self._last_seen(inputs, stretch.inputs, picks, needs) if until_all else out
        # A resume checks only the first chunk of each input, and the position may lie past it.
        whole = zip(inputs, np.bincount(picks[:end], minlength=len(inputs)).tolist(), strict=True)
        digests = sorted(digests_within([each.restarts(rows) for each, rows in whole]))
        digest = hashing.key(*digests) if digests else None
        if stretch.left is None:
            return picks[:end], digest, end is not None
        # These rows had been picked before the mixture changed, so the epoch does not end within them.
        return picks[:out][: stretch.left], digest, out is not None and out < stretch.left

    def _last_seen(self, inputs: list[_Input], giving: list[int], picks: Picks, needs: list[int]) -> int | None:
        """How many of the picks it takes to have seen every row of the inputs `giving`; None if more."""
        end: int | None = 0
        for number in giving:
            unseen = inputs[number].unseen
            if unseen is None or unseen > needs[number]:
                end = None
            elif unseen and end is not None:
                end = max(end, int(np.flatnonzero(picks == number)[unseen - 1]) + 1)
        if (out := _first_out(inputs, picks, needs)) is not None and (end is None or out < end):
            source = repr(self._node.names[picks[out]]) if self._node.names else picks[out]
            raise FeedError(f"source {source} of the mixture has no rows to repeat. Leave it out, or mend it")
        return end

    def _count_rest(self, run: EpochRun, inputs: list[_Input]) -> None:
        """Counts the rows that the inputs have left. What needs reading goes on after the epoch has ended."""
        unknown = []
        for number, each in enumerate(inputs):
            if (total := self._totals[number]) is not None:
                run.tally.left_over += total - each.count
                continue
            run.tally.left_over += each.rows - (run.claims.lent(each.held) if run.claims else 0)
            if not each.ended:
                unknown.append((number, each.position, each.count + each.rows))
        if unknown:
            count = spawn(self._count_all(run, unknown, len(self._counts) < MOST_COUNTS))
            count.add_done_callback(self._counts.discard)
            self._counts.add(count)
            run.tally.counting.append(count)

    async def _count_all(self, run: EpochRun, unknown: list[tuple[int, Position, int]], may_read: bool) -> int | None:
        """The rows of these inputs past a position, before which each has so many. None if that would cost too much."""
        if not may_read or run.tally.slowest > SLOW_SECONDS or any(each[0] in self._too_large for each in unknown):
            return None
        left = 0
        async with self._counting:
            for number, position, before in unknown:
                total = self._totals[number]
                rows = await self._count(run, number, position, before) if total is None else total - before
                if rows is None:
                    self._too_large.add(number)
                    return None
                left += rows
        return left

    async def _count(self, run: EpochRun, number: int, position: Position, before: int) -> int | None:
        tally, rows, size = Tally(lambda skip: None), 0, 0
        apart = EpochRun(run.epoch._replace(turn=run.epoch.turn << 32), tally, background=True)
        try:
            async with aclosing(self._open_apart(self._node.inputs[number], apart, position)) as chunks:
                async for chunk in chunks:
                    rows, size = rows + chunk.rows, size + chunk.size
                    if size > COUNTED_BYTES or tally.slowest > SLOW_SECONDS:
                        return None
        except FeedError:  # in rows that no one asked for
            return None
        inner = [tally.left_over, *await asyncio.gather(*tally.counting)]  # what a mixture within it left
        if self._node.steady[number] and inner == [0]:
            self._totals[number] = before + rows
        return None if None in inner else rows + sum(filter(None, inner))

    async def _blend(self, run: EpochRun, stretch: Stretch, chunks: list[_Taken], restart: list[Any]) -> Chunk:
        fresh = self._rules.fresh_turns
        spans = [(number, turn if fresh else 0, chunk.start, chunk.rows) for number, turn, chunk in chunks]
        task = Blend(self._node.source, self._node.chain, stretch, spans, self._grown)
        inputs = [each.chunk.output for each in chunks]
        done = await self._pool.run(task, inputs, priority=(run.priority, -self._node.chain))
        made = Chunk(done.outputs[0], 0, done.outcome.counts[0], done.outcome.sizes[0], restart, 0)
        if run.claims:
            run.claims.blended((each.chunk for each in chunks), stretch.picks(made.rows), made)
        return made


def _first_out(inputs: list[_Input], picks: Picks, needs: list[int]) -> int | None:
    """How many of the picks come before one for which its input has no row; None if all do."""
    return _first_past(picks, needs, [each.rows for each in inputs])


def _first_past(picks: Picks, needs: list[int], limits: list[int]) -> int | None:
    """How many of the picks come before one that takes an input past its limit; None if all do."""
    short = [number for number, need in enumerate(needs) if limits[number] < need]
    return min((int(np.flatnonzero(picks == number)[limits[number]]) for number in short), default=None)
