"""The task that shuffles a window's pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.joining import alike, rows_between
from raydata_feed.columns.origin import Rows
from raydata_feed.reader.allocators import release_free_memory
from raydata_feed.reader.reader import Reader, Runs, Task
from raydata_feed.reader.tasks.read import Read

WIDE_COLUMNS = 1000  # a window of more is so many small buffers that freed ones add up


@dataclass(frozen=True)
class Gather(Task[None]):
    """Mixes a window's pieces."""

    key: int  # of the permutation
    output_rows: int
    spans: list[tuple[int, int, int]]  # the pieces in file order: an input, the first row there, and the rows
    held: Read | None  # it stands for one more input, and is read again if the reader does not hold its rows
    oversized: bool = False  # whether the window comes in several parts, or a row is larger than a call should be
    only: int | None = None  # the one output to make, where each has a task of its own

    @property
    def rows(self) -> int:
        """In its outputs."""
        return len(range(self._all_rows)[self._made])

    @property
    def _all_rows(self) -> int:
        return sum(rows for _, _, rows in self.spans)

    @property
    def _made(self) -> slice:
        if self.only is None:
            return slice(None)
        return slice(self.only * self.output_rows, (self.only + 1) * self.output_rows)

    def output_count(self) -> int:
        return -(-self.rows // self.output_rows)

    def run(self, reader: Reader, inputs: Sequence[Runs]) -> tuple[list[Rows], None]:
        if (read := self.held) is not None:
            inputs = [*inputs, reader.give_up(read.source, read.epoch, read.window) or read.read(reader)[0]]
        with reader.timing("shuffle"):
            pieces = [rows for input, first, count in self.spans for rows in rows_between(inputs[input], first, count)]
            if self.oversized or pieces[0].num_columns > WIDE_COLUMNS:
                release_free_memory()
            order = hashing.permutation(self.key, self._all_rows)[self._made]
            if self.only is not None:  # a nested column would be joined whole for each output
                pieces = list(alike(pieces))
                pieces = [row for place in order.tolist() for row in rows_between(pieces, place, 1)]
                order = np.arange(len(order), dtype=np.uint32)
            return gather(pieces, order, self.output_rows, reader.allocate), None
