"""What a user writes for a place in a store, taken apart so that its credentials can be left out of all text."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs"}
# A secret key is often pasted with its slashes. A "?" is a wildcard unless "name=" follows.
_PARTS = re.compile(
    r"(?:(?P<user>[^/:?]*:[^@]*(?:@[^/?]*)?|[^/?]*)@)?(?P<path>.*?)(?:\?(?P<query>[\w-]+=.*))?", re.DOTALL
)
_PUBLIC_OPTION = re.compile(r"(region|scheme|endpoint_override)=(?!.*%40)[^@]*")


@dataclass(frozen=True, repr=False)
class Address:
    """A path or glob in a store. Its text form holds no credential."""

    scheme: str
    path: str
    user: str = ""
    query: str = ""
    filesystem: Any = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: str, filesystem: Any = None) -> Address:
        if not (uri := URI.fullmatch(text)):
            return cls("", text, filesystem=filesystem)
        parts = _PARTS.fullmatch(uri[2])
        assert parts
        scheme, bucket = uri[1].lower(), parts["path"].partition("/")[0]
        if filesystem is None and (scheme not in SCHEMES or not re.fullmatch(r"[\w.-]+", bucket)):
            raise ValueError(
                f"cannot read {scheme}:// at that address; give a local path, file:///path, s3://bucket/path or "
                "gs://bucket/path, or pass a pyarrow.fs file system as filesystem="
            )
        return cls(SCHEMES.get(scheme, scheme), parts["path"], parts["user"] or "", parts["query"] or "", filesystem)

    @property
    def store_uri(self) -> str:
        """The bucket with its credentials and options, for pyarrow alone."""
        options = [self.query] if self.query else []
        if self.scheme == "s3" and not re.search(r"(^|&)region=", self.query):
            # Without a region, pyarrow asks AWS where the bucket is.
            elsewhere = "endpoint_override=" in self.query or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
            if region := _variable("AWS_REGION", "AWS_DEFAULT_REGION") or ("us-east-1" if elsewhere else ""):
                options.append(f"region={quote(region)}")
        user = ":".join(quote(unquote(part), safe="") for part in self.user.split(":", 1))
        bucket = self.path.partition("/")[0]
        return f"{self.scheme}://{user}{'@' * bool(user)}{bucket}{'?' * bool(options)}{'&'.join(options)}"

    @property
    def secrets(self) -> list[str]:
        options = [option for option in self.query.split("&") if not _PUBLIC_OPTION.fullmatch(option)]
        return [*self.user.split(":", 1), *(option.partition("=")[2] for option in options)]

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path


def is_remote(text: str) -> bool:
    uri = URI.fullmatch(text)
    return uri is not None and uri[1].lower() != "file"


def public(text: str) -> str:
    """A path as it is, or a URI without its credentials but with the options that say where its store is."""
    if not is_remote(text):
        return text
    address = Address.parse(text, filesystem=False)
    query = "&".join(filter(_PUBLIC_OPTION.fullmatch, address.query.split("&")))
    user = "anonymous@" * (address.user == "anonymous")
    return f"{address.scheme}://{user}{address.path}{'?' * bool(query)}{query}"


def spelled_as(path: str, given: list[str]) -> str:
    """A listed file's path, with the credentials and options of the URI in `given` that names its bucket."""
    for address in map(Address.parse, filter(is_remote, given)):
        if path.startswith(f"{address.scheme}://{address.path.partition('/')[0]}/"):
            user, query = address.user and f"{address.user}@", address.query and f"?{address.query}"
            return path.replace("://", f"://{user}", 1) + query
    return path


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
