"""A stored file as a Python file object, for a user's code that reads it."""

from __future__ import annotations

import io
from typing import Any

from raydata_feed.storage.base import Bytes, Storage

PAGE_BYTES, REMOTE_PAGE_BYTES = 64 << 10, 1 << 20  # a read within a page fetches all of it
KEPT_PAGES = 4  # formats such as HDF5 read from several places in turn


class SeekableFile(io.RawIOBase):
    """It holds no descriptor or connection, so any number can be open."""

    mode = "rb"

    def __init__(self, storage: Storage, shard: int):
        self._storage, self._shard, self._offset = storage, shard, 0
        self.name, self._size = storage.paths[shard], int(storage.sizes[shard])
        self._page_bytes = PAGE_BYTES if storage.local else REMOTE_PAGE_BYTES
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
        out = memoryview(buffer).cast("B")
        data = self._take(len(out))
        out[: len(data)] = data.data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size).tobytes()

    def _take(self, most: int) -> Bytes:
        within = self._offset % self._page_bytes
        try:
            if within + most > self._page_bytes:
                data = self._storage.read(self._shard, self._offset, self._offset + most)
            else:
                data = self._page(self._offset - within)[within : within + most]
        except Exception as error:
            self.failure = error
            raise
        self._offset += len(data)
        return data

    def _page(self, start: int) -> Bytes:
        page = self._pages.pop(start, None)
        if page is None:
            page = self._storage.read(self._shard, start, start + self._page_bytes)
        self._pages[start] = page
        if len(self._pages) > KEPT_PAGES:
            del self._pages[next(iter(self._pages))]
        return page
