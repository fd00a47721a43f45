"""What the pool needs of a runtime: readers, and a way to get more."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from raydata_feed.errors import FeedError
from raydata_feed.reader.reader import Outcome, Task


class ReaderLost(Exception):
    """The reader died before it answered."""


class InputLost(Exception):
    """Stored rows went with their node."""


class Host(NamedTuple):
    pid: int
    node: str


class Worker(Protocol):
    """A runtime's handle on one reader."""

    async def start(self) -> Host: ...

    def run(self, task: Task, inputs: Sequence[Any]) -> Awaitable[tuple[Outcome | FeedError, Sequence[Any]]]:
        """Sends the task at once. A reader runs its tasks in the order they were sent."""

    def stop(self) -> None: ...


class Crew(Protocol):
    """A runtime's way to get readers."""

    def hire(self) -> Worker: ...

    async def live_nodes(self) -> Collection[str]: ...
