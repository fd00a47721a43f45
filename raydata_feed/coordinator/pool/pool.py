"""The reader pool: hands tasks to readers, runs a dead reader's tasks elsewhere, and makes lost outputs again.

Rules:
- A task may run twice, on any reader. `reader=` and `lane=` only say where it is cheapest.
- An output lives as long as someone holds its `Output`. The task that made it, and the tasks behind that task's
  inputs, are remembered for as long, without their rows.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from raydata_feed.coordinator.pool.jobs import Attempt, Done, Job, Output, Priority, Queue, ReaderSlot, release
from raydata_feed.coordinator.pool.roster import Roster
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import DataError, FeedError
from raydata_feed.plan.sizes import Survey
from raydata_feed.protocol.reader import InputLost, Outcome, ReaderFactory, ReaderLost, V
from raydata_feed.reader.reader import Task
from raydata_feed.reader.tasks.diagnose import Ping, Trace
from raydata_feed.reader.tasks.survey import AdoptSurvey

DEPTH = 2  # tasks sent to a reader at once, so that it never waits for the next
LONG_SECONDS = 0.15  # where tasks take longer, that wait is nothing, and an urgent task must not queue behind one
SUSPECT_DEATHS = 3  # of readers in one task, before it is traced; and at one place in traces, before that is blamed
MOST_DEATHS = 24  # of readers in one task, with no success between


class Pool:
    def __init__(self, factory: ReaderFactory, size: int, fail: Callable[[FeedError], None], patience: float | None):
        """The arguments are the roster's."""
        self._factory = factory
        self._queue: Queue = []
        self._numbers = itertools.count()
        self._outputs = WeakKeyDictionary[Output, None]()  # a set in a fixed order, so that a run can be replayed
        self._dispatch_due = self._closed = False
        self.survey: Survey | None = None
        self.seconds: Counter[str] = Counter()
        self._longest = 0.0  # the seconds of a recent long task
        self.last_place: DataError | None = None  # where a reader that runs a Trace last said it was
        self._tracing = asyncio.Lock()
        self.roster = Roster(factory, size, fail, patience, self._dispatch_soon)

    @property
    def size(self) -> int:
        return self.roster.size

    async def run(
        self,
        task: Task[V],
        inputs: Sequence[Output] = (),
        *,
        priority: Priority = (),
        lane: int | None = None,
        pinned: bool = False,
        reader: ReaderSlot | None = None,
    ) -> Done[V]:
        """Runs a task, lowest priority first.

        It runs on `reader` if that one is alive, else on the owner of `lane`, or, unless `pinned`, on any idle reader.
        """
        job = Job(task, [(each.job, each.index) for each in inputs], priority, lane, pinned)
        outputs = [self._output(job, index) for index in range(task.output_count())]
        outcome, slot = await self._execute(job, inputs, reader)
        return Done(outcome.value, outcome, outputs, slot)

    async def restore(self, outputs: Sequence[Output], serials: Collection[int]) -> None:
        """Makes outputs again after a read of them, when they had these serials, found one missing."""
        suspects = [output for output in outputs if output.serial in serials]
        live = await self._factory.live_nodes()
        # Everything that went with a node is remade at once, so that a window behind many chunks is read only once.
        for output in list(self._outputs):
            if output.ref is not None and output.node not in live:
                self._redo(output.job)
        if len(suspects) == len(outputs) and all(output.serial in serials for output in suspects):
            await self._remake([output for output in suspects if output.node not in live] or suspects)

    def close(self) -> None:
        """Fails the tasks that still wait for a reader, and lets go of all rows without waiting for the collector."""
        self._closed = True
        for output in list(self._outputs):
            output.ref = None
        for queue in (self._queue, *(slot.queue for slot in (*self.roster.slots, *self.roster.reserved))):
            release(queue)

    def _output(self, job: Job, index: int) -> Output:
        output = job.outputs.get(index)
        if output is None:
            output = job.outputs[index] = Output(job, index)
            self._outputs[output] = None
        return output

    async def _execute(
        self, job: Job, inputs: Sequence[Output], reader: ReaderSlot | None
    ) -> tuple[Outcome, ReaderSlot]:
        cleared = job.deaths = 0  # the deaths that a trace has looked into
        while True:
            if self._closed:
                raise FeedError("the feed was closed")
            serials = {each.serial for each in inputs}
            attempt = Attempt(job, [each.ref for each in inputs], asyncio.get_running_loop().create_future())
            self._enqueue(attempt, reader)
            try:
                outcome, refs, slot = await attempt.answer
                break
            except ReaderLost:
                if isinstance(job.task, Trace):
                    raise
                if job.deaths >= cleared + SUSPECT_DEATHS:
                    await self._investigate(job, inputs)
                    cleared = job.deaths
            except InputLost:
                if isinstance(job.task, Trace):
                    raise  # remaking its input may need a trace too, which would wait for this one
                await self.restore(inputs, serials)
            finally:
                # A queue may still list the attempt, and must not keep rows alive by that.
                attempt.refs, attempt.sent = [], True
                del attempt.answer
        if job.counts and job.counts != outcome.counts:
            raise FeedError(
                f"lost rows were made again, and came to {sum(outcome.counts)} where there had been {sum(job.counts)}. "
                "A stage must give the same rows every time: use random_map for randomness"
            )
        job.counts = outcome.counts
        for index, output in job.outputs.items():
            output.ref, output.serial, output.node = refs[index], next(self._numbers), slot.host.node  # type: ignore[union-attr]
        return outcome, slot

    async def _investigate(self, job: Job, inputs: Sequence[Output]) -> None:
        """Runs a task that keeps killing readers a little at a time, and raises an error that names where it did."""
        places: list[str] = []
        async with self._tracing:
            while job.deaths < MOST_DEATHS:
                self.last_place = None
                # Each trace starts after another pause, so that kills from outside, however regular, hit other places.
                trace = Job(Trace(job.task, len(places) % SUSPECT_DEATHS), job.inputs, job.priority, None, False)
                try:
                    await self._execute(trace, inputs, None)
                    return  # it may have been bad luck
                except InputLost:
                    return
                except ReaderLost:
                    if not trace.deaths:
                        continue
                job.deaths += 1
                places.append(str(place := self.last_place))
                if place is not None and places[-SUSPECT_DEATHS:].count(places[-1]) == SUSPECT_DEATHS:
                    cause = (
                        f"{SUSPECT_DEATHS} readers in turn died here, while {place.cause}. Look for a crash, an exit "
                        "or a lack of memory in the reader's output, and mend or remove the record"
                    )
                    raise DataError(cause, place.path, place.offset, place.line)
        raise FeedError(
            f"{job.deaths} readers died in one call, though no single record kills one. If nothing else is killing "
            "them, they ran out of memory: lower readers= or buffer_bytes="
        )

    def _redo(self, job: Job) -> asyncio.Task[None]:
        if job.redo is None or job.redo.done():
            job.redo = spawn(self._run_again(job))
        return job.redo

    async def _remake(self, outputs: Sequence[Output]) -> None:
        for redo in [self._redo(output.job) for output in outputs]:
            await asyncio.shield(redo)  # others may wait for it too

    async def _run_again(self, job: Job) -> None:
        inputs = [self._output(*address) for address in job.inputs]
        # Inputs are claimed before anyone waits, so that jobs that need the same window share one reading of it.
        await self._remake([each for each in inputs if each.ref is None or _redoing(each.job)])
        await self._execute(job, inputs, None)

    def _enqueue(self, attempt: Attempt, reader: ReaderSlot | None) -> None:
        job = attempt.job
        entry = (job.priority, next(self._numbers), attempt)
        pinned = job.pinned
        if reader is not None and not reader.gone:
            pinned = True
        else:
            reader = None if job.lane is None else self.roster.owner(job.lane)
        if reader is not None:
            heapq.heappush(reader.queue, entry)
        if reader is None or not pinned:
            heapq.heappush(self._queue, entry)
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        for load in range(1 if self._longest > LONG_SECONDS else DEPTH):
            for slot in (*self.roster.slots, *self.roster.reserved):
                # Nothing follows a suspect, since a death in the next task can take the suspect's answer with it.
                alone = any(_suspected(attempt.job) or attempt.job.background for attempt in slot.running)
                if len(slot.running) == load and slot.host and not slot.gone and not alone:
                    self._send_next(slot)

    def _send_next(self, slot: ReaderSlot) -> None:
        for queue in (slot.queue, self._queue):
            while queue and (queue[0][2].sent or queue[0][2].answer.done()):
                heapq.heappop(queue)
        shared = [] if slot in self.roster.reserved else self._queue
        queues = [queue for queue in (slot.queue, shared) if queue]
        if not queues:
            return
        queue = min(queues, key=lambda queue: queue[0][0])
        if queue[0][2].job.background and (slot.running or self._in_background()):
            return
        attempt = heapq.heappop(queue)[2]
        attempt.sent = True
        if slot.survey is not self.survey and self.survey is not None:
            slot.survey = self.survey
            spawn(_awaited(slot.handle.run(AdoptSurvey(self.survey), [])))
        if _suspected(attempt.job):
            # A lost node's idle readers are found dead one after another, by whichever task comes to them.
            attempt.guilty = False
            spawn(_suspect(attempt, slot.handle.run(Ping(), [])))
        slot.running.append(attempt)
        spawn(self._collect(slot, attempt, attempt.answer, slot.handle.run(attempt.job.task, attempt.refs)))

    def _in_background(self) -> bool:
        """Whether a reader has a background task. One at a time leaves the other readers free."""
        return any(attempt.job.background for slot in self.roster.slots for attempt in slot.running)

    async def _collect(
        self,
        slot: ReaderSlot,
        attempt: Attempt,
        answer: asyncio.Future[tuple[Outcome, Sequence[Any], ReaderSlot]],
        reply: Awaitable[tuple[Outcome | FeedError, Sequence[Any]]],
    ) -> None:
        try:
            outcome, refs = await reply
            if isinstance(outcome, FeedError):
                raise outcome
            self.seconds.update(outcome.seconds)
            self._longest = max(sum(outcome.seconds.values()), 0.9 * self._longest)
            if not answer.done():
                answer.set_result((outcome, refs, slot))
        except Exception as error:
            if isinstance(error, ReaderLost) and not slot.gone:
                slot.running[0].job.deaths += slot.running[0].guilty
                self.roster.replace(slot)
            if not answer.done():
                answer.set_exception(error)
        slot.running.remove(attempt)
        if slot.gone:
            self.roster.changed.notify()
        self._dispatch_soon()


def _suspected(job: Job) -> bool:
    return job.deaths > 0 or isinstance(job.task, Trace)


def _redoing(job: Job) -> bool:
    return job.redo is not None and not job.redo.done()


async def _suspect(attempt: Attempt, ping: Awaitable[object]) -> None:
    await ping
    attempt.guilty = True


async def _awaited(reply: Awaitable[object]) -> None:
    await reply
