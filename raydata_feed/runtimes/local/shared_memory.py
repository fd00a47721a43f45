"""The memory that a local feed shares with its reader processes.

It is one sparse file with no name, which every process maps once. So the size of /dev/shm does not limit it, it goes
with the last process that has it, and a page that is used again costs no fault. The file starts with a table of its
pages, through which any process can allocate.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

PAGE = 16 << 10
_HANDED_OVER = -1  # in place of a process id


def unnamed_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("raydata-feed"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)  # macOS


class Extent(NamedTuple):
    """Bytes of the arena."""

    start: int
    size: int

    @property
    def pages(self) -> slice:
        return slice(self.start // PAGE, -(-(self.start + self.size) // PAGE))


class Arena:
    """A process's view of the file. The feed's process creates it, and gives `file` to its readers."""

    def __init__(self, file: BinaryIO):
        self.file, self._map = file, mmap.mmap(file.fileno(), 0)
        self.bytes = np.frombuffer(self._map, np.uint8)
        pages = len(self.bytes) // PAGE
        self._used = self.bytes[:pages]  # a byte a page, so that a free run is found by a search for zeros
        self._owners = self.bytes[pages : 5 * pages].view(np.int32)
        self._first = -(-5 * pages // PAGE)  # after the table
        self._lock, self._pid, self._closed = threading.Lock(), os.getpid(), False
        self._advise("MADV_DONTDUMP", slice(0, pages))  # a core dump would write out all of it

    @classmethod
    def create(cls) -> Arena:
        """It can grow to the size of the machine's memory."""
        file = unnamed_file()
        file.truncate(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // (4 * PAGE) * (4 * PAGE))
        return cls(file)

    def allocate(self, size: int) -> Extent:
        """The lowest free place, so that the pages in use stay few. It is this process's until it is handed over."""
        with self._locked():
            page = self._map.find(bytes(-(-size // PAGE)), self._first, len(self._used))
            if page < 0:
                raise MemoryError("the rows that the feed and its trainers hold have filled this machine's memory")
            extent = Extent(page * PAGE, size)
            self._owners[0] = max(self._end(), extent.pages.stop)
            self._owners[extent.pages], self._used[extent.pages] = self._pid, 1
        return extent

    def take_over(self, extents: Iterable[Extent]) -> None:
        """Lets these outlast the process that allocated them."""
        for extent in extents:
            self._owners[extent.pages] = _HANDED_OVER

    def free(self, extents: Iterable[Extent]) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        if os.getpid() == self._pid:  # a forked child's copies of the rows are not its own
            for extent in extents:
                self._owners[extent.pages] = 0
                # Through a slice, memset would write some bytes twice, and another process may take a page in between.
                self._used[np.arange(extent.pages.start, extent.pages.stop)] = 0
                if self._closed:
                    self._advise("MADV_REMOVE", extent.pages)

    def free_left_by(self, pid: int) -> None:
        """Frees what a dead process had not handed over."""
        pages = self._first + np.flatnonzero(self._owners[self._first : self._end()] == pid)
        self._owners[pages] = 0
        self._used[pages] = 0

    def release_free_pages(self, spare_bytes: int = 0) -> None:
        """Gives them back to the system, except the lowest `spare_bytes`. Using one again then costs a fault."""
        with self._locked():
            used = np.concatenate([[1], self._used[self._first : self._end()], [0]])
            edges = [*(self._first + np.flatnonzero(np.diff(used))).tolist(), len(self._used)]
            spare = spare_bytes // PAGE
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                self._advise("MADV_REMOVE", slice(start + spare, stop))
                spare = max(0, spare - (stop - start))

    def close(self) -> None:
        """The pages of batches that are kept go back to the system when they are dropped."""
        self._closed = True
        self.release_free_pages()
        self.file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            fcntl.lockf(self.file, fcntl.LOCK_EX)  # the system lets go of it if this process dies
            try:
                yield
            finally:
                fcntl.lockf(self.file, fcntl.LOCK_UN)

    def _end(self) -> int:
        """The page after the last one that was ever used. It is kept where the first page's owner would be."""
        return max(self._first, int(self._owners[0]))

    def _advise(self, advice: str, pages: slice) -> None:
        if hasattr(mmap, advice) and pages.start < pages.stop:  # Linux alone has these
            self._map.madvise(getattr(mmap, advice), pages.start * PAGE, (pages.stop - pages.start) * PAGE)
