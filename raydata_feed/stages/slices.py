"""`take` and `skip`. Before a shuffle, readers cut at marks in the files; elsewhere, the coordinator counts rows."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace

from raydata_feed.columns.origin import Rows
from raydata_feed.stages.stage import Context, RowStage


@dataclass(frozen=True)
class Slice(RowStage):
    slices = True
    count: int
    by_step: bool = False  # it was written after `batch`, so it counts steps

    def arguments(self) -> dict[str, object]:
        return {"steps" if self.by_step else "n": self.count}

    def before_batch(self) -> Slice:
        return replace(self, by_step=True)

    def rows(self, step_rows: int) -> int:
        return self.count * (step_rows if self.by_step else 1)

    @property
    def keeps_count(self) -> bool:
        return False

    def apply(self, rows: Rows, context: Context) -> Rows:
        """For rows that lie wholly on the kept side."""
        return rows

    @abstractmethod
    def cut(self, rows: Rows, before: int) -> Rows:
        """What is kept of rows whose first `before` lie before the cut."""


class Take(Slice):
    kind = "take"

    def cut(self, rows: Rows, before: int) -> Rows:
        return rows.slice(0, before)


class Skip(Slice):
    kind = "skip"
    drops_first = True

    def cut(self, rows: Rows, before: int) -> Rows:
        return rows.slice(before)
