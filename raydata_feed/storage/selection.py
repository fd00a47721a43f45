"""Some of a listing's files, for formats whose folders hold more than their data."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from raydata_feed.storage.base import Bytes, Ints, OpenFile, Storage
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

    def revisions(self, shards: Ints | None = None) -> tuple[Revision, ...]:
        return self._storage.revisions(self._shards if shards is None else self._shards[shards])

    def versions(self) -> list[object]:
        versions = self._storage.versions()
        return [versions[shard] for shard in self._shards]
