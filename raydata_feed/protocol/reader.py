"""What the pool needs of a runtime: readers, and a way to get more."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from raydata_feed.errors import FeedError

V = TypeVar("V")


class Request(Generic[V]):
    """A task as the coordinator sees it. It gives `output_count()` stored runs of rows, and an answer of type V."""

    outputs: ClassVar[int] = 1

    def output_count(self) -> int:
        return self.outputs


class ReaderLost(Exception):
    """The reader died before it answered."""


class InputLost(Exception):
    """Stored rows went with their node."""


class Host(NamedTuple):
    pid: int
    node: str


class ReaderHandle(Protocol):
    """A runtime's handle on one reader."""

    async def start(self) -> Host: ...

    def run(self, task: Request[Any], inputs: Sequence[Any]) -> Awaitable[tuple[Outcome | FeedError, Sequence[Any]]]:
        """Sends the task at once. A reader runs its tasks in the order they were sent."""

    def stop(self) -> None: ...


class ReaderFactory(Protocol):
    """A runtime's way to get readers."""

    def create(self) -> ReaderHandle: ...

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
    named_counts: dict[str, int] = field(default_factory=dict)  # by their keys in `stats()`
