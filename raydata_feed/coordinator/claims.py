"""Follows a queue's items through the stages, to tell which of them the trainers have been handed.

Rules:
- A row that came from a queue has a claim on its items. An item is used up once every row that claims it is released,
  by being handed to a trainer.
- A row that a stage drops passes its claim to a neighbour, so it is used up in its turn. If its whole call is
  dropped, it is released at once. One that `skip` leaves out is released with the epoch's first step.
- Where a stage makes new rows (`pack`, or a `map_batches` that changes their count or order), all the rows of a call
  share one claim.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from raydata_feed.coordinator.chunks import Chunk, Chunks, Tally
from raydata_feed.coordinator.pool.jobs import Output
from raydata_feed.coordinator.pool.pool import Pool
from raydata_feed.plan.steps import Steps
from raydata_feed.reader.tasks.match_rows import MatchRows
from raydata_feed.stages.stage import RowStage

ITEM_OVERHEAD = 400  # the bytes that a lent item and its claim take, besides its values


class Lineage(enum.Enum):
    """What can be told of the rows that a chain of stages gives."""

    IN_PLACE = enum.auto()  # each comes from the row at its place
    BY_ORIGIN = enum.auto()  # each comes from the row with its origin; some were dropped, or all were permuted
    UNKNOWN = enum.auto()  # a call may make new rows

    @staticmethod
    def of(stages: Sequence[RowStage]) -> Lineage:
        if all(stage.one_for_one for stage in stages):
            return Lineage.IN_PLACE
        return Lineage.BY_ORIGIN if all(stage.keeps_count or stage.row_by_row for stage in stages) else Lineage.UNKNOWN


@dataclass(eq=False, slots=True)
class Claim:
    """A claim on one item, or on the claims of other rows."""

    row_bytes: float  # of its items, for each of its rows
    item: tuple[int, int] | None = None  # the source, and the item's number in the epoch
    parts: Sequence[Claim] = ()
    rows: int = 1  # that have it and are not yet released


class Claims:
    """The claims of one epoch's rows. It runs in the coordinator, and the nodes tell it what they make."""

    def __init__(
        self, round: int, queues: Collection[int], lineages: Sequence[Lineage], steps: Steps, pool: Pool, tally: Tally
    ):
        """`round` counts the feed's epochs from 0, `queues` are sources, and `lineages` has one for each chain."""
        self.round, self.queues = round, queues
        self.drained: set[int] = set()  # sources whose queue has given its last item
        self.used: defaultdict[int, list[int]] = defaultdict(list)  # by source, items that its queue may now forget
        self._lineages, self._steps, self._pool, self._tally = lineages, steps, pool, tally
        self._by_output: WeakKeyDictionary[Output, list[Claim | None]] = WeakKeyDictionary()
        self._unhanded: dict[int, Claim] = {}  # by the epoch's row
        self._begun: set[Claim] = set()  # some of their rows are released, and some are not
        self._skipped: list[Claim] = []  # they wait, since no trainer may ever come to this epoch
        self._taken = [0] * steps.trainers  # steps
        self._total: int | None = None  # the epoch's rows

    def pulled(self, source: int, first: int, chunk: Chunk, more: bool) -> None:
        """Takes note of rows that are a queue's items, from number `first` on."""
        size = ITEM_OVERHEAD + chunk.size / max(chunk.rows, 1)
        self._give(chunk, [Claim(size, (source, first + row)) for row in range(chunk.rows)])
        if not more:
            self.drained.add(source)

    def calls(self, chain: int, input: Chunks) -> Chunks:
        """A chain's input, cut so that as few rows as possible share a claim."""
        return self._by_step(input) if self._lineages[chain] is Lineage.UNKNOWN else input

    async def transformed(self, chain: int, call: list[Chunk], made: Chunk) -> None:
        given, lineage = self._of(call), self._lineages[chain]
        if not any(given):
            return
        if not made.rows:
            self._release(given)
        elif lineage is Lineage.IN_PLACE:
            self._give(made, given)
        else:
            task = MatchRows([(chunk.start, chunk.rows) for chunk in (*call, made)])
            places = (await self._pool.run(task, [chunk.output for chunk in (*call, made)])).value
            if places is None:
                self._give(made, [_joined(given, made.rows)] * made.rows)
            elif len(places) == len(given):
                self._give(made, [given[place] for place in places])
            else:
                edges = [0, *(place + 1 for place in places[:-1]), len(given)]
                self._give(made, [_joined(given[start:stop], 1) for start, stop in pairwise(edges)])

    def blended(self, chunks: Iterable[Chunk], picks: NDArray[np.int32], made: Chunk) -> None:
        """`chunks` has the rows of one input after those of another, and `picks` the input of each row of `made`."""
        given = self._of(chunks)
        self._give(made, [given[place] for place in np.argsort(np.argsort(picks, kind="stable")).tolist()])

    def lent(self, chunks: Iterable[Chunk]) -> int:
        """How many of these rows go back to a queue if no trainer is handed them."""
        return sum(claim is not None for claim in self._of(chunks))

    def skipped(self, chunk: Chunk) -> None:
        self._skipped += filter(None, self._of([chunk]))

    async def finished(self, chunks: Chunks) -> Chunks:
        """Passes on the epoch's chunks. Their sizes now count their items, so the prefetch budget bounds the loan."""
        first = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                claims = {row: claim for row, claim in enumerate(self._of([chunk]), first) if claim}
                self._unhanded |= claims
                self._tally.left_over -= len(claims)  # until it is handed, such a row is not dropped: it goes back
                first, size = first + chunk.rows, sum(claim.row_bytes for claim in claims.values())
                del claims
                yield chunk._replace(size=chunk.size + int(size))
                del chunk
        self._total = first

    def handed(self, rank: int, rows: int) -> None:
        """Takes note that a rank has been handed its next steps, which had that many rows."""
        steps, total = self._steps, self._total
        while rows > 0:
            step = self._taken[rank]
            if total is None or step < steps.shape(total)[0]:
                rank_rows = steps.whole(rank, step, 1)
            else:
                rank_rows = steps.tail(rank, step, total)
            claims = [
                self._unhanded.pop(row)
                for row in range(rank_rows.start, rank_rows.start + rank_rows.size)
                if row in self._unhanded
            ]
            self._release(claims + self._skipped)
            self._skipped.clear()
            self._tally.left_over += len(claims)
            self._taken[rank], rows = step + 1, rows - rank_rows.size

    def partly_used(self, source: int) -> list[int]:
        """The items of the calls that the trainers have had some rows of, but not all."""
        return [number for each, number in _items(self._begun) if each == source]

    async def _by_step(self, input: Chunks) -> Chunks:
        """No chunk then crosses the edge of a step, so a function that keeps the count is never cut within a call."""
        stride, count = self._steps.stride, 0
        async with aclosing(input):
            async for chunk in input:
                while chunk.rows:
                    head = chunk.head(stride - count % stride) if chunk.output in self._by_output else chunk
                    chunk, count = chunk.after(head.rows), count + head.rows
                    yield head
                    del head
                del chunk

    def _of(self, chunks: Iterable[Chunk]) -> list[Claim | None]:
        claims: list[Claim | None] = []
        for chunk in chunks:
            known = self._by_output.get(chunk.output)
            claims += [None] * chunk.rows if known is None else known[chunk.start : chunk.start + chunk.rows]
        return claims

    def _give(self, chunk: Chunk, claims: Sequence[Claim | None]) -> None:
        if any(claims):
            known = self._by_output.setdefault(chunk.output, [None] * chunk.output.rows)
            known[chunk.start : chunk.start + chunk.rows] = claims

    def _release(self, claims: Iterable[Claim | None]) -> None:
        for claim in filter(None, claims):
            claim.rows -= 1
            if claim.item is not None:
                self.used[claim.item[0]].append(claim.item[1])
            elif claim.rows:
                self._begun.add(claim)
            else:
                self._begun.discard(claim)
                self._release(claim.parts)


def _joined(claims: Sequence[Claim | None], rows: int) -> Claim | None:
    """One claim for `rows` rows that were made of rows with these."""
    parts = [claim for claim in claims if claim]
    return Claim(sum(part.row_bytes for part in parts) / rows, None, parts, rows) if parts else None


def _items(claims: Iterable[Claim]) -> Iterator[tuple[int, int]]:
    for claim in set(claims):
        yield from _items(claim.parts) if claim.item is None else [claim.item]
