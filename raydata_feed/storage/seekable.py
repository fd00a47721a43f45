"""A stored file as a Python file object, for a user's code that reads it."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from raydata_feed.storage.base import Bytes, Storage

PAGE_BYTES, REMOTE_PAGE_BYTES = 64 << 10, 1 << 20  # a read within a page fetches all of it
KEPT_PAGES = 4  # formats such as HDF5 read from several places in turn


class SeekableFile(io.RawIOBase):
    """It holds no descriptor or connection, so any number can be open."""

    mode = "rb"

    def __init__(self, storage: Storage, shard: int, page_bytes: int | None = None):
        self._storage, self._shard, self._offset = storage, shard, 0
        self.name, self._size = storage.paths[shard], int(storage.sizes[shard])
        self._page_bytes = page_bytes or (PAGE_BYTES if storage.local else REMOTE_PAGE_BYTES)
        self._pages: dict[int, Bytes] = {}  # by start, the latest last
        self.failure: Exception | None = None  # of the storage; a library may hide it, or raise another in its place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError(f"cannot seek to {offset}, which is before the start of {self.name}")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size - self._offset, 0)]
        start, stop = self._offset, self._offset + len(out)
        within = start % self._page_bytes
        try:
            if within + len(out) > self._page_bytes:
                shards, starts, stops, places = np.array([[self._shard], [start], [stop], [0]], np.int64)
                self._storage.read_ranges(shards, starts, stops, out, places)
            elif len(out):
                out[:] = self._page(start - within)[within : within + len(out)]
        except Exception as error:
            self.failure = error
            raise
        self._offset = stop
        return len(out)

    def readall(self) -> bytes:
        data = bytearray(max(self._size - self._offset, 0))
        self.readinto(data)
        return bytes(data)

    def _page(self, start: int) -> Bytes:
        page = self._pages.pop(start, None)
        if page is None:
            page = self._storage.read(self._shard, start, start + self._page_bytes)
        self._pages[start] = page
        if len(self._pages) > KEPT_PAGES:
            del self._pages[next(iter(self._pages))]
        return page
