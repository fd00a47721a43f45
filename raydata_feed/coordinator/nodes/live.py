"""The node that reads a live source. Its rows exist once, so all its tasks go to the one reader that has the tap."""

from __future__ import annotations

from raydata_feed.coordinator.chunks import Chunk, Chunks, EpochRun
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.reader.tasks.live import Pull, Reopen


class LiveRunner:
    def __init__(self, source: int, pool: Pool):
        self._source, self._pool = source, pool
        self._fresh = True  # the survey has opened the first tap, and taken nothing from it

    async def chunks(self, run: EpochRun) -> Chunks:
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
            more, rows = done.value, done.outcome.counts[0]
            chunk = Chunk(done.outputs[0], 0, rows, done.outcome.sizes[0], 0, count)
            if claims:
                claims.pulled(self._source, count, chunk, more)
            yield chunk
            count += rows
