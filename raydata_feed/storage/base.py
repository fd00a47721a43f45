"""The one way to a file's bytes. Formats never open a file themselves, so a new store is one more `Storage`."""

from __future__ import annotations

import errno
import os
import re
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.errors import DataError
from raydata_feed.storage.revisions import Revision
from raydata_feed.storage.tuning import DEFAULT, Tuning

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]

# Markers are named one by one: a leading underscore alone would also lose data such as a camera's _DSC0001.jpg.
PASSED_OVER = re.compile(
    r"\..*|_SUCCESS|_FAILED|_(common_|spark_)?metadata|_(started|committed)_.*|_temporary|_logs|_delta_log"
    r"|__MACOSX|(eh)?[Tt]humbs\.db|[Dd]esktop\.ini|.*_\$folder\$|.*:Zone\.Identifier|Icon\r|~\$.*|__pycache__"
    # The thumbnails, bins and snapshots of file servers and disks.
    r"|@eaDir|@__thumb|@Recycle|@Recently-Snapshot|#recycle|#snapshot|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found",
    re.DOTALL,
)
WILDCARD = re.compile(r"[*?[]")
SMALL_FILES = 4096
CHANGED = "the file changed after the dataset was made; finish writing it, then make the dataset again"


def shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all these paths, with its last slash."""
    start = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071 (commonpath would spoil s3://)
    return start[: start.rfind("/") + 1]


def stamp(path: str) -> tuple[int, int, int] | None:
    """What tells that a local file has changed. Unlike the modification time, no program can set the last back."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns, info.st_ctime_ns


class Storage(ABC):
    """A fixed list of files, by index. It can be pickled, and several threads may read at once.

    A read gives all the bytes asked for, as they were when the file was listed, or a DataError that names the file.
    """

    paths: Sequence[str]
    sizes: Ints
    local: bool  # whether reading bytes a second time costs next to nothing
    tuning = DEFAULT
    _modified: Ints

    @property
    def modified(self) -> Ints:
        """When each file was written, in nanoseconds; 0 where a store has no times."""
        return self._modified

    @property
    def small(self) -> bool:
        """Whether all the files may be looked at when a dataset is made."""
        return len(self.sizes) <= SMALL_FILES and int(self.sizes.sum()) <= self.tuning.always_scan_bytes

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

    def read_heads(self, shards: Ints, size: int) -> Bytes:
        """A row of `size` first bytes for each file, with zeros past its end."""
        heads, stops = np.zeros((len(shards), size), np.uint8), np.minimum(self.sizes[shards], size)
        self.read_ranges(shards, np.zeros_like(stops), stops, heads.reshape(-1), np.arange(len(shards)) * size)
        return heads

    def first_bytes(self, size: int, shards: Ints | None = None) -> list[bytes]:
        """Up to `size` bytes from the start of these files, or of all."""
        shards = np.arange(len(self.sizes)) if shards is None else shards
        heads = zip(self.read_heads(shards, size), self.sizes[shards].tolist(), strict=True)
        return [head[:stored].tobytes() for head, stored in heads]

    def open(self, shard: int) -> OpenFile:
        return OpenFile(self, shard)

    def keep(self, shards: Ints) -> None:  # noqa: B027
        """Makes these files cheap to read again and again, also for a pickled copy."""

    def holding(self, shards: Ints, starts: Ints, stops: Ints) -> AbstractContextManager[None]:
        """Makes reads within these ranges cheap for the length of a `with` block. A range may pass its file's end."""
        return nullcontext()

    def confirm(self, shard: int) -> None:  # noqa: B027
        """Raises if the file has changed. It is for a store that cannot tell at every read."""

    def revisions(self, shards: Ints | None = None) -> tuple[Revision, ...]:
        """One for each repository that these files, or all, are in."""
        return ()

    @abstractmethod
    def versions(self) -> list[object]:
        """For each file, plain values that change when its contents do. Raises ValueError if a file has none."""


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
    """Files of this machine's file system, known by size and modification time (in nanoseconds).

    Another node may have its own copies, with other times. A pickled storage that finds itself there accepts, once for
    each file, one of the right size that has not been touched since the listing. Where both machine and folder differ,
    so that the file cannot be the listed one, it may date from any time before the storage arrived.
    """

    local = True

    def __init__(self, paths: Sequence[str], sizes: Ints, modified: Ints, tuning: Tuning = DEFAULT):
        self.paths, self.sizes, self._modified, self.tuning = paths, sizes, modified, tuning
        self._text = os.fsencode("\0".join(paths) + "\0")
        ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == 0)
        self._text_starts = np.concatenate([[0], ends[:-1] + 1])
        self._home, self._listed = self._whereabouts(), time.time_ns()
        self._copied_before = 0
        self._unseen = np.zeros(len(paths), np.bool_)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        differs = [here != home for here, home in zip(self._whereabouts(), self._home, strict=True)]
        if any(differs):
            self._copied_before = time.time_ns() if all(differs) else self._listed
            self._modified, self._unseen = self._modified.copy(), np.ones(len(self.paths), np.bool_)

    def read_ranges(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints) -> None:
        if self._copied_before:
            self._accept_copies(shards[self._unseen[shards]])
        columns = self._text_starts[shards], self.sizes[shards], self._modified[shards], starts, stops - starts, places
        index, failure = _native.read_ranges(self._text, np.array(columns, np.int64).T.copy(), out)
        if not failure:
            return
        if failure < 0:
            cause = CHANGED
        elif failure == errno.ENOENT:
            cause = "the file was removed after the dataset was made, or is not at this path on every reader's machine"
        else:
            cause = f"the file cannot be read: {os.strerror(failure)}"
        raise DataError(cause, self.paths[shards[index]])

    def versions(self) -> list[object]:
        return [(modified, stamp(path)) for path, modified in zip(self.paths, self._modified.tolist(), strict=True)]

    def _whereabouts(self) -> tuple[str, int]:
        """This machine, and the files' folder by a number that a shared file system gives every machine alike."""
        with suppress(OSError):
            return socket.gethostname(), os.stat(shared_folder(self.paths)).st_ino
        return socket.gethostname(), 0

    def _accept_copies(self, shards: Ints) -> None:
        for shard in set(shards.tolist()):
            with suppress(OSError):  # the read reports it
                info = os.stat(self.paths[shard])
                if info.st_ctime_ns < self._copied_before:
                    self._modified[shard] = info.st_mtime_ns
            self._unseen[shard] = False
