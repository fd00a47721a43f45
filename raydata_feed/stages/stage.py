"""What every stage has in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.columns.origin import MADE, Rows, origin, random_origin
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Report


class Stage:
    """One immutable step of a pipeline."""

    kind: ClassVar[str]  # the Dataset method's name

    on_error: str | None = None  # "raise" or "skip", for a stage that can skip rows and otherwise gives one for each

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def arguments(self) -> dict[str, object]:
        """The arguments that shape the order, as JSON. A checkpoint is bound to them."""
        return {}


class TooLarge(Exception):
    """A call's rows became too large to hold at once. The reader then runs the stages again, in smaller calls."""

    def __init__(self, share: float):
        self.share = share  # about how much of the call would have fitted


@dataclass
class Meter:
    """How far one call of a stage has come. A stage that may enlarge rows tells it of them, and it raises TooLarge."""

    rows: int = 1  # in the call
    limit: float = math.inf  # on the bytes that the call makes
    done: int = 0
    size: int = 0

    def add(self, size: int) -> None:
        """Takes note that the next row is done, and became `size` bytes."""
        self.done += 1
        self.size += size
        if self.size > self.limit:
            raise TooLarge(self.done / self.rows)

    def expect(self, size: int) -> None:
        """Takes note that the whole call is about to make `size` bytes."""
        if size > self.limit:
            raise TooLarge(self.limit / size)


@dataclass(frozen=True)
class Context:
    """What a reader tells a stage for one call."""

    key: int  # a hash of the seed, the stage and the epoch
    schema: pa.Schema | None  # what the stage gave for the sample, and so must give again; None if that is unknown
    report: Report
    place: Callable[[int, int, str], DataError]
    state: dict[str, object]  # the stage's own, kept for the life of the reader
    check_open: Callable[[], None] = lambda: None  # raises once the feed has closed; a slow stage calls it between rows
    step_rows: int = 1  # the batch size times the trainers
    meter: Meter = field(default_factory=Meter)
    follows_moves: bool = True  # whether rows that map_batches has permuted count as made

    def row_keys(self, rows: Rows) -> NDArray[np.uint64]:
        """One random key a row. It does not depend on where the row stands in the order."""
        return hashing.scramble(self.key, *random_origin(rows))

    def error(self, rows: Rows, index: int, cause: str) -> DataError:
        """The error for one of the rows that the stage was given, placed in its file."""
        shard, offset = (int(column[index]) for column in origin(rows))
        if shard <= MADE:
            return DataError(f"in a row that an earlier stage made: {cause}")
        return self.place(shard, offset, cause)


class RowStage(Stage, ABC):
    """A stage that turns rows into rows on a reader."""

    most_rows: ClassVar[int] = 65_536  # in one call; it shapes the order

    @property
    def label(self) -> str:
        """Its name in statistics and errors."""
        return self.kind

    @property
    def keeps_count(self) -> bool:
        """Whether each row gives exactly one."""
        return not self.skips

    @property
    def row_by_row(self) -> bool:
        """Whether the result is the same wherever the calls are cut."""
        return True

    @property
    def random(self) -> bool:
        """Whether it uses `Context.row_keys`."""
        return False

    @property
    def own_seed(self) -> int | None:
        """The seed of a random stage; None for the shuffle's."""
        return None

    @abstractmethod
    def apply(self, rows: Rows, context: Context) -> Rows:
        """Takes one row or more, with their origin, and returns rows with their origin."""
