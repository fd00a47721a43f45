"""A pyarrow.fs file system, set up for this package's retries, and the files that a path or glob names in it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa

from raydata_feed.storage.base import PASSED_OVER, WILDCARD
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.remote.requests import persist, side_by_side
from raydata_feed.storage.tuning import DEFAULT, Tuning

_PREFIXES = {"s3": "s3://", "gcs": "gs://"}
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|external_id|auth", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^\s/@]+(?=@)|(?<=\w\?)[\w-]+=[^\s'\"]*")

R = TypeVar("R")


class Store:
    """It can be pickled, and connects again in each process."""

    def __init__(self, address: Address, tuning: Tuning = DEFAULT):
        from pyarrow import fs

        self._secrets, self._base = address.secrets, ""
        system, failure = address.filesystem, None
        if system is None:
            try:
                system = fs.FileSystem.from_uri(address.store_uri)[0]
            except (pa.ArrowException, OSError) as error:
                failure = self.scrub(str(error))
        if failure:  # raised out here, so that pyarrow's error, which may quote the URI, is not its context
            raise ValueError(f"cannot open {address}: {failure}")
        while isinstance(system, fs.SubTreeFileSystem):
            system, self._base = system.base_fs, system.base_path + self._base.lstrip("/")
        self.prefix = _PREFIXES.get(system.type_name, "")
        self._system, self._tuning = system, tuning
        self._connections: dict[tuple[int, bool], Any] = {}
        self._secrets += _secrets_in(_options(system))
        self._secrets += _secrets_in(
            getattr(getattr(getattr(system, "handler", None), "fs", None), "storage_options", {})
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connections": {}}

    def path_of(self, address: Address) -> str:
        """The path as the file system knows it."""
        return self._base + address.path.lstrip("/") if self._base else address.path

    def connection(self, listing: bool = False) -> Any:
        """The file system, without the retries of its own that a closing feed would have to wait out.

        A listing keeps a few, since one failed page would otherwise start it again from the first.
        """
        from pyarrow import fs

        if not self.prefix:
            return self._system
        key = os.getpid(), listing
        if key not in self._connections:
            if self.prefix == "s3://":
                retries = fs.AwsDefaultS3RetryStrategy(4) if listing else fs.AwsStandardS3RetryStrategy(1)
                change = {"retry_strategy": retries}
            else:
                change = {"retry_time_limit": timedelta(seconds=4 if listing else 1)}
            self._connections.setdefault(key, type(self._system)(**_options(self._system) | change))
        return self._connections[key]

    def describe(self, path: str) -> Any:
        """A file's FileInfo. Outside S3, an open file may hold the GIL while it asks the store for its size."""
        info = self.connection().get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(f"there is no file {path!r}")
        return info

    def ask(self, path: str, request: Callable[[], R]) -> R:
        return persist(request, self.prefix + path, self.scrub, self._tuning)

    def scrub(self, text: str) -> str:
        variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_"))}
        secrets = {*self._secrets, *_secrets_in(variables)} - {"", "anonymous"}
        spellings = {spelt for secret in secrets for spelt in (secret, unquote(secret), quote(secret, safe=""))}
        for secret in sorted(spellings, key=len, reverse=True):
            text = text.replace(secret, "***")
        return _URL_SECRETS.sub("***", text)

    def matches(self, pattern: str) -> list[Any]:
        """The FileInfo of each file and folder that a path or glob names, by the rules for local paths."""
        path = pattern.rstrip("/") or pattern
        found = self._named(path)
        if not found and (wildcard := WILDCARD.search(path)):
            root = path[: path.rfind("/", 0, wildcard.start()) + 1]
            found = self._named(root.rstrip("/") or root) if root else []
            parts, folders = path[len(root) :].split("/"), [info.path for info in found] if root else [""]
            for part in parts:
                found = list(chain.from_iterable(side_by_side(partial(self._step, part), folders)))
                folders = sorted({info.path for info in found if not info.is_file})
        return [info for info in found if not (info.is_file and pattern.endswith("/"))]

    def below(self, folder: str, recursive: bool = True) -> list[Any]:
        """The files and folders in a folder, but for hidden files and markers."""
        start = len(folder.rstrip("/"))
        return [
            info
            for info in self._list(folder, recursive)
            if not any(map(PASSED_OVER.fullmatch, info.path[start:].split("/")))
        ]

    def _step(self, part: str, folder: str) -> list[Any]:
        if part == "**":
            return self._named(folder) + self.below(folder)
        named = self._named(f"{folder.rstrip('/')}/{part}" if folder else part)
        if named or not WILDCARD.search(part):
            return named
        return [info for info in self.below(folder, recursive=False) if fnmatchcase(info.base_name, part)]

    def _named(self, path: str) -> list[Any]:
        from pyarrow import fs

        info = self.ask(path, lambda: self.connection(listing=True).get_file_info(path))
        return [info] if info.type in (fs.FileType.File, fs.FileType.Directory) else []

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        from pyarrow import fs

        selector = fs.FileSelector(folder, recursive=recursive)
        return list(self.ask(folder, lambda: self.connection(listing=True).get_file_info(selector)))


class Stores(dict[object, Store]):
    """One store for all the addresses that share a file system, or a bucket and its options."""

    def __init__(self, tuning: Tuning = DEFAULT):
        self._tuning = tuning

    def of(self, address: Address) -> Store:
        key = address.store_uri if address.filesystem is None else id(address.filesystem)
        if key not in self:
            self[key] = Store(address, self._tuning)
        return self[key]


def _options(system: Any) -> dict[str, Any]:
    """The arguments that make such a file system, which pyarrow gives only for pickling."""
    return dict(system.__reduce__()[1][0]) if system.type_name in (*_PREFIXES, "abfs") else {}


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
