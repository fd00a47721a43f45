"""Files on a web server, and folders that it has an index page for."""

from __future__ import annotations

import html
import re
from base64 import b64encode
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urljoin, urlsplit

from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.remote.clients import http
from raydata_feed.storage.remote.clients.base import SECOND, Client, FileInfo, RemoteFile, file_info
from raydata_feed.storage.remote.requests import side_by_side

_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)
_KEPT_ESCAPED = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})


class WebClient(Client):
    opens_cheaply = True

    def __init__(self, address: Address):
        self.prefix, self._query = f"{address.scheme}://", address.query and f"?{address.query}"
        user, _, password = map(unquote, address.user.partition(":"))
        basic = b64encode(f"{user}:{password}".encode()).decode()
        self._headers = {"Authorization": f"Basic {basic}"} if address.user else {}

    def as_listed(self, name: str) -> str:
        return name.translate(_KEPT_ESCAPED)

    def info(self, path: str) -> FileInfo | None:
        for url in (self._url(path), self._url(path + "/")):  # not every server redirects from one to the other
            with suppress(FileNotFoundError):
                response = http.first_byte(url, self._headers)
                if urlsplit(response.url).path.endswith("/") and "html" in response.headers.get("Content-Type", ""):
                    return file_info(path, None)
                if url == self._url(path):
                    return file_info(path, http.size_in(response, self.prefix + path), _modified(response))
        return None

    def listing(self, folder: str, recursive: bool) -> list[FileInfo]:
        with http.get(self._url(folder + "/"), self._headers) as response:
            page, base = response.content.decode(errors="replace"), urljoin(response.url, ".")
        links = (urljoin(base, html.unescape(link)) for _, link in _LINK.findall(page))
        below = (re.split("[?#]", link.removeprefix(base))[0].rstrip("/") for link in links if link.startswith(base))
        names = {self.as_listed(unquote(name)) for name in below if name and "/" not in name}
        infos = side_by_side(self._linked, [f"{folder}/{name}" for name in sorted(names)])
        inner = [info.path for info in infos if recursive and not info.is_file]
        return infos + [info for path in inner for info in self.listing(path, recursive)]

    def open(self, path: str, listed_size: int | None) -> RemoteFile:
        url, name = self._url(path), self.prefix + path
        response = http.first_byte(url, self._headers)
        size, headers = http.size_in(response, name), response.headers
        read_at = http.Ranges(url, self._headers.copy, size, name).read_at
        tag, gzipped = headers.get("ETag", "").encode(), headers.get("Content-Encoding") == "gzip"
        return RemoteFile(size, read_at, _modified(response), tag=tag, gzipped=gzipped)

    def _linked(self, path: str) -> FileInfo:
        if (info := self.info(path)) is None:
            raise FileNotFoundError(f"the index page links to {path!r}, which is not there")
        return info

    def _url(self, path: str) -> str:
        return self.prefix + path + self._query


def _modified(response: http.Response) -> int:
    try:
        return int(parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp()) * SECOND
    except ValueError:
        return 0
