"""What the coordinator knows of a window and its lanes while they are being read."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from raydata_feed.coordinator.chunks import Chunk
from raydata_feed.coordinator.pool.jobs import Output, Priority, ReaderSlot
from raydata_feed.errors import FeedError
from raydata_feed.protocol.reader import Outcome
from raydata_feed.reader.tasks.read import Piece, Read, Share
from raydata_feed.reader.tasks.scan import Boundary

Gathering: TypeAlias = Callable[[], Awaitable[list[Chunk]]]


class PieceRows(NamedTuple):
    """Rows within an output, or within what a reader holds."""

    place: Output | Read
    first: int
    rows: int
    size: int


@dataclass
class OpenLane:
    """A lane that is being read."""

    share: Share  # its next piece
    after: asyncio.Future[ReaderSlot] | None  # the reader that has its stream open, once the call before has ended
    ended: asyncio.Future[ReaderSlot]
    reader: ReaderSlot | None = None
    ready: tuple[PieceRows, Piece] | None = None  # that piece, once it is read


@dataclass
class OpenWindow:
    """A window that is being read."""

    number: int
    all_lanes: list[OpenLane]
    priority: Priority
    attempt: int = 0
    seconds: float = 0  # that readers have spent on it
    cpu_seconds: float = 0
    tasks: int = 1  # that share its lanes
    reading: int = 0  # its tasks under way
    piece_bytes: int = 0  # of the latest piece
    part: int = -1
    holder: ReaderSlot | None = None  # the reader that both reads and gathers its first part, if one does
    digest: int = 0  # of the rows in each part so far
    edges: dict[int, int] = field(default_factory=dict)
    # The latest part's:
    chunks: deque[Chunk] = field(default_factory=deque)  # as yet without their restart point
    gathers: deque[Gathering] = field(default_factory=deque)  # make its other chunks
    outcomes: list[Outcome] = field(default_factory=list)
    loose: list[Boundary] = field(default_factory=list)
    error: FeedError | None = None

    def __post_init__(self) -> None:
        self.lanes = deque(self.all_lanes)  # those with pieces left, in the order in which they give them

    def afresh(self) -> OpenWindow:
        lanes = [OpenLane(lane.share._replace(piece=0), None, lane.ended) for lane in self.all_lanes]
        return OpenWindow(self.number, lanes, self.priority, self.attempt + 1)


def merge_edges(hashes: dict[int, int], more: dict[int, int]) -> None:
    for shard, value in more.items():
        if value := hashes.pop(shard, 0) ^ value:
            hashes[shard] = value
