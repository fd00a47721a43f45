"""Which source each row of a mixture comes from. It follows from the weights and the counts so far.

An epoch is a series of stretches. In each, the shares are steady or move in a straight line, and every source stays
within one row of its share, counted from the stretch's start. A new one begins at each point of a schedule, and where a
resume changes the mixture.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.ordering import WEIGHT_SUM

Picks: TypeAlias = NDArray[np.int32]


class Point(NamedTuple):
    """The weights once so many rows have been delivered. Steady weights are a schedule of one point."""

    rows: int
    weights: tuple[int, ...]


Schedule: TypeAlias = tuple[Point, ...]


class Label(NamedTuple):
    """Where an input's shards lie among those of its mixture. It gives the input's rows their origins."""

    number: int
    first: int
    shards: int
    total: int


def scaled(weights: Sequence[Fraction | int]) -> tuple[int, ...]:
    """Integers in the same ratio that add up to WEIGHT_SUM."""
    total = sum(weights)
    edges = [0, *(part * WEIGHT_SUM // total for part in accumulate(weights))]
    return tuple(int(stop - start) for start, stop in pairwise(edges))


def reduced(weights: Sequence[Fraction]) -> tuple[int, ...]:
    """The smallest integers that scale to the same, since a checkpoint holds them."""
    shares = [weight / sum(weights) for weight in weights]
    total = math.lcm(*(share.denominator for share in shares))
    return tuple(int(share * total) for share in shares) if total < WEIGHT_SUM else scaled(weights)


def schedule(weights: Sequence[int], counts: Sequence[int], rows: int) -> Picks:
    """The source of each of the next rows, for scaled weights that are all positive."""
    picks = np.empty(rows, np.int32)
    _native.schedule(np.array(weights, np.int64), np.array(counts, np.int64), picks)
    return picks


class Stretch(NamedTuple):
    """A run of a mixture's rows, and how far it has come. One with no inputs ends the epoch."""

    weights: list[int]
    counts: list[int]  # the rows that each has given in it
    inputs: list[int]  # whose weights these are; an input that has no share from here on is not among them
    left: int | None = None  # the rows to come before a change to the mixture cuts it short
    length: int = 0  # the rows between the two points of a schedule that it lies between; 0 after the last
    start: int = 0  # those of them that came before it
    final: list[int] | None = None  # the weights at the later point, if they differ
    labels: list[list[int]] | None = None  # a `Label` for each input, if a change has given their rows other origins

    @staticmethod
    def at(points: Schedule, rows: int) -> Stretch:
        """The one that begins when `rows` rows have been delivered."""
        ahead = points[bisect_right(points, rows, key=lambda point: point.rows) - 1 :]
        inputs = [input for input in range(len(ahead[0].weights)) if any(point.weights[input] for point in ahead)]
        first, *later = ([point.weights[input] for input in inputs] for point in ahead)
        made = Stretch(first, [0] * len(inputs), inputs)
        if not later:
            return made
        final = None if later[0] == first else later[0]
        return made._replace(length=ahead[1].rows - ahead[0].rows, start=rows - ahead[0].rows, final=final)

    @property
    def room(self) -> int | None:
        """The rows up to the schedule's next point."""
        return self.length - self.start - sum(self.counts) if self.length else None

    def picks(self, rows: int) -> Picks:
        """The input of each of the next rows."""
        inputs = np.array(self.inputs, np.int32)
        if self.final is not None:
            first, final = (np.array(scaled(each)) / WEIGHT_SUM for each in (self.weights, self.final))
            slopes = (final - first) / self.length
            return inputs[_moving(first + slopes * self.start, slopes, self.counts, rows)]
        weights = np.array(scaled(self.weights))
        giving = weights > 0
        return inputs[giving][schedule(weights[giving].tolist(), np.array(self.counts)[giving].tolist(), rows)]

    def after(self, picks: Picks) -> Stretch:
        given = np.bincount(picks, minlength=max(self.inputs) + 1)[self.inputs]
        left = None if self.left is None else self.left - len(picks)
        return self._replace(counts=(given + self.counts).tolist(), left=left)


