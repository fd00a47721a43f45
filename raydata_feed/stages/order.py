"""Stages that decide which rows go where. They are descriptions: the coordinator and the loaders carry them out."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from raydata_feed.ordering import RULES_OF_VERSION_1, Rules
from raydata_feed.stages.padding import Padding
from raydata_feed.stages.stage import Stage
from raydata_feed.storage.listing import Path

Remainder = Literal["keep", "drop", "pad"]

CACHE_BYTES = 16 << 30
VALID = "_valid"  # the column that remainder="pad" adds


@dataclass(frozen=True)
class Shuffle(Stage):
    kind = "shuffle"
    shuffles = reorders = True
    row_by_row = False
    seed: int
    buffer_bytes: int | None  # None is the default, which the sources of a mixture share

    def arguments(self) -> dict[str, object]:
        return {"seed": self.seed, "buffer_bytes": self.buffer(RULES_OF_VERSION_1)}  # the default, as first written

    def buffer(self, rules: Rules, share: float = 1) -> int:
        """The bytes that it mixes at a time, in a source that has this share of the default."""
        return self.buffer_bytes or max(int(rules.buffer_bytes * share), rules.least_buffer_bytes)


@dataclass(frozen=True)
class Batch(Stage):
    kind = "batch"
    batches, row_by_row = True, False
    size: int
    remainder: Remainder | None  # None is "keep", not asked for by name
    padding: Padding | None = None

    @property
    def pads_with_values(self) -> bool:
        return bool(self.padding and self.padding.has_values)

    def __post_init__(self) -> None:
        if self.remainder is not None and self.remainder not in get_args(Remainder):
            raise ValueError(f"remainder is {self.remainder!r}; it must be 'keep', 'drop' or 'pad'")


class Fingerprint(NamedTuple):
    """What a named cache's rows are made from."""

    digest: str  # of the files, the stages, the code and the packages
    paths: tuple[str, ...]  # the strings in that code, any of which may name a file or folder that it reads


@dataclass(frozen=True)
class Cache(Stage):
    """It leaves no trace in the order or in a checkpoint."""

    kind = "cache"
    caches = True
    max_bytes: int  # on each reader, or with a name, of all that has this name in the folder
    folder: str | None
    name: str | None = None
    version: str | int | None = None
    before: tuple[Stage, ...] = ()  # the stages whose result it holds, once the pipeline is compiled
    fingerprint: Fingerprint | None = None  # of a named cache, once a feed starts

    def __post_init__(self) -> None:
        if self.name is not None:
            check_cache_name(self.name)
        if isinstance(self.version, bool) or not isinstance(self.version, str | int | None):
            raise TypeError(f"version is {self.version!r}; it must be a string or an integer")
        if self.name is None and self.version is not None:
            raise ValueError("version= is for a cache that lasts from run to run. Give name= too")


def check_cache_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII)):
        raise ValueError(
            f"name is {name!r}; it must be 1 to 100 letters, digits, '_', '.' or '-', and start with neither of the "
            "last two. To say where the cache goes, give folder="
        )


def cache_folder(folder: Path | None) -> str | None:
    if folder and "://" in os.fsdecode(folder):
        raise ValueError(f"folder is {folder!r}, but the cache is on each reader's own disk. Give a local path")
    return os.path.abspath(os.path.expanduser(folder)) if folder else None
