"""What flows between the nodes of a graph: chunks, their positions, and the run of an epoch."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from raydata_feed.control.pool import Done, Output
from raydata_feed.control.shuffler import Epoch

logger = logging.getLogger("raydata_feed")

# A position is JSON: `[restart, skip]` says "start this node at its restart point, and pass over `skip` rows". What a
# restart point holds is each node's own affair; it may hold positions of the node's inputs. None is an epoch's start.
Position: TypeAlias = Any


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

    skipped: int = 0

    def note(self, done: Done) -> Done:
        self.skipped += done.outcome.skipped
        for skip in done.outcome.skips:
            logger.warning("skipped %s", skip)
        return done


@dataclass
class Run:
    """One epoch's way through the graph."""

    epoch: Epoch
    tally: Tally
    all_read: asyncio.Event = field(default_factory=asyncio.Event)  # every read has started; the next epoch's may
