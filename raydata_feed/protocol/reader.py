"""What the pool needs of a runtime: readers, and a way to get more."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from raydata_feed.errors import FeedError
from raydata_feed.reader.reader import Task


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


@dataclass
class Outcome:
    """What the coordinator learns from a task. Its size does not depend on the size of a row."""

    counts: list[int] = field(default_factory=list)  # the rows of each output
    sizes: list[int] = field(default_factory=list)  # and their decoded bytes
    value: Any = None  # the task's own answer
    records: int = 0  # that it decoded
    skipped: int = 0
    undecoded: int = 0  # skipped by the source, and not by a stage
    ignored: int = 0
    skips: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    staged: float = 0  # those of the seconds that were not spent on reading or mixing
