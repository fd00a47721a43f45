"""The indices of a sequence, such as a PyTorch dataset. A stage fetches the items, after the shuffle where it can."""

from __future__ import annotations

import numpy as np

from raydata_feed import ordering
from raydata_feed.errors import DataError
from raydata_feed.formats.memory import RangeSource
from raydata_feed.formats.source import Sample


class IndexSource(RangeSource):
    kind = "from_source"

    def __init__(self, count: int, name: str):
        super().__init__(count)
        self._name = name

    def arguments(self) -> dict[str, object]:
        return {"name": self._name}

    def sample(self) -> Sample:
        rows = self._ids(np.arange(min(self._count, ordering.SAMPLE_ITEMS)))
        return Sample(rows, rows.num_rows)

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(f"item {offset} of {self._name}: {cause}")
