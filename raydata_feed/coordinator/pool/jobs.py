"""What the pool keeps track of: tasks, their attempts and outputs, and the readers that run them."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from raydata_feed.plan.sizes import Survey
from raydata_feed.protocol.reader import Host, Outcome, ReaderHandle, ReaderLost, V
from raydata_feed.reader.reader import Task

Priority: TypeAlias = tuple[int, ...]
Queue: TypeAlias = list[tuple[Priority, int, "Attempt"]]  # a heap
BACKGROUND = sys.maxsize  # first in the priority of a task that no other may have to wait for


class Output:
    """Rows that a task made. `ref` is the runtime's reference to them, and `serial` changes whenever `ref` does."""

    def __init__(self, job: Job, index: int):
        self.job, self.index = job, index
        self.ref: Any = None
        self.serial, self.node = -1, ""

    @property
    def rows(self) -> int:
        return self.job.counts[self.index]


class Done(NamedTuple, Generic[V]):
    value: V  # the task's answer
    outcome: Outcome
    outputs: list[Output]
    reader: ReaderSlot


@dataclass(eq=False)
class ReaderSlot:
    """One reader of the pool."""

    handle: ReaderHandle
    late: bool  # until it has started, the others take its lanes
    host: Host | None = None  # known once it has started
    gone: bool = False
    survey: Survey | None = None
    running: deque[Attempt] = field(default_factory=deque)
    queue: Queue = field(default_factory=list)


@dataclass(eq=False)
class Job:
    """A task and where its inputs came from, so that it can be run again."""

    task: Task[Any]
    inputs: list[tuple[Job, int]]
    priority: Priority
    lane: int | None
    pinned: bool
    counts: list[int] = field(default_factory=list)
    outputs: WeakValueDictionary[int, Output] = field(default_factory=WeakValueDictionary)
    redo: asyncio.Task[None] | None = None
    deaths: int = 0  # since it last succeeded

    @property
    def background(self) -> bool:
        return self.priority[:1] == (BACKGROUND,)


@dataclass(eq=False)
class Attempt:
    job: Job
    refs: list[Any]
    answer: asyncio.Future[tuple[Outcome, Sequence[Any], ReaderSlot]]
    sent: bool = False
    guilty: bool = True  # false until a reader that it may have killed is known to have been alive


def release(queue: Queue) -> None:
    """Sends the attempts that wait in a queue back to the pool."""
    for _, _, attempt in queue:
        if not attempt.sent and not attempt.answer.done():
            attempt.answer.set_exception(ReaderLost())
    queue.clear()
