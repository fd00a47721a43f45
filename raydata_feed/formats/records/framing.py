"""How a format finds records in bytes. One call serves many blocks, so arguments and results are arrays.

A *position* here is an index into the buffer at hand, and an *offset* is a place in a file, after decompression.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.errors import OR_SKIP
from raydata_feed.storage.base import Bytes, Ints

FAR = 1 << 62  # beyond any position
ZERO_RUN = 4096  # a page, the least that a broken copy leaves empty within a file. Padded values have shorter runs
_LEAST_ZERO_TAIL = 16
COPY_AGAIN = "copy it again" + OR_SKIP  # the fix for a damaged file
REST_IS_LOST = "; the rest of this compressed file is lost"


class Spans(NamedTuple):
    """Runs of a file's bytes in one buffer. Frame the records of span i that start before `stop[i]`."""

    begin: Ints  # a boundary, unless `guess`
    stop: Ints
    end: Ints  # where the bytes at hand end
    file_end: Ints  # where the file would end; FAR while a stream goes on
    guess: Ints  # 1 if `begin` is a cut: start at the first likely boundary from there
    offset: Ints  # of `begin`

    @staticmethod
    def one(length: int, offset: int, stop: int = FAR, file_end: int = FAR, guess: bool = False) -> Spans:
        """A buffer's whole `length` as one span."""
        return Spans(*np.array([[0], [stop], [length], [file_end], [guess], [offset]], np.int64))

    def tables(self) -> tuple[Ints, Ints]:
        """The spans, and room for the last five fields of `Frames`, laid out as in native/spans.h."""
        return np.array(self, np.int64).T.copy(), np.empty((len(self.begin), 5), np.int64)


class State(IntEnum):
    """Why framing stopped at `next`."""

    DONE = 0  # it is the first boundary at or past `stop`, or the file's end
    SHORT = 1  # more bytes are needed to go on; never said of a span that reaches the file's end
    BROKEN = 2  # no record can start there, or no guess could be made


class Frames(NamedTuple):
    # One entry a record, span after span. A record's bytes include its framing.
    starts: Ints
    stops: Ints
    damaged: NDArray[np.bool_]  # it fails its checksum, though its extent is known
    # One entry a span.
    counts: Ints
    first: Ints  # where framing started, or -1 if no guess could be made
    next: Ints
    need: Ints  # if SHORT, where the bytes must reach for the next record, or 0 if that is unknown
    state: Ints


class Records(NamedTuple):
    """Framed records: number i is `data[starts[i]:stops[i]]`, from `offsets[i]` of `shards[i]`."""

    data: Bytes
    starts: Ints
    stops: Ints
    damaged: NDArray[np.bool_]
    shards: Ints
    offsets: Ints

    @staticmethod
    def of_span(data: Bytes, frames: Frames, shard: int, offset: int) -> Records:
        """The records of `Spans.one`."""
        shards = np.full(len(frames.starts), shard, np.int64)
        return Records(data, frames.starts, frames.stops, frames.damaged, shards, frames.starts + offset)

    def select(self, which: Ints | NDArray[np.bool_] | slice) -> Records:
        data, starts, stops, damaged, shards, offsets = self
        return Records(data, starts[which], stops[which], damaged[which], shards[which], offsets[which])


class Break(NamedTuple):
    """A place where no record can start."""

    offset: int
    cause: str


class Framing(ABC):
    """A format's rule for where records lie. It holds no state, and can be pickled.

    Records follow each other without gaps from offset 0: a header, a footer or a blank line is framed as a record,
    and left out when decoding. A *boundary* is the start of a record so reached, or the file's end.
    """

    lookbehind = 0  # bytes before a cut that a guess reads; they lie before `begin`, as far as the file has them
    lookahead = 1  # bytes past a boundary that confirm it
    is_text = False  # whether a long run of zero bytes in a record is damage
    exact = False  # whether a boundary can be told from any offset, so that a guess is never wrong
    limit = 1 << 30  # bytes in a record; a span that stays SHORT beyond it counts as BROKEN
    damage = "the record fails its checksum"  # the cause given for `Frames.damaged`

    @abstractmethod
    def frame(self, data: Bytes, spans: Spans) -> Frames:
        """Frames each span as far as its bytes go.

        A guess may be wrong, but where the format can tell that it might be, it says BROKEN, and the span comes again
        from a boundary found by scanning. Say DONE only at a boundary that the next block's guess would accept: a
        break belongs to the block that holds the record before it, since no guess can find one.
        """

    @abstractmethod
    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        """The cause of a break at `offset`, from its first bytes and the number left in the file (huge if unknown)."""

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        """Where records go on after a break at `offset`; by default, nowhere.

        `read(start, stop)` gives the file's bytes. `suspect` is the start of the record before the break, if that was
        damaged. The answer lies past `offset`, or past `suspect` if that record's length proves false.
        """
        return size

    def awaited(self, start: bytes) -> bytes:
        """Bytes of which one must come before the record with this unfinished `start` can end; empty if unknown."""
        return b""

    def is_plain(self, head: bytes) -> bool:
        """Whether a file that starts with `head` is surely of this format, even if it looks compressed."""
        return False

    def misleads(self, records: Records) -> bool:
        """Whether these sampled records hold bytes that a guess would take for a boundary. If so, none is guessed."""
        return False

    def state(self, frames: Frames, length: int) -> State:
        """The state of `Spans.one`, with the limit applied."""
        state = State(frames.state[0])
        return State.BROKEN if state == State.SHORT and length - frames.next[0] > self.limit else state


def with_zeros(records: Records) -> Ints:
    """The lines, which lie in any order, that hold ZERO_RUN zero bytes in a row, or end in many."""
    data, starts, stops = records[:3]
    found = data[stops - 1] == 0
    found[found] = (stops - starts)[found] >= _LEAST_ZERO_TAIL
    for index in np.flatnonzero(found):
        found[index] = not data[stops[index] - _LEAST_ZERO_TAIL : stops[index]].any()
    if len(long := np.flatnonzero(stops - starts >= ZERO_RUN)):
        # Such a run covers a position that is a multiple of its length.
        seen = np.flatnonzero(data[: stops.max() : ZERO_RUN] == 0) * ZERO_RUN
        for index in long[seen.searchsorted(starts[long]) < seen.searchsorted(stops[long])]:
            found[index] |= bytes(ZERO_RUN) in data[starts[index] : stops[index]].tobytes()
    return np.flatnonzero(found)


def binary_column(data: Bytes, starts: Ints, stops: Ints) -> pa.Array:
    """A large_binary array with a copy of each `data[starts[i]:stops[i]]`."""
    ends = np.zeros(len(starts) + 1, np.int64)
    np.cumsum(stops - starts, out=ends[1:])
    values = pa.allocate_buffer(int(ends[-1]))
    _native.join_ranges(data, starts, stops, memoryview(values))
    return pa.Array.from_buffers(pa.large_binary(), len(starts), [None, pa.py_buffer(ends), values])
