"""Where a local feed's readers run.

By default they begin on threads, so the first batch waits for no process and a small job starts none. But threads share
the trainer's GIL. So once they have worked for about as long as it takes to start processes, processes take over. The
order does not change, since any reader gives the same answer to a task.

They stay on threads, and say why, if the pipeline cannot be pickled or gives other rows in another process.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import logging
import math
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import BinaryIO, Literal, TypeAlias, cast

from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import DataError, FeedError
from raydata_feed.formats.live import GeneratorSource, LiveSource, QueueSource
from raydata_feed.formats.source import Source
from raydata_feed.plan.pipeline import Mixture
from raydata_feed.plan.program import Work
from raydata_feed.plan.sizes import Survey
from raydata_feed.protocol.reader import Outcome, ReaderLost
from raydata_feed.reader.allocators import release_free_memory
from raydata_feed.reader.tasks.read import Pieces
from raydata_feed.reader.tasks.survey import MakeSurvey
from raydata_feed.runtimes.local import pickling
from raydata_feed.runtimes.local.processes import ReaderProcess, Surroundings, Unstarted
from raydata_feed.runtimes.local.shared_memory import Arena
from raydata_feed.runtimes.local.stored import FORKS, Stored
from raydata_feed.runtimes.local.threads import ReaderThread

ReadersIn: TypeAlias = Literal["threads", "processes"]

MOST_DEFAULT_THREADS = 8  # more mostly wait for each other's turn with the GIL
MOST_DEFAULT_PROCESSES = 32  # a window has as many lanes
RELEASE_BYTES = 32 << 20
LARGE_TASK_BYTES = 4 << 20
RETIRING_SECONDS = 0.1  # how often a thread that is finishing a lane is looked at


class LocalReaders:
    """A local feed's reader factory. It is used on the coordinator's event loop."""

    def __init__(self, work: Work, readers_in: ReadersIn | None, readers: int | None, free_cores: int):
        self._work, self._asked, self._free_cores = work, readers_in, free_cores
        self.count = readers  # None follows the cores
        self.pool: Pool
        self.threads: list[ReaderThread] = []
        self._processes: list[ReaderProcess] = []
        self._ready: list[ReaderProcess] = []  # started, and not yet in the pool
        self._start_process: Callable[[], ReaderProcess] | None = None  # set once readers are processes
        self._shared: tuple[Arena, BinaryIO] | None = None
        self._survey: Survey | None = None
        self._moving: asyncio.Task[None] | None = None
        self._importing = pickling.modules_being_imported()
        self._may_move, self._seconds = readers_in != "threads", 0.0
        self._large_rows = False
        self._starting: ExitStack | None = None  # open while processes start and the threads work on

    @property
    def size(self) -> int:
        return self._size(MOST_DEFAULT_PROCESSES if self._start_process else MOST_DEFAULT_THREADS)

    async def open(self) -> None:
        """Starts the processes that were asked for. Those of a queue's feed follow the survey, since it stays here."""
        if self._asked == "processes" and not any(isinstance(each, QueueSource) for each in self._work.sources):
            await self._start_processes(self._work, None)

    def create(self) -> ReaderThread | ReaderProcess | Unstarted:
        if self._start_process:
            try:
                return self._ready.pop() if self._ready else self._start_process()
            except OSError as error:
                return Unstarted(error)
        self.threads.append(ReaderThread(self._work, self._worked))
        return self.threads[-1]

    async def live_nodes(self) -> Collection[str]:
        return {socket.gethostname()}

    def stay(self) -> None:
        """Ends a move that is under way, and starts no other."""
        self._may_move = False
        if self._moving is not None:
            self._moving.cancel()

    async def close(self) -> None:
        """Ends the processes."""
        self._start_process, self._ready = None, []
        for process in self._processes:
            process.stop()
        await asyncio.gather(*(asyncio.shield(process.ended) for process in self._processes))
        FORKS.let_go()
        shared, self._shared = self._shared, None
        for each in shared or ():
            each.close()

    def _size(self, most: int) -> int:
        return self.count or min(self._free_cores, most)

    def _worked(self, outcome: Outcome, outputs: list[Stored], seconds: float) -> None:
        self._seconds += seconds
        if isinstance(outcome.value, Survey):
            self._survey = outcome.value
        # Large rows would fill every buffer before the processes start, and then be in memory twice during the move.
        large = max(LARGE_TASK_BYTES, self._work.tuning.large_row_bytes * sum(outcome.counts))
        if self._work.runs_user_code and sum(outcome.sizes) >= large and not self._large_rows:
            self._large_rows = True
            if self._starting is not None:
                self._starting.enter_context(self._threads_paused())
        # A thread that stays to finish its lanes may make a whole window, which its allocator would keep room for.
        if self._start_process and self._shared and isinstance(outcome.value, Pieces):
            with suppress(MemoryError):  # the task that needs the rows will meet it again
                for stored in outputs:
                    stored.shared(self._shared[0])
        if self._may_move and self._survey is not None and (self._large_rows or self._seconds >= self._patience()):
            self._may_move, self._moving = False, spawn(self._move())

    def _patience(self) -> float:
        """The threads' seconds of CPU after which processes are started."""
        if self._asked == "processes":
            return 0
        tuning = self._work.tuning
        if not self._work.runs_user_code and any(
            len(each.schema) > tuning.thread_columns for each in self._work.sources
        ):
            return math.inf
        seconds = tuning.python_thread_seconds if self._work.runs_user_code else tuning.thread_seconds
        return seconds * math.ceil(self._size(MOST_DEFAULT_PROCESSES) / self._free_cores)

    async def _move(self) -> None:
        # A generator or a queue is read on, by the thread that has opened it. Processes get the sample in its place.
        samples = {source: rows for each in self.threads for source, rows in each.reader.live_samples.items()}
        sources = [
            _Sample(source, samples[index]) if index in samples else _without_live_parts(source)
            for index, source in enumerate(self._work.sources)
        ]
        compared = self._survey if self._work.runs_user_code and self._asked is None else None
        if await self._start_processes(replace(self._work, sources=tuple(sources)), compared):
            self.pool.roster.renew(self.size)
            for process in self._ready:  # left over, if the feed was resized meanwhile
                process.stop()
            self._ready = []
            await self._retire_threads(keep_surveyor=bool(samples))

    async def _retire_threads(self, keep_surveyor: bool) -> None:
        """Until they have gone, rows are both here and in the shared memory, so neither may keep free pages."""
        assert self._shared is not None
        roster, arena = self.pool.roster, self._shared[0]
        leaving = [slot for slot in roster.reserved if not (keep_surveyor and slot is roster.surveyor)]
        for turn in itertools.count():
            for slot in leaving:
                if not slot.gone and cast(ReaderThread, slot.handle).stop_unless_mid_lane():
                    roster.let_go(slot)
            if not turn:
                self._share_rows(arena)
            release_free_memory()
            arena.release_free_pages()
            if all(slot.gone for slot in leaving):
                break
            await asyncio.sleep(RETIRING_SECONDS)
        for pause in (0.1, 0.3, 1, 3, 10):  # the threads' last tasks and the trainer's batches go later
            await asyncio.sleep(pause)
            release_free_memory()

    def _share_rows(self, arena: Arena) -> None:
        """Moves the threads' rows to the shared memory. Left here, they would add to all that the processes make."""
        moved = RELEASE_BYTES
        for stored in self.pool.refs():
            if moved >= RELEASE_BYTES:
                moved = 0
                release_free_memory()
            moved += sum(extent.size for extent in stored.shared(arena).packed.extents)

    async def _start_processes(self, work: Work, compared: Survey | None) -> bool:
        """Returns whether they have started, and give the rows of the survey that they are compared with."""
        self._may_move, count = False, self._size(MOST_DEFAULT_PROCESSES)
        try:
            with ExitStack() as paused:
                paused.enter_context(self._threads_paused())
                release_free_memory()
                self._shared = Arena.create(), await _pickled(work, count, self._importing)
                start = partial(self._new_process, *self._shared, Surroundings.now())
                started = [start() for _ in range(count)]
                if not self._large_rows:
                    paused.close()
                    self._starting = paused  # large rows may still come
                    paused.callback(setattr, self, "_starting", None)
                await asyncio.gather(*(process.start() for process in started))
                if compared is not None:
                    await _compare(compared, started, start)
        except (FeedError, ReaderLost, OSError) as error:
            await self.close()
            cause = f"a reader process did not start: {error}" if not isinstance(error, FeedError) else str(error)
            logging.getLogger("raydata_feed").warning(
                "The readers run on threads, which can slow the trainer, because %s. Mend that, or pass "
                "readers_in='threads' to leave out this message",
                cause.partition("\n")[0],
            )
            return False
        self._ready, self._start_process = started, start
        return True

    @contextmanager
    def _threads_paused(self) -> Iterator[None]:
        """While they run Python, each system call of another thread costs it a long wait for the GIL."""
        pause = threading.Event()
        for each in self.threads:
            each.reader.pause = pause
        try:
            yield
        finally:
            for each in self.threads:
                each.reader.pause = None
            pause.set()

    def _new_process(self, arena: Arena, work: BinaryIO, surroundings: Surroundings) -> ReaderProcess:
        self._processes = [process for process in self._processes if not process.ended.done()]
        self._processes.append(ReaderProcess(arena, work, surroundings, self._hear))
        return self._processes[-1]

    def _hear(self, place: DataError) -> None:
        self.pool.last_place = place


