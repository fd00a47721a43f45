"""The tasks that work on rows already read."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydata_feed import hashing
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.control.reader import Reader, Task
from raydata_feed.control.shuffler import Epoch, Mix
from raydata_feed.errors import DataError


@dataclass(frozen=True)
class Gather(Task):
    """Mixes a window's pieces into chunks."""

    rows: int
    mix: Mix
    pieces: list[tuple[int, int | None]]  # for each, its input, and its place there if that holds several

    def output_count(self) -> int:
        return -(-self.rows // self.mix.chunk_rows)

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        with reader.timing("shuffle"):
            pieces = [inputs[input] if place is None else inputs[input][place] for input, place in self.pieces]
            return gather(
                [rows for runs in pieces for rows in runs],
                hashing.permutation(self.mix.key, self.rows),
                self.mix.chunk_rows,
            ), None


@dataclass(frozen=True)
class Transform(Task):
    """Runs a chain over the next rows, which may lie in several chunks."""

    chain: int
    epoch: Epoch
    spans: list[tuple[int, int]]  # in each input, the first row and the number of rows
    name: str | None  # of these rows, if the chain has a cache

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        rows = join([rows.slice(*span) for rows, span in zip(inputs, self.spans, strict=True)])
        cached = reader.work.chains[self.chain].cached
        if self.name is not None:

            def make() -> Iterator[Rows]:
                yield reader.apply(self.chain, rows, self.epoch, stop=cached)

            rows = join(list(reader.remembered(self.chain, (self.name, rows.num_rows), make())))
        return [reader.finish(self.chain, reader.apply(self.chain, rows, self.epoch, start=cached))], None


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
