"""How an epoch's rows are cut into steps, and steps into batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from raydata_feed.stages.order import Remainder


class RankRows(NamedTuple):
    """One rank's rows in `count` steps: `size` rows from `start`, and as many every `stride` rows after that."""

    start: int
    size: int
    stride: int
    count: int  # type: ignore[assignment]
    end: int  # where the first step ends, for all ranks


@dataclass(frozen=True)
class Steps:
    batch: int
    trainers: int  # the batches in a step
    remainder: Remainder
    eager: bool = False  # the next row may come only after a step is taken, so look ahead no more than is needed
    replicas: int = 1  # the ranks that take each of those batches

    @property
    def ranks(self) -> int:
        return self.trainers * self.replicas

    @property
    def stride(self) -> int:
        return self.batch * self.trainers

    def rows_needed(self, step: int) -> int:
        """Once this many rows are known, `step` is a whole step however many more follow.

        Unless `eager`, it is also known not to be the last.
        """
        if self.eager and (self.trainers == 1 or self.remainder != "keep"):
            return (step + 1) * self.stride
        return (step + 1) * self.stride + {"keep": self.trainers, "drop": self.stride, "pad": 1}[self.remainder]

    def settled(self, rows: int) -> int:
        """How many steps are settled by the first `rows` rows of an epoch that may go on."""
        return max(0, (rows - self.rows_needed(-1)) // self.stride)

    def shape(self, total: int) -> tuple[int, list[int]]:
        """The number of whole steps in an epoch of `total` rows, and the rows in each of the steps after them."""
        whole, rest = divmod(total, self.stride)
        if not rest or self.remainder == "drop":
            return whole, []
        if self.remainder == "keep" and rest < self.trainers and whole and self.batch > 1:
            return whole - 1, [self.stride + rest - self.trainers, self.trainers]
        return whole, [rest]

    def count(self, total: int) -> int:
        whole, tail = self.shape(total)
        return whole + len(tail)

    def whole(self, rank: int, step: int, count: int) -> RankRows:
        first = step * self.stride
        return RankRows(first + rank * self.batch, self.batch, self.stride, count, first + self.stride)

    def tail(self, rank: int, step: int, total: int) -> RankRows:
        """A step after the whole ones. A rank with no rows gets the step's first row as its `start`."""
        whole, tail = self.shape(total)
        first, rows = whole * self.stride + sum(tail[: step - whole]), tail[step - whole]
        if self.remainder == "pad":
            start = rank * self.batch
            size = max(0, min(self.batch, rows - start))
        else:
            even, extra = divmod(rows, self.trainers)
            start, size = rank * even + min(rank, extra), even + (rank < extra)
        return RankRows(first + start if size else first, size, rows, 1, first + rows)
