"""The stage that replaces a column of paths with the files' bytes."""

from __future__ import annotations

import copy
import errno
import gzip
import io
import os
import posixpath
import stat
import zlib
from dataclasses import replace
from typing import Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import binary
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.image_folder import FILE_BYTES, read_whole, too_large
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context, TooLarge
from raydata_feed.storage.base import LocalStorage, Storage
from raydata_feed.storage.listing import FileSystem, NoFilesError, Path, is_local, list_files
from raydata_feed.storage.remote.address import URI, Address, is_remote, public
from raydata_feed.storage.remote.clients.hub import hub_root
from raydata_feed.storage.remote.objects import REQUEST_BYTES
from raydata_feed.storage.remote.requests import current_caller, side_by_side
from raydata_feed.storage.remote.store import Store, Stores
from raydata_feed.storage.revisions import Revision, Versioned, pinned


class LoadFiles(ColumnStage, Versioned):
    """Reads the file that each row names. A path is taken as it is written: it is no glob."""

    kind = "load_files"
    slow = True

    def __init__(self, column: str, root: Path | None = None, filesystem: FileSystem | None = None):
        if root is not None and not isinstance(root, str | os.PathLike):
            raise TypeError(f"root is a {type(root).__name__}; it must be the folder that the paths are relative to")
        self.column, self.root = column_name(column), "" if root is None else os.fspath(root)
        self._filesystem = None if filesystem is None or is_local(filesystem) else filesystem
        self._remote_root: Address | None = None
        if self._filesystem is not None or is_remote(self.root):
            self._remote_root, self.root = Address.parse(self.root, self._filesystem), ""
            self.revisions = _revisions_of(self._remote_root)
        elif not URI.fullmatch(self.root):
            # Fixed here, since a reader on Ray has another working directory.
            self.root = os.path.join(os.getcwd(), os.path.expanduser(self.root))
            if not os.path.isdir(self.root):
                raise NoFilesError(f"root is {self.root!r}, which is not a folder; check the spelling")

    def remade(self) -> Self:
        assert self._remote_root
        stage = copy.copy(self)
        stage.revisions = _revisions_of(self._remote_root)
        return stage

    def arguments(self) -> dict[str, object]:
        return {"column": self.column}

    def check(self, schema: pa.Schema) -> None:
        self._check_bytes(schema, self.column)

    def transform(self, rows: Rows, context: Context) -> Rows:
        names = rows.column(self.column).to_pylist()
        for index, name in enumerate(names):
            if not name:
                raise context.error(rows, index, f"column {self.column!r} has no path; give one, or filter the row out")
        stores = context.state.setdefault("stores", Stores())
        assert isinstance(stores, Stores)
        places: list[str | tuple[Store, str]] = []
        for index, name in enumerate(map(os.fsdecode, names)):
            try:
                places.append(self._place(name, stores))
            except ValueError as error:
                raise context.error(rows, index, f"column {self.column!r} names {public(name)!r}: {error}") from None
        try:
            values = _load(places, context)
        except DataError as error:
            paths = [place if isinstance(place, str) else place[0].prefix + place[1] for place in places]
            cause = f"column {self.column!r} names {error.path!r}: {error.cause}"
            raise context.error(rows, paths.index(error.path or ""), cause) from None
        return rows.set_column(rows.schema.names.index(self.column), self.column, values)

    def _place(self, name: str, stores: Stores) -> str | tuple[Store, str]:
        """A local path or file URI, or else a store and a path in it."""
        if is_remote(name):
            address = Address.parse(name, self._filesystem)
        elif URI.fullmatch(name):
            return name
        elif root := self._remote_root:
            address = replace(root, path=posixpath.normpath(posixpath.join(root.path, name)))
            if self._filesystem is None and name.startswith("/"):
                return name
        else:
            return os.path.join(self.root, name)
        with pinned(self.revisions):
            store = stores.of(address)
        return store, store.path_of(address)


