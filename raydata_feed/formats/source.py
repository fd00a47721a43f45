"""What the planner and the readers need of a format.

A source is a list of shards. Each has a size in the source's own unit: stored bytes for a file (compressed bytes, if it
is compressed), rows for data in memory. The planner cuts `range(size)` into blocks at arbitrary points, and the format
says which records belong to a block. Its rule must put each record in exactly one block however the shard is cut, and
depend on the shard's content alone: not on storage, timing, or the blocks that are read in the same call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from itertools import chain
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.storage.tuning import DEFAULT

BATCH_BYTES = DEFAULT.batch_bytes  # about the most that `Source.read` yields at a time
COUNTS = ("sequences_dropped", "sequences_truncated", "tokens_dropped", "cache_hits", "cache_misses")

Boundaries: TypeAlias = Mapping[tuple[int, int], int]  # by shard and cut, the offset of the first record after the cut


class Proof(Enum):
    """How a feed makes sure of the first record boundary in each of a source's blocks."""

    NOT_NEEDED = auto()  # a boundary can be told from any offset
    SCAN = auto()  # the data is small, or guesses are known to mislead, so files are scanned before they are read
    CONFIRM = auto()  # a guess is confirmed by the block before it if that has been read, and otherwise by a scan
    TRUST = auto()  # scan=False: a guess is used at once, and a wrong one is an error at the epoch's end


class Edge(IntEnum):
    """What a reported boundary is to its block."""

    PROVED_START = 0
    GUESSED_START = 1
    END = 2


class Block(NamedTuple):
    """The records of a shard that belong to `range(start, stop)`."""

    shard: int
    start: int
    stop: int


def block_table(blocks: Sequence[Block]) -> NDArray[np.int64]:
    """A row of (shard, start, stop) for each block, made several times as fast as by np.array."""
    return np.fromiter(chain.from_iterable(blocks), np.int64, 3 * len(blocks)).reshape(-1, 3)


@dataclass(frozen=True)
class Shards:
    """A source's shards, in file order. Names are relative, so that a checkpoint survives a move of the files."""

    names: Sequence[str]
    sizes: NDArray[np.int64]
    streamed: NDArray[np.bool_]  # True for a shard that cannot be entered in the middle


@dataclass(frozen=True)
class Sample:
    """The first rows of a few fixed shards. The planner sizes blocks and windows by it, so it shapes the order."""

    rows: Rows  # with their origin; may be empty
    size: float  # how much of their shards these rows take up
    grain: int = 0  # the usual size of what must be read whole, such as a Parquet row group; 0 if a record is


@dataclass
class Report:
    """What a reader call has to say besides its rows."""

    skipped: int = 0
    errors: list[DataError] = field(default_factory=list)
    edges: list[NDArray[np.int64]] = field(default_factory=list)  # rows of (shard, cut, boundary, Edge)
    records: int = 0  # that the source gave; the reader counts these two
    undecoded: int = 0  # that the source skipped
    ignored: int = 0  # records that hold no data, such as a CSV file's repeated header
    counts: Counter[str] = field(default_factory=Counter)  # by their keys in `stats()`; see COUNTS

    def clear(self) -> None:
        self.restore(Report())

    def add(self, other: Report) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    def copy(self) -> Report:
        return replace(self, errors=list(self.errors), edges=list(self.edges), counts=self.counts.copy())

    def restore(self, earlier: Report) -> None:
        vars(self).update(vars(earlier))

    @contextmanager
    def watched(self, note: Callable[[Report], object]) -> Iterator[None]:
        """Afterwards gives `note` what was reported within."""
        skipped, errors, edges = self.skipped, len(self.errors), len(self.edges)
        records, undecoded, ignored = self.records, self.undecoded, self.ignored
        named = self.counts.copy()
        yield
        counts = self.records - records, self.undecoded - undecoded, self.ignored - ignored
        note(Report(self.skipped - skipped, self.errors[errors:], self.edges[edges:], *counts, self.counts - named))

    def skip(self, error: DataError, rows: int = 1) -> None:
        """Notes damaged records that were passed over on request."""
        self.skipped += rows
        self.errors.append(error)

    def all_edges(self) -> NDArray[np.int64]:
        """The boundaries found at both ends of each block that was read, except at a shard's own ends."""
        return np.concatenate([np.zeros((0, 4), np.int64), *self.edges])


