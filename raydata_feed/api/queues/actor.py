"""The actor that holds a queue which several processes share."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import ray

from raydata_feed.api.queues.state import Method, QueueState
from raydata_feed.errors import FeedError


# Each waiting thread holds one call, and they must not crowd out the call that would wake them.
@ray.remote(num_cpus=0, max_concurrency=100_000)  # type: ignore[call-overload]
class FeedQueue:
    async def ready(self) -> None:
        self._changed = asyncio.Event()

    async def load(self, state: QueueState) -> None:
        self._state = state

    async def call(self, method: Method[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._state.version
        try:
            return method(self._state, *args, **kwargs), self._state.version
        except (FeedError, ValueError) as error:
            return error  # raised, it would be wrapped in one of Ray's
        finally:
            if self._state.version != before:
                self._changed.set()
                self._changed = asyncio.Event()

    async def lifeline(self, borrower: str) -> None:
        """Returns when a loan ends. Its result belongs to the caller, so awaiting that fails when the caller dies."""
        while self._state.has_loan(borrower):
            await self._changed.wait()

    async def watch_over(self, borrower: str, lifeline: list[Any]) -> None:
        """Takes back the items of a feed whose process has died."""
        with contextlib.suppress(ray.exceptions.RayError):
            await lifeline[0]
        await self.call(QueueState.end_loan, borrower)

    async def wait(self, version: int, timeout: float) -> None:
        if self._state.version == version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)
