"""Tells which of a source's files a checkpoint knew, when others have been added.

A checkpoint has no room for names: it holds the files' count, their total size and a digest. So the likely choices are
tried in turn, and the digest confirms one.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import numpy as np

from raydata_feed.formats.source import Source
from raydata_feed.plan.sizes import Files
from raydata_feed.plan.windows import Ints
from raydata_feed.storage.listing import relative_names

SEARCHED_NAMES = 5_000_000  # that are hashed before the search gives up, which takes a second or two
MOST_CHOICES = 20_000  # where there are no more ways to choose the added files, all are tried


def digest(*parts: str | bytes) -> str:
    data = b"\0".join(part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def brief(value: Any) -> str:
    """A shorter digest, of JSON."""
    return digest(json.dumps(value))[:8]


def described_files(names: Sequence[str], sizes: Ints) -> list[Any]:
    return [len(names), int(sizes.sum()), digest("\0".join(names), sizes.astype("<i8").tobytes())]


def described_options(columns: list[str], arguments: dict[str, object]) -> str:
    return digest(json.dumps([columns, arguments], sort_keys=True))


@dataclass(frozen=True)
class Listing:
    """A source's files, with no way to read them."""

    names: Sequence[str]
    sizes: Ints
    stored: tuple[Ints, Ints] | None  # each one's bytes, and when it was written
    columns: list[str]
    arguments: dict[str, object]

    @staticmethod
    def of(source: Source) -> Listing:
        shards = source.shards
        return Listing(shards.names, shards.sizes, source.stored(), sorted(source.bound_columns()), source.arguments())

    def options(self, kept: Ints) -> str:
        """The digest of the options that the source had with only these files."""
        arguments = dict(self.arguments)
        if self.stored is not None and "bytes" in arguments:  # of formats whose shards are sized in rows
            arguments["bytes"] = int(self.stored[0][kept].sum())
        return described_options(self.columns, arguments)

    def find(self, files: Files) -> Ints | None:
        """The places of these files in the list, if they are found there unchanged."""
        if not 0 < files.number < len(self.names):
            return None
        fitting = (kept for kept in self._choices(files) if self.sizes[kept].sum() == files.size)
        moved: dict[bytes, Ints] = {}
        for kept in islice(fitting, max(8, SEARCHED_NAMES // files.number)):
            names = [self.names[place] for place in kept.tolist()]
            if brief(described_files(names, self.sizes[kept])) == files.digest:
                return kept
            # Names are relative to the folder that holds all files, which new ones may have moved up.
            shorter = relative_names(names)
            if shorter[0] != names[0] and brief(described_files(shorter, self.sizes[kept])) == files.digest:
                moved[kept.tobytes()] = kept
        # Two folders may hold files of the same names and sizes.
        return next((kept for kept in moved.values() if len(moved) == 1 or self._are_oldest(kept)), None)

    def _are_oldest(self, kept: Ints) -> bool:
        return self.stored is not None and bool(self.stored[1][kept].max() < np.delete(self.stored[1], kept).min())

    def _choices(self, files: Files) -> Iterator[Ints]:
        count, places = files.number, np.arange(len(self.names))
        added = len(places) - count
        yield places[:count]
        yield places[added:]
        if self.stored is not None:
            yield np.sort(np.argsort(self.stored[1], kind="stable")[:count])
        for names in (self.names, [name.rpartition("/")[2] for name in self.names]):
            # The lowest numbers, where part-9 comes before part-10.
            padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
            yield np.sort(sorted(places.tolist(), key=padded.__getitem__)[:count])
        ends = np.append(0, np.cumsum(self.sizes))
        for first in np.flatnonzero(ends[count:] - ends[:-count] == files.size).tolist():
            yield places[first : first + count]
        for first in np.flatnonzero(ends[added:] - ends[:-added] == ends[-1] - files.size).tolist():
            yield np.delete(places, slice(first, first + added))
        if min(added, count) < 20 and math.comb(len(places), added) <= MOST_CHOICES:
            yield from (np.delete(places, list(new)) for new in combinations(range(len(places)), added))


def gaps(kept: Ints, count: int) -> tuple[int, ...]:
    """The start and stop of each run of `range(count)` that is not in `kept`."""
    absent = np.ones(count, np.int8)
    absent[kept] = 0
    return tuple(np.flatnonzero(np.diff(absent, prepend=0, append=0)).tolist())
