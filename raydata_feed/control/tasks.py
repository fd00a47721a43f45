"""The tasks that work on rows already read."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.control.reader import Reader, Task
from raydata_feed.control.shuffler import Epoch
from raydata_feed.errors import DataError, FeedError, portable


class Made(NamedTuple):
    """What a Transform's calls gave."""

    calls: list[tuple[int, int]]  # the rows and bytes of each that is in the output
    error: FeedError | None  # of the call after those


@dataclass(frozen=True)
class Transform(Task):
    """Runs a chain over the next rows, a call at a time, and joins the results.

    It ends before a later call that fails or gives other types, so that sharing a task changes nothing for a call.
    """

    chain: int
    epoch: Epoch
    calls: list[list[tuple[int, int, int]]]  # the rows of each: an input, the first row there, and the rows
    name: str | None  # of the only call's rows, if the chain has a cache

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Made]:
        made: list[Rows] = []
        error = None
        for spans in self.calls:
            before = reader.report.copy()
            try:
                rows = self._call(reader, join([inputs[input].slice(first, count) for input, first, count in spans]))
            except BaseException as failure:
                if not made:
                    raise
                error = portable(failure, "A reader")
            if error or (made and not rows.schema.equals(made[0].schema)):
                reader.report.restore(before)
                break
            made.append(rows)
        return [join(made)], Made([(rows.num_rows, total_size(rows)) for rows in made], error)

    def _call(self, reader: Reader, rows: Rows) -> Rows:
        cached = reader.work.chains[self.chain].cached
        if self.name is not None:

            def make(given: Rows) -> Iterator[Rows]:
                yield reader.apply(self.chain, given, self.epoch, stop=cached)

            rows = join(list(reader.remembered(self.chain, (self.name, rows.num_rows), make(rows))))
        return reader.finish(self.chain, reader.apply(self.chain, rows, self.epoch, start=cached))


@dataclass(frozen=True)
class Blame(Task):
    """Raises an error that names a shard, whose path only readers know."""

    outputs = 0
    source: int
    shard: int
    cause: str

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        raise DataError(self.cause, reader.work.sources[self.source].error(self.shard, 0, self.cause).path)


class Ping(Task):
    outputs = 0

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        return [], None


@dataclass(frozen=True)
class Trace(Task):
    """Runs a task a block and a row at a time, saying where it is before each, and discards the result."""

    outputs = 0
    task: Task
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
