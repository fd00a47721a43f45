"""Provenance: the records that each row was made of. Rows carry it only while `origins` reads them.

An origin cannot say this: a packed row has many records, and its origin, which keys random choices, is only a hash.
A record is three numbers: its source's index among those of the whole pipeline, its shard, and its offset.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import items_of, ragged, running_total, values_of, wrap

Ints: TypeAlias = NDArray[np.int64]
UNKNOWN = -1  # stands for one of a record's numbers, and then for those after it too


class Provenance(NamedTuple):
    counts: Ints  # by row, its number of records
    records: Ints  # a line of (source, shard, offset) for each, row after row

    @staticmethod
    def of_records(source: int, shards: NDArray[np.integer], offsets: Ints) -> Provenance:
        """For rows that are each one record."""
        return Provenance(np.ones_like(offsets), np.column_stack([np.full_like(offsets, source), shards, offsets]))

    @staticmethod
    def from_arrow(column: pa.Array) -> Provenance:
        offsets, items = items_of(column)
        return Provenance(np.diff(offsets) // 3, values_of(items, np.int64).reshape(-1, 3))

    def to_arrow(self) -> pa.Array:
        return ragged(3 * self.counts, wrap(self.records.reshape(-1)))

    def regrouped(self, count: int, children: Ints, parents: Ints) -> Provenance:
        """That of `count` new rows, where row `parents[i]` went into new row `children[i]`. `children` ascends."""
        counts = self.counts[parents]
        ends = running_total(counts)
        picks = (running_total(self.counts)[parents] - ends[:-1]).repeat(counts) + np.arange(ends[-1])
        return Provenance(np.diff(ends[np.searchsorted(children, np.arange(count + 1))]), self.records[picks])

    def shared(self, count: int) -> Provenance:
        """That of `count` new rows, made in an unknown way. Each has one record, with what all these agree on."""
        agreed = np.logical_and.accumulate((self.records == self.records[0]).all(axis=0))
        return Provenance(np.ones(count, np.int64), np.tile(np.where(agreed, self.records[0], UNKNOWN), (count, 1)))
