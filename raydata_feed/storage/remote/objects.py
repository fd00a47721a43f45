"""Files in an object store, or anywhere else where a request costs far more than a byte.

Most clients cannot tie a read to one version of an object. So a file is compared with its listing when it is opened,
and is opened again for each new reader, after some seconds, after a failed read, and before damage in it is reported.
"""

from __future__ import annotations

import threading
import time
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from raydata_feed.errors import DataError
from raydata_feed.storage.base import CHANGED, Bytes, Ints, OpenFile, Storage
from raydata_feed.storage.remote.clients.base import RemoteFile
from raydata_feed.storage.remote.requests import REFUSED, current_caller, side_by_side
from raydata_feed.storage.remote.store import Store
from raydata_feed.storage.revisions import Revision
from raydata_feed.storage.tuning import DEFAULT, Tuning

REQUEST_BYTES = 4 << 20
_LEAST_KEPT = 16 << 10  # what a smaller range counts as, so that there are few of them
_GAP_SHARE = 32  # a gap is read with its neighbours if it is at most this fraction of the next range
_OPEN_OBJECTS, _OPEN_FILES = 4096, 128  # where a client opens them cheaply, and where each may hold a descriptor
_FIRST_AHEAD, _MOST_AHEAD = 64 << 10, 2 << 20
_ALL_AHEAD = 64 << 20  # that a storage's open files share


class _Range(NamedTuple):
    shard: int
    start: int
    stop: int
    place: int


@dataclass
class _Request:
    shard: int
    start: int
    stop: int
    ranges: list[_Range]


@dataclass
class _Opened:
    file: RemoteFile
    when: float
    read: bool = False


