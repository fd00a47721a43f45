"""A look at all the records of small data, so that what first comes late has its place among the columns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from raydata_feed.formats.records.framing import Records
from raydata_feed.formats.records.source import RecordSource

_INFLATION = 4  # compressed files are small while their contents are within this many times the limit


class SmallData:
    """Gives the undamaged records in bounded steps, as often as asked. Damage is reported when an epoch reads it."""

    def __init__(self, source: RecordSource):
        self._source = source
        self.whole = True  # until the contents prove too large, and the records end early

    @staticmethod
    def of(source: RecordSource) -> SmallData | None:
        """None for large data."""
        records, stored, _ = source.heads
        contents = source.storage.sizes.sum() * max(1, len(records.data) / max(stored.sum(), 1))
        small = source.storage.small and contents <= _INFLATION * source.storage.tuning.always_scan_bytes
        return SmallData(source) if small else None

    def __iter__(self) -> Iterator[Records]:
        source, storage = self._source, self._source.storage
        filled, room = np.flatnonzero(storage.sizes), _INFLATION * storage.tuning.always_scan_bytes
        storage.keep(filled)  # or the first epoch would download them again
        source.compressions.check(filled)
        for shard in filled.tolist():
            with closing(source.scan(shard)) as scan:
                for found in scan:
                    if isinstance(found, Records):
                        yield found.select(~found.damaged)
                        if (room := room - int((found.stops - found.starts).sum())) < 0:
                            self.whole = False
                            return
