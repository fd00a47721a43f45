"""Tells the zeros that end a tar archive from holes, such as a broken download leaves.

A *gap* is a run of zeros where a header should be. An archive ends with two blocks of zeros, and then with as many as
make its length a multiple of its writer's blocking factor. A gap that no such ending explains is a *hole*, and the
samples on both sides of it are bad, since either may have lost members or content.

Archives may be joined with `cat`, so a length counts from the end of the archive before. Most gaps can be judged
without knowing that. For the others, the file is scanned once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from raydata_feed.formats.records.framing import COPY_AGAIN, Break, Records
from raydata_feed.formats.webdataset.tar import BLOCK, Members
from raydata_feed.storage.base import Ints

_MARKER = 2 * BLOCK
_USUAL_FACTOR = 20  # of GNU tar and Python's tarfile
_RECORD_ZEROS = 1 << 20  # ZEROS_LIMIT in native/tar/tar.c: a gap this long may go on in the next record
# Any zeros at a file's end fit some factor, so only those in use count.
_OTHER_FACTORS = (10, 126, *(1 << power for power in range(1, 14)))
# Many archives of the usual factor have a multiple of these as their length, so they may explain only a small share.
_ROUND_FACTORS, _ROUND_SHARE = (40, 60, 80, 100, 200, 400, 1000), 1 / 8


class _Gap(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def pads(self, archive: int, factor: int) -> bool:
        """Whether a writer with this blocking factor would end the archive that starts at `archive` so."""
        return _MARKER <= self.size < _MARKER + factor * BLOCK and (self.stop - archive) % (factor * BLOCK) == 0

    def is_usual(self, archive: int) -> bool:
        return self.size == _MARKER or self.pads(archive, _USUAL_FACTOR)

    def other_factors(self, archive: int) -> set[int]:
        """The less usual blocking factors that would explain it."""
        small = self.size <= _ROUND_SHARE * (self.stop - archive)
        factors = _OTHER_FACTORS + (_ROUND_FACTORS if small else ())
        return {factor for factor in factors if self.start > archive and self.pads(archive, factor)}

    def ends_file(self, archive: int) -> bool:
        short = self.start > archive and self.size < _MARKER + _USUAL_FACTOR * BLOCK
        return short or self.is_usual(archive) or bool(self.other_factors(archive))

    def joins(self, archive: int, following: _Gap | None) -> bool:
        """Whether it ends an archive that another follows. `following` is the next gap."""
        before_empty_archive = _Gap(self.start, self.stop - _USUAL_FACTOR * BLOCK)
        if self.is_usual(archive) or before_empty_archive.is_usual(archive):
            return True
        factors = self.other_factors(archive)
        if following and following.size > _MARKER and following.pads(archive, _USUAL_FACTOR):
            # Lost pages and download chunks are aligned just like padding, and this looks like one archive around one.
            return any(factor > _USUAL_FACTOR and following.pads(self.stop, factor) for factor in factors)
        return bool(factors)


class _Judged(NamedTuple):
    holes: list[_Gap]
    joins: list[_Gap]


class Gaps:
    """Finds the records beside holes, and keeps what it learns of each file that it scans."""

    def __init__(self) -> None:
        self._scanned: dict[int, _Judged] = {}

    def errors(
        self, records: Records, members: Members, scan: Callable[[int], Iterable[Records | Break]]
    ) -> dict[int, str]:
        """The cause for each record beside a hole. `scan` gives all of a shard."""
        errors: dict[int, str] = {}
        for record, gap in _gaps(records, members):
            shard, start = int(records.shards[record]), int(records.offsets[record])
            stop = start + int(records.stops[record] - records.starts[record])
            # The framing cuts a gap in two unless it is usual, or ends the file, or has the same sample on both sides.
            whole = gap.start > start and _MARKER <= gap.size < _RECORD_ZEROS
            if whole and (gap.is_usual(0) or (gap.stop == stop and gap.ends_file(0))):
                continue
            if shard not in self._scanned:
                self._scanned[shard] = _judge(scan(shard))
            for hole in self._scanned[shard].holes:
                if hole.start == gap.start or (hole.stop == gap.stop and gap.stop < stop):
                    errors[record] = (
                        f"the tar file has {hole.size:,} bytes of zeros from offset {hole.start}, which are no end "
                        "marker, so samples are lost, as after a broken download; "
                        + COPY_AGAIN
                        + ". If it is whole, pack it again with tar's default blocking factor"
                    )
        return errors

    def past_padding(self, shards: Ints, offsets: Ints) -> Ints:
        """Moves the offset of a record that starts within the padding of the archive before it on to its header."""
        for shard in np.intersect1d(shards, list(self._scanned)).tolist() if self._scanned else ():
            for gap in self._scanned[shard].joins:
                offsets = np.where((shards == shard) & (offsets == gap.start + BLOCK), gap.stop, offsets)
        return offsets


def _gaps(records: Records, members: Members) -> Iterable[tuple[int, _Gap]]:
    """Each gap, or the part of it that lies in a record, with that record's index."""
    for record, start, stop in members.gaps.tolist():
        base = int(records.offsets[record] - records.starts[record])
        yield record, _Gap(base + start, base + stop)


def _judge(scanned: Iterable[Records | Break]) -> _Judged:
    gaps: list[_Gap] = []
    end = 0
    for records in scanned:
        if isinstance(records, Records):
            end = int(records.offsets[-1] + records.stops[-1] - records.starts[-1])
            for _, gap in _gaps(records, Members.of(records)):
                goes_on = gaps and gaps[-1].stop == gap.start
                gaps.append(_Gap(gaps.pop().start, gap.stop) if goes_on else gap)
    judged, archive = _Judged([], []), 0
    for gap, following in zip_longest(gaps, gaps[1:]):
        if gap.ends_file(archive) if gap.stop == end else gap.joins(archive, following):
            judged.joins.append(gap)
            archive = gap.stop
        else:
            judged.holes.append(gap)
    return judged
