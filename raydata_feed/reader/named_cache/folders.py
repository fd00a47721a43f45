"""Where named caches lie, and their removal.

A cache is the folder `<folder>/<name>`. In it is a variant, `.rows-<key>`, for each pipeline that has used the name.
Variants are hidden, so that a cache beside the data is never listed as data, and only they are ever removed.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO

_VARIANT = re.compile(r"\.rows-[0-9a-f]{32}")
_LOCK = "lock"  # each reader of a variant holds a shared lock on it, and its time says when the variant was last used


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raydata-feed")


def enter(home: str, key: str) -> tuple[str, int]:
    """Makes a variant if need be. Returns its path, and a descriptor that saves it from eviction until it is closed."""
    variant = os.path.join(home, f".rows-{key}")
    os.makedirs(os.path.dirname(home), exist_ok=True)
    for folder in (home, variant):
        os.makedirs(folder, 0o700, exist_ok=True)
        if os.stat(folder).st_uid != os.geteuid():  # who could then read the rows, or put in others
            raise OSError(errno.EACCES, "it belongs to another user")
    lock = os.open(os.path.join(variant, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    with suppress(OSError):  # a file system may have no locks
        os.utime(lock)
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return variant, lock


def variants(home: str) -> list[str]:
    try:
        return [os.path.join(home, name) for name in os.listdir(home) if _VARIANT.fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def size_of(variant: str) -> int:
    size = 0
    with suppress(FileNotFoundError), os.scandir(variant) as files:
        for file in files:
            with suppress(FileNotFoundError):
                size += file.stat().st_size
    return size


def make_room(home: str, own: str, has_room: Callable[[], bool]) -> bool:
    """Removes other variants, the longest unused first, until there is room. Returns whether there is."""
    for variant in sorted(set(variants(home)) - {own}, key=_last_used):
        if has_room():
            return True
        _evict(variant)
    return has_room()


def remove(home: str) -> int:
    """Removes all of a cache's variants, in use or not. Returns their bytes."""
    found, freed = variants(home), 0
    for variant in found:
        freed += size_of(variant)
        shutil.rmtree(variant, ignore_errors=True)
        freed -= size_of(variant)
    if found:
        with suppress(OSError):  # it holds something else too
            os.rmdir(home)
    return freed


def _evict(variant: str) -> None:
    """Leaves one that is in use. It helps a reader that is already removing it, or else the next would go as well."""
    with suppress(OSError), ExitStack() as held:
        with suppress(FileNotFoundError):  # its removal has begun
            lock = held.enter_context(open(os.path.join(variant, _LOCK), "r+b"))
            if not _took(lock, fcntl.LOCK_EX) and _took(lock, fcntl.LOCK_SH):
                return
        shutil.rmtree(variant, ignore_errors=True)


def _took(lock: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _last_used(variant: str) -> float:
    try:
        return os.path.getmtime(os.path.join(variant, _LOCK))
    except OSError:
        return 0
