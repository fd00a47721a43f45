"""Framing a file in order, from a known boundary: the way that needs no guess, and that defines what is right."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydata_feed.errors import message_of
from raydata_feed.formats.records.framing import FAR, Break, Framing, Records, Spans, State
from raydata_feed.storage.base import Bytes, Ints, Storage
from raydata_feed.storage.compression import InflateError, Inflater
from raydata_feed.storage.remote.requests import current_caller

_BREAK_HEAD = 512
_LONG_RECORD = 256 << 10


class Scan:
    """The records of a plain file from the boundary `offset` to the first at or past `stop`, and the breaks among them.

    When the iteration ends, `offset` is that boundary.
    """

    def __init__(self, storage: Storage, framing: Framing, shard: int, offset: int, stop: int):
        self._storage, self._size = storage, int(storage.sizes[shard])
        self._framing, self._shard, self._stop = framing, shard, stop
        self.offset = offset

    def __iter__(self) -> Iterator[Records | Break]:
        framing, step, need, suspect = self._framing, self._storage.tuning.scan_step, 0, None
        while self.offset < self._size:
            start = self.offset
            data = self._read(start, max(min(start + step, self._stop), start, need) + framing.lookahead)
            frames = framing.frame(data, Spans.one(len(data), start, self._stop - start, self._size - start))
            state, position = framing.state(frames, len(data)), int(frames.next[0])
            self.offset, need = start + position, 0
            if len(frames.starts):
                suspect = start + int(frames.starts[-1]) if frames.damaged[-1] else None
                yield Records.of_span(data, frames, self._shard, start)
            if state == State.DONE:
                return
            if state == State.SHORT:
                need = start + (int(frames.need[0]) or position + min(2 * (len(data) - position) + 256, framing.limit))
                continue
            at = self.offset
            cause = framing.explain(data[position : position + _BREAK_HEAD].tobytes(), at, self._size - at)
            if suspect is None:  # told before the search, which a caller that raises need not wait for
                yield Break(at, cause)
            self.offset = framing.resume(self._read, at, self._size, suspect)
            if suspect is not None and self.offset > at:  # else the break was only the suspect's false length
                yield Break(at, cause)
            suspect = None

    def _read(self, start: int, stop: int) -> Bytes:
        current_caller().check_open()  # the search for a boundary may cross all of a large file
        return self._storage.read(self._shard, start, stop)


def boundaries_after(storage: Storage, framing: Framing, shard: int, first: int, cuts: Ints) -> Ints:
    """The first boundary at or past each of the ascending cuts, by one scan from the boundary `first`."""
    found, done = np.empty_like(cuts), 0
    scan = Scan(storage, framing, shard, first, int(cuts[-1]))
    for records in scan:
        if isinstance(records, Records):
            offsets = records.offsets
            passed = int(cuts.searchsorted(offsets[-1], "right"))
            found[done:passed], done = offsets[offsets.searchsorted(cuts[done:passed])], passed
    found[done:] = scan.offset
    return found


class StreamScan:
    """The records of a compressed file. A break is its last item, since nothing after damage there can be trusted."""

    def __init__(self, storage: Storage, framing: Framing, shard: int, inflater: Inflater):
        self._inflater, self._framing, self._shard = inflater, framing, shard
        self._size, self._step = int(storage.sizes[shard]), storage.tuning.stream_step
        self._parts: list[bytes] = []  # inflated and not yet framed
        self._offset = 0  # of the parts
        self._need = 0  # how much they must hold for another record, or 0 if that is unknown
        self._awaited = b""  # so that a long record is not joined and framed again at every stop
        self.inflated = 0
        self.ended = False

    def advance(self, stop: int) -> Iterator[Records | Break]:
        """The records that are completed by the compressed bytes up to `stop`."""
        if self.ended:
            return
        try:
            for part in self._inflater.inflate(stop):
                self._parts.append(part)
                self.inflated += len(part)
                if any(byte in part for byte in self._awaited):
                    self._awaited = b""
                # Doubling keeps a long record of unknown length from being joined again and again.
                enough = self._need or min(2 * len(self._parts[0]), self._framing.limit + 1)
                if self.inflated - self._offset >= max(self._step, enough):
                    yield from self._frame(final=False)
                    if self.ended:
                        return
        except InflateError as error:
            yield from self._frame(final=False)
            if not self.ended:
                self.close()
                yield Break(self._offset, message_of(error))
            return
        if stop >= self._size:
            yield from self._frame(final=True)
            self.close()
        elif self.inflated - self._offset >= (self._framing.limit if self._awaited else self._need):
            yield from self._frame(final=False)

    def close(self) -> None:
        self.ended, self._parts = True, []
        self._inflater.close()

    def _frame(self, final: bool) -> Iterator[Records | Break]:
        self._parts = [b"".join(self._parts)]
        data, start = np.frombuffer(self._parts[0], np.uint8), self._offset
        file_end = len(data) if final else FAR
        frames = self._framing.frame(data, Spans.one(len(data), start, file_end=file_end))
        position = int(frames.next[0])
        self._parts, self._offset = [self._parts[0][position:]], start + position
        broken = self._framing.state(frames, len(data)) == State.BROKEN
        unfinished = not broken and len(data) - position > _LONG_RECORD
        self._awaited = self._framing.awaited(self._parts[0]) if unfinished else b""
        self._need = max(int(frames.need[0]) - position, 0)
        if len(frames.starts):
            yield Records.of_span(data, frames, self._shard, start)
        if broken:
            cause = self._framing.explain(self._parts[0][:_BREAK_HEAD], self._offset, file_end - position)
            self.close()
            yield Break(self._offset, cause)


class BoundaryIndex:
    """Boundaries that scans have found, so that a process scans a file once and not once a block.

    It marks the first boundary in each cell of a grid, and widens the cells to stay within `index_marks` and two marks
    a file. A pickled copy starts empty.
    """

    def __init__(self, storage: Storage, framing: Framing):
        self._storage, self._framing = storage, framing
        self._marks: dict[int, Ints] = {}  # a shard's last mark is as far as it has been scanned
        self._count, self._cell = 0, 1
        self._lock = threading.Lock()
        self.misleading: set[int] = set()  # shards in which a guess has proved wrong

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._storage, self._framing)

    def boundaries(self, shard: int, cuts: Ints) -> Ints:
        """The first boundary at or past each of the ascending cuts."""
        with self._lock:
            if shard not in self._marks or self._marks[shard][-1] < cuts[-1]:
                self._extend(shard, int(cuts[-1]))
            marks, cell = self._marks[shard], self._cell
        found: Ints = marks[np.searchsorted(marks, cuts - cuts % cell)]
        for index in np.flatnonzero(found < cuts):
            [found[index]] = boundaries_after(self._storage, self._framing, shard, int(found[index]), cuts[[index]])
        return found

    def _extend(self, shard: int, cut: int) -> None:
        parts = [self._marks.get(shard, np.zeros(1, np.int64))]
        others = self._count - len(self._marks.get(shard, ()))
        count, start = len(parts[0]), int(parts[0][-1])
        scan = Scan(self._storage, self._framing, shard, start, max(cut, start + self._storage.tuning.scan_step))
        for found in scan:
            if isinstance(found, Records):
                parts.append(self._thin(found.offsets))
                count += len(parts[-1])
            while others + count > self._storage.tuning.index_marks + 2 * (len(self._marks) + 1):
                self._cell *= 4
                self._marks = {other: self._thin(marks) for other, marks in self._marks.items()}
                parts = [self._thin(np.concatenate(parts))]
                others, count = sum(len(m) for other, m in self._marks.items() if other != shard), len(parts[0])
        self._marks[shard] = self._thin(np.concatenate([*parts, [scan.offset]]))
        self._count = others + len(self._marks[shard])

    def _thin(self, marks: Ints) -> Ints:
        keep = np.diff(marks // self._cell, prepend=-1) > 0
        keep[-1] = True
        return marks[keep]
