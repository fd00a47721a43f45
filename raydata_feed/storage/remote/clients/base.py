"""What a client of a store provides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.revisions import Revision

FileInfo: TypeAlias = Any  # pyarrow.fs.FileInfo; that module is slow to import
SECOND = 10**9  # in nanoseconds
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|external_id|auth|connection_string", re.IGNORECASE)


class RemoteFile(NamedTuple):
    """A file as the store has it now."""

    size: int
    read_at: Callable[[int, int], bytes]  # takes a length and a start, and asks the store for no more than that
    modified: int = 0  # in nanoseconds, or 0 if unknown
    precision: int = SECOND  # a listing's time is nearer to `modified` than this
    tag: bytes = b""  # changes with the contents, as an ETag does
    gzipped: bool = False  # whether the store says that its bytes are the gzip of the real file


class Client(ABC):
    """It can be pickled, and connects again in each process. Several threads call it at once."""

    prefix = ""  # before a path, this makes the name that users see
    secrets: Sequence[str] = ()
    opens_cheaply = False  # whether an open file holds no descriptor or connection

    def path_of(self, address: Address) -> str:
        return address.path

    def as_listed(self, name: str) -> str:
        """How its listings spell a file's own name."""
        return name

    @abstractmethod
    def info(self, path: str) -> FileInfo | None:
        """Of the file or folder at a path, if there is one."""

    @abstractmethod
    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        """The files and folders in a folder. Their paths start with `folder`."""

    @abstractmethod
    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        """Raises FileNotFoundError if there is no such file."""

    def revision(self, paths: Sequence[str]) -> Revision | None:
        """That of these listed files, if the store keeps revisions."""
        return None


def file_info(path: str, size: int | None, modified: int = 0) -> FileInfo:
    """A size of None stands for a folder."""
    from pyarrow import fs

    if size is None:
        return fs.FileInfo(path, fs.FileType.Directory)
    return fs.FileInfo(path, fs.FileType.File, size=size, mtime_ns=modified or None)


def secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