class _Sample(GeneratorSource):
    """Stands in for a live source in a reader process."""

    def __init__(self, source: Source, rows: list[dict[str, object]]):
        super().__init__(partial(iter, rows))
        vars(self)["kind"] = source.kind


def _without_live_parts(source: Source) -> Source:
    """A mixture refers to its sources too, though only to name them in errors."""
    if isinstance(source, LiveSource):
        return _Sample(source, [])
    if isinstance(source, Mixture):
        source = copy.copy(source)
        source.pipelines = tuple(replace(each, source=_without_live_parts(each.source)) for each in source.pipelines)
    return source


async def _pickled(work: Work, readers: int, importing: list[ModuleType]) -> BinaryIO:
    try:
        return await asyncio.to_thread(pickling.save, work, readers, importing)
    except Exception as error:
        raise FeedError(f"the pipeline cannot be pickled for other processes ({error})") from None


async def _compare(survey: Survey, started: list[ReaderProcess], start: Callable[[], ReaderProcess]) -> None:
    """Raises FeedError if the user's code gives other rows in a process because of state that it does not have there.

    Code that draws fresh random numbers gives other rows too, but no two processes agree on those. Each column is
    judged alone, so that a random image does not hide a wrong label.
    """
    first = await _survey_on(started[0])
    if first.digests == survey.digests:
        return
    process = started[1] if len(started) > 1 else start()
    await process.start()
    second = await _survey_on(process)
    if process not in started:
        process.stop()
    columns = zip(survey.digests, first.digests, second.digests, strict=False)  # none, if no row came out
    if first.schemas != survey.schemas or any(here != one == other for here, one, other in columns):
        raise FeedError(
            "the pipeline gives other rows in another process, so a function rests on something that changes in this "
            "one, such as a counter, a shared random generator or a setting in another module"
        )


async def _survey_on(process: ReaderProcess) -> Survey:
    outcome, _ = await process.run(MakeSurvey(), [])
    if isinstance(outcome, FeedError):
        raise FeedError(f"the pipeline fails in another process: {outcome}")
    survey: Survey = outcome.value
    return survey
