"""From what a user wrote for `paths` to a sorted list of files."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.storage.base import PASSED_OVER, WILDCARD, LocalStorage, Storage, shared_folder
from raydata_feed.storage.remote.address import URI, Address, is_remote
from raydata_feed.storage.remote.objects import RemoteStorage
from raydata_feed.storage.remote.requests import side_by_side
from raydata_feed.storage.remote.store import Store, Stores
from raydata_feed.storage.tuning import TunedPaths, Tuning, tuning_of

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path | Address]
FileSystem: TypeAlias = Any  # of pyarrow.fs or fsspec, which are slow to import
_NO_MATCH = "check the spelling (hidden files and markers such as _SUCCESS do not count)"


class NoFilesError(FileNotFoundError, ValueError):
    """A path that names no file."""


def list_files(paths: Paths) -> Storage:
    """The files that `paths` name, each once, sorted by path.

    A folder stands for all the files below it. Hidden files and markers are passed over unless named outright. Each
    entry of a list must name at least one file.
    """
    listed = entries(paths)
    if addresses := [entry for entry in listed if isinstance(entry, Address)]:
        if len(addresses) < len(listed):
            raise ValueError(f"paths holds both {addresses[0]} and local paths; read each kind as a dataset of its own")
        return _list_remote(addresses, tuning_of(paths))
    found: dict[str, tuple[int, int]] = {}
    for entry in listed:
        path = _local_path(entry)
        files = {file: (info.st_size, info.st_mtime_ns) for match in _matches(path) for file, info in _below(match)}
        if not files:
            raise NoFilesError(f"no file matches {path!r} from {os.getcwd()!r}; {_NO_MATCH}")
        found.update(files)
    ordered = sorted(found)
    sizes, modified = np.array([found[path] for path in ordered], np.int64).T.copy()
    return LocalStorage(ordered, sizes, modified, tuning_of(paths))


def entries(paths: Paths) -> list[Path | Address]:
    """`paths` as a list of at least one entry, with an Address for each that is in a store."""
    parsed = (Address.parse(each) if isinstance(each, str) and is_remote(each) else each for each in _as_list(paths))
    return TunedPaths(parsed, tuning_of(paths))


def located(paths: Paths, filesystem: FileSystem | None) -> Paths:
    """`paths` as places in `filesystem`, if there is one."""
    if filesystem is None or is_local(filesystem):
        return list(paths) if isinstance(paths, Iterator) else paths  # a source may be made again from them
    return TunedPaths((Address.parse(_text(entry), filesystem) for entry in _as_list(paths)), tuning_of(paths))


def is_local(filesystem: FileSystem) -> bool:
    """Whether it is this machine's own. Raises TypeError if it is no file system."""
    from pyarrow import fs

    if not (isinstance(filesystem, fs.FileSystem) or hasattr(filesystem, "cat_file")):
        raise TypeError(f"filesystem is a {type(filesystem).__name__}; it must be a file system of pyarrow or fsspec")
    return isinstance(filesystem, fs.LocalFileSystem)


def folders_named(paths: Paths) -> dict[str, list[str]]:
    """The folders that `paths` name, spelled as `list_files` spells them, each with the folders right in it.

    All end in a slash. Hidden folders are left out of the lists.
    """
    found, stores = {}, Stores(tuning_of(paths))
    for entry in entries(paths):
        if isinstance(entry, Address):
            store = stores.of(entry)
            folders = [info.path for info in store.matches(store.path_of(entry)) if not info.is_file]
            for folder, inside in zip(
                folders, side_by_side(partial(store.below, recursive=False), folders), strict=True
            ):
                found[f"{store.prefix}{folder}/"] = [f"{store.prefix}{i.path}/" for i in inside if not i.is_file]
            continue
        for folder in filter(os.path.isdir, _matches(_local_path(entry))):
            inside = [os.path.join(folder, name, "") for name in os.listdir(folder) if not PASSED_OVER.fullmatch(name)]
            found[os.path.join(folder, "")] = list(filter(os.path.isdir, inside))
    return found


