"""The node that blends a mixture's inputs, by a schedule that depends on their weights alone.

The restart point has, for each input, `[turn, position, rows]`: how often it has been gone through in this epoch, the
position within that turn, and the rows that it has given. The rows are all the state that the schedule has.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.origin import Rows
from raydata_feed.control.chunks import Chunk, Chunks, Position, Run
from raydata_feed.control.pipeline import Mixture
from raydata_feed.control.pool import Pool
from raydata_feed.control.program import MixNode
from raydata_feed.control.reader import Reader, Task
from raydata_feed.control.waiting import all_of
from raydata_feed.errors import FeedError

COUNTED_BYTES = 256 << 20  # of what is left of an input when the epoch ends, this much is read just to count it


def schedule(weights: Sequence[int], counts: Sequence[int], rows: int) -> NDArray[np.int32]:
    """The input of each of the next rows."""
    picks = np.empty(rows, np.int32)
    _native.schedule(np.array(weights, np.int64), np.array(counts, np.int64), picks)
    return picks


@dataclass(frozen=True)
class Blend(Task):
    source: int
    chain: int
    counts: list[int]
    spans: list[tuple[int, int, int]]  # for each of the task's inputs, the mixture's input, first row and rows

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        mixture = reader.work.sources[self.source]
        assert isinstance(mixture, Mixture)
        with reader.timing("mix"):
            schema = reader.survey.inlets[self.source]
            parts = [
                mixture.labelled(number, reader.finish(self.chain, rows.slice(start, count)), schema)
                for rows, (number, start, count) in zip(inputs, self.spans, strict=True)
            ]
            picks = schedule(mixture.weights, self.counts, sum(rows.num_rows for rows in parts))
            order = np.empty(len(picks), np.uint32)
            order[np.argsort(picks, kind="stable")] = np.arange(len(picks))
            return gather(parts, order, len(order)), None


class _Input:
    """Reads one input ahead of the schedule."""

    def __init__(self, open: Callable[[Run, Position], Chunks], run: Run, restart: list[Any] | None):
        self._open, self._run = open, run
        restart = restart or [0, None, 0]
        self._turn: int = restart[0]
        self._position: Position = restart[1]
        self.count: int = restart[2]
        self._chunks: Chunks | None = None
        self._held: deque[tuple[int, Chunk]] = deque()  # each with its turn
        self.rows = 0  # held
        self._ended = False  # whether the turn has no more than what is held

    @property
    def unseen(self) -> int | None:
        """The rows left of its first turn, where that is known."""
        if self._turn == 0 and not self._ended:
            return None
        return sum(chunk.rows for turn, chunk in self._held if turn == 0)

    def restart(self) -> list[Any]:
        if self._held:
            return [self._held[0][0], self._held[0][1].position(), self.count]
        return [self._turn, self._position, self.count]

    async def fill(self, rows: int, repeat: bool) -> None:
        """Reads until it holds `rows` rows, and knows whether the turn has more."""
        while self.rows <= rows:
            if self._ended:
                if self.rows == rows or not repeat or self._position is None:
                    return
                self._turn, self._position, self._chunks, self._ended = self._turn + 1, None, None, False
            if (chunk := await self._next()) is not None:
                self._held.append((self._turn, chunk))
                self.rows += chunk.rows

    def take(self, rows: int) -> list[Chunk]:
        taken = []
        self.rows, self.count = self.rows - rows, self.count + rows
        while rows:
            turn, chunk = self._held.popleft()
            if chunk.rows > rows:
                self._held.appendleft((turn, chunk.after(rows)))
            taken.append(chunk.head(rows))
            rows -= taken[-1].rows
        return taken

    async def rest(self, most_bytes: int) -> tuple[int, bool]:
        """The rows that it has not given, as far as they lie within `most_bytes`, and whether those are all."""
        self._held.clear()
        while not self._ended and most_bytes > 0 and (chunk := await self._next()):
            self.rows, most_bytes = self.rows + chunk.rows, most_bytes - chunk.size
        return self.rows, self._ended

    async def close(self) -> None:
        if self._chunks is not None:
            await self._chunks.aclose()

    async def _next(self) -> Chunk | None:
        if self._chunks is None:
            # With an `all_read` of its own: if one input let the next epoch begin, that would take the others' slots.
            epoch = self._run.epoch
            turn = epoch._replace(turn=(epoch.turn << 32) + self._turn)
            self._chunks = self._open(Run(turn, self._run.tally), self._position)
        chunk = await anext(self._chunks, None)
        if chunk is None:
            self._ended = True
        else:
            self._position = chunk.position(chunk.rows)
        return chunk


class Mixing:
    def __init__(self, node: MixNode, opens: Sequence[Callable[[Run, Position], Chunks]], call_rows: int, pool: Pool):
        self._node, self._opens, self._call_rows, self._pool = node, opens, call_rows, pool
        self._totals = list(node.totals)
        self._too_large: set[int] = set()

    async def jobs(self, run: Run, restart: Any) -> AsyncGenerator[Callable[[], Coroutine[Any, Any, Chunk]], None]:
        node = self._node
        starts = restart or [None] * len(self._opens)
        inputs = [_Input(open, run, start) for open, start in zip(self._opens, starts, strict=True)]
        async with AsyncExitStack() as stack:
            for each in inputs:
                stack.push_async_callback(each.close)
            while True:
                counts = [each.count for each in inputs]
                picks = schedule(node.weights, counts, self._call_rows)
                needs = np.bincount(picks, minlength=len(inputs)).tolist()
                await all_of(each.fill(need, node.until_all) for each, need in zip(inputs, needs, strict=True))
                end = self._last_seen(inputs, picks, needs) if node.until_all else _first_out(inputs, picks, needs)
                if end != 0:
                    point, needs = [each.restart() for each in inputs], np.bincount(picks[:end]).tolist()
                    chunks = [(n, chunk) for n, need in enumerate(needs) for chunk in inputs[n].take(need)]
                    yield partial(self._blend, run, counts, chunks, point)
                    del chunks
                if end is not None:
                    break
            if not node.until_all:
                await self._count_rest(run, inputs)

    def _last_seen(self, inputs: list[_Input], picks: NDArray[np.int32], needs: list[int]) -> int | None:
        """How many of the picks it takes to have seen every row of every input; None if more."""
        end: int | None = 0
        for number, (each, need) in enumerate(zip(inputs, needs, strict=True)):
            if each.unseen is None or each.unseen > need:
                end = None
            elif each.unseen and end is not None:
                end = max(end, int(np.flatnonzero(picks == number)[each.unseen - 1]) + 1)
        if (out := _first_out(inputs, picks, needs)) is not None and (end is None or out < end):
            raise FeedError(f"source {picks[out]} of the mixture has no rows to repeat. Leave it out, or mend it")
        return end

    async def _count_rest(self, run: Run, inputs: list[_Input]) -> None:
        for number, each in enumerate(inputs):
            if (total := self._totals[number]) is not None:
                run.tally.left_over += total - each.count
                continue
            endless = self._node.live[number] or number in self._too_large
            rows, whole = await each.rest(0 if endless else COUNTED_BYTES)
            run.tally.left_over += rows
            run.tally.counted &= whole
            if not whole:
                self._too_large.add(number)
            elif self._node.steady[number]:
                self._totals[number] = each.count + rows

    async def _blend(self, run: Run, counts: list[int], chunks: list[tuple[int, Chunk]], restart: list[Any]) -> Chunk:
        spans = [(number, chunk.start, chunk.rows) for number, chunk in chunks]
        task = Blend(self._node.source, self._node.chain, counts, spans)
        inputs = [chunk.output for _, chunk in chunks]
        done = await self._pool.run(task, inputs, priority=(run.epoch.number, -self._node.chain))
        return Chunk(done.outputs[0], 0, done.outcome.counts[0], done.outcome.sizes[0], restart, 0)


def _first_out(inputs: list[_Input], picks: NDArray[np.int32], needs: list[int]) -> int | None:
    """How many of the picks come before one for which its input has no row; None if all do."""
    short = [number for number, need in enumerate(needs) if inputs[number].rows < need]
    return min((int(np.flatnonzero(picks == number)[inputs[number].rows]) for number in short), default=None)
