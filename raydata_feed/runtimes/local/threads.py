"""Local mode: the coordinator and each reader on a thread of this process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import socket
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import FeedError, portable
from raydata_feed.plan.program import Work
from raydata_feed.plan.shuffler import Shuffler
from raydata_feed.protocol.coordinator import Link
from raydata_feed.protocol.messages import Span
from raydata_feed.protocol.reader import Host, Outcome
from raydata_feed.reader.reader import Reader, Task
from raydata_feed.runtimes.cleanup import start_thread

MOST_DEFAULT_READERS = 16  # more threads than this mostly wait for each other's turn with the GIL
GRACE_SECONDS = 10.0  # for a user's function to return when the feed closes; a thread cannot be killed


def default_readers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_DEFAULT_READERS)


class _ReaderThread:
    def __init__(self, work: Work):
        self._reader = Reader(work)
        self._inbox: queue.SimpleQueue[tuple[Task, Sequence[Rows], Future[Any]] | None] = queue.SimpleQueue()
        self.thread = start_thread("reader", self._serve)

    async def start(self) -> Host:
        return Host(os.getpid(), socket.gethostname())

    def run(self, task: Task, inputs: Sequence[Rows]) -> asyncio.Future[tuple[Outcome | FeedError, Sequence[Rows]]]:
        answer: Future[Any] = Future()
        self._inbox.put((task, inputs, answer))
        return asyncio.wrap_future(answer)

    def stop(self) -> None:
        self._reader.interrupted = True
        self._inbox.put(None)

    def _serve(self) -> None:
        while (job := self._inbox.get()) and not self._reader.interrupted:
            if job[2].set_running_or_notify_cancel():
                job[2].set_result(self._reader.run(job[0], job[1]))
            del job
        self._reader.close()


class _Crew:
    def __init__(self, work: Work):
        self._work = work
        self.hired: list[_ReaderThread] = []

    def hire(self) -> _ReaderThread:
        self.hired.append(_ReaderThread(self._work))
        return self.hired[-1]

    async def live_nodes(self) -> Collection[str]:
        return {socket.gethostname()}


class LocalRuntime:
    """The runtime, which is also its own link."""

    def __init__(self, settings: Settings, work: Work):
        self._crew = _Crew(work)
        self._shuffler = Shuffler(settings.graph.shards)
        self._loop = asyncio.new_event_loop()
        self._pending: set[Future[Any]] = set()
        self._closed = False
        self._loop.call_soon(self._open, settings)
        self._thread = start_thread("coordinator", self._serve)
        self.link: Link = _LocalLink(self)

    def new_link(self) -> Link:
        return self.link

    def check_room(self, readers: int) -> None:
        pass

    def call(self, method: str, *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        self._pending.add(answer)
        answer.add_done_callback(self._pending.discard)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: spawn(self._answer(answer, method, args)))
        if self._closed:
            self._refuse()
        return answer

    def close(self) -> None:
        self.call("close").result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._closed = True
        self._refuse()
        deadline = time.monotonic() + GRACE_SECONDS
        for reader in self._crew.hired:
            reader.thread.join(max(0, deadline - time.monotonic()))
        del self._coordinator, self._crew

    def _open(self, settings: Settings) -> None:
        self._coordinator = Coordinator(settings, self._crew, self._ask_shuffler)

    async def _ask_shuffler(self, method: str, *args: Any) -> Any:
        return getattr(self._shuffler, method)(*args)

    async def _answer(self, answer: Future[Any], method: str, args: tuple[Any, ...]) -> None:
        try:
            answer.set_result(await getattr(self._coordinator, method)(*args))
        except Exception as error:
            answer.set_exception(portable(error, "The coordinator"))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left, and closes the loop
            runner.get_loop().run_forever()

    def _refuse(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._pending.pop().set_exception(FeedError("the feed was closed"))


class _LocalLink:
    def __init__(self, runtime: LocalRuntime):
        self._runtime, self._pid = runtime, os.getpid()

    def call(self, method: str, *args: Any) -> Future[Any]:
        if os.getpid() != self._pid:
            raise FeedError("a local feed serves only the process that made it. For other processes, use mode='ray'")
        return self._runtime.call(method, *args)

    def fetch(self, spans: Sequence[Span], dealt: bool, wanted: Callable[[], bool]) -> Sequence[Rows]:
        return [part.ref.slice(start, rows) for part, start, rows in spans]

    def close(self) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise TypeError("a local feed's loader cannot leave its process. Make the feed with mode='ray'")
