"""The tasks that work on rows already read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, origin_hashes
from raydata_feed.columns.sizes import total_size
from raydata_feed.errors import FeedError, portable
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.reader.reader import Reader, Task, smaller_call
from raydata_feed.stages.stage import TooLarge


class Made(NamedTuple):
    """What a Transform's calls gave."""

    calls: list[tuple[int, int, int | None]]  # for each that is in the output: its rows, its bytes and its digest
    error: FeedError | None  # of the call after those
    split: int = 0  # if not 0, the call after those came out too large, and is to be made in calls of this many rows


@dataclass(frozen=True)
class Transform(Task[Made]):
    """Runs a chain over the next rows, a call at a time, and joins the results.

    It ends before a later call that fails, is too large or gives other types, so that sharing a task changes
    nothing for a call.
    """

    chain: int
    epoch: Epoch
    calls: list[list[tuple[int, int, int]]]  # the rows of each: an input, the first row there, and the rows
    name: str | None  # of the only call's rows, if the chain has a cache
    misnumbered: bool = False  # as for the reader

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Made]:
        made: list[Rows] = []
        calls: list[tuple[int, int, int | None]] = []
        error, split, reader.misnumbered = None, 0, self.misnumbered
        for spans in self.calls:
            before = reader.report.copy()
            given = join([inputs[input].slice(first, count) for input, first, count in spans])
            try:
                rows = self._call(reader, given)
            except TooLarge as too_large:
                split = smaller_call(given.num_rows, too_large)
            except BaseException as failure:
                if not made:
                    raise
                error = portable(failure, "A reader")
            if error or split:
                reader.report.restore(before)
                break
            digest, rows = self._digest(reader, rows), reader.finish(self.chain, rows)
            if made and not rows.schema.equals(made[0].schema):
                reader.report.restore(before)
                break
            made.append(rows)
            calls.append((rows.num_rows, total_size(rows), digest))
            if sum(size for _, size, _ in calls) > len(self.calls) * reader.work.rules.call_bytes:
                break
        return [join(made)], Made(calls, error, split)

    def _digest(self, reader: Reader, made: Rows) -> int | None:
        """Of which rows a call gave, and for a group, in what order. None where no edit can change that."""
        chain = reader.work.chains[self.chain]
        if not chain.selects:
            return None
        hashes = origin_hashes(reader.as_hashed(self.chain, self.epoch, made))
        ordered = chain.stages[0].takes_groups
        return int((hashing.scramble(0, np.arange(len(hashes)), hashes) if ordered else hashes).sum())

    def _call(self, reader: Reader, rows: Rows) -> Rows:
        cached = reader.work.chains[self.chain].cached
        if self.name is not None:

            def make(given: Rows) -> Iterator[Rows]:
                yield reader.apply(self.chain, given, self.epoch, stop=cached)

            rows = join(list(reader.remembered(self.chain, (self.name, rows.num_rows), make(rows))))
        return reader.apply(self.chain, rows, self.epoch, start=cached)
