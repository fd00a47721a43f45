"""Where a tar file's samples lie. A record is a run of members that share a key; native/tar/tar.c has the rules."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from raydata_feed import _native
from raydata_feed.columns.buffers import allocate, values_of
from raydata_feed.formats.records.framing import COPY_AGAIN, Frames, Framing, Records, Spans, binary_column
from raydata_feed.storage.base import Bytes, Ints, Storage

BLOCK = 512
SAMPLE_LIMIT = 1 << 30  # LIMIT in native/tar/tar.c
_DISK_HOP, _STORE_HOP = 2 << 10, 8 << 10  # bytes read for the next headers; on a store, a request costs more than they
_SEARCH_BYTES = 16 << 20
_HEADERS = (1 << 20) + 2 * BLOCK  # the most that one entry's headers take up
_TOO_LARGE = f"the sample is over the limit of {SAMPLE_LIMIT:,} bytes; write smaller samples"
PROBLEMS = {1: "a tar header in or right after this sample is damaged; " + COPY_AGAIN, 2: _TOO_LARGE}


class Phase(IntEnum):
    """How far a walk towards a sample's start has come."""

    SEARCHING = 0
    IN_STEP = 1
    KEYED = 2
    FOUND = 3


class Kind(IntEnum):
    FILE_DATA = 0
    HOLDS_TAR = 1
    NO_DATA = 2  # a link or a sparse file
    GAP = 3  # zeros where a header should be


class Members(NamedTuple):
    """The members of records, in order. A name is a key, a dot and an extension."""

    names: Bytes
    problems: Bytes  # one a record: 0, or a key of PROBLEMS
    gaps: Ints  # rows of (record, start, stop)
    # One entry a member.
    records: Ints
    starts: Ints
    stops: Ints
    name_starts: Ints
    key_stops: Ints
    name_stops: Ints
    kinds: Ints

    @staticmethod
    def of(records: Records) -> Members:
        size, problems = int((records.stops - records.starts).sum()), np.empty(len(records.starts), np.uint8)
        table, names = np.empty((size // BLOCK, 7), np.int64), np.empty(size, np.uint8)
        starts, stops = np.ascontiguousarray(records.starts), np.ascontiguousarray(records.stops)
        count = _native.list_tar_members(records.data, starts, stops, table, names, problems)
        table = table[:count]
        is_gap = table[:, -1] == Kind.GAP
        return Members(names, problems, table[is_gap, :3], *table[~is_gap].T.copy())

    def extensions(self) -> tuple[list[str], Ints]:
        """The extensions in lower case, and the index of each member's."""
        encoded = binary_column(self.names, self.key_stops + 1, self.name_stops).dictionary_encode()
        distinct: dict[str, int] = {}
        spellings = (value.decode(errors="backslashreplace").lower() for value in encoded.dictionary.to_pylist())
        codes = np.array([distinct.setdefault(name, len(distinct)) for name in spellings], np.int64)
        return list(distinct), codes[values_of(encoded.indices, np.int32)]

    def without(self, members: Ints) -> Members:
        return Members(self.names, self.problems, self.gaps, *(np.delete(field, members) for field in self[3:]))


class TarFraming(Framing):
    """A header does not say whether it starts a sample, so a guess needs a cut that `move_cuts` has placed."""

    lookahead = 8 * BLOCK
    limit = 2 * SAMPLE_LIMIT
    damage = "the tar file is truncated: it ends in or right after this sample, without an end marker; " + COPY_AGAIN

    def __init__(self, holds_tars: bool):
        self._holds_tars = holds_tars

    def frame(self, data: Bytes, spans: Spans) -> Frames:
        room = int((spans.end - spans.begin).sum()) // BLOCK + len(spans.begin)
        table, outcomes = spans.tables()
        records = np.empty((room, 3), np.int64)
        count = _native.frame_tar(data, table, outcomes, records)
        starts, stops, truncated = records[:count].T.copy()
        return Frames(starts, stops, truncated > 0, *outcomes.T)

    def is_plain(self, head: bytes) -> bool:
        return head[257:262] == b"ustar" and not head.startswith(b"\x1f\x8b")

    def misleads(self, records: Records) -> bool:
        return self._holds_tars or bool((Members.of(records).kinds == Kind.HOLDS_TAR).any())

    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        if remaining < BLOCK and self.is_plain(head):
            return self.damage
        if offset or self.is_plain(head):
            return _TOO_LARGE
        return f"this is not a tar file (it starts with {head[:12]!r}); a glob such as '*.tar' leaves it out"

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        """After a sample that is too large, the next one."""
        phase, key = int(Phase.IN_STEP), 0
        while phase not in (Phase.FOUND, Phase.SEARCHING) and offset < size:
            data = read(offset, offset + _HEADERS)
            walk = np.array([[0, len(data), phase, key]], np.int64)
            _native.seek_tar_samples(data, walk)
            step, _, phase, key = walk[0].tolist()
            if not step and phase != Phase.FOUND:
                return size
            offset += step
        return offset if phase == Phase.FOUND else size


def move_cuts(storage: Storage, shards: Ints, cuts: Ints, sample_bytes: int) -> Ints:
    """Moves each cut on to where one of the next samples seems to start. The answer depends on the content alone.

    A cut with no such place in reach lands on an odd offset, where no guess is accepted, so a scan settles it.
    """
    sizes = storage.sizes[shards]
    limits = np.minimum((cuts + max(64 * sample_bytes, 1 << 20)) | 1, sizes)
    offsets = cuts + -cuts % BLOCK
    phases, keys = np.where(cuts, Phase.SEARCHING, Phase.FOUND), np.zeros_like(cuts)
    hop = _DISK_HOP if storage.local else _STORE_HOP
    lengths = np.full_like(cuts, max(min(sample_bytes // 2, 1 << 20), hop))
    while len(active := np.flatnonzero((phases != Phase.FOUND) & (offsets < limits))):
        active = active[: max(int(np.cumsum(lengths[active]).searchsorted(_SEARCH_BYTES)), 1)]
        starts = offsets[active]
        stops = np.minimum(starts + lengths[active], sizes[active])
        ends = np.cumsum(stops - starts)
        data, places = allocate([int(ends[-1])]), ends - (stops - starts)
        storage.read_ranges(shards[active], starts, stops, data, places)
        walks = np.stack([places, ends, phases[active], keys[active]], axis=1)
        _native.seek_tar_samples(data, walks)
        steps, phases[active], keys[active] = walks[:, 0] - places, walks[:, 2], walks[:, 3]
        stuck = (steps == 0) & (phases[active] != Phase.FOUND)
        offsets[active] = np.where(stuck & (stops == sizes[active]), stops, starts + steps)
        # Once in step, a walk hops from header to header and needs none of the data between them.
        wider = np.minimum(lengths[active] * 3 // 2, 2 * _HEADERS)
        lengths[active] = np.where(stuck | (phases[active] == Phase.SEARCHING), wider, hop)
    moved: Ints = np.minimum(offsets, limits)
    return moved
