"""Files that were added within an epoch. Until it ends, stages see the others under the numbers that they had."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.origin import Rows, with_shards


class AddedShards(NamedTuple):
    runs: tuple[int, ...] = ()  # the start and stop of each run of them

    def numbers(self, shards: NDArray[np.integer]) -> NDArray[np.integer]:
        """The numbers that these shards had. A negative one stays as it is."""
        if not self.runs:
            return shards
        starts, stops = np.reshape(self.runs, (-1, 2)).T
        return shards - running_total(stops - starts)[np.searchsorted(stops, shards, "right")]

    def shards(self, numbers: NDArray[np.integer]) -> NDArray[np.integer]:
        """Undoes `numbers`."""
        if not self.runs:
            return numbers
        starts, stops = np.reshape(self.runs, (-1, 2)).T
        added = running_total(stops - starts)
        return numbers + added[np.searchsorted(starts - added[:-1], numbers, "right")]

    def as_before(self, rows: Rows) -> Rows:
        """The rows with the origins that they had before the files were added."""
        return with_shards(rows, self.numbers) if self.runs else rows

    def as_now(self, rows: Rows) -> Rows:
        """Undoes `as_before`."""
        return with_shards(rows, self.shards) if self.runs else rows
