"""A fake rank. It makes the calls that a Loader and its Client make, from tasks in place of threads."""

import asyncio
import itertools
from collections import deque
from typing import NamedTuple

from raydata_feed.coordinator.waiting import Signal
from raydata_feed.errors import FeedError
from raydata_feed.protocol.messages import Point, Progress
from raydata_feed.protocol.stopping import RankSide, Stopped, is_urgent

STEPS_AHEAD = 3


class Step(NamedTuple):
    """What the fetcher has made ready."""

    point: Point  # that taking it passes
    rows: list[int] | None  # None if the epoch has no such step
    last: bool = False
    position: list | None = None
    error: FeedError | None = None


class _Left(Exception):
    """The trainer's script ends early."""


class FakeRank:
    def __init__(self, rank, run):
        self.rank, self._run, self._schedule = rank, run, run.schedule
        self.stop = RankSide()
        self.passed = []  # (point, the rows taken there)
        self.positions = []  # after each step
        self.interruption = None  # what the trainer raises before its next step
        self.ending = None  # "finished", "stopped", "left", "died" or "absent", or the error that it raised
        self.rows = 0
        self._changed, self._numbers = Signal(), itertools.count()
        self._ready, self._left = deque(), []
        self._fetcher = self._watcher = self._wanted = None
        self.task = run.start(self._live())

    def request_stop(self):
        self.stop.halt()
        self._run.call("request_stop", None, False)

    def leave(self):
        self.interruption = _Left()

    def end(self, ending):
        """Ends all its tasks, with no word to the coordinator."""
        self.ending = self.ending or ending
        for task in filter(None, (self.task, self._fetcher, self._watcher)):
            task.cancel()

    async def _live(self):
        await asyncio.sleep(self._run.delay() * 5)
        self.stop.connect(await self._run.call("connect", self.rank), 0)
        self._watcher, error = self._run.start(self._watch()), None
        try:
            await self._train()
            ending = "finished"
        except Stopped:
            await self._finish()
            ending = "stopped"
        except _Left:
            ending = "left"
        except FeedError as raised:
            ending = error = raised
        await asyncio.sleep(self._run.delay())
        self.stop.close()
        await self._tell("disconnect", error, is_urgent(error))
        self.end(ending)

    async def _train(self):
        generation, leave = 0, None
        self._go_to(Point(0, 0, 0))
        for epoch, resumed_at, most in self._schedule.passes:
            if resumed_at is not None:
                generation, leave = generation + 1, None
                await self._seek(Point(generation, epoch, -1), self._run.checkpoint(epoch, resumed_at))
            await self._begin(Point(generation, epoch, 0), leave)
            rows_before, ended = self.rows, False
            while not ended and self.stop.point.step != most:
                ended = await self._take(self.stop.point._replace(step=self.stop.point.step + 1))
            leave = generation, epoch, self.rows - rows_before
            if ended:
                leave = self._leave(leave)
                if epoch + 1 == self._schedule.epochs:
                    await self._finish()
        await self._begin(Point(generation, self._schedule.epochs, 0), leave)
        await self._finish()

    async def _until_open(self, point, needs_step=False):
        if self.interruption is not None:
            raise self.interruption
        await self._changed.until(lambda: self.stop.may_pass(point) and (self._ready or not needs_step))

    def _pass(self, point, rows=None):
        self.stop.point = point
        self.passed.append((point, rows))

    async def _begin(self, point, leave):
        await self._until_open(point)
        self._pass(point)
        self._go_to(point)
        if leave:
            self._leave(leave)

    async def _take(self, point):
        """Returns whether the epoch has ended."""
        await self._until_open(point, needs_step=True)
        step = self._ready.popleft()
        self._changed.notify()
        assert step.point == point
        if step.error is not None:
            self.stop.halt()
            self._run.call("request_stop", step.error, False)
            raise self.stop.raising(step.error)
        if step.rows is not None:
            self._pass(point, step.rows)
            self.positions.append(step.position)
            self.rows += len(step.rows)
            await asyncio.sleep(self._run.delay() * 3)
        return step.last

    def _leave(self, left):
        self._left.append(left)
        self._go_to(Point(left[0], left[1] + 1, 0))
        self._tell("report")

    async def _seek(self, point, checkpoint):
        await self._until_open(point)
        self.stop.seek(point)
        self._pass(point)
        self._fetcher.cancel()
        self._ready.clear()
        await self._tell("report")
        await self._run.call("seek", self.rank, point.generation, checkpoint)

    async def _finish(self):
        if not self.stop.done:
            self.stop.finish()
            await self._tell("report")

    def _tell(self, method, *args):
        stop, left, self._left = self.stop, self._left, []
        progress = Progress(next(self._numbers), stop.point, stop.halted, stop.done, self.rows, 0.0, 0.0, {}, left)
        return self._run.call(method, self.rank, progress, *args)

    async def _watch(self):
        while not self.stop.closed:
            self.stop.hear((await self._tell("watch", self.stop.seen)).state)
            self._changed.notify()

    def _go_to(self, point):
        while self._ready and self._ready[0].point < point:
            self._ready.popleft()
        if not self._ready and (self._wanted is None or self._wanted < point):
            if self._fetcher is not None:
                self._fetcher.cancel()
            self._wanted, self._fetcher = point, self._run.start(self._fetch())
        self._changed.notify()

    async def _fetch(self):
        lost = []
        while (point := self._wanted).epoch < self._schedule.epochs:
            await self._changed.until(
                lambda: len(self._ready) < STEPS_AHEAD and self._wanted.epoch <= self.stop.point.epoch + 1
            )
            try:
                lease = await self._run.call("lease", self.rank, point, lost)
            except FeedError as error:
                self._ready.append(Step(point._replace(step=point.step + 1), None, error=error))
                self._changed.notify()
                return
            if lease is None:
                return
            if any(span.part.ref.lost for span in lease.spans(0)):
                lost = [(part.first, part.serial) for part in lease.parts if part.ref is not None]
                continue
            lost = []
            self._ready += _steps(point, lease)
            self._wanted = Point(point.generation, point.epoch + 1, 0) if lease.last else self._ready[-1].point
            self._changed.notify()


def _steps(point, lease):
    if lease.rank_rows is None:
        yield Step(point._replace(step=point.step + 1), None, True)
    for index in range(lease.rank_rows.count if lease.rank_rows else 0):
        one = lease.steps(index, 1)
        rows = [row for part, start, count in one.spans(0) for row in part.ref.rows[start : start + count]]
        yield Step(point._replace(step=point.step + index + 1), rows, one.last, lease.position(index))
