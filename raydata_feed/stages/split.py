"""The stage that keeps one part of a split. A record's part follows from its origin alone.

Each record gets a rank, and a part is a range of ranks. Where a source says how many rows it has, the ranks are a
permutation of the rows' numbers. Otherwise they are hashes of where the records lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.buffers import unsliced, wrap
from raydata_feed.columns.origin import MADE, Rows, origin
from raydata_feed.errors import FeedError
from raydata_feed.formats.source import Source
from raydata_feed.stages.stage import Context, RowStage, Stage
from raydata_feed.storage.base import Ints

HASHED_RANKS = 1 << 62
_BITS = 16
_COLUMNS = 1 << _BITS


@dataclass(frozen=True, eq=False)
class Ranking:
    key: int
    bases: Ints  # by shard: what its rows' numbers count from, or else what their hashes start from
    numbers: Callable[[Ints], Ints]  # the source's `row_numbers`
    count: int | None = None  # of the rows, if ranks are a permutation
    within: Split | None = None  # the part whose ranks it permutes again

    def of(self, rows: Rows) -> Ints:
        shards, offsets = origin(rows)
        if self.within is not None:
            places = self.within.ranking.of(rows) - self.within.low
        else:
            places = self.bases[shards] + self.numbers(offsets)
        if self.count is None:
            return (hashing.scramble(self.key, places) >> np.uint64(2)).view(np.int64)
        return permuted(self.key, places, self.count)


@dataclass(frozen=True, eq=False)
class Split(RowStage):
    kind = "split"
    splits = True
    ranking: Ranking
    low: int
    high: int
    seed: int
    part: int
    known_rows: int | None = None
    shares: tuple[float, ...] = ()  # of all parts
    again: Callable[[Source, Sequence[Stage]], Split] | None = None  # this part of another source, after those stages

    @property
    def keeps_count(self) -> bool:
        return False

    def arguments(self) -> dict[str, object]:
        # With the bases, since they fit only the list of files that they were made for.
        bases = int(hashing.scramble(self.ranking.key, np.arange(len(self.ranking.bases)), self.ranking.bases).sum())
        ranks = hashing.key(bases, str(self.ranking.count), self.low, self.high)
        return {"seed": self.seed, "part": self.part, "ranks": f"{ranks >> 32:08x}"}

    def apply(self, rows: Rows, context: Context) -> Rows:
        if origin(rows)[0].min() <= MADE:
            raise FeedError("split cannot follow take or skip of rows that a stage made. Put split before that stage")
        return context.added.as_before(self.kept(context.added.as_now(rows)))

    def kept(self, rows: Rows) -> Rows:
        ranks = self.ranking.of(rows)
        return unsliced(rows).filter(wrap((self.low <= ranks) & (ranks < self.high)))


def permuted(key: int, numbers: Ints, count: int) -> Ints:
    """Where a permutation of `range(count)` puts these numbers. It takes two small tables, whatever the count.

    The numbers are written in lines of 65,536, each line is permuted, and the ranks go down one column after another.
    So any range of ranks has its share of every line. The last, shorter line is spread evenly over the columns.
    """
    lines, rest = divmod(count, _COLUMNS)
    ranks = np.empty_like(numbers)
    if lines:
        line, table = numbers >> _BITS, _table(key, _COLUMNS)
        column = table[(numbers + table[line & (_COLUMNS - 1)]) & (_COLUMNS - 1)]
        ranks = column * lines + ((column * rest + (_COLUMNS - 1)) >> _BITS) + line
    if rest and len(last := np.flatnonzero(numbers >= lines * _COLUMNS)):
        place = _table(key, rest)[numbers[last] - lines * _COLUMNS]
        ranks[last] = (place * _COLUMNS // rest + 1) * lines + place
    return ranks


@lru_cache(maxsize=32)
def _table(key: int, count: int) -> Ints:
    return hashing.permutation(key, count).astype(np.int64)
