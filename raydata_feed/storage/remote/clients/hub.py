"""A repository on the Hugging Face Hub, at one commit."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from raydata_feed.storage.extras import needs_extra
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.remote.clients import http
from raydata_feed.storage.remote.clients.base import Client, FileInfo, RemoteFile, file_info
from raydata_feed.storage.revisions import Revision, pinned_commit, short_digest

_ROOT = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/|(?!(?:dataset|space|model|bucket)s/))(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?=/|$)"
)
_REMEMBERED_FILES = 4096
_listing = threading.Lock()  # so that the many entries of a list share one listing of their folder


def hub_root(address: Address) -> str | None:
    """The repository, with the revision as it is written, if the address is in one."""
    on_hub = address.scheme == "hf" or getattr(address.fsspec_system, "protocol", None) == "hf"
    found = _ROOT.match(address.path) if on_hub else None
    return found[0] if found else None


class HubClient(Client):
    """Paths are as the user writes them, so no name holds the commit."""

    prefix, opens_cheaply = "hf://", True

    def __init__(self, address: Address):
        try:
            from huggingface_hub import constants
        except ImportError:
            raise ImportError(needs_extra("hf://", "hub")) from None
        found, given = _ROOT.match(address.path), address.fsspec_system
        assert found
        self._root, self._kind, self._name = found[0], found["kind"] or "model", found["name"]
        self._repository = self._name if self._kind == "model" else f"{self._kind}s/{self._name}"
        self._wanted = found["revision"] and unquote(found["revision"])
        self._endpoint = (given.endpoint if given else os.environ.get("HF_ENDPOINT", constants.ENDPOINT)).rstrip("/")
        self._token = given.token if given else None  # None stands for the login of each reader's machine
        self.secrets = [self._token] if isinstance(self._token, str) else []
        self._key = short_digest(self._root)
        self._commit = pinned_commit(self._key)
        self._blobs: dict[str, str] = {}  # the id of each listed file's contents
        self._files: dict[str, RemoteFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_system"} | {"_files": {}}

    def info(self, path: str) -> FileInfo | None:
        if not f"{path}/".startswith(f"{self._root}/"):
            return None
        with _listing:
            inner = self._inner(path)
            try:
                return self._file_info(path, self._system.info(inner))
            except FileNotFoundError:
                return None

    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        with _listing:
            inner = self._inner(folder)
            found = self._system.find(inner, None if recursive else 1, withdirs=True, detail=True)
        return [self._file_info(folder + name[len(inner) :], each) for name, each in found.items() if name != inner]

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        """A commit cannot change. So a file stays open, and its reads spare the Hub, which limits requests."""
        if (file := self._files.get(path)) is None:
            within, name = quote(path[len(self._root) :]), self.prefix + path
            url = f"{self._endpoint}/{self._repository}/resolve/{self._pinned()}{within}"
            size = http.size_in(http.first_byte(url, self._headers()), name) if listed_size is None else listed_size
            if len(self._files) >= _REMEMBERED_FILES:
                self._files.clear()
            file = self._files[path] = RemoteFile(size, http.Ranges(url, self._headers, size, name).read_at)
        return file

    def revision(self, paths: Sequence[str]) -> Revision:
        """With no paths, that of the whole repository."""
        commit = self._pinned()
        return Revision(self._key, commit, short_digest(*[self._blobs[path] for path in paths] or [commit]))

    @cached_property
    def _system(self) -> Any:
        from huggingface_hub import HfFileSystem

        return HfFileSystem(endpoint=self._endpoint, token=self._token, skip_instance_cache=True)

    def _pinned(self) -> str:
        from huggingface_hub import HfApi, errors

        if self._commit is None:
            api = HfApi(endpoint=self._endpoint, token=self._token)
            try:
                self._commit = str(api.repo_info(self._name, revision=self._wanted, repo_type=self._kind).sha)
            except errors.RevisionNotFoundError:
                raise FileNotFoundError(f"{self._name} has no revision {self._wanted!r}") from None
            except errors.RepositoryNotFoundError:
                raise FileNotFoundError(
                    f"there is no {self._kind} {self._name}; if it is private, set HF_TOKEN or run hf auth login"
                ) from None
        return self._commit

    def _inner(self, path: str) -> str:
        return f"{self._repository}@{self._pinned()}{path[len(self._root) :]}"

    def _file_info(self, path: str, details: dict[str, Any]) -> FileInfo:
        if details["type"] == "directory":
            return file_info(path, None)
        self._blobs[path] = details["blob_id"]
        return file_info(path, details["size"])

    def _headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers

        return dict(build_hf_headers(token=self._token))
