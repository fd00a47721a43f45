"""The public `Source`, for formats in which any range of rows can be read, and what makes a feed's source of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import checks, ordering
from raydata_feed.columns.from_python import from_columns, from_table, hints_from
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, visible, with_origin
from raydata_feed.columns.sizes import total_size
from raydata_feed.columns.types import conform, unify
from raydata_feed.errors import DataError
from raydata_feed.formats import source as planned
from raydata_feed.formats.custom.items import blamed, described
from raydata_feed.formats.source import Block, Report, Sample, Shards
from raydata_feed.storage.compression import spread
from raydata_feed.storage.listing import relative_names

READ_BYTES = 4 << 20  # about the most that one call of `Source.read` is asked for


class Source(ABC):
    """A format in which any range of rows can be read. Pass one to `from_source`.

    It is pickled to the readers, and in local mode several threads call `read` at once.
    """

    @abstractmethod
    def shards(self) -> Mapping[str, int]:
        """Each shard's name, such as a file's path, and its number of rows. The shards are read in this order."""

    @abstractmethod
    def read(self, shard: str, start: int, stop: int) -> Mapping[str, Any] | pa.Table:
        """Rows `start` to `stop - 1` of a shard, as a dict of columns or a pyarrow.Table."""

    def arguments(self) -> Mapping[str, Any]:
        """Whatever else decides the rows, as JSON. A checkpoint is refused if it has changed."""
        return {}


class RangeReadingSource(planned.Source):
    kind = "from_source"
    placed = user_code = True

    def __init__(self, source: Source):
        counts = source.shards()
        if not (isinstance(counts, Mapping) and counts and all(isinstance(name, str) for name in counts)):
            raise TypeError(
                f"{type(source).__name__}.shards() returned {counts!r:.200}; it must give the name and row count of "
                "at least one shard, such as {'a.h5': 1000}"
            )
        self._source, self._names, self._arguments = source, list(counts), described(source)
        sizes = np.array([checks.whole(f"the row count of {name}", counts[name], 0) for name in counts], np.int64)
        self.shards = Shards(relative_names(self._names), sizes, np.zeros(len(sizes), np.bool_))
        heads = [self._head(shard) for shard in spread(np.flatnonzero(sizes), ordering.CUSTOM_SAMPLE_SHARDS).tolist()]
        self.schema = unify((visible(rows).schema for rows in heads), any_shape=True)
        self._sample = join([conform(rows, self.schema) for rows in heads])
        self._read_rows = _rows_within(READ_BYTES, self._sample) if heads else 1

    def arguments(self) -> dict[str, object]:
        return self._arguments

    def known_count(self) -> int:
        return int(self.shards.sizes.sum())

    def row_counts(self) -> np.typing.NDArray[np.int64]:
        return self.shards.sizes

    def sample(self) -> Sample:
        return Sample(self._sample, self._sample.num_rows)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        for shard, start, stop in blocks:
            for cut in range(start, stop, self._read_rows):
                yield self._read(shard, cut, min(cut + self._read_rows, stop), self.schema)

    def place(self, shard: int, offset: int) -> tuple[str | None, int]:
        return self._names[shard], offset

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(f"row {offset}: {cause}", self._names[shard])

    def _head(self, shard: int) -> Rows:
        most = _rows_within(ordering.CUSTOM_SAMPLE_BYTES, self._read(shard, 0, 1, None))
        return self._read(shard, 0, min(max(most, 2), ordering.CUSTOM_SAMPLE_ROWS, int(self.shards.sizes[shard])), None)

    def _read(self, shard: int, start: int, stop: int, like: pa.Schema | None) -> Rows:
        place = partial(DataError, path=self._names[shard])
        call = f"{type(self._source).__name__}.read, for rows {start} to {stop - 1},"
        try:
            result = self._source.read(self._names[shard], start, stop)
        except Exception as failure:
            raise blamed(place, call, failure) from None
        try:
            rows = batch_rows(result, like)
        except (TypeError, ValueError) as error:
            raise place(f"{call} gave rows that cannot be used: {error}") from None
        if rows.num_rows != stop - start:
            raise place(f"{call} gave {rows.num_rows} rows. It must give {stop - start}, so that each row comes once")
        return with_origin(rows, shard, np.arange(start, stop))


def batch_rows(batch: object, like: pa.Schema | None, given: Rows | None = None) -> Rows:
    """A copy of a batch that a user's code has returned, perhaps for the rows `given`."""
    if isinstance(batch, Mapping):
        return from_columns(batch, like, hints=None if given is None else hints_from(given, batch, like))
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return from_table(batch, like)
    raise TypeError(f"a batch is a dict of column names to arrays, or a pyarrow.Table, not a {type(batch).__name__}")


def _rows_within(size: int, like: Rows) -> int:
    return max(1, size * like.num_rows // total_size(like))
