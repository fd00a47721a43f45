"""A reader's cache: finished rows on its own disk, as Arrow IPC messages.

Without a name they go to one file that has none either, and the index stays in memory. So the cache ends with its
reader however that ends, and there is nothing to clean up. named_cache/ has the cache that lasts.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow as pa

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import FeedError
from raydata_feed.formats.source import Report
from raydata_feed.stages.order import Cache

SPARE_BYTES = 1 << 30  # of the disk are left free, or a tenth of a small one

Key: TypeAlias = tuple[int, Any]  # a chain, and its block or the name of its call


@dataclass(slots=True)
class Entry:
    """What one block or call gave, and what it had to report."""

    messages: list[Any] = field(default_factory=list)  # where its store has put each run of its rows
    whole: bool = True  # false once a part has found no room
    report: Report = field(default_factory=Report)


class Store(ABC):
    """One source's cache on one reader. An entry is written run by run, and can be found once it is kept."""

    lasts = False  # whether later runs read it
    full = False  # then what it holds stays: every epoch reads all rows, so nothing gains by eviction
    damaged = False  # whether the source has had records skipped

    @abstractmethod
    def __contains__(self, key: Key) -> bool: ...

    @abstractmethod
    def read(self, key: Key, report: Report) -> Iterator[Rows] | None:
        """The entry's rows, if it has them all. Its report is added to `report`."""

    def write(self, entry: Entry, rows: Rows) -> None:
        if not rows.num_rows:
            return
        if not self.full:
            try:
                entry.messages.append(self._append(rows))
            except OSError:
                self.full = True
        entry.whole &= not self.full

    @abstractmethod
    def _append(self, rows: Rows) -> Any:
        """Returns where they are. Raises OSError if there is no room."""

    @abstractmethod
    def keep(self, key: Key, entry: Entry) -> None: ...

    @abstractmethod
    def discard(self, key: Key) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _cannot_open(self, folder: str, error: OSError) -> None:
        self.full = True
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise FeedError(f"the cache cannot use {folder!r}: {error.strerror}. Give it a folder=") from None


class FeedStore(Store):
    """The cache that has no name."""

    def __init__(self, cache: Cache):
        self._limit, self._folder = cache.max_bytes, cache.folder or tempfile.gettempdir()
        self._entries: dict[Key, Entry] = {}
        self._schema = pa.schema([])
        self.size = 0
        try:
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="raydata-feed-cache-", dir=self._folder)  # noqa: SIM115
        except OSError as error:
            self._cannot_open(self._folder, error)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def read(self, key: Key, report: Report) -> Iterator[Rows] | None:
        if (entry := self._entries.get(key)) is None:
            return None
        report.add(entry.report)
        file = self._file.fileno()
        return (pa.ipc.read_record_batch(read_at(file, place, size), schema) for place, size, schema in entry.messages)

    def _append(self, rows: Rows) -> tuple[int, int, pa.Schema]:
        message = rows.serialize()
        if message.size > min(self._limit - self.size, free_bytes(self._folder)):
            raise no_room()
        write_at(self._file.fileno(), self.size, message)
        if not rows.schema.equals(self._schema):
            self._schema = rows.schema
        self.size += message.size
        return self.size - message.size, message.size, self._schema

    def keep(self, key: Key, entry: Entry) -> None:
        if entry.whole:
            self._entries[key] = entry

    def discard(self, key: Key) -> None:
        self._entries.pop(key, None)

    def close(self) -> None:
        self._entries.clear()
        if hasattr(self, "_file"):
            self._file.close()


def free_bytes(folder: str) -> int:
    """Those of its disk that a cache may take."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(SPARE_BYTES, disk.total // 10)


def no_room() -> OSError:
    return OSError(errno.ENOSPC, "the cache has no more room")


def write_at(file: int, place: int, data: Any) -> None:
    if os.pwrite(file, data, place) < len(data):
        raise no_room()


def read_at(file: int, place: int, size: int) -> pa.Buffer:
    buffer = pa.allocate_buffer(size)
    if os.preadv(file, [buffer], place) < size:
        raise OSError(errno.EIO, "a file of the cache was cut short")
    return buffer