class RemoteStorage(Storage):
    local = False

    def __init__(
        self, paths: Sequence[str], stores: Sequence[Store], sizes: Ints, modified: Ints, tuning: Tuning = DEFAULT
    ):
        """One entry a file. Times are in nanoseconds, or 0 where the store has none."""
        self.paths, self._stores, self.sizes, self._modified = paths, stores, sizes, modified
        self._tags = np.zeros(len(paths), np.uint32)  # a hash of the ETag first seen, which a listing lacks
        self._kept: dict[int, list[tuple[int, Bytes]]] = {}  # by shard; a list is replaced, never changed
        self._held: dict[int, dict[int, list[tuple[int, Bytes]]]] = {}  # the same for each open `holding`
        self.tuning, self._room = tuning, tuning.kept_bytes
        self._most_open = _OPEN_OBJECTS if all(store.client.opens_cheaply for store in set(stores)) else _OPEN_FILES
        self._opened: OrderedDict[int, _Opened] = OrderedDict()
        self._lock = threading.Lock()
        self.reading: WeakSet[OpenFile] = WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = self.__dict__ | {"_kept": dict(self._kept), "_opened": OrderedDict(), "_lock": None}
        return state | {"_held": {}, "reading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock(), _tags=state["_tags"].copy(), reading=WeakSet())

    def read_ranges(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints) -> None:
        self._read(shards, starts, stops, out, places, keep=True)

    def keep(self, shards: Ints) -> None:
        sizes = self.sizes[shards]
        ends = np.cumsum(sizes)
        data = np.empty(int(sizes.sum()), np.uint8)
        self._read(shards, np.zeros_like(sizes), sizes, data, ends - sizes, keep=False)
        with self._lock:
            for shard, start, stop in zip(shards.tolist(), (ends - sizes).tolist(), ends.tolist(), strict=True):
                self._kept[shard] = [(0, data[start:stop])]

    @contextmanager
    def holding(self, shards: Ints, starts: Ints, stops: Ints) -> Iterator[None]:
        stops = np.maximum(np.minimum(stops, self.sizes[shards]), starts)
        bounds, held = np.append(0, np.cumsum(stops - starts)), defaultdict(list)
        if bounds[-1] <= self.tuning.batch_bytes:
            data = np.empty(bounds[-1], np.uint8)
            self._read(shards, starts, stops, data, bounds[:-1], keep=False)
            for shard, start, part in zip(shards.tolist(), starts.tolist(), np.split(data, bounds[1:-1]), strict=True):
                held[shard].append((start, part))
        self._held[id(held)] = held
        try:
            yield
        finally:
            del self._held[id(held)]

    def confirm(self, shard: int) -> None:
        if (opened := self._opened.get(shard)) and opened.read:
            self._forget(shard)
            self._check(shard)

    def open(self, shard: int) -> OpenFile:
        return _ReadAhead(self, shard)

    def revisions(self, shards: Ints | None = None) -> tuple[Revision, ...]:
        paths = defaultdict(list)
        for shard in range(len(self.paths)) if shards is None else shards.tolist():
            paths[self._stores[shard]].append(self._path(shard))
        return tuple(filter(None, (store.client.revision(own) for store, own in paths.items())))

    def held_from(self, shard: int, start: int) -> Bytes | None:
        """The range that an open `holding` has from exactly there."""
        held = (entry for each in self._held.copy().values() for entry in each.get(shard, ()))
        return next((data for first, data in held if first == start), None)

    def _read(self, shards: Ints, starts: Ints, stops: Ints, out: Bytes, places: Ints, keep: bool) -> None:
        def fetch(request: _Request) -> None:
            data = self._fetch(request.shard, request.start, request.stop)
            for part in request.ranges:
                _copy(data, request.start, part, out)
            with self._lock:
                if keep and (cost := max(len(data), _LEAST_KEPT)) <= self._room:
                    self._room -= cost
                    self._kept[request.shard] = [*self._kept.get(request.shard, ()), (request.start, data)]

        ranges = list(map(_Range, shards.tolist(), starts.tolist(), stops.tolist(), places.tolist()))
        requests = _requests([gap for wanted in ranges for gap in self._from_kept(wanted, out)])
        # Opened first, so that the requests to one file do not each open it. With more files than stay open, only
        # those that no request would open.
        files = {wanted.shard for wanted in ranges}
        if len(files) > self._most_open // 2:
            files -= {request.shard for request in requests}
        side_by_side(self._check, [shard for shard in files if not self._trusted(shard)])
        side_by_side(fetch, requests)

    def _from_kept(self, wanted: _Range, out: Bytes) -> Iterator[_Range]:
        """Copies what is kept or held of a range, and yields the rest."""
        shard, start, stop, place = wanted
        found = [entry for each in [self._kept, *self._held.copy().values()] for entry in each.get(shard, ())]
        for first, data in [*sorted(found, key=itemgetter(0)), (stop, out[:0])]:
            if start < (gap_end := min(first, stop)):
                yield _Range(shard, start, gap_end, place + start - wanted.start)
            if first >= stop:
                return
            _copy(data, first, wanted, out)
            start = max(start, first + len(data))

    def _fetch(self, shard: int, start: int, stop: int) -> Bytes:
        def request() -> Bytes:
            try:
                opened = self._open(shard)
                data = opened.file.read_at(stop - start, start)
                opened.read = True
                if len(data) != stop - start:
                    raise OSError(f"{len(data):,} of {stop - start:,} bytes arrived")
            except BaseException:
                self._forget(shard)
                raise
            return np.frombuffer(data, np.uint8)

        try:
            return self._stores[shard].ask(self._path(shard), request)
        except DataError as error:
            failure = error
        if failure.cause.startswith(REFUSED):  # as a store does for an object that is gone
            self._check(shard)
        raise failure

    def _check(self, shard: int) -> None:
        self._stores[shard].ask(self._path(shard), lambda: self._open(shard))

    def _trusted(self, shard: int) -> _Opened | None:
        opened = self._opened.get(shard)
        oldest = max(time.monotonic() - self.tuning.trust_seconds, current_caller().began)
        return opened if opened and opened.when >= oldest else None

    def _open(self, shard: int) -> _Opened:
        if opened := self._trusted(shard):
            return opened
        now = time.monotonic()
        try:
            file = self._stores[shard].client.open(self._path(shard), int(self.sizes[shard]))
        except FileNotFoundError:
            file = None
        if file is None:
            raise DataError("the file was removed after the dataset was made", self.paths[shard])
        if not self._as_listed(shard, file):
            raise DataError(CHANGED, self.paths[shard])
        opened = _Opened(file, now)
        with self._lock:  # a file closes once the last thread that reads it lets go
            self._opened[shard] = opened
            self._opened.move_to_end(shard)
            if len(self._opened) > self._most_open:
                self._opened.popitem(last=False)
        return opened

    def _as_listed(self, shard: int, file: RemoteFile) -> bool:
        listed = int(self._modified[shard])
        moved = file.modified and listed and abs(file.modified - listed) >= file.precision
        if file.size != self.sizes[shard] or moved:
            return False
        tag = zlib.crc32(file.tag) or 1
        self._tags[shard] = self._tags[shard] or tag
        return bool(self._tags[shard] == tag)

    def _forget(self, shard: int) -> None:
        with self._lock:
            self._opened.pop(shard, None)

    def _path(self, shard: int) -> str:
        return self.paths[shard].removeprefix(self._stores[shard].prefix)


class _ReadAhead(OpenFile):
    """Reads further ahead the more has been read, so that a look at a file's head stays cheap."""

    def __init__(self, storage: RemoteStorage, shard: int):
        super().__init__(storage, shard)
        self._held_from, self._reading = storage.held_from, storage.reading
        self._reading.add(self)
        self._ahead: Bytes = np.zeros(0, np.uint8)

    def read(self, size: int) -> Bytes:
        if (held := self._held_from(self._shard, self.offset)) is not None and len(held) > len(self._ahead):
            self._ahead = held
        if len(self._ahead) < size:
            most = min(_MOST_AHEAD, _ALL_AHEAD // len(self._reading))
            stop = self.offset + max(size, min(max(self.offset, _FIRST_AHEAD), most))
            more = self._storage.read(self._shard, self.offset + len(self._ahead), stop)
            self._ahead = np.concatenate([self._ahead, more])
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        self.offset += len(data)
        return data

    def close(self) -> None:
        self._ahead = np.zeros(0, np.uint8)


def _requests(ranges: list[_Range]) -> list[_Request]:
    """Joins ranges that overlap or nearly touch, and cuts what is longer than REQUEST_BYTES."""
    joined: list[_Request] = []
    for part in sorted(ranges):
        last = joined[-1] if joined else None
        if last and last.shard == part.shard and part.start - last.stop <= (part.stop - part.start) // _GAP_SHARE:
            last.stop = max(last.stop, part.stop)
            last.ranges.append(part)
        else:
            joined.append(_Request(part.shard, part.start, part.stop, [part]))
    return [
        _Request(run.shard, start, min(start + REQUEST_BYTES, run.stop), run.ranges)
        for run in joined
        for start in range(run.start, run.stop, REQUEST_BYTES)
    ]


def _copy(data: Bytes, offset: int, wanted: _Range, out: Bytes) -> None:
    """Puts what `data`, which starts at `offset` of the file, holds of a range in its place."""
    start, stop, shift = max(offset, wanted.start), min(offset + len(data), wanted.stop), wanted.place - wanted.start
    if start < stop:
        out[start + shift : stop + shift] = data[start - offset : stop - offset]