def relative_names(paths: Sequence[str]) -> list[str]:
    """The paths below the deepest folder that holds them all."""
    shared = len(shared_folder(paths))
    return [path[shared:] for path in paths]


def _as_list(paths: Paths) -> list[Path | Address]:
    listed: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not listed:
        raise NoFilesError("paths is empty; give at least one file, folder or glob")
    return listed


def _list_remote(addresses: list[Address], tuning: Tuning) -> Storage:
    stores = Stores(tuning)

    def files(job: tuple[Address, Store]) -> list[Any]:
        address, store = job
        matches = store.matches(store.path_of(address))
        inside = side_by_side(store.below, [info.path for info in matches if not info.is_file])
        if infos := [info for info in chain(matches, *inside) if info.is_file]:
            return infos
        raise NoFilesError(f"no file matches {str(address)!r}; {_NO_MATCH}")

    jobs = [(address, stores.of(address)) for address in addresses]
    found: dict[str, tuple[Store, int, int]] = {}
    for (_, store), infos in zip(jobs, side_by_side(files, jobs), strict=True):
        for info in infos:
            path = store.prefix + info.path
            if found.setdefault(path, (store, info.size, info.mtime_ns or 0))[0] is not store:
                raise ValueError(f"paths names {path!r} twice, with other options or credentials; name it once")
    ordered = sorted(found)
    sizes, modified = np.array([found[path][1:] for path in ordered], np.int64).T.copy()
    return RemoteStorage(ordered, [found[path][0] for path in ordered], sizes, modified, tuning)


def _text(entry: object) -> str:
    if not isinstance(entry, str | bytes | os.PathLike):
        raise TypeError(
            f"paths holds a value of type {type(entry).__name__}; give a path, folder, glob or URI, or a list of them"
        )
    path = os.fsdecode(entry)
    if not path:
        raise NoFilesError("a path is the empty string; write '.' for the current folder")
    return path


def _local_path(entry: object) -> str:
    path = _text(entry)
    if uri := URI.fullmatch(path):
        if uri[1].lower() != "file" or not uri[2].startswith(("/", "localhost/")):
            raise ValueError(f"cannot read {uri[1]}:// at that address; give a local path or file:///path")
        return unquote(uri[2].removeprefix("localhost"))
    return path if os.path.lexists(path) else os.path.expanduser(path)


def _matches(path: str) -> list[str]:
    if os.path.lexists(path):
        return [_absolute(path)]
    # The part that exists is taken as it is written, so that a folder such as run[1] can hold a glob.
    root, pattern = os.path.split(path.rstrip("/"))
    while root and not os.path.isdir(root):
        root, parent = os.path.split(root)
        pattern = os.path.join(parent, pattern)
    if not WILDCARD.search(pattern):
        return []
    root, named = _absolute(root), pattern.split("/")
    return [
        _absolute(os.path.join(root, match))
        for match in glob.iglob(pattern + "/" * path.endswith("/"), root_dir=root, recursive=True)
        if not any(PASSED_OVER.fullmatch(part) and part not in named for part in match.split("/"))
    ]


def _absolute(path: str) -> str:
    # abspath would cancel "link/.." by its letters, which names another folder than the file system's answer.
    before, up, after = f"/{path}/".rpartition("/../")
    return os.path.abspath(os.path.realpath((before + up)[1:]) + "/" + after if up else path)


def _below(path: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """`path` if it is a file, else the files below it. `above` stops a link that leads back up."""
    try:
        info = os.stat(path)
        names = os.listdir(path) if stat.S_ISDIR(info.st_mode) else None
    except OSError as error:
        raise DataError(f"the file cannot be read: {error.strerror}", path) from error
    if stat.S_ISREG(info.st_mode):
        yield path, info
    elif names is None:
        raise DataError("this is a pipe, socket or device, which cannot be read twice; save it to a file", path)
    elif (folder := (info.st_dev, info.st_ino)) not in above:
        for name in names:
            if not PASSED_OVER.fullmatch(name):
                yield from _below(os.path.join(path, name), (*above, folder))
