"""The node that reads a live source. Its rows exist once, so all its tasks go to the one reader that has the tap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.chunks import Chunk, Chunks, Run
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.errors import FeedError
from raydata_feed.reader.reader import Reader, Task
from raydata_feed.reader.tasks.survey import tapped_rows


@dataclass(frozen=True)
class Reopen(Task):
    outputs = 0
    source: int
    round: int

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        reader.open_tap(self.source, self.round)
        return [], None


@dataclass(frozen=True)
class Pull(Task):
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


class Tapping:
    def __init__(self, source: int, pool: Pool):
        self._source, self._pool = source, pool
        self._fresh = True  # the survey has opened the first tap, and taken nothing from it

    async def chunks(self, run: Run) -> Chunks:
        pool, count, more = self._pool, 0, True
        claims = run.claims if run.claims and self._source in run.claims.queues else None
        round = claims.round if claims else 0
        if claims and self._source in claims.drained:
            return  # a mixture asks for another turn
        if round or not self._fresh:
            await pool.run(Reopen(self._source, round), reader=pool.roster.surveyor)
        self._fresh = False
        while more:
            done = await pool.run(Pull(self._source, count), priority=(run.epoch.number,), reader=pool.roster.surveyor)
            more, rows = done.outcome.value, done.outcome.counts[0]
            chunk = Chunk(done.outputs[0], 0, rows, done.outcome.sizes[0], 0, count)
            if claims:
                claims.pulled(self._source, count, chunk, more)
            yield chunk
            count += rows
