"""From what a user wrote for `paths` to a sorted list of files."""

from __future__ import annotations

import glob
import io
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.storage.base import PASSED_OVER, WILDCARD, LocalStorage, Storage, shared_folder
from raydata_feed.storage.braces import expand_braces
from raydata_feed.storage.remote.address import URI, Address, is_remote
from raydata_feed.storage.remote.objects import RemoteStorage
from raydata_feed.storage.remote.requests import side_by_side
from raydata_feed.storage.remote.store import Store, Stores
from raydata_feed.storage.tuning import TunedPaths, Tuning, tuning_of

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path | Address]
FileSystem: TypeAlias = Any  # of pyarrow.fs or fsspec, which are slow to import
_NOT_COUNTED = "(hidden files and markers such as _SUCCESS do not count)"


class NoFilesError(FileNotFoundError, ValueError):
    """A path that names no file."""


class File(NamedTuple):
    size: int
    modified: int  # in nanoseconds, or 0 where a store has no times
    store: Store | None  # None on this machine


class Found(NamedTuple):
    """What one entry of `paths` names."""

    entry: str  # without credentials
    files: dict[str, File]
    folders: list[str]  # that it names, each with a last slash

    def names_outright(self, path: str) -> bool:
        """Whether the entry spells out this file's own name, where a folder or a wildcard could stand for it."""
        return not self.folders and path.rpartition("/")[2] == self.entry.rpartition("/")[2]


def list_files(paths: Paths) -> Storage:
    """The files that `paths` name, each once, sorted by path."""
    return storage_of(find_files(paths), tuning_of(paths))


def find_files(paths: Paths) -> list[Found]:
    """The files of each entry of `paths`, which must name at least one.

    A folder stands for all the files below it. Hidden files and markers are passed over unless named outright.
    """
    listed = entries(paths)
    if addresses := [entry for entry in listed if isinstance(entry, Address)]:
        if len(addresses) < len(listed):
            raise ValueError(f"paths holds both {addresses[0]} and local paths; read each kind as a dataset of its own")
        return _find_remote(addresses, tuning_of(paths))
    return [_find_local(_local_path(entry)) for entry in listed]


def storage_of(found: Iterable[Found], tuning: Tuning) -> Storage:
    """These files, each once, sorted by path."""
    files: dict[str, File] = {}
    for each in found:
        for path, file in each.files.items():
            if files.setdefault(path, file).store is not file.store:
                raise ValueError(f"paths names {path!r} twice, with other options or credentials; name it once")
    ordered = sorted(files)
    sizes, modified = np.array([files[path][:2] for path in ordered], np.int64).T.copy()
    if stores := [store for path in ordered if (store := files[path].store)]:
        return RemoteStorage(ordered, stores, sizes, modified, tuning)
    return LocalStorage(ordered, sizes, modified, tuning)


def find_folder(folder: str, store: Store | None) -> Found:
    """The files below a folder that is spelled as listed files are. There are none if it is not a folder."""
    if store is None:
        return Found(folder, dict(_local_files(folder)) if os.path.isdir(folder) else {}, [folder + "/"])
    path = folder.removeprefix(store.prefix)
    inside = store.below(path) if is_folder(folder, store) else []
    return Found(folder, _remote_files(store, inside), [folder + "/"])


def is_folder(path: str, store: Store | None) -> bool:
    """For a path that is spelled as listed files are."""
    if store is None:
        return os.path.isdir(path)
    return any(not info.is_file for info in store.matches(path.removeprefix(store.prefix)))


def entries(paths: Paths) -> list[Path | Address]:
    """`paths` as a list of at least one entry, with braces expanded and an Address for each that is in a store."""
    listed = chain.from_iterable(map(_expanded, _as_list(paths)))
    parsed = (Address.parse(each) if isinstance(each, str) and is_remote(each) else each for each in listed)
    return TunedPaths(parsed, tuning_of(paths))


def located(paths: Paths, filesystem: FileSystem | None) -> Paths:
    """`paths` as places in `filesystem`, if there is one."""
    if filesystem is None or is_local(filesystem):
        return _as_list(paths) if isinstance(paths, Iterator) else paths  # a source may be made again from them
    texts = (text for entry in _as_list(paths) for text in expand_braces(_text(entry)))
    return TunedPaths((Address.parse(text, filesystem) for text in texts), tuning_of(paths))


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
    if isinstance(paths, io.IOBase):  # its lines would be taken for paths
        raise TypeError("paths is an open file, but readers open files themselves; give its path")
    listed: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not listed:
        raise NoFilesError("paths is empty; give at least one file, folder or glob")
    return listed


def _expanded(entry: Path | Address) -> Sequence[Path | Address]:
    """The part of a local path that exists is taken as it is written, braces and all."""
    if isinstance(entry, Address) or "{" not in (text := _text(entry)):
        return [entry]
    if URI.fullmatch(text):
        return expand_braces(text)
    root = text
    while root and not os.path.lexists(root):
        root = os.path.dirname(root)
    return [root + rest for rest in expand_braces(text[len(root) :])]


def _find_local(path: str) -> Found:
    files: dict[str, File] = {}
    folders = []
    for match in _matches(path):
        files.update(_local_files(match))
        if match not in files:
            folders.append(os.path.join(match, ""))
    if not files:
        start = "" if os.path.isabs(path) else f" from {os.getcwd()!r}"
        fix = "the folder holds no file" if os.path.isdir(path) else "check the spelling"
        raise NoFilesError(f"no file matches {path!r}{start}; {fix} {_NOT_COUNTED}")
    return Found(path, files, folders)


def _local_files(path: str) -> Iterator[tuple[str, File]]:
    return ((file, File(info.st_size, info.st_mtime_ns, None)) for file, info in _below(path))


def _find_remote(addresses: list[Address], tuning: Tuning) -> list[Found]:
    stores = Stores(tuning)

    def find(job: tuple[Address, Store]) -> Found:
        address, store = job
        matches = store.matches(store.path_of(address))
        folders = [info.path for info in matches if not info.is_file]
        if files := _remote_files(store, chain(matches, *side_by_side(store.below, folders))):
            return Found(str(address), files, [f"{store.prefix}{folder.rstrip('/')}/" for folder in folders])
        raise NoFilesError(f"no file matches {str(address)!r}; check the spelling {_NOT_COUNTED}")

    return list(side_by_side(find, [(address, stores.of(address)) for address in addresses]))


def _remote_files(store: Store, infos: Iterable[Any]) -> dict[str, File]:
    return {store.prefix + info.path: File(info.size, info.mtime_ns or 0, store) for info in infos if info.is_file}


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
