"""Rows that a reader has read from streams, and that belong to later windows.

They wait in one file that has no name, so none is left. It only saves time: a lane whose rows are not here, as after a
resume or a reader's death, makes its latest reads again.
"""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import running_total, wrap
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, random_origin
from raydata_feed.columns.sizes import total_size
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Layout, Spread

DEALT_BYTES = 5 << 20  # at a time. Less would make small batches, and more would not stay in the processor's cache
SLOT_BYTES = 1 << 20  # the file is handed out in these. What is not written of one takes no room


def groups_of(batches: Iterable[Rows]) -> Iterator[list[Rows]]:
    """Batches to be dealt together. They have one schema, since giving a column a type would change the rows' size."""
    group: list[Rows] = []
    size = 0
    for rows in batches:
        if not rows.num_rows:
            continue
        if group and not rows.schema.equals(group[0].schema):
            yield group
            group, size = [], 0
        group.append(rows)
        size += total_size(rows)
        del rows
        if size >= DEALT_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def dealt(group: list[Rows], spread: Spread, layout: Layout) -> list[tuple[int, Rows]]:
    """The rows by the number of windows that they are delayed, which follows from their origin."""
    shards, offsets = (np.concatenate(column) for column in zip(*map(random_origin, group), strict=True))
    delays = hashing.scramble(spread.key, layout.added.numbers(shards), offsets).astype(np.uint16) % np.uint16(
        spread.width
    )
    # `gather` would hand the GIL over for each column, which costs more than these few rows do.
    rows = join(group).take(wrap(np.argsort(delays, kind="stable")))
    edges = pairwise(running_total(np.bincount(delays)).tolist())
    return [(delay, rows.slice(start, stop - start)) for delay, (start, stop) in enumerate(edges) if start < stop]


class _Parcel(NamedTuple):
    """A batch as an Arrow IPC message."""

    schema: pa.Schema
    size: int
    slots: list[int]
    message: pa.Buffer | None  # if the file had no room for it


class _File:
    """Slots are used again, which keeps it small, and is quicker than having the system find new pages."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._free: list[int] = []
        self._slots = 0
        self._schema = pa.schema([])

    def put(self, rows: Rows) -> _Parcel:
        message = rows.serialize()
        if not rows.schema.equals(self._schema):
            self._schema = rows.schema
        parcel = _Parcel(self._schema, message.size, [self._slot() for _ in range(0, message.size, SLOT_BYTES)], None)
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0, prefix="raydata-feed-shuffle-")  # noqa: SIM115
            file = self._file.fileno()
            if all(os.pwrite(file, part, place) == len(part) for part, place in _parts(message, parcel)):
                return parcel
        self.drop(parcel)
        return parcel._replace(slots=[], message=message)

    def take(self, parcel: _Parcel) -> Rows:
        message = parcel.message or pa.allocate_buffer(parcel.size)
        for part, place in _parts(message, parcel):
            assert self._file is not None
            if os.preadv(self._file.fileno(), [part], place) < len(part):
                raise OSError("the shuffle's temporary file is shorter than what was written to it")
        self.drop(parcel)
        return pa.ipc.read_record_batch(message, parcel.schema)

    def drop(self, parcel: _Parcel) -> None:
        self._free += parcel.slots

    def close_if_empty(self) -> None:
        if self._file is not None and len(self._free) == self._slots:
            self._file.close()
            self._file, self._free, self._slots = None, [], 0

    def _slot(self) -> int:
        if not self._free:
            self._free.append(self._slots)
            self._slots += 1
        return self._free.pop()


def _parts(message: pa.Buffer, parcel: _Parcel) -> Iterator[tuple[memoryview, int]]:
    """The message's bytes for each slot, and their place in the file."""
    for index, slot in enumerate(parcel.slots):
        yield memoryview(message)[index * SLOT_BYTES : (index + 1) * SLOT_BYTES], slot * SLOT_BYTES


class Waiting:
    """One lane's rows, by window."""

    def __init__(self, file: _File, window: int):
        self._file, self.window = file, window
        self._parcels: defaultdict[int, deque[_Parcel]] = defaultdict(deque)
        self.whole = False  # whether it has all that the reads before `window` left
        self.wanted = False  # whether it is to be kept for the next window

    def add(self, window: int, rows: Rows) -> None:
        self._parcels[window].append(self._file.put(rows))

    def due(self) -> Iterator[Rows]:
        while self._parcels[self.window]:
            yield self._file.take(self._parcels[self.window].popleft())
        del self._parcels[self.window]

    def drop(self) -> None:
        for parcels in self._parcels.values():
            while parcels:
                self._file.drop(parcels.pop())


class Backlog:
    """What waits on one reader."""

    def __init__(self) -> None:
        self._file = _File()
        self._lanes: dict[tuple[Epoch, Hashable], Waiting] = {}

    @contextmanager
    def turn(self, epoch: Epoch, lane: Hashable, window: int) -> Iterator[Waiting]:
        """A lane's rows, for the time in which it gives a window. They are dropped unless it ends with them wanted."""
        key = epoch, lane
        is_next = key in self._lanes and self._lanes[key].window == window
        waiting = self._lanes.pop(key) if is_next else Waiting(self._file, window)
        waiting.whole, waiting.wanted = is_next, False
        try:
            yield waiting
        finally:
            waiting.window += 1
            # An earlier window may be made again, because its rows were lost, while the lane goes on from a later one.
            if waiting.wanted and (key not in self._lanes or self._lanes[key].window < waiting.window):
                waiting, self._lanes[key] = self._lanes.get(key, Waiting(self._file, window)), waiting
            waiting.drop()

    def forget(self, before: float) -> None:
        """Drops the rows of the epochs before `before`."""
        for key in [key for key in self._lanes if key[0].number < before]:
            self._lanes.pop(key).drop()
        if before == float("inf"):
            self._file.close_if_empty()