def _moving(shares: NDArray[np.float64], slopes: NDArray[np.float64], counts: Sequence[int], rows: int) -> Picks:
    """Tijdeman's rule, as in `schedule`, for shares that change by `slopes` with each row.

    A source's next row is free once the source is a margin behind its share, and the free row that is due first is
    picked. Only exactly rounded operations are used, so every machine picks the same.
    """
    done, margin = sum(counts), 1 / (2 * len(counts))
    end = done + rows
    many = np.maximum((end * (shares + slopes * end / 2)).astype(np.int64) + 2 - counts, 0)
    source = np.arange(len(counts)).repeat(many)
    before = np.arange(len(source)) - (np.cumsum(many) - many - counts)[source]  # the source's rows before this one

    def when(owed: NDArray[np.float64]) -> NDArray[np.float64]:
        """The row of the stretch at which each source's share adds up to this; infinite if it never does."""
        share = shares[source]
        with np.errstate(invalid="ignore", divide="ignore"):
            row = 2 * owed / (share + np.sqrt(share * share + 2 * slopes[source] * owed))
        return np.where(row >= 0, row, np.inf)

    by_due = np.argsort(when(before + (1 - margin)), kind="stable")
    free_at = when(before + margin)[by_due]
    by_freeing = np.argsort(free_at, kind="stable")
    stops = np.searchsorted(free_at[by_freeing], np.arange(done + 1, end + 1), "right").tolist()
    coming, freed, picked = by_freeing.tolist(), 0, []
    free: list[int] = []
    for stop in stops:
        while freed < stop:
            heapq.heappush(free, coming[freed])
            freed += 1
        picked.append(heapq.heappop(free))
    return source[by_due[picked]].astype(np.int32)


class Course(NamedTuple):
    """What a mixture's restart point says of the rows to come. A resume with other weights finds the old ones here."""

    clock: int  # the rows that a schedule counts, less those that the inputs have given in this epoch
    stretches: list[Stretch]  # the one under way, and any that a change has put after it
    unsettled: bool = False  # whether the mixture has changed, and the row at which that takes hold is yet to be found

    def saved(self, counts: list[int]) -> list[Any]:
        """As JSON, without what is as usual. `counts` are the inputs' rows in this epoch."""
        usual = [None, counts, list(range(len(counts))), *Stretch._field_defaults.values()]
        stretches = []
        for stretch in self.stretches:
            fields = [None if value == default else value for value, default in zip(stretch, usual, strict=True)]
            while fields[-1] is None:
                fields.pop()
            stretches.append(fields)
        return [self.clock, int(self.unsettled), *stretches]

    @staticmethod
    def loaded(saved: list[Any], counts: list[int]) -> Course:
        usual = Stretch([], counts, list(range(len(counts))))
        clock, unsettled, *stretches = saved
        given = (zip(Stretch._fields, fields, strict=False) for fields in stretches)
        made = [usual._replace(**{name: value for name, value in pairs if value is not None}) for pairs in given]
        return Course(clock, made, bool(unsettled))

    def going_on(self, points: Schedule, given: int) -> Course:
        """Without the stretches that are over, and with the next of `points`. The inputs have given `given` rows."""
        stretches = [each for each in self.stretches if each.left != 0 and each.room != 0]
        if not self.unsettled and all(each.left is not None for each in stretches):
            stretches.append(Stretch.at(points, self.clock + given + sum(each.left or 0 for each in stretches)))
        return self._replace(stretches=stretches)

    def cut(self, rows: int, ends_epoch: bool = False) -> Course:
        """With a change that takes hold after `rows` more rows."""
        stretches = []
        for each in self.stretches:
            if rows:
                left = min(limit for limit in (rows, each.left, each.room) if limit is not None)
                stretches.append(each._replace(left=left))
                rows -= left
        return Course(self.clock, stretches + [Stretch([], [], [])] * ends_epoch)
