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
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

_VARIANT = re.compile(r"\.rows-[0-9a-f]{32}")
_LOCK = "lock"  # each reader of a variant holds a shared lock on it, and its time says when the variant was last used
_TRIES, _PAUSE_SECONDS = 40, 0.05  # for entering a variant while it is being evicted


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raydata-feed")


def enter(home: str, key: str) -> tuple[str, int]:
    """Makes a variant if need be. Returns its path, and a descriptor that saves it from eviction until it is closed.

    One that is being evicted is made again once it has gone. If that takes long, this raises FileNotFoundError.
    """
    variant = os.path.join(home, f".rows-{key}")
    os.makedirs(os.path.dirname(home), exist_ok=True)
    for _ in range(_TRIES):
        with suppress(FileNotFoundError):
            if (lock := _try_to_enter(home, variant)) is not None:
                return variant, lock
        time.sleep(_PAUSE_SECONDS)
    raise FileNotFoundError(errno.ENOENT, "it is being removed", variant)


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


def _try_to_enter(home: str, variant: str) -> int | None:
    for folder in (home, variant):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        if os.stat(folder).st_uid != os.geteuid():  # who could then read the rows, or put in others
            raise OSError(errno.EACCES, "it belongs to another user")
    lock = os.open(os.path.join(variant, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    with suppress(OSError):  # a file system may have no locks
        os.utime(lock)
        if not _took(lock, fcntl.LOCK_SH):
            os.close(lock)
            return None
    return lock


def _evict(variant: str) -> None:
    """Leaves one that is in use. It helps a reader that is already removing it, or else the next would go as well."""
    with suppress(OSError), ExitStack() as held:
        # Listed before the lock is tried, so that none belongs to a job that makes this variant again.
        files = [name for name in os.listdir(variant) if name != _LOCK]
        with suppress(FileNotFoundError):  # its removal has begun
            lock = held.enter_context(open(os.path.join(variant, _LOCK), "r+b")).fileno()
            if _took(lock, fcntl.LOCK_EX):
                files.append(_LOCK)
            elif _took(lock, fcntl.LOCK_SH):
                return
        for name in files:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(variant, name))
        os.rmdir(variant)


def _took(lock: int, kind: int) -> bool:
    """A lock that was removed after it was opened guards nothing."""
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(lock).st_nlink > 0


def _last_used(variant: str) -> float:
    try:
        return os.path.getmtime(os.path.join(variant, _LOCK))
    except OSError:
        return 0
