"""The tasks that read a generator or a queue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import FeedError
from raydata_feed.reader.reader import Reader, Task
from raydata_feed.reader.tasks.survey import tapped_rows


@dataclass(frozen=True)
class Reopen(Task[None]):
    outputs = 0
    source: int
    round: int

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        reader.open_tap(self.source, self.round)
        return [], None


@dataclass(frozen=True)
class Pull(Task[bool]):
    """Gives the rows at hand, which may be none, and whether more may follow."""

    source: int
    first: int

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], bool]:
        kind, tap = reader.work.sources[self.source].kind, reader.taps.get(self.source)
        if tap is None or tap.taken != self.first:
            raise FeedError(f"rows of {kind} were lost with a reader or its node, and it cannot be replayed")
        with reader.timing(kind):
            rows = tap.take()
            reader.report.records += len(rows or ())
            schema = reader.survey.inlets[self.source]
            return [tapped_rows(rows, self.first, schema) if rows else join([])], rows is not None
