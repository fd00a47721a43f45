"""What flows between the nodes of a graph: chunks, their positions, and the run of an epoch."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from raydata_feed.coordinator.pool.jobs import BACKGROUND, Output
from raydata_feed.errors import DataError
from raydata_feed.plan.positions import Position
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.protocol.reader import Outcome

if TYPE_CHECKING:
    from raydata_feed.coordinator.claims import Claims
    from raydata_feed.coordinator.source_counts import MixLog

ALLOWED_SKIPS = 10  # in an epoch, whatever their share of a small dataset, unless they are all of it


class Chunk(NamedTuple):
    """A run of rows within an output, and the position of its first row."""

    output: Output
    start: int
    rows: int
    size: int  # decoded bytes
    restart: Any
    skip: int

    def position(self, taken: int = 0) -> Position:
        return [self.restart, self.skip + taken]

    def head(self, rows: int) -> Chunk:
        return self if rows >= self.rows else self._replace(rows=rows, size=self.size * rows // self.rows)

    def after(self, rows: int) -> Chunk:
        left = self.rows - rows
        return Chunk(
            self.output, self.start + rows, left, self.size * left // self.rows, self.restart, self.skip + rows
        )


Chunks: TypeAlias = AsyncGenerator[Chunk, None]


@dataclass
class Tally:
    """What became of an epoch's rows on their way to the coordinator."""

    log: Callable[[str], object]
    records: int = 0
    skipped: int = 0
    undecoded: int = 0  # those of the skipped that are not among `records`
    ignored: int = 0
    left_over: int = 0  # of a mixture's sources, when one ran out, as far as that was known at once
    counting: list[asyncio.Task[int | None]] = field(default_factory=list)  # the rest of it; None where it is not found
    slowest: float = 0  # the most seconds that a task has spent in stages
    latest: str = ""
    counts: Counter[str] = field(default_factory=Counter)  # by their keys in `stats()`

    def note(self, outcome: Outcome) -> None:
        self.slowest = max(self.slowest, outcome.staged)
        self.ignored += outcome.ignored
        self.counts.update(outcome.named_counts)
        self.records += outcome.records
        self.skipped += outcome.skipped
        self.undecoded += outcome.undecoded
        for self.latest in outcome.skips:
            self.log("skipped " + self.latest)

    def check(self, share: float, expected: float | None) -> None:
        """Raises if too much has been skipped of an epoch of about `expected` records; None if all have been seen."""
        seen = self.records + self.undecoded
        allowed = max(share * max(seen, expected or 0), ALLOWED_SKIPS if share else 0)
        if self.skipped > allowed or (expected is None and share < 1 and 0 < seen <= self.skipped):
            raise DataError(
                f"{self.skipped:,} of the {seen:,} records read in this epoch were skipped, which passes "
                f"max_skipped_share={share:g}. Check the reader's options, or raise that. The latest: " + self.latest
            )


@dataclass
class EpochRun:
    """One epoch's way through the graph."""

    epoch: Epoch
    tally: Tally
    all_read: asyncio.Event = field(default_factory=asyncio.Event)  # every read has started; the next epoch's may
    background: bool = False  # whether its rows are only counted
    claims: Claims | None = None  # if the pipeline reads a queue
    delivered: int = 0  # the rows of earlier epochs, where a schedule of weights needs them
    mix_log: MixLog | None = None  # if the pipeline is a mixture

    @property
    def priority(self) -> int:
        """Of its tasks, where the lowest goes first."""
        return BACKGROUND if self.background else self.epoch.number
