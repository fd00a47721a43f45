"""From what a user wrote for `paths` to a sorted list of files."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.formats.storage import LocalStorage, Storage

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]

# Markers are named one by one: a leading underscore alone would also lose data such as a camera's _DSC0001.jpg.
PASSED_OVER = re.compile(
    r"\..*|_SUCCESS|_FAILED|_(common_|spark_)?metadata|_(started|committed)_.*|_temporary|_logs|_delta_log"
    r"|__MACOSX|Thumbs\.db|desktop\.ini|.*_\$folder\$",
    re.DOTALL,
)
URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


class NoFilesError(FileNotFoundError, ValueError):
    """A path that names no file."""


def list_files(paths: Paths) -> Storage:
    """The files that `paths` name, each once, sorted by path.

    A folder stands for all the files below it. Hidden files and markers are passed over unless named outright. Each
    entry of a list must name at least one file.
    """
    found: dict[str, tuple[int, int]] = {}
    for entry in entries(paths):
        path = _local_path(entry)
        files = {file: (info.st_size, info.st_mtime_ns) for match in _matches(path) for file, info in _below(match)}
        if not files:
            raise NoFilesError(
                f"no file matches {path!r} from {os.getcwd()!r}; check the spelling "
                "(hidden files and markers such as _SUCCESS do not count)"
            )
        found.update(files)
    ordered = sorted(found)
    sizes, modified = np.array([found[path] for path in ordered], np.int64).T.copy()
    return LocalStorage(ordered, sizes, modified)


def entries(paths: Paths) -> list[Path]:
    """`paths` as a list of at least one entry."""
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not listed:
        raise NoFilesError("paths is empty; give at least one file, folder or glob")
    return listed


def expand(entry: Path) -> list[str]:
    """The files and folders that one entry names, spelled as `list_files` spells them."""
    return _matches(_local_path(entry))


def relative_names(paths: Sequence[str]) -> list[str]:
    """The paths below the deepest folder that holds them all."""
    shared = len(os.path.commonpath({os.path.dirname(path) for path in paths}).rstrip("/")) + 1
    return [path[shared:] for path in paths]


def _local_path(entry: object) -> str:
    if not isinstance(entry, str | bytes | os.PathLike):
        raise TypeError(f"paths holds {entry!r}; give a path, folder, glob or URI, or a list of them")
    path = os.fsdecode(entry)
    if not path:
        raise NoFilesError("a path is the empty string; write '.' for the current folder")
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
    if not _WILDCARD.search(pattern):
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