class Stream(ABC):
    """An open stream. It moves forward only, and what it gives for a block does not depend on earlier cuts."""

    @abstractmethod
    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        """The rows from the current offset up to `stop`, as `Source.read` gives them."""

    @abstractmethod
    def skip(self, stop: int) -> None:
        """Moves on to `stop`, decoding as little as it can."""

    @abstractmethod
    def close(self) -> None: ...


class Source(ABC):
    """A dataset's records. It is pickled to readers, and in local mode several threads call it at once."""

    kind: ClassVar[str]  # the public function's name, such as "read_tfrecord"
    schema: pa.Schema  # without the origin
    shards: Shards
    placed = False  # whether, outside streams, each row's offset lies within the block that it belongs to
    user_code = False  # whether reading it calls a user's Python
    code = 0  # a digest of the user's function that makes its rows, if one does; an edit can then move them
    proof = Proof.NOT_NEEDED
    # How its rows, or their sizes, differ from those that a checkpoint of version 1 points into, if they do.
    changed_since_version_1 = ""
    members: tuple[Source, ...] = ()  # the sources that `zip` or `concat` made it of

    def arguments(self) -> dict[str, object]:
        """The arguments, beyond files and schema, that shape the order, as JSON. A checkpoint is bound to them."""
        return {}

    def bound_columns(self) -> list[str]:
        """The names of the columns that a checkpoint is bound to."""
        return list(self.schema.names)

    def narrowed(self, names: Sequence[str]) -> Source:
        """A source of the same rows that spares itself the columns beyond `names`, as far as the format can."""
        return self

    def stored(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """If each shard is a file: their sizes in bytes, and when they were written."""
        return None

    def skipping_as_version_1(self) -> Source:
        """The source for a run whose rules lack `reads_more`. If it skips records, it skips all that it did then."""
        return self

    def known_count(self) -> int | None:
        """The number of rows, where it can be had without reading them."""
        return None

    def row_counts(self) -> NDArray[np.int64] | None:
        """Each shard's records, bad ones included, if the format tells them; -1 for a file that is too damaged to.

        Whether there is an answer must not depend on `on_error` or on where the files lie: `split` goes by it.
        """
        return None

    def row_numbers(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Numbers that ascend through a shard, for the rows with these offsets; with `row_counts`, from 0."""
        return offsets

    def rows_before(self, shard: int, start: int) -> int:
        """With `row_counts`: the rows that come before those of a stream from `start`."""
        return start

    def blocks_of(self, runs: NDArray[np.int64]) -> NDArray[np.int64]:
        """With `row_counts`, if it is `placed`: the (shard, start, stop) of each (shard, first row, stop row)."""
        return runs

    @abstractmethod
    def sample(self) -> Sample:
        """A damaged record ends or is left out of the sample; it is reported when its block is read."""

    @abstractmethod
    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        """The rows of `blocks`, which ascend and lie in shards that are not streamed, in order and with their origin.

        There may be a thousand blocks of ten records each. Yields as few batches as it can, but none that is much
        larger than BATCH_BYTES unless one record is.
        """

    def read_proved(self, blocks: Sequence[Block], report: Report, proved: Boundaries) -> Iterator[Rows]:
        """As `read`, but it guesses no boundary that is in `proved`. A block's start is reported before its rows."""
        return self.read(blocks, report)

    def guess_boundaries(self, shards: NDArray[np.int64], cuts: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row of (shard, cut, boundary) for each of these ascending cuts, as a block's start would be reported."""
        raise NotImplementedError(f"{self.kind} guesses no boundaries")

    def scan_boundaries(self, shard: int, cuts: NDArray[np.int64], first: int) -> NDArray[np.int64]:
        """The boundary of each of these ascending cuts, given that `first` is that of the first."""
        raise NotImplementedError(f"{self.kind} guesses no boundaries")

    def stream(self, segment: Block) -> Stream:
        """Opens a streamed shard, or, where the sample has a grain, the grains that start within part of a shard."""
        raise NotImplementedError(f"{self.kind} has no streams")

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        """The error for the row with this origin."""
        return DataError(f"row {offset} of {self.kind}: " + cause)

    def place(self, shard: int, offset: int) -> tuple[str | None, int]:
        """The file, if there is one, and the offset that `origins` gives for the row with this origin."""
        return None, offset


class Unread(Source, ABC):
    """A source that has no blocks, because its rows come from elsewhere."""

    schema = pa.schema([])
    shards = Shards([], np.zeros(0, np.int64), np.zeros(0, np.bool_))

    def sample(self) -> Sample:
        raise NotImplementedError(f"{self.kind} has no blocks")

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        raise NotImplementedError(f"{self.kind} has no blocks")
