"""The one way to a file's bytes. Formats never open a file themselves, so a new store is one more `Storage`."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.errors import DataError

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]


class Storage(ABC):
    """A fixed list of files, by index. It can be pickled, and several threads may read at once.

    A read gives all the bytes asked for, as they were when the file was listed, or a DataError that names the file.
    """

    paths: Sequence[str]
    sizes: Ints
    local: bool  # whether reading bytes a second time costs next to nothing

    @abstractmethod
    def read_ranges(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints) -> None:
        """Puts bytes `starts[i]:stops[i]` of file `shards[i]` into `out` at `places[i]`."""

    def read(self, shard: int, start: int, stop: int) -> Bytes:
        """One range, cut off at the file's end."""
        stop = max(start, min(stop, int(self.sizes[shard])))
        out = np.empty(stop - start, np.uint8)
        shards, starts, stops, places = np.array([[shard], [start], [stop], [0]], np.int64)
        self.read_ranges(shards, starts, stops, out, places)
        return out

    def open(self, shard: int) -> OpenFile:
        return OpenFile(self, shard)


class OpenFile:
    """A file read from its start to its end. A store that gains by reading ahead gives a subclass."""

    def __init__(self, storage: Storage, shard: int):
        self._storage, self._shard = storage, shard
        self.offset = 0

    def read(self, size: int) -> Bytes:
        data = self._storage.read(self._shard, self.offset, self.offset + size)
        self.offset += len(data)
        return data

    def close(self) -> None:
        """Ranged reads keep nothing open, so there is no limit to the files read side by side."""


class LocalStorage(Storage):
    """Files of this machine's file system, known by size and modification time (in nanoseconds)."""

    local = True

    def __init__(self, paths: Sequence[str], sizes: Ints, modified: Ints):
        self.paths, self.sizes, self._modified = paths, sizes, modified
        self._text = os.fsencode("\0".join(paths) + "\0")
        ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == 0)
        self._text_starts = np.concatenate([[0], ends[:-1] + 1])

    def read_ranges(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints) -> None:
        columns = self._text_starts[shards], self.sizes[shards], self._modified[shards], starts, stops - starts, places
        index, failure = _native.read_ranges(self._text, np.array(columns, np.int64).T.copy(), out)
        if not failure:
            return
        if failure < 0:
            cause = "the file changed after the dataset was made; finish writing it, then make the dataset again"
        elif failure == errno.ENOENT:
            cause = "the file was removed after the dataset was made, or is not at this path on every reader's machine"
        else:
            cause = f"the file cannot be read: {os.strerror(failure)}"
        raise DataError(cause, self.paths[shards[index]])
