"""Google Cloud Storage.

pyarrow lists it, but cannot be used to read it: each open starts a download of the whole object, and an object with
`Content-Encoding: gzip` arrives inflated, from its start, whatever the range. Google's JSON API gives the stored bytes,
in ranges, to a client that accepts gzip.
"""

from __future__ import annotations

import os
import threading
from datetime import datetime, timedelta
from functools import cache
from importlib import import_module
from typing import Any
from urllib.parse import quote

from raydata_feed.storage.extras import needs_extra
from raydata_feed.storage.remote.clients import http
from raydata_feed.storage.remote.clients.arrow import BucketClient
from raydata_feed.storage.remote.clients.base import SECOND, FileInfo, RemoteFile, file_info

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_signing_in = threading.Lock()


class GoogleClient(BucketClient):
    prefix = "gs://"

    def __init__(self, system: Any):
        super().__init__(system)
        options = self._options
        override = options["endpoint_override"] and f"{options['scheme'] or 'https'}://{options['endpoint_override']}"
        emulator = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")  # which pyarrow's listing obeys
        self._endpoint = emulator or override or "https://storage.googleapis.com"
        # The machine's own credentials are never sent in the clear.
        self._signs_in = self._endpoint.startswith("https:") and not (options["anonymous"] or options["access_token"])
        if self._signs_in:
            try:
                import_module("google.auth")
            except ImportError:
                raise ImportError(needs_extra("gs:// with your credentials", "gcs")) from None

    def connect(self, listing: bool) -> Any:
        from pyarrow import fs

        return fs.GcsFileSystem(**self._options | {"retry_time_limit": timedelta(seconds=4)})

    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        """pyarrow leaves out each folder that has no marker object, so folders are told from the files below them."""
        infos, top = super().listing(folder, recursive=True), folder.rstrip("/")
        files = [info for info in infos if info.is_file and (recursive or info.path.rpartition("/")[0] == top)]
        folders = {info.path.rstrip("/") for info in infos if not info.is_file}
        for path in {info.path.rpartition("/")[0] for info in infos}:
            while len(path) > len(top):
                folders.add(path)
                path = path.rpartition("/")[0]
        inside = [path for path in sorted(folders) if recursive or path.rpartition("/")[0] == top]
        return files + [file_info(path, None) for path in inside]

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        bucket, _, key = path.partition("/")
        url = f"{self._endpoint}/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
        with http.get(url, self._headers()) as response:
            about = response.json()
        size, generation = int(about["size"]), str(about["generation"])
        ranges = http.Ranges(f"{url}?alt=media&generation={generation}", self._headers, size, self.prefix + path)
        modified = int(datetime.fromisoformat(about["updated"]).timestamp() * SECOND)
        gzipped = about.get("contentEncoding") == "gzip"
        return RemoteFile(size, ranges.read_at, modified, SECOND // 1000, generation.encode(), gzipped)

    def _headers(self) -> dict[str, str]:
        headers = {"Accept-Encoding": "gzip"}
        if token := self._options["access_token"]:
            headers["Authorization"] = f"Bearer {token}"
        elif self._signs_in:
            _sign(headers, self._options["target_service_account"])
        return headers


def _sign(headers: dict[str, str], impersonated: str) -> None:
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    with _signing_in:
        try:
            credentials = _credentials(impersonated)
        except DefaultCredentialsError as error:
            raise PermissionError(error) from None
        if not credentials.valid:
            credentials.refresh(Request())
        credentials.apply(headers)


@cache
def _credentials(impersonated: str) -> Any:
    from google.auth import default, impersonated_credentials

    own = default(_SCOPES)[0]
    return impersonated_credentials.Credentials(own, impersonated, _SCOPES) if impersonated else own
