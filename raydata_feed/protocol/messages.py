"""What loaders and the coordinator say to each other."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.errors import FeedError
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.identity import Identity
from raydata_feed.plan.positions import Position
from raydata_feed.plan.program import Batching
from raydata_feed.plan.sizes import PlanSizes
from raydata_feed.plan.steps import RankRows, Steps


class Point(NamedTuple):
    """How far a rank is. All ranks pass the same points in the same order, which is the order of these tuples."""

    generation: int  # the number of `load_state_dict` calls
    epoch: int
    step: int  # steps taken since the epoch began or was resumed; -1 before it has begun


@dataclass(frozen=True)
class FeedSpec:
    """What every loader of a feed must know. It never changes."""

    steps: Steps
    epochs: int | None
    batching: Batching  # without the functions after `batch`, which stay in the trainers' processes
    identity: Identity
    start: Checkpoint
    epoch_rows: int | None  # where known without reading
    private: bool  # whether a chunk's rows are in memory that only the rank which takes them will touch
    steady: bool  # whether all epochs have the same number of rows
    has_functions: bool = False  # after `batch`


class ChunkRef(NamedTuple):
    """A chunk in a lease."""

    first: int  # the epoch's row, counted from where it began or was resumed, that it starts with
    rows: int
    restart: Any
    skip: int
    ref: Any  # None if the rank has no row in it, and needs only the position
    start: int  # of its rows within `ref`
    serial: int
    node: str  # that has `ref`


class Span(NamedTuple):
    """Rows of one rank, within a part's reference."""

    part: ChunkRef
    start: int
    rows: int


class Lease(NamedTuple):
    """The next steps of one rank."""

    rank_rows: RankRows | None  # None if the epoch has no steps left
    last: bool  # whether it ends the epoch
    parts: list[ChunkRef]
    at_once: int = 1  # the steps to make into batches at a time
    plan_sizes: PlanSizes | None = None  # these two are sent with an epoch's first lease
    schema: pa.Schema | None = None
    dealt: bool = False  # whether trainers are on several nodes
    total: int = 0  # if it ends the epoch, the rows since that began or was resumed

    def spans(self, least: int) -> list[Span]:
        """The rank's rows, in order. If it has none, `least` rows of the step, which show the columns."""
        rank_rows, parts = self.rank_rows, [part for part in self.parts if part.ref is not None]
        if rank_rows is None:
            return []
        runs = [(rank_rows.start, rank_rows.start + rank_rows.size * rank_rows.count)]
        if rank_rows.size != rank_rows.stride:
            starts = range(rank_rows.start, rank_rows.start + rank_rows.count * rank_rows.stride, rank_rows.stride)
            runs = [(start, start + (rank_rows.size or least)) for start in starts]
        firsts, spans = [part.first for part in parts], []
        for start, stop in runs:
            for part in parts[bisect_right(firsts, start) - 1 : bisect_right(firsts, max(start, stop - 1))]:
                low, high = max(start, part.first), min(stop, part.first + part.rows)
                spans.append(Span(part, part.start + low - part.first, high - low))
        return spans

    def steps(self, index: int, count: int) -> Lease:
        """Some of its steps, as a lease."""
        assert self.rank_rows is not None
        shift = index * self.rank_rows.stride
        rank_rows = self.rank_rows._replace(
            start=self.rank_rows.start + shift, count=count, end=self.rank_rows.end + shift
        )
        return self._replace(rank_rows=rank_rows, last=self.last and index + count == self.rank_rows.count)

    def position(self, index: int) -> Position:
        """The position after one of its steps."""
        assert self.rank_rows is not None
        end = self.rank_rows.end + index * self.rank_rows.stride
        part = next(part for part in self.parts if part.first < end <= part.first + part.rows)
        return [part.restart, part.skip + end - part.first]


class Progress(NamedTuple):
    """A rank's state. `number` rises with each one, since messages may overtake each other."""

    number: int
    point: Point
    halted: bool  # it will go no further until the stop is settled
    done: bool  # it has reached the epoch limit or the stop
    rows: int
    waited: float  # seconds spent waiting for data or in functions after `batch`, since its first batch
    elapsed: float  # seconds since its first batch
    seconds: dict[str, float]  # by stage, of those that run in the loader
    left: list[tuple[int, ...]]  # (generation, epoch, its rows, all ranks' rows) for the epochs left since last time
    skipped_steps: int = 0
    skipped_rows: int = 0  # its own, in those steps; they are not among `rows`


class StopState(NamedTuple):
    """The state of the stop. It only moves forward, and `number` rises when it does."""

    number: int = 0
    stopping: bool = False
    stop: Point | None = None  # the last point that ranks pass, once it is settled
    error: FeedError | None = None  # raised at the stop, in place of a clean end
    urgent: bool = False  # raise it at once
    closed: bool = False  # the only error is that the feed was closed


class Reply(NamedTuple):
    """The answer to a rank's progress."""

    state: StopState
    lines: list[str]  # for rank 0 to log, since its process has the user's logging set up
