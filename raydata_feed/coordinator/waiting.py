"""Small asyncio parts that the control plane shares."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

T = TypeVar("T")


class Signal:
    """Wakes waiters so that they look at their condition again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns whether the condition came to hold in time."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        except TimeoutError:
            return bool(condition())
        return True


class Limiter:
    """A semaphore whose size may change."""

    def __init__(self, size: Callable[[], int]):
        self.size, self._taken, self._freed = size, 0, Signal()

    async def take(self) -> None:
        await self._freed.until(lambda: self._taken < self.size())
        self._taken += 1

    def free(self) -> None:
        self._taken -= 1
        self._freed.notify()

    def resized(self) -> None:
        self._freed.notify()


_running: set[asyncio.Task[Any]] = set()  # an event loop holds its tasks only weakly


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task whose failure matters only if someone awaits it."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()


async def all_of(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs everything at once. If several fail, the first in the list is raised, whichever failed first in time."""
    tasks = [spawn(work) for work in works]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


async def ahead(
    jobs: AsyncGenerator[Callable[[], Coroutine[Any, Any, T]], None], limiter: Limiter
) -> AsyncGenerator[T, None]:
    """Yields the jobs' results in order. A job holds a slot from its start until the next result is asked for."""
    started: asyncio.Queue[Awaitable[T] | None] = asyncio.Queue()
    unfinished: set[asyncio.Task[T]] = set()

    async def start_all() -> None:
        try:
            async with aclosing(jobs):
                async for job in jobs:
                    await limiter.take()
                    unfinished.add(task := spawn(job()))
                    started.put_nowait(task)
                    del job, task  # a job holds its input, which must not outlive it
        finally:
            started.put_nowait(None)

    starter = spawn(start_all())
    try:
        while (next_task := await started.get()) is not None:
            yield await next_task
            unfinished.remove(next_task)  # type: ignore[arg-type]
            next_task = None
            limiter.free()
        await starter
    finally:
        starter.cancel()
        for task in unfinished:
            task.cancel()
            limiter.free()
