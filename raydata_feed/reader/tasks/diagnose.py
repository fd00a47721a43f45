"""The tasks that look into faults."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.reader.reader import Reader, Task


@dataclass(frozen=True)
class Blame(Task[None]):
    """Raises an error that names a shard, whose path only readers know."""

    outputs = 0
    source: int
    shard: int
    cause: str

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        raise DataError(self.cause, reader.work.sources[self.source].error(self.shard, 0, self.cause).path)


class Ping(Task[None]):
    outputs = 0

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        return [], None


@dataclass(frozen=True)
class Trace(Task[None]):
    """Runs a task a block and a row at a time, saying where it is before each, and discards the result."""

    outputs = 0
    task: Task[Any]
    pause: float  # seconds to wait first

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        time.sleep(self.pause)
        reader.forget()
        reader.tracing = True
        try:
            self.task.run(reader, inputs)
        finally:
            reader.tracing = False
            reader.forget()
        return [], None
