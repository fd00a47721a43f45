"""The node that runs a chain of stages over its input, in calls whose rows do not depend on where they run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from raydata_feed import hashing
from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.chunks import Chunk, Chunks, EpochRun
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import Limiter, ahead
from raydata_feed.errors import FeedError
from raydata_feed.plan.added_files import brief
from raydata_feed.plan.outer_mixture import bottom, course_in
from raydata_feed.plan.positions import digest_in, with_digest
from raydata_feed.plan.program import ChainNode, ReadNode
from raydata_feed.plan.sizes import PlanSizes
from raydata_feed.plan.tuning import Tuning
from raydata_feed.reader.tasks.recheck import RecheckCall
from raydata_feed.reader.tasks.transform import Transform

_Call: TypeAlias = list[Chunk]


class _Split(NamedTuple):
    """A call that came out too large."""

    call: _Call
    rows: int  # in each of the calls that replace it


_Result: TypeAlias = tuple[list[Chunk | _Split], FeedError | None]  # for each call, up to one that failed
_Jobs: TypeAlias = AsyncGenerator[Callable[[], Coroutine[Any, Any, _Result]], None]


async def first_rows(input: Chunks, rows: int, one_chunk: bool = False) -> _Call:
    call: _Call = []
    async with aclosing(input):
        while rows and not (one_chunk and call) and (chunk := await anext(input, None)):
            call += [chunk.head(rows)] if chunk.rows else []
            rows -= min(rows, chunk.rows)
    return call


class ChainRunner:
    def __init__(self, node: ChainNode, plan_sizes: PlanSizes, tuning: Tuning, budget: Budget, pool: Pool):
        self._node, self._tuning, self._budget, self._pool = node, tuning, budget, pool
        self._call_rows, self._least_rows = plan_sizes.chain_rows[node.chain], plan_sizes.rules.least_call_rows
        # A position means other rows in the epoch in which the source gained files, and others again in a run that
        # shares a named cache and gained other files.
        layout = plan_sizes.layouts[bottom(node).source]
        self._cache_prefix = brief(layout) + " " if layout.absent else ""
        self._row_seconds = self._row_bytes = float("inf")  # for each row that the latest task was given

    def chunks(self, run: EpochRun, input: Chunks) -> Chunks:
        if self._node.grouped:
            return self._results(run, self._groups(run, input))
        return self._results(run, self._calls(run, run.claims.calls(self._node.chain, input) if run.claims else input))

    async def began_with(self, run: EpochRun, input: Chunks, skip: int, digest: int) -> bool:
        """Whether the first rows that it makes of `input` have this digest, however they are cut into calls."""
        call = await first_rows(input, self._call_rows)
        spans = [(chunk.start, chunk.rows) for chunk in call]
        task = RecheckCall(self._node.chain, run.epoch, skip, digest, spans)
        return bool(call and (await self._pool.run(task, [chunk.output for chunk in call])).value)

    def _limiter(self) -> int:
        calls = self._budget.calls(self._pool.size, self._node.share)
        return min(calls, 1 + self._pool.size) if self._node.grouped else calls

    async def _results(self, run: EpochRun, jobs: _Jobs) -> Chunks:
        async with aclosing(ahead(jobs, Limiter(self._limiter))) as results:
            async for made, error in results:
                while made:
                    if isinstance(made[0], _Split):
                        async with aclosing(self._in_smaller_calls(run, made[0])) as chunks:
                            async for chunk in chunks:
                                yield chunk
                                del chunk
                    else:
                        yield made[0]
                    del made[0]
                if error is not None:
                    raise error

    async def _in_smaller_calls(self, run: EpochRun, split: _Split) -> Chunks:
        """Their positions count from the start of the whole call, since only that says how it is split."""

        async def jobs() -> _Jobs:
            for chunk in split.call:
                for first in range(0, chunk.rows, split.rows):
                    yield partial(self._transform, run, [[chunk.after(first).head(split.rows)]])

        start, skip, digest = split.call[0].position(), 0, None
        async with aclosing(self._results(run, jobs())) as chunks:
            async for chunk in chunks:
                if (own := digest_in(chunk.restart)) is not None:
                    digest = (digest or 0) + own
                yield chunk._replace(restart=with_digest(start, digest), skip=skip)
                skip += chunk.rows
                del chunk

    async def _calls(self, run: EpochRun, input: Chunks) -> _Jobs:
        ramp = isinstance(self._node.input, ReadNode) and self._node.input.shuffle is not None
        calls: list[_Call] = []
        async with aclosing(input):
            async for chunk in input:
                while chunk.rows:
                    # Calls start small after each restart point, so that a slow function soon gives its first batch.
                    most = max(self._least_rows, 3 * chunk.skip) if ramp else self._call_rows
                    calls.append([chunk.head(min(self._call_rows, most))])
                    chunk = chunk.after(calls[-1][0].rows)
                    # The rest of a gather's output is at hand, so no call waits here for others to share its task.
                    if not ramp or chunk.start == chunk.output.rows or len(calls) >= self._calls_a_task():
                        yield partial(self._transform, run, calls)
                        calls = []
                del chunk

    def _calls_a_task(self) -> float:
        if self._node.cached or self._pool.survey is None:
            return 1
        readers = self._pool.size
        # A small epoch must still have tasks enough for every reader.
        spare = self._pool.survey.records / (self._call_rows * 2 * readers)
        call_bytes = self._row_bytes * self._call_rows
        most = self._tuning.calls_a_task or self._budget.calls_a_task(readers, call_bytes, self._node.share)
        return min(most, spare // 1, self._tuning.task_seconds // (self._row_seconds * self._call_rows))

    async def _groups(self, run: EpochRun, input: Chunks) -> _Jobs:
        calls: list[_Call] = []
        group: _Call = []
        room = self._call_rows
        async with aclosing(input):
            async for chunk in input:
                while chunk.rows >= room:
                    calls.append([*group, chunk.head(room)])
                    chunk, group, room = chunk.after(room), [], self._call_rows
                    if chunk.rows < room or len(calls) >= self._calls_a_task():
                        yield partial(self._transform, run, calls)
                        calls = []
                if chunk.rows:
                    group.append(chunk)
                    room -= chunk.rows
                del chunk
        if group:
            yield partial(self._transform, run, [group])

    async def _transform(self, run: EpochRun, calls: list[_Call]) -> _Result:
        node, chunks, error = self._node, list[Chunk | _Split](), None
        # Before a cache nothing is random, so a position holds the same rows in every epoch.
        name = self._cache_prefix + str(calls[0][0].position()) if node.cached else None
        course = course_in(node.input, calls[0][0].position())
        misnumbered = bool(course and course.stretches[0].labels)
        while calls and error is None:
            inputs = list(dict.fromkeys(chunk.output for call in calls for chunk in call))
            spans = [[(inputs.index(chunk.output), chunk.start, chunk.rows) for chunk in call] for call in calls]
            task = Transform(node.chain, run.epoch, spans, name, misnumbered)
            lane = None if name is None else hashing.key(name)
            priority = (run.priority, -node.chain)
            try:
                done = await self._pool.run(task, inputs, priority=priority, lane=lane, pinned=node.cached)
            except FeedError as failure:
                return chunks, failure
            run.tally.note(done.outcome)
            (made, error, split), start = done.value, 0
            for call, (rows, size, digest) in zip(calls, made, strict=False):
                chunks.append(
                    chunk := Chunk(done.outputs[0], start, rows, size, with_digest(call[0].position(), digest), 0)
                )
                if run.claims:
                    await run.claims.transformed(node.chain, call, chunk)
                start += rows
            if given := sum(chunk.rows for call in calls[: len(made)] for chunk in call):
                self._row_seconds = max(sum(done.outcome.seconds.values()), 1e-6) / given
                self._row_bytes = max(sum(done.outcome.sizes), 1) / given
            calls = calls[len(made) :]
            if split:
                chunks.append(_Split(calls.pop(0), split))
        return chunks, error
