"""What a user writes for a place in a store, taken apart so that its credentials can be left out of all text."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs"}
WEB_SCHEMES = ("http", "https")
AZURE_SCHEMES = ("abfs", "abfss", "az")  # what stands before an @ there is a container
# A secret key is often pasted with its slashes. A "?" is a wildcard unless "name=" follows.
_PARTS = re.compile(
    r"(?:(?P<user>[^/:?]*:[^@]*(?:@[^/?]*)?|[^/?]*)@)?(?P<path>.*?)(?:\?(?P<query>[\w-]+=.*))?", re.DOTALL
)
_HOST_AND_PORT = re.compile(r"(?P<user>)(?P<path>[^/@]*:\d+/.*?)(?:\?(?P<query>[\w-]+=.*))?", re.DOTALL)
_WEB_PARTS = re.compile(r"(?:(?P<user>[^/?]*)@)?(?P<path>[^/?:]*(?::\d+)?(?:/[^?]*)?)(?:\?(?P<query>.*))?", re.DOTALL)
_SHORT_VALUE = 3  # such as the 1 of download=1, which is no secret and stands in many messages
_CHAINED = re.compile(r"::[a-z][a-z0-9+.-]+://")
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
        scheme, rest = uri[1].lower(), uri[2]
        special = _WEB_PARTS if scheme in WEB_SCHEMES else _PARTS if scheme in SCHEMES else _HOST_AND_PORT
        parts = special.fullmatch(rest) or _PARTS.fullmatch(rest)
        assert parts
        path, user = parts["path"], parts["user"] or ""
        if scheme in AZURE_SCHEMES and user and ":" not in user:
            path, user = f"{user}@{path}", ""
        if filesystem is None and scheme in SCHEMES and not re.fullmatch(r"[\w.-]+", path.partition("/")[0]):
            raise ValueError(f"cannot read {scheme}:// at that address; write it as {scheme}://bucket/path")
        if filesystem is None and _CHAINED.search(rest):
            raise ValueError("cannot read URIs that are chained with ::; pass fsspec's file system as filesystem=")
        return cls(SCHEMES.get(scheme, scheme), path, user, parts["query"] or "", filesystem)

    @property
    def uri(self) -> str:
        """With its credentials and options, for a client alone."""
        scheme, user, query = self.scheme and f"{self.scheme}://", self.user and f"{self.user}@", self.query
        return f"{scheme}{user}{self.path}{query and '?'}{query}"

    @property
    def fsspec_system(self) -> Any:
        """Its file system if that is one of fsspec's, bare or in pyarrow's wrapper; or else None."""
        system = getattr(getattr(self.filesystem, "handler", None), "fs", self.filesystem)
        return system if hasattr(system, "cat_file") else None

    @property
    def store_uri(self) -> str:
        """The bucket or host with its credentials and options, for a client alone."""
        options = [self.query] if self.query else []
        elsewhere = "endpoint_override=" in self.query or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        # AWS_REGION is the caller's region. Given none, pyarrow asks AWS for the bucket's, which only AWS knows.
        if self.scheme == "s3" and elsewhere and not re.search(r"(^|&)region=", self.query):
            options.append(f"region={quote(_variable('AWS_REGION', 'AWS_DEFAULT_REGION') or 'us-east-1')}")
        user = ":".join(quote(unquote(part), safe="") for part in self.user.split(":", 1))
        bucket = self.path.partition("/")[0]
        return f"{self.scheme}://{user}{'@' * bool(user)}{bucket}{'?' * bool(options)}{'&'.join(options)}"

    @property
    def secrets(self) -> list[str]:
        options = [option for option in self.query.split("&") if not _PUBLIC_OPTION.fullmatch(option)]
        values = (option.partition("=")[2] for option in options)
        return [*self.user.split(":", 1), *(value for value in values if len(value) > _SHORT_VALUE)]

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
    addresses = map(Address.parse, filter(is_remote, given))
    for address in sorted(addresses, key=lambda address: str(address) != path):  # a signed URL is for one file
        if path.startswith(f"{address.scheme}://{address.path.partition('/')[0]}/"):
            user, query = address.user and f"{address.user}@", address.query and f"?{address.query}"
            return path.replace("://", f"://{user}", 1) + query
    return path


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
