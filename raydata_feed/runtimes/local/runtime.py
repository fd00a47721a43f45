"""Local mode: the coordinator on a thread of this process, and its readers on threads or in processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import methodcaller
from typing import Any, NoReturn

from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import FeedError, portable
from raydata_feed.plan.program import Work
from raydata_feed.plan.shuffler import Shuffler
from raydata_feed.protocol.coordinator import Call, Link, P, T
from raydata_feed.protocol.messages import Span
from raydata_feed.runtimes.cleanup import start_thread
from raydata_feed.runtimes.cores import local_cores, spare_cores
from raydata_feed.runtimes.local.readers import LocalReaders, ReadersIn

GRACE_SECONDS = 10.0  # for a user's function to return when the feed closes; a thread cannot be killed


class LocalRuntime:
    """The runtime, which is also its own link."""

    def __init__(self, settings: Settings, work: Work, readers: int | None, readers_in: ReadersIn | None):
        """Without `readers`, their number suits the machine."""
        self._readers = LocalReaders(work, readers_in, readers, spare_cores(local_cores(), settings.spec.steps.ranks))
        self._shuffler = Shuffler(settings.graph.shards)
        self._coordinator: Coordinator | None = None
        self._loop = asyncio.new_event_loop()
        self._pending: set[Future[Any]] = set()
        self._serving, self._closed = True, False
        self._thread = start_thread("coordinator", self._serve)
        self.link: Link = _LocalLink(self)
        opening = asyncio.run_coroutine_threadsafe(self._open(settings), self._loop)
        try:
            opening.result()
        except BaseException:  # such as Ctrl-C while processes start
            opening.cancel()
            self.close()
            raise

    def new_link(self) -> Link:
        return self.link

    def check_room(self, readers: int) -> None:
        self._readers.count = readers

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
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._closed = True
        self._refuse()
        deadline = time.monotonic() + GRACE_SECONDS
        for reader in self._readers.threads:
            reader.thread.join(max(0, deadline - time.monotonic()))
        del self._coordinator, self._readers

    async def _open(self, settings: Settings) -> None:
        await self._readers.open()
        budget = replace(settings.budget, cores=local_cores())
        self._coordinator = Coordinator(
            replace(settings, readers=self._readers.size, budget=budget), self._readers, self._ask_shuffler
        )
        self._readers.pool = self._coordinator.pool

    async def _close(self) -> None:
        self._readers.stay()
        if self._coordinator is not None:
            await self._coordinator.close()
        await self._readers.close()

    async def _ask_shuffler(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return method(self._shuffler, *args, **kwargs)

    def _begin(self, answer: Future[Any], call: Callable[[Coordinator], Awaitable[Any]]) -> None:
        if self._serving:  # a task that starts while the loop closes would never run, nor be let go
            spawn(self._answer(answer, call))

    async def _answer(self, answer: Future[Any], call: Callable[[Coordinator], Awaitable[Any]]) -> None:
        try:
            assert self._coordinator is not None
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
        return [part.ref.rows().slice(start, rows) for part, start, rows in spans]

    def close(self) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise TypeError("a local feed's loader cannot leave its process. Make the feed with mode='ray'")
