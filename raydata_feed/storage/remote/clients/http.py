"""Range requests over HTTP, for web servers, Google Cloud Storage and the Hugging Face Hub.

A server may answer a range with other bytes than those asked for, so every answer is checked before it is read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

from raydata_feed.errors import DataError
from raydata_feed.storage.remote.requests import CONCURRENCY

Response: TypeAlias = Any  # of the requests library, whose body has not been read
_TIMEOUT = 30  # seconds without a byte
_CONTENT_RANGE = re.compile(r"bytes (?:(?P<start>\d+)-\d+|\*)/(?P<size>\d+)")
_NO_RANGES = (
    "the server does not send parts of this file as it is stored, which reading in place needs. Download the file, or "
    "serve it with range requests and no Content-Encoding"
)


@cache
def _session(pid: int) -> Any:
    """One for each process, since a forked child must not share its parent's connections."""
    import requests

    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * CONCURRENCY))
    return session


def get(url: str, headers: Mapping[str, str]) -> Response:
    """Raises the error that says whether another try could help. A range past the file's end is no error."""
    headers = {"Accept-Encoding": "identity", **headers}
    response = _session(os.getpid()).get(url, headers=headers, stream=True, timeout=_TIMEOUT)
    status = response.status_code
    if status < 400 or status == 416:
        return response
    response.close()
    kind = FileNotFoundError if status in (404, 410) else OSError if status in (408, 429) else PermissionError
    raise (kind if status < 500 else OSError)(f"HTTP status {status}, {response.reason}")


def first_byte(url: str, headers: Mapping[str, str]) -> Response:
    """An answer with a file's headers. It stands in for HEAD, which a signed URL does not allow."""
    with get(url, {**headers, "Range": "bytes=0-0"}) as response:
        response.raw.read(1)  # so that the connection can be used again
    return response


def size_in(response: Response, name: str) -> int:
    if found := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(found["size"])
    if response.status_code == 416:  # it has no first byte
        return 0
    if response.status_code == 200 and "Content-Length" in response.headers:
        return int(response.headers["Content-Length"])
    raise DataError(_NO_RANGES, name)


class Ranges:
    """Reads parts of one file. It goes straight to where it was last redirected, for as long as that works."""

    def __init__(self, url: str, headers: Callable[[], Mapping[str, str]], size: int, name: str):
        self._url, self._headers, self._size, self._name = url, headers, size, name
        self._shortcut: tuple[str, Mapping[str, str]] | None = None

    def read_at(self, length: int, start: int) -> bytes:
        with self._get({"Range": f"bytes={start}-{start + length - 1}"}) as response:
            found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            size = size_in(response, self._name)
            if response.status_code == 200 and not length == size == self._size:
                raise DataError(_NO_RANGES, self._name)
            if size != self._size or (found and found["start"] != str(start)):
                raise OSError(f"the server sent {response.headers.get('Content-Range')} of {self._size:,} bytes")
            return bytes(response.raw.read(length, decode_content=False))

    def _get(self, wanted: dict[str, str]) -> Response:
        if shortcut := self._shortcut:
            with suppress(OSError):  # such an address expires
                return get(shortcut[0], {**shortcut[1], **wanted})
        response = get(self._url, {**self._headers(), **wanted})
        # The request that was answered has no credentials if it went to another host.
        self._shortcut = (response.url, response.request.headers) if response.history else None
        return response
