"""Local mode: the coordinator and each reader on a thread of this process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future
from operator import methodcaller
from typing import Any, NoReturn

from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import FeedError, portable
from raydata_feed.plan.program import Work
from raydata_feed.plan.shuffler import Shuffler
from raydata_feed.protocol.coordinator import Call, Calls, Link, P, T
from raydata_feed.protocol.messages import Span
from raydata_feed.protocol.reader import Host, Outcome, Request
from raydata_feed.reader.reader import Reader
from raydata_feed.runtimes.cleanup import start_thread

MOST_DEFAULT_READERS = 16  # more threads than this mostly wait for each other's turn with the GIL
GRACE_SECONDS = 10.0  # for a user's function to return when the feed closes; a thread cannot be killed


def default_readers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_DEFAULT_READERS)


class _ReaderThread:
    def __init__(self, work: Work):
        self._reader = Reader(work)
        self._inbox: queue.SimpleQueue[tuple[Any, Sequence[Rows], Future[Any]] | None] = queue.SimpleQueue()
        self.thread = start_thread("reader", self._serve)

    async def start(self) -> Host:
        return Host(os.getpid(), socket.gethostname())

    def run(
        self, task: Request[Any], inputs: Sequence[Rows]
    ) -> asyncio.Future[tuple[Outcome | FeedError, Sequence[Rows]]]:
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


class _ReaderFactory:
    def __init__(self, work: Work):
        self._work = work
        self.created: list[_ReaderThread] = []

    def create(self) -> _ReaderThread:
        self.created.append(_ReaderThread(self._work))
        return self.created[-1]

    async def live_nodes(self) -> Collection[str]:
        return {socket.gethostname()}


class LocalRuntime:
    """The runtime, which is also its own link."""

    def __init__(self, settings: Settings, work: Work):
        self._factory = _ReaderFactory(work)
        self._shuffler = Shuffler(settings.graph.shards)
        self._loop = asyncio.new_event_loop()
        self._pending: set[Future[Any]] = set()
        self._serving, self._closed = True, False
        self._loop.call_soon(self._open, settings)
        self._thread = start_thread("coordinator", self._serve)
        self.link: Link = _LocalLink(self)

    def new_link(self) -> Link:
        return self.link

    def check_room(self, readers: int) -> None:
        pass

    def call(self, method: Call[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        answer: Future[Any] = Future()
        self._pending.add(answer)
        answer.add_done_callback(self._pending.discard)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._begin, answer, methodcaller(method.__name__, *args, **kwargs))
        if self._closed:
            self._refuse()
        return answer

    def close(self) -> None:
        self.call(Calls.close).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._closed = True
        self._refuse()
        deadline = time.monotonic() + GRACE_SECONDS
        for reader in self._factory.created:
            reader.thread.join(max(0, deadline - time.monotonic()))
        del self._coordinator, self._factory

    def _open(self, settings: Settings) -> None:
        self._coordinator = Coordinator(settings, self._factory, self._ask_shuffler)

    async def _ask_shuffler(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return method(self._shuffler, *args, **kwargs)

    def _begin(self, answer: Future[Any], call: Callable[[Coordinator], Awaitable[Any]]) -> None:
        if self._serving:  # a task that starts while the loop closes would never run, nor be let go
            spawn(self._answer(answer, call))

    async def _answer(self, answer: Future[Any], call: Callable[[Coordinator], Awaitable[Any]]) -> None:
        try:
            answer.set_result(await call(self._coordinator))
        except Exception as error:
            answer.set_exception(portable(error, "The coordinator"))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left, and closes the loop
            runner.get_loop().run_forever()
            self._serving = False

    def _refuse(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._pending.pop().set_exception(FeedError("the feed was closed"))


class _LocalLink:
    def __init__(self, runtime: LocalRuntime):
        self._runtime, self._pid = runtime, os.getpid()

    def call(self, method: Call[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if os.getpid() != self._pid:
            raise FeedError("a local feed serves only the process that made it. For other processes, use mode='ray'")
        return self._runtime.call(method, *args, **kwargs)

    def fetch(self, spans: Sequence[Span], dealt: bool, wanted: Callable[[], bool]) -> Sequence[Rows]:
        return [part.ref.slice(start, rows) for part, start, rows in spans]

    def close(self) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise TypeError("a local feed's loader cannot leave its process. Make the feed with mode='ray'")
