"""A reader's cache: finished rows on its own disk, as Arrow IPC messages.

They go to one file that has no name, and the index stays in memory. So the cache ends with its reader however that
ends, no other process can meet a half-written entry, and there is nothing to clean up.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import FeedError
from raydata_feed.formats.source import Report
from raydata_feed.stages.order import Cache

SPARE_BYTES = 1 << 30  # of the disk are left free, or a tenth of a small one


@dataclass(slots=True)
class Entry:
    """What one block or call gave, and what it had to report."""

    messages: list[tuple[int, int, pa.Schema]] = field(default_factory=list)  # each with its place and size
    whole: bool = True  # false once a part has found no room
    report: Report = field(default_factory=Report)


class Store:
    def __init__(self, cache: Cache):
        self._limit, self._folder = cache.max_bytes, cache.folder or tempfile.gettempdir()
        self._entries: dict[Hashable, Entry] = {}
        self._schema = pa.schema([])
        self.size = 0
        self.full = False  # then what it holds stays: every epoch reads all rows, so nothing gains by eviction
        self.damaged = False  # whether the source has had records skipped
        try:
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="raydata-feed-cache-", dir=self._folder)  # noqa: SIM115
        except OSError as error:
            self.full = True
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise FeedError(f"the cache cannot use {self._folder!r}: {error.strerror}. Give it a folder=") from None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def read(self, key: Hashable, report: Report) -> Iterator[Rows]:
        entry = self._entries[key]
        report.add(entry.report)
        for place, size, schema in entry.messages:
            message = pa.allocate_buffer(size)
            self._file.seek(place)
            self._file.readinto(message)
            yield pa.ipc.read_record_batch(message, schema)

    def write(self, entry: Entry, rows: Rows) -> None:
        if not rows.num_rows:
            return
        if not self.full:
            message, disk = rows.serialize(), shutil.disk_usage(self._folder)
            self.full = message.size > min(self._limit - self.size, disk.free - min(SPARE_BYTES, disk.total // 10))
        if not self.full:
            try:
                self.full = os.pwrite(self._file.fileno(), message, self.size) < message.size
            except OSError:
                self.full = True
        if self.full:
            entry.whole = False
            return
        if not rows.schema.equals(self._schema):
            self._schema = rows.schema
        entry.messages.append((self.size, message.size, self._schema))
        self.size += message.size

    def keep(self, key: Hashable, entry: Entry) -> None:
        if entry.whole:
            self._entries[key] = entry

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def close(self) -> None:
        self._entries.clear()
        if hasattr(self, "_file"):
            self._file.close()
