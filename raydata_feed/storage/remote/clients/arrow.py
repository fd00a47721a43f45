"""pyarrow's file systems, and S3 among them."""

from __future__ import annotations

import os
import re
from datetime import datetime
from typing import Any
from urllib.parse import parse_qs, urlencode

from raydata_feed.storage.remote.address import AZURE_SCHEMES, WEB_SCHEMES, Address
from raydata_feed.storage.remote.clients.base import SECOND, Client, FileInfo, RemoteFile, secrets_in

_ONLY_IN_A_URI = ("tls_verify_certificates", "tls_ca_dir_path", "smart_defaults")  # S3FileSystem takes none of these
_AZURE_ACCOUNT = re.compile(r"^(?:([^/@]+)@[^/]+|[^/]+\.core\.windows\.net/([^/]+))")


class ArrowClient(Client):
    def __init__(self, system: Any):
        self._system = system
        self.secrets = list(secrets_in(options_of(system))) if system.type_name == "abfs" else []

    def path_of(self, address: Address) -> str:
        """In most URIs, a bucket and a key follow the scheme. These are the others."""
        if address.scheme in ("hdfs", "viewfs"):
            return "/" + address.path.partition("/")[2]
        if address.scheme in AZURE_SCHEMES:
            return _AZURE_ACCOUNT.sub(lambda found: found[1] or found[2], address.path)
        if address.scheme in WEB_SCHEMES:
            raise ValueError(
                f"{address} is not a place in that filesystem=; give a path within it, or leave filesystem= out"
            )
        return address.path

    def connection(self, listing: bool = False) -> Any:
        return self._system

    def info(self, path: str) -> FileInfo | None:
        from pyarrow import fs

        info = self.connection(listing=True).get_file_info(path)
        return info if info.type in (fs.FileType.File, fs.FileType.Directory) else None

    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        from pyarrow import fs

        return list(self.connection(listing=True).get_file_info(fs.FileSelector(folder, recursive=recursive)))

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        # An open file may hold the GIL while it asks the store for its size.
        file, info = self._system.open_input_file(path), self._system.get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(f"there is no file {path!r}")
        return RemoteFile(info.size, file.read_at, info.mtime_ns or 0, precision=1)


class BucketClient(ArrowClient):
    """Connects without the retries of pyarrow's own that a closing feed would have to wait out.

    A listing keeps a few, since one failed page would otherwise start it again from the first.
    """

    opens_cheaply = True

    def __init__(self, system: Any):
        super().__init__(system)
        self._options = options_of(system)
        self.secrets = list(secrets_in(self._options))
        self._connections: dict[tuple[int, bool], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connections": {}, "_system": None}

    def connection(self, listing: bool = False) -> Any:
        key = os.getpid(), listing
        if key not in self._connections:
            self._connections.setdefault(key, self.connect(listing))
        return self._connections[key]

    def connect(self, listing: bool) -> Any:
        raise NotImplementedError


class S3Client(BucketClient):
    prefix = "s3://"

    def __init__(self, system: Any, uri: str | None):
        """`uri` is what `system` was made from, if we made it."""
        from pyarrow import fs

        super().__init__(system)
        self._uri, self._irreplaceable = "", False
        if uri is None:
            copy = fs.S3FileSystem(**self._options)
            # Even two copies differ if each gets temporary keys of its own.
            self._irreplaceable = not copy.equals(system) and copy.equals(fs.S3FileSystem(**self._options))
        elif any(name in (given := parse_qs(uri.partition("?")[2])) for name in _ONLY_IN_A_URI):
            # What was looked up or taken from the environment goes to the readers too.
            found = {name: self._options[name] for name in ("region", "endpoint_override") if name not in given}
            self._uri = f"{uri}&{urlencode(found)}".rstrip("&")

    def __getstate__(self) -> dict[str, Any]:
        if self._irreplaceable:
            raise TypeError(
                f"pyarrow cannot send this filesystem= to another process without losing one of {_ONLY_IN_A_URI}. "
                "Leave it out, and put its options in the path: s3://bucket/path?tls_verify_certificates=false"
            )
        return super().__getstate__()

    def connect(self, listing: bool) -> Any:
        from pyarrow import fs

        if self._irreplaceable:
            return self._system
        if self._uri:
            return fs.FileSystem.from_uri(self._uri)[0]
        retries = fs.AwsDefaultS3RetryStrategy(4) if listing else fs.AwsStandardS3RetryStrategy(1)
        return fs.S3FileSystem(**self._options, retry_strategy=retries)

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        file = self.connection().open_input_file(path)
        headers = file.metadata()
        stamp = headers.get("Last-Modified")
        modified = int(datetime.fromisoformat(stamp.decode()).timestamp()) * SECOND if stamp else 0
        return RemoteFile(file.size(), file.read_at, modified, tag=headers.get("ETag", b""))


def options_of(system: Any) -> dict[str, Any]:
    """The arguments that make such a file system, which pyarrow gives only for pickling."""
    return dict(system.__reduce__()[1][0])
