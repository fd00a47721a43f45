"""What every stage has in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.columns.added_shards import AddedShards
from raydata_feed.columns.origin import MADE, Rows, origin, random_origin
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Report
from raydata_feed.ordering import RULES, Rules


class Stage:
    """One immutable step of a pipeline. The planner orders stages by these traits."""

    kind: ClassVar[str]  # the Dataset method's name
    on_error: str | None = None  # "raise" or "skip", for a stage that can skip rows and otherwise gives one for each
    row_by_row = True  # whether the result is the same wherever the calls are cut
    slow = False  # whether it works a row at a time, so that its calls must be short
    user_code = False  # whether it calls a user's Python
    fetches = False  # whether it replaces indices with the rows that they stand for
    takes_batches = False  # whether, after `batch`, it works on whole batches in the trainer
    owns_padding = False  # whether it decides how its columns are padded, so that it may follow any `padded_batch`
    takes_groups = False  # whether each call must get a fixed number of rows
    reorders = False  # whether rows come out in another order in each epoch
    sorts_steps = False  # whether its order depends on the rows in a step
    typed_by_schema = False  # whether a call with no rows shows the columns that it gives
    # Each of these marks a stage that the feed itself carries out.
    shuffles = caches = batches = slices = False
    drops_first = False  # of a stage that slices: whether it is `skip`
    expands = False  # whether it is there to make any number of rows of each
    splits = False  # whether it keeps one part of a `split`
    known_rows: int | None = None  # that it gives in an epoch, if it changes their number and knows the result

    @property
    def inner(self) -> Sequence[Stage]:
        """The stages that it runs for the members of `concat` or `zip`."""
        return ()

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    @property
    def keeps_count(self) -> bool:
        """Whether each row gives exactly one."""
        return not self.skips

    @property
    def keeps_columns(self) -> bool:
        """Whether its rows have the columns of those that it is given."""
        return self.shuffles or self.caches or self.slices or self.splits or self.sorts_steps

    @property
    def one_for_one(self) -> bool:
        """Whether each row comes out in its own place, whatever the other rows are."""
        return self.keeps_count and self.row_by_row

    @property
    def random(self) -> bool:
        """Whether it uses `Context.row_keys`."""
        return False

    @property
    def own_seed(self) -> int | None:
        """The seed of a random stage; None for the shuffle's."""
        return None

    @property
    def pads_with_values(self) -> bool:
        """Of a stage that batches: whether it was given values to pad with."""
        return False

    def columns_after(self, schema: pa.Schema) -> pa.Schema | None:
        """The columns that it makes of these, if it can tell without a call. May raise ValueError."""
        return None

    def passes_on(self, column: str) -> bool:
        """Whether a column comes out under its name, with no look at its values and no heed to their size."""
        return self.caches or self.slices or self.splits

    def bytes_to_come(self, rows: Rows) -> int:
        """What the loader will add to its rows, if that must count when calls are sized."""
        return 0

    def before_batch(self) -> Stage:
        """The stage that does ahead of `batch` what this one was written to do after it."""
        return self

    def arguments(self) -> dict[str, object]:
        """The arguments that shape the order, as JSON. A checkpoint is bound to them."""
        return {}

    def shown_arguments(self) -> dict[str, object]:
        """Those that a dataset's `repr` gives."""
        return self.arguments()


class TooLarge(Exception):
    """A call's rows became too large to hold at once. The reader then runs the stages again, in smaller calls."""

    def __init__(self, share: float):
        self.share = share  # of the call's rows, to put into each of those


@dataclass
class Meter:
    """How far one call of a stage has come. A stage that may enlarge rows tells it of them, and it raises TooLarge."""

    rows: int = 1  # in the call
    limit: float = math.inf  # on the bytes that the call makes
    margin: int = 1  # how far below that smaller calls should aim
    done: int = 0
    size: int = 0

    def add(self, size: int) -> None:
        """Takes note that the next row is done, and became `size` bytes."""
        self.done += 1
        self.size += size
        if self.size > self.limit:
            raise TooLarge(self.done / self.rows / self.margin)

    def expect(self, size: int) -> None:
        """Takes note that the whole call is about to make `size` bytes."""
        if size > self.limit:
            raise TooLarge(self.limit / size / self.margin)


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
    rules: Rules = RULES
    added: AddedShards = field(default_factory=AddedShards)  # which the rows' origins leave out
    fingerprinted: bool = False  # whether a named cache with no version keeps the result for later runs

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

    mask_holders: tuple[str, ...] = ()  # ahead of `causal_lm`: if it is given a `loss_mask`, it must give one of these

    @property
    def label(self) -> str:
        """Its name in statistics and errors."""
        return self.kind

    @abstractmethod
    def apply(self, rows: Rows, context: Context) -> Rows:
        """Takes one row or more, with their origin, and returns rows with their origin."""
