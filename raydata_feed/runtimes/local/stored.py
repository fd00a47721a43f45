"""The form in which a task's output passes between the processes of a local feed, and how long its memory is held."""

from __future__ import annotations

import os
import pickle
import weakref
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.joining import trimmed
from raydata_feed.columns.origin import Rows
from raydata_feed.reader.reader import Runs
from raydata_feed.runtimes.local.shared_memory import Arena, Extent

SMALL_BYTES = 1024  # a smaller buffer travels in the message
ALIGNMENT = 64


class Packed(NamedTuple):
    """An output whose buffers are in the arena."""

    pickled: bytes
    buffers: list[Extent]
    extents: list[Extent]  # the allocations that hold them


def pack(arena: Arena, output: Rows | Runs, made: dict[int, Extent]) -> Packed:
    """Copies buffers into the arena, except those that were made there. It takes these out of `made`, by address."""
    buffers: list[np.ndarray[Any, Any]] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < SMALL_BYTES):
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    output = list(map(trimmed, output)) if isinstance(output, list) else trimmed(output)
    pickled = pickle.dumps(output, 5, buffer_callback=stays_inside)
    places = [made.pop(buffer.ctypes.data, None) if made else None for buffer in buffers]
    extents = [place for place in places if place]
    size = sum(_padded(len(buffer)) for buffer, place in zip(buffers, places, strict=True) if not place)
    if size:
        extents.append(arena.allocate(size))
    found, start = [], extents[-1].start if size else 0
    for buffer, place in zip(buffers, places, strict=True):
        found.append(Extent(place.start if place else start, len(buffer)))
        if not place:
            arena.bytes[start : start + len(buffer)] = buffer
            start += _padded(len(buffer))
    return Packed(pickled, found, extents)


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class View:
    """A process's view of a packed output. It lives for as long as any array of its rows does."""

    def __init__(self, arena: Arena, packed: Packed):
        self.packed, self._arena = packed, arena
        self.__array_interface__ = arena.bytes.__array_interface__

    def unpack(self) -> Any:
        memory = np.asarray(self)
        return pickle.loads(self.packed.pickled, buffers=[memory[at : at + size] for at, size in self.packed.buffers])


def owning_view(arena: Arena, packed: Packed) -> View:
    """For the feed's process: a view whose end frees the memory."""
    view = View(arena, packed)
    arena.take_over(packed.extents)
    weakref.finalize(view, arena.free, packed.extents).atexit = False
    return view


class Stored:
    """Local mode's reference to an output, which a thread made in this process or a reader process in the arena."""

    def __init__(self, rows: Rows | Runs | None = None, view: View | None = None):
        self._rows, self._view = rows, view

    def rows(self) -> Any:
        if self._rows is None and self._view is not None:
            FORKS.watch(self._view)
            self._rows = self._view.unpack()
        return self._rows

    def shared(self, arena: Arena) -> View:
        if self._view is None:
            self._view = owning_view(arena, pack(arena, self.rows(), {}))
        return self._view


class _Forks:
    """A child that the trainer forks may read its batches. Their memory is not reused until that child has ended."""

    def __init__(self) -> None:
        self._views = weakref.WeakValueDictionary[int, View]()
        self._held: dict[Connection, list[View | None]] = {}  # by a pipe whose other end only the child has
        self._childs_ends: list[Connection] = []
        os.register_at_fork(before=self._hold, after_in_parent=self._childs_ends.clear)

    def watch(self, view: View) -> None:
        self._views[id(view)] = view
        self.let_go()

    def let_go(self) -> None:
        """Of what was held for children that have ended."""
        for pipe in list(self._held):
            if pipe.poll():
                self._held.pop(pipe, None)

    def _hold(self) -> None:
        if views := [ref() for ref in self._views.valuerefs()]:
            ours, childs = Pipe(duplex=False)
            self._held[ours] = views
            self._childs_ends.append(childs)


FORKS = _Forks()
