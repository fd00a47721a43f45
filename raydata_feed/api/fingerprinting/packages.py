"""Which code is installed, and so is known by its package's record of files rather than by looking into it."""

from __future__ import annotations

import hashlib
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_OWN = Path(__file__).parents[2]
_SITE = re.compile(r".*/(site|dist)-packages(?=/)")


def is_own(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "raydata_feed"


def installed_in(file: str | None) -> str | None:
    """The folder of packages that holds a module's file, "" for Python's own modules, and None for the user's."""
    if file and (found := _SITE.match(file)):
        return found[0]
    return "" if file and file.startswith(_standard_library()) else None


@cache
def own_code() -> str:
    """A digest of this library, whose version number alone would miss the changes between releases."""
    files = sorted(file for file in _OWN.rglob("*") if file.suffix in (".py", ".so"))
    return _digest(files)


def installed_packages(more: Iterable[str]) -> tuple[str, str]:
    """Python's version, and a digest of every package in the usual folders and in `more`.

    Any package may import any other while it runs, so all count. A record has a hash of each of its package's files,
    and so changes when one is installed again with the same version and other code.
    """
    folders = {*site.getsitepackages(), *more, site.getusersitepackages() if site.ENABLE_USER_SITE else ""}
    files: list[Path] = []
    for folder in sorted({os.path.realpath(folder) for folder in folders if os.path.isdir(folder)}):
        for pattern in ("*.dist-info/METADATA", "*.dist-info/RECORD", "*.egg-info/PKG-INFO"):
            files += sorted(Path(folder).glob(pattern))
    return sys.version, _digest(files)


@cache
def _standard_library() -> tuple[str, ...]:
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


def _digest(files: Iterable[Path]) -> str:
    state = hashlib.sha256()
    for file in files:
        state.update(hashlib.sha256(file.read_bytes()).digest())
    return state.hexdigest()
