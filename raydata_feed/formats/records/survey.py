"""A look at all the records of small data, so that what first comes late has its place among the columns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from raydata_feed.formats.records.framing import Records
from raydata_feed.formats.records.source import RecordSource

_MOST_FILES = 4096
_GROUP = 256  # files that are asked of a store at once
_INFLATION = 4  # compressed files are looked at until they have given this many times the limit of small data


def is_small(source: RecordSource) -> bool:
    sizes = source.storage.sizes
    return len(sizes) <= _MOST_FILES and int(sizes.sum()) <= source.storage.tuning.always_scan_bytes


def survey(source: RecordSource) -> Iterator[Records]:
    """The undamaged records of small data, in bounded steps. Damage is left to be reported when it is read."""
    storage = source.storage
    filled, room = np.flatnonzero(storage.sizes), _INFLATION * storage.tuning.always_scan_bytes
    for start in range(0, len(filled), _GROUP):
        group = filled[start : start + _GROUP]
        with source.compressions.holding(group, np.zeros_like(group), storage.sizes[group]):
            for shard in group.tolist():
                with closing(source.scan(shard)) as scan:
                    for found in scan:
                        if not isinstance(found, Records):
                            break
                        yield found.select(~found.damaged)
                        if (room := room - len(found.data)) < 0:
                            return
