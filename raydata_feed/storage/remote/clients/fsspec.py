"""Any file system of fsspec. Its open files read 5 MiB or more ahead, so ranges are asked for with `cat_file`."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from raydata_feed.errors import DataError
from raydata_feed.storage.extras import needs_extra
from raydata_feed.storage.remote.address import AZURE_SCHEMES, SCHEMES, Address
from raydata_feed.storage.remote.clients.base import (
    SECOND,
    Client,
    FileInfo,
    RemoteFile,
    file_info,
    secrets_in,
)

_TIMES = ("mtime", "last_modified", "LastModified")
_TAGS = ("ETag", "etag", "generation")
_ONE_AT_A_TIME = {"ftp", "sftp", "ssh", "tar", "libarchive"}  # all their files share one connection or position
_one_at_a_time = threading.RLock()


class FsspecClient(Client):
    def __init__(self, address: Address, system: Any = None):
        """Without `system`, the address says which it is."""
        # A bucket and a key are a path as they stand. Only the file system knows how to take other URIs apart.
        whole = system is None or address.scheme not in ("", *SCHEMES)
        self._address = replace(address, filesystem=None) if whole else Address("", "")
        self.prefix = f"{address.scheme}://" * whole
        self._given, self._made = system, dict[int, Any]()
        self.secrets = list(secrets_in(self._system.storage_options))
        self.opens_cheaply = True

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_made": {}}

    @property
    def _system(self) -> Any:
        if self._given is not None:
            return self._given
        if os.getpid() not in self._made:
            self._made[os.getpid()] = _system_at(self._address)
        return self._made[os.getpid()]

    def info(self, path: str) -> FileInfo | None:
        try:
            return self._file_info(path, self._details(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        system, inner = self._system, self._inner(folder)
        with self._turn():
            system.invalidate_cache()
            found = system.find(inner, withdirs=True, detail=True).values() if recursive else system.ls(inner, True)
        infos = []
        for details in found:
            if name := details["name"].strip("/").removeprefix(inner.strip("/")).lstrip("/"):
                path = f"{folder.rstrip('/')}/{name}" if folder else name
                complete = details["type"] == "directory" or (details["type"] == "file" and details["size"] is not None)
                infos.append(self._file_info(path, details if complete else self._details(path)))
        return infos

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        details = self._details(path)
        if not (info := self._file_info(path, details)).is_file:
            raise FileNotFoundError(f"there is no file {path!r}")
        tag = next((str(details[name]) for name in _TAGS if details.get(name)), "")
        return RemoteFile(info.size, partial(self._read, self._inner(path)), info.mtime_ns or 0, tag=tag.encode())

    def _read(self, inner: str, length: int, start: int) -> bytes:
        from fsspec import AbstractFileSystem

        system = self._system
        opens_a_file = getattr(system.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        with self._turn():
            return bytes(
                system.cat_file(inner, start, start + length, **{"cache_type": "none"} if opens_a_file else {})
            )

    def _details(self, path: str) -> Mapping[str, Any]:
        with self._turn():
            self._system.invalidate_cache()  # or an earlier listing would answer, and a change go unnoticed
            details: Mapping[str, Any] = self._system.info(self._inner(path))
        return details

    def _file_info(self, path: str, details: Mapping[str, Any]) -> FileInfo:
        if details["type"] == "directory":
            return file_info(path, None)
        if details["size"] is None:
            raise DataError("the store does not say how large the file is; download it", self.prefix + path)
        time = next((details[name] for name in _TIMES if details.get(name)), None)
        seconds = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else 0
        return file_info(path, details["size"], int(seconds * SECOND))

    def _inner(self, path: str) -> str:
        """The path as the file system's listings spell it."""
        return str(self._system._strip_protocol(replace(self._address, path=path).uri))

    def _turn(self) -> AbstractContextManager[object]:
        protocol = self._system.protocol
        shared = _ONE_AT_A_TIME.intersection([protocol] if isinstance(protocol, str) else protocol)
        return _one_at_a_time if shared else nullcontext()


def _system_at(address: Address) -> Any:
    try:
        from fsspec.core import url_to_fs

        return url_to_fs(address.uri)[0]
    except ImportError as error:
        if address.scheme in AZURE_SCHEMES:
            raise ImportError(needs_extra(f"{address.scheme}://", "azure")) from None
        if error.name == "fsspec":
            raise ImportError(needs_extra(f"{address.scheme}://", "fsspec")) from None
        raise  # fsspec names the package
