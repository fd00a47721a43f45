"""Some of a listing's files, for formats whose folders hold more than their data."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.storage.base import Bytes, Ints, OpenFile, Storage
from raydata_feed.storage.listing import Paths, entries
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.revisions import Revision


class Selection(Storage):
    """These files of another storage, in this order."""

    def __init__(self, storage: Storage, shards: Sequence[int] | Ints):
        self._storage, self._shards = storage, np.array(shards, np.int64)
        self.paths, self.sizes = [storage.paths[shard] for shard in self._shards], storage.sizes[self._shards]
        self.local, self.tuning = storage.local, storage.tuning
        self._modified = storage.modified[self._shards]

    def read_ranges(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints) -> None:
        self._storage.read_ranges(self._shards[shards], starts, stops, out, places)

    def open(self, shard: int) -> OpenFile:
        return self._storage.open(int(self._shards[shard]))

    def keep(self, shards: Ints) -> None:
        self._storage.keep(self._shards[shards])

    def holding(self, shards: Ints, starts: Ints, stops: Ints) -> AbstractContextManager[None]:
        return self._storage.holding(self._shards[shards], starts, stops)

    def confirm(self, shard: int) -> None:
        self._storage.confirm(int(self._shards[shard]))

    def revisions(self) -> tuple[Revision, ...]:
        return self._storage.revisions()


def select(storage: Storage, paths: Paths, wanted: Sequence[bool]) -> Storage:
    """The wanted files, and those that `paths` name outright. If none is wanted, all stay, for the format to refuse."""
    named = {str(entry) if isinstance(entry, Address) else os.path.abspath(entry) for entry in entries(paths)}
    shards = [shard for shard, path in enumerate(storage.paths) if wanted[shard] or path in named]
    if not any(wanted):
        return storage
    kept = Selection(storage, shards)
    for folder in sorted(named.difference(storage.paths)):
        start = folder.rstrip("/") + "/"
        inside = [path for path in storage.paths if path.startswith(start)]
        if inside and not any(path.startswith(start) for path in kept.paths):
            raise DataError("no file in this folder is like the others; leave it out, or name its files", folder)
    return kept


def first_bytes(storage: Storage, size: int) -> list[bytes]:
    """Up to `size` bytes from the start of every file."""
    heads = storage.read_heads(np.arange(len(storage.sizes)), size)
    return [head[:stored].tobytes() for head, stored in zip(heads, storage.sizes.tolist(), strict=True)]
