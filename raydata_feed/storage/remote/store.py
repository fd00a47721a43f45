"""A store, by way of its client, and the files that a path or glob names in it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from raydata_feed.storage.base import PASSED_OVER, WILDCARD
from raydata_feed.storage.remote.address import SCHEMES, WEB_SCHEMES, Address
from raydata_feed.storage.remote.clients.arrow import ArrowClient, S3Client
from raydata_feed.storage.remote.clients.base import Client, secrets_in
from raydata_feed.storage.remote.clients.fsspec import FsspecClient
from raydata_feed.storage.remote.clients.google import GoogleClient
from raydata_feed.storage.remote.clients.hub import HubClient, hub_root
from raydata_feed.storage.remote.clients.web import WebClient
from raydata_feed.storage.remote.requests import persist, side_by_side
from raydata_feed.storage.tuning import DEFAULT, Tuning

_URL_SECRETS = re.compile(r"(?<=://)[^\s/@]+(?=@)|(?<=\w\?)[\w-]+=[^\s'\"]*")

R = TypeVar("R")


class Store:
    """It can be pickled, and connects again in each process."""

    def __init__(self, address: Address, tuning: Tuning = DEFAULT):
        from pyarrow import fs

        self._secrets, self._base, self._tuning, failure = address.secrets, "", tuning, None
        while isinstance(system := address.filesystem, fs.SubTreeFileSystem):
            address, self._base = Address("", "", filesystem=system.base_fs), system.base_path + self._base.lstrip("/")
        try:
            self.client = _client(address)
        except ImportError:
            raise
        except Exception as error:  # a file system written in Python may raise anything
            failure = self.scrub(str(error) or type(error).__name__)
        if failure:  # raised out here, so that the client's error, which may quote the URI, is not its context
            raise ValueError(f"cannot open {address}: {failure}")
        self.prefix = self.client.prefix
        self._secrets += self.client.secrets

    def path_of(self, address: Address) -> str:
        """The path as the client knows it."""
        path = self.client.path_of(address)
        return self._base + path.lstrip("/") if self._base else path

    def ask(self, path: str, request: Callable[[], R]) -> R:
        return persist(request, self.prefix + path, self.scrub, self._tuning)

    def scrub(self, text: str) -> str:
        variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_"))}
        secrets = {*self._secrets, *secrets_in(variables)} - {"", "anonymous"}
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
            for info in self.ask(folder, partial(self.client.listing, folder, recursive))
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
        info = self.ask(path, partial(self.client.info, path))
        return [] if info is None else [info]


class Stores(dict[object, Store]):
    """One store for all the addresses that share a file system, or a bucket, host or repository, and its options."""

    def __init__(self, tuning: Tuning = DEFAULT):
        self._tuning = tuning

    def of(self, address: Address) -> Store:
        if address.filesystem is None:
            place: object = address.store_uri
        else:  # only fsspec takes anything but the path from a URI
            place = id(address.filesystem), address.fsspec_system and replace(address, path="").uri
        key = place, hub_root(address)
        if key not in self:
            self[key] = Store(address, self._tuning)
        return self[key]


def _client(address: Address) -> Client:
    from pyarrow import fs

    system, uri = address.filesystem, None
    if hub_root(address):
        return HubClient(address)
    if address.fsspec_system is not None:
        return FsspecClient(address, address.fsspec_system)
    if system is None:
        if address.scheme in WEB_SCHEMES:
            return WebClient(address)
        if address.scheme not in SCHEMES:
            return FsspecClient(address)
        system = fs.FileSystem.from_uri(uri := address.store_uri)[0]
    if system.type_name == "s3":
        return S3Client(system, uri)
    return GoogleClient(system) if system.type_name == "gcs" else ArrowClient(system)
