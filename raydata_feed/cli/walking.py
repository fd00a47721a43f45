"""Reads a source in file order with no feed, so that a command sees every bad record and stops where it likes."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing

from raydata_feed.columns.origin import Rows, origin
from raydata_feed.columns.sizes import total_size
from raydata_feed.errors import DataError
from raydata_feed.formats.parquet.source import ParquetSource
from raydata_feed.formats.source import Block, Report, Source

_FIRST_STEP, _LARGEST_STEP = 16 << 10, 1 << 20


class Notifying(Report):
    """Hands each error on at once, and keeps none."""

    def __init__(self, notify: Callable[[DataError], object]):
        super().__init__()
        self._notify = notify

    def skip(self, error: DataError, rows: int = 1) -> None:
        self.skipped += rows
        self._notify(error)


def walk(source: Source, shard: int, report: Report) -> Generator[tuple[Rows, int]]:
    """A shard's rows, each run with about how much of the shard lies behind it."""
    size = int(source.shards.sizes[shard])
    whole = Block(shard, 0, size)
    if not size:
        return
    if not source.shards.streamed[shard] and not isinstance(source, ParquetSource):
        # As one block, so that no boundary is guessed. It is still read a batch at a time.
        yield from ((rows, int(origin(rows)[1][-1])) for rows in source.read([whole], report) if rows.num_rows)
        return
    with closing(source.stream(whole)) as stream:
        stop = 0
        while stop < size:
            stop = min(stop + min(max(stop, _FIRST_STEP), _LARGEST_STEP), size)
            yield from ((rows, stop) for rows in stream.read(stop, report) if rows.num_rows)


def estimate(source: Source) -> tuple[int, int] | None:
    """The numbers of rows and of decoded bytes, if all the data is like the sample. None if that is empty."""
    sample = source.sample()
    if not sample.rows.num_rows or not sample.size:
        return None
    scale = int(source.shards.sizes.sum()) / sample.size
    return round(sample.rows.num_rows * scale), round(total_size(sample.rows) * scale)
