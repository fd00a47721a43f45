"""The task that shuffles a window's pieces."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.joining import rows_between
from raydata_feed.columns.origin import Rows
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

    @property
    def rows(self) -> int:
        return sum(rows for _, _, rows in self.spans)

    def output_count(self) -> int:
        return -(-self.rows // self.output_rows)

    def run(self, reader: Reader, inputs: Sequence[Runs]) -> tuple[list[Rows], None]:
        if (read := self.held) is not None:
            inputs = [*inputs, reader.give_up(read.source, read.epoch, read.window) or read.read(reader)[0]]
        with reader.timing("shuffle"):
            pieces = [rows for input, first, count in self.spans for rows in rows_between(inputs[input], first, count)]
            if self.oversized or pieces[0].num_columns > WIDE_COLUMNS:
                _release_free_memory()
            return gather(pieces, hashing.permutation(self.key, self.rows), self.output_rows, reader.allocate), None


def _release_free_memory() -> None:
    """Allocators keep over 100 MiB that large or wide rows have freed. Getting it again takes time."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's, which serves numpy
        trim(0)
