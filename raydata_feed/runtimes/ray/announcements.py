"""Lets one user's processes on one machine find an embedded cluster by the name of a feed on it.

An announcement is a file that its process keeps locked. The kernel drops the lock when that process dies, however it
dies, so a file that can be locked is stale.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from raydata_feed.errors import FeedError

_held: dict[Path, IO[str]] = {}


class _Entry(NamedTuple):
    address: str
    pid: int
    parent: int
    name: str


def announce(name: str, address: str) -> Callable[[], None]:
    """Makes `announced(name)` give `address` until the returned function is called or this process ends."""
    path = _folder() / uuid.uuid4().hex
    draft = path.with_name(f".{path.name}")
    file = _held[path] = draft.open("x")
    fcntl.flock(file, fcntl.LOCK_EX)
    json.dump(_Entry(address, os.getpid(), os.getppid(), name), file)
    file.flush()
    draft.rename(path)

    def withdraw() -> None:
        if held := _held.pop(path, None):
            path.unlink(missing_ok=True)
            held.close()

    return withdraw


def announced(name: str) -> str | None:
    """Returns the address that a living process announced under `name`, or None.

    Where several jobs use the name, the caller's own wins: the announcer that is the caller, its nearest ancestor, or
    else its sibling. Raises FeedError if that does not settle it.
    """
    entries = [entry for entry in _living() if entry.name == name]
    if len({entry.address for entry in entries}) > 1:
        entries = _nearest(entries)
    if len({entry.address for entry in entries}) > 1:
        found = ", ".join(f"{entry.address} (process {entry.pid})" for entry in sorted(entries))
        raise FeedError(
            f"Several jobs on this machine have a feed named {name!r}: {found}. "
            "Pass the address of the one you mean, or give the feeds different names."
        )
    return entries[0].address if entries else None


def announced_addresses(name: str | None = None) -> list[str]:
    """Every address that living processes announced, under `name` or under any."""
    return sorted({entry.address for entry in _living() if name in (None, entry.name)})


def _living() -> list[_Entry]:
    entries = []
    for path in _folder().glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                entries.append(_Entry(*json.load(file)))
            else:
                path.unlink()
    return entries


def _nearest(entries: list[_Entry]) -> list[_Entry]:
    me = psutil.Process()
    for process in (me, *me.parents()):
        if own := [entry for entry in entries if entry.pid == process.pid]:
            return own
    return [entry for entry in entries if entry.parent == os.getppid()] or entries


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"raydata-feed-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise FeedError(
            f"{folder} is {stat.filemode(found.st_mode)} and belongs to user {found.st_uid}. It says which cluster to "
            "trust, so it must be a folder of your own with mode 0700. Remove it, or set TMPDIR to another folder."
        )
    return folder


def _forget_in_child() -> None:
    # A forked child shares the locks, and would keep a dead parent's announcements alive.
    while _held:
        _held.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_in_child)