def _revisions_of(root: Address) -> tuple[Revision, ...]:
    """Fixed when the stage is made, or each reader would take the commit that is newest when it starts."""
    if not hub_root(root):
        return ()
    store = Store(root)
    revision = store.ask(root.path, lambda: store.client.revision([]))
    return (revision,) if revision else ()


def _load(places: list[str | tuple[Store, str]], context: Context) -> pa.Array:
    """Raises a DataError whose path is that of one of `places`."""
    plain = [place for place in places if isinstance(place, str) and not URI.fullmatch(place)]
    if len(plain) == len(places):
        storage = _local(plain)
        context.meter.expect(int(storage.sizes.sum()))
        return _contents(storage)
    sizes: list[int] = []

    def measured(place: str | tuple[Store, str]) -> pa.Array:
        sizes.append((loaded := load(place)).nbytes)
        if sum(sizes) > context.meter.limit:
            raise TooLarge(1 / 16)  # which files have arrived by now depends on timing, and the share must not
        return loaded

    def load(place: str | tuple[Store, str]) -> pa.Array:
        if not isinstance(place, str):
            return place[0].ask(place[1], lambda: _download(*place))
        context.check_open()
        try:
            return _contents(_listed(place) if URI.fullmatch(place) else _local([place]))
        except (DataError, ValueError) as error:
            raise DataError(error.cause if isinstance(error, DataError) else str(error), place) from None

    return pa.concat_arrays(side_by_side(measured, places))


def _download(store: Store, path: str) -> pa.Array:
    file, parts = store.client.open(path, None), []
    if file.size > FILE_BYTES:
        raise DataError(too_large(file.size), store.prefix + path)
    for start in range(0, file.size, REQUEST_BYTES):
        current_caller().check_open()
        parts.append(file.read_at(min(REQUEST_BYTES, file.size - start), start))
    data = b"".join(parts)
    if len(data) != file.size:
        raise OSError(f"{len(data):,} of {file.size:,} bytes arrived")
    return binary([_unzipped(data, store.prefix + path) if file.gzipped else data])


def _unzipped(data: bytes, path: str) -> bytes:
    """The file that a store keeps with `Content-Encoding: gzip`."""
    parts, size = [], 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while part := file.read(REQUEST_BYTES):
                parts.append(part)
                if (size := size + len(part)) > FILE_BYTES:
                    raise DataError(f"the file unzips to over {FILE_BYTES:,} bytes, the limit for one value", path)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"its Content-Encoding is gzip, but it is damaged ({error}); upload it again", path) from None
    return b"".join(parts)


def _contents(storage: Storage) -> pa.Array:
    largest = int(storage.sizes.argmax())
    if storage.sizes[largest] > FILE_BYTES:
        raise DataError(too_large(int(storage.sizes[largest])), storage.paths[largest])
    return read_whole(storage, np.arange(len(storage.paths)))


def _local(paths: list[str]) -> Storage:
    """list_files would sort the paths, walk folders and expand globs."""
    found = []
    for path in paths:
        try:
            info = os.stat(path)
        except OSError as error:
            fix = ". If it is relative to another folder, give that as root=" if error.errno == errno.ENOENT else ""
            raise DataError(f"the file cannot be read: {error.strerror}{fix}", path) from None
        except ValueError:
            raise DataError("this is not a path; name the column that holds the paths", path) from None
        if not stat.S_ISREG(info.st_mode):
            raise DataError("this is a folder, pipe or device; each row must name one file", path)
        found.append((info.st_size, info.st_mtime_ns))
    sizes, modified = np.array(found, np.int64).T.copy()
    return LocalStorage(paths, sizes, modified)


def _listed(uri: str) -> Storage:
    storage = list_files([Address.parse(uri) if is_remote(uri) else uri])  # an Address keeps its braces
    name = storage.paths[0].rpartition("/")[2]
    if len(storage.paths) > 1 or not (uri.endswith("/" + name) or unquote(uri).endswith("/" + name)):
        raise DataError("this is a folder or a glob; each row must name one file", uri)
    return storage
