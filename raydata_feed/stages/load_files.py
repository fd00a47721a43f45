"""The stage that replaces a column of paths with the files' bytes."""

from __future__ import annotations

import errno
import os
import stat
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.files import URI, NoFilesError, Path, list_files
from raydata_feed.formats.image_folder import FILE_BYTES, read_whole, too_large
from raydata_feed.formats.storage import LocalStorage, Storage
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context


class LoadFiles(ColumnStage):
    """Reads the file that each row names. A path is taken as it is written: it is no glob."""

    kind = "load_files"
    most_rows = 1024

    def __init__(self, column: str, root: Path | None = None):
        if root is not None and not isinstance(root, str | os.PathLike):
            raise TypeError(f"root is {root!r}; it must be the folder that the paths are relative to")
        self.column, self.root = column_name(column), "" if root is None else os.fspath(root)
        if not URI.fullmatch(self.root):
            # Fixed here, since a reader on Ray has another working directory.
            self.root = os.path.join(os.getcwd(), os.path.expanduser(self.root))
            if not os.path.isdir(self.root):
                raise NoFilesError(f"root is {self.root!r}, which is not a folder; check the spelling")

    def arguments(self) -> dict[str, object]:
        return {"column": self.column}

    def check(self, schema: pa.Schema) -> None:
        self._check_bytes(schema, self.column)

    def transform(self, rows: Rows, context: Context) -> Rows:
        names = rows.column(self.column).to_pylist()
        for index, name in enumerate(names):
            if not name:
                raise context.error(rows, index, f"column {self.column!r} has no path; give one, or filter the row out")
        paths = [name if URI.fullmatch(name) else os.path.join(self.root, name) for name in map(os.fsdecode, names)]
        try:
            values = _load(paths, context)
        except DataError as error:
            cause = f"column {self.column!r} names {error.path!r}: {error.cause}"
            raise context.error(rows, paths.index(error.path or ""), cause) from None
        return rows.set_column(rows.schema.names.index(self.column), self.column, values)


def _load(paths: list[str], context: Context) -> pa.Array:
    """Raises a DataError whose path is one of `paths`."""
    if not any(map(URI.fullmatch, paths)):
        return _contents(_local(paths))
    values = []
    for path in paths:
        context.check_open()
        try:
            values.append(_contents(_listed(path) if URI.fullmatch(path) else _local([path])))
        except (DataError, ValueError) as error:
            raise DataError(error.cause if isinstance(error, DataError) else str(error), path) from None
    return pa.concat_arrays(values)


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
    storage = list_files(uri)
    name = storage.paths[0].rpartition("/")[2]
    if len(storage.paths) > 1 or not (uri.endswith("/" + name) or unquote(uri).endswith("/" + name)):
        raise DataError("this is a folder or a glob; each row must name one file", uri)
    return storage
