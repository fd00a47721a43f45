"""Decodes one row group in batches of bounded size.

Where the batches are cut depends on the file alone, since it decides which rows come out before any damage.

A decoder holds a page, a dictionary and buffers for each of its columns, and a shuffle keeps 32 row groups open. So a
group of many columns is decoded a few columns at a time into a temporary file, and read back from there by rows.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow.types import is_dictionary

from raydata_feed.columns.buffers import is_bytes, offsets_of, validity, values_of
from raydata_feed.columns.casts import cast, normal_type
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.parquet.file import ARROW_ERRORS, Damage, Footer, RangedFile, chunk_start, open_reader
from raydata_feed.formats.parquet.spill import SLAB_COLUMNS, Spill
from raydata_feed.ordering import PARQUET_BATCH_BYTES, PARQUET_FIRST_ROWS, PARQUET_GROWTH, PARQUET_MOST_ROWS
from raydata_feed.storage.base import Ints, Storage

ROW_LIMIT = 1 << 30  # for a row group's average, since the footer tells no single row's size
_MOST_READ_BACK = 32 << 20
_DICTIONARY_BYTES = 32 << 20
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}

Batches: TypeAlias = Generator[tuple[int, Rows | None]]


def fetch_bytes(storage: Storage, asked: int) -> int:
    """The stored bytes that an open row group may hold, besides a page and a dictionary for each column.

    A group that fits is fetched in one call, and decodes in two thirds of the time. `asked` is what the read covers.
    """
    return min(max(asked, 4 << 20), 16 << 20) if storage.local else 16 << 20


class TooLarge(Damage):
    """Rows that may be sound, but are over the limit."""


class _Pace(NamedTuple):
    """How many rows to decode at a time."""

    most: int
    uneven: bool  # whether the footer does not tell the rows' size

    @property
    def first(self) -> int:
        return min(self.most, PARQUET_FIRST_ROWS) if self.uneven else self.most

    def after(self, count: int, rows: Rows, varying: Sequence[pa.Array]) -> int:
        """The next number, after `count` gave these rows with these columns of varying size."""
        fitting = PARQUET_BATCH_BYTES * rows.num_rows // max(sum(int(column.nbytes) for column in varying), 1)
        return int(max(min(self.most, PARQUET_MOST_ROWS, count * PARQUET_GROWTH, fitting), 1))


class RowGroup:
    """The chosen leaves of a row group. `added` is the bytes that the caller will add to each row. Raises Damage."""

    def __init__(self, storage: Storage, shard: int, footer: Footer, index: int, leaves: Sequence[int], added: int):
        self._storage, self._shard, self._paths, self._index, self._leaves = storage, shard, footer.paths, index, leaves
        self._metadata, self._place = footer.metadata(index)
        group = self._metadata.row_group(self._place)
        self.count: int = group.num_rows
        self.ranges: list[tuple[int, int]] = []
        self._encoded: list[int] = []  # the leaves that are read as dictionaries
        decoded, uneven = 0, False
        for leaf in leaves if self.count else ():
            chunk = group.column(leaf)
            start, kind = chunk_start(chunk), chunk.physical_type
            stop = start + chunk.total_compressed_size
            if not 0 <= start <= stop <= storage.sizes[shard]:
                raise Damage(f"the footer puts column {footer.paths[leaf][0]!r} outside the file")
            self.ranges.append((start, stop))
            nested = len(footer.paths[leaf]) > 1 or chunk.num_values != self.count
            width = _WIDTHS.get(kind, 8)
            if kind == "FIXED_LEN_BYTE_ARRAY":
                width = self._metadata.schema.column(leaf).length
            decoded += chunk.num_values * width
            if kind == "BYTE_ARRAY" and not nested and _only_indices(chunk, stop):
                self._encoded.append(leaf)
            elif kind == "BYTE_ARRAY" or nested:
                uneven = True
                decoded += chunk.total_uncompressed_size * (kind == "BYTE_ARRAY")
        if decoded > ROW_LIMIT * self.count:
            size = f"{decoded // self.count:,} bytes a row"
            raise TooLarge(f"row group {index} holds {size}, over the limit of {ROW_LIMIT:,}")
        self._pace = _Pace(max(PARQUET_BATCH_BYTES // max(decoded // max(self.count, 1) + added, 16), 1), uneven)

    def batches(self, fetch: int, wanted: int | None = None) -> Batches:
        """The row count and stored columns of each batch; None if no leaf is chosen. Raises Damage."""
        if not self.ranges:
            return ((min(self._pace.most, self.count - row), None) for row in range(0, self.count, self._pace.most))
        if len(self._leaves) > self._storage.tuning.wide_leaves:
            return self._spill(fetch, min(self.count, wanted or self.count))
        file, reader = self._open(self.ranges, fetch)
        return ((rows.num_rows, rows) for rows in self._checked(file, self._decode(reader, self._leaves)))

    def _spill(self, fetch: int, count: int) -> Batches:
        """Decodes the first `count` rows, a slab of columns at a time. The result holds neither decoder nor footer."""
        places = range(len(self._leaves))
        columns = [list(its) for _, its in groupby(places, lambda place: self._paths[self._leaves[place]][0])]
        spill, sound, damage, encoded = Spill(), count, None, set()

        def expanded(batches: Iterator[Rows], first_column: int) -> Iterator[Rows]:
            nonlocal damage
            row, varying = 0, None
            try:
                while row < sound:
                    rows = next(batches)
                    row += rows.num_rows
                    varying = _varying(rows) if varying is None else varying
                    for at in varying:
                        column = rows.column(at)
                        if is_dictionary(column.type):
                            encoded.add(first_column + at)
                        if (type := normal_type(column.type)) != column.type:
                            rows = rows.set_column(at, rows.field(at).name, cast(column, type))
                    yield rows
            except Damage as found:
                damage = str(found)

        try:
            file, reader = self._open([], fetch)
            for first in range(0, len(columns), SLAB_COLUMNS):
                slab = [place for column in columns[first : first + SLAB_COLUMNS] for place in column]
                _hold(file, [self.ranges[place] for place in slab], fetch)
                batches = self._checked(file, self._decode(reader, [self._leaves[place] for place in slab]))
                sound = min(sound, spill.write(expanded(batches, first)))
        except BaseException:
            spill.close()
            raise
        return _read_back(spill, count, sound, damage, self._pace, sorted(encoded))

    def _open(self, ranges: Sequence[tuple[int, int]], fetch: int) -> tuple[RangedFile, Any]:
        """A reader, which takes its bytes from `ranges` if they fit `fetch`, and otherwise through buffers."""
        file = RangedFile(self._storage, self._shard)
        buffer = 0 if ranges and _hold(file, ranges, fetch) else max(fetch // (len(ranges) or SLAB_COLUMNS), 16 << 10)
        with self._as_damage(file):
            return file, open_reader(file, metadata=self._metadata, buffer_size=buffer, read_dictionary=self._encoded)

    @contextmanager
    def _as_damage(self, file: RangedFile) -> Iterator[None]:
        try:
            yield
        except ARROW_ERRORS as error:
            if file.failure or isinstance(error, MemoryError):
                raise (file.failure or error) from None
            raise Damage(f"row group {self._index} is damaged ({str(error).strip()})") from None

    def _checked(self, file: RangedFile, batches: Iterator[Rows]) -> Iterator[Rows]:
        left = self.count
        with self._as_damage(file):
            for rows in batches:
                left -= rows.num_rows
                yield rows
        if left:
            raise Damage(f"row group {self._index} is damaged: it ends {left:,} rows before its footer says")

    def _decode(self, reader: Any, leaves: Sequence[int]) -> Iterator[Rows]:
        count, varying = self._pace.first, None
        for rows in reader.iter_batches(count, [self._place], column_indices=leaves, use_threads=False):
            if varying is None:
                varying = _varying(rows)
            columns = [rows.column(index) for index in varying]
            for column in columns:
                column.validate(full=True)  # pyarrow takes text and dictionary indices on trust
            if self._pace.uneven:
                plain = [column for column in columns if not is_dictionary(column.type)]
                count = self._pace.after(count, rows, plain)
                reader.set_batch_size(count)
            yield from _cut(rows, [column for column in columns if is_dictionary(column.type)])


def _hold(file: RangedFile, ranges: Sequence[tuple[int, int]], fetch: int) -> bool:
    """Fetches the ranges in one call if they fit, and says whether they did."""
    if fits := sum(stop - start for start, stop in ranges) <= fetch:
        file.hold(ranges)
    return fits


def _read_back(spill: Spill, total: int, sound: int, damage: str | None, pace: _Pace, encoded: list[int]) -> Batches:
    """Cuts a spilled group where one decoder of all its columns would. Damage comes after `sound` of its rows."""
    row, count = 0, pace.first
    with closing(spill):
        while row < total:
            stop = min(row + count, total)
            if stop > sound:
                raise Damage(damage)
            while stop - row > 1 and spill.size(row, stop) > _MOST_READ_BACK:  # a dictionary stood for long values
                stop = (row + stop) // 2
            rows, row = spill.read(row, stop), stop
            if row == total:
                spill.close()
            if pace.uneven:
                count = pace.after(count, rows, [rows.column(at) for at in set(_varying(rows)) - set(encoded)])
            parts = list(_cut(rows, [rows.column(at) for at in encoded]))
            del rows  # an open stream must not keep what it has given
            while parts:
                yield parts[0].num_rows, parts.pop(0)


def _varying(rows: Rows) -> list[int]:
    return [index for index, type in enumerate(rows.schema.types) if not pa.types.is_primitive(type)]


def _only_indices(chunk: Any, stop: int) -> bool:
    """Whether a chunk's pages seem to hold just indices into its dictionary, which may stand for any amount of data."""
    indices = 4 * chunk.num_values
    return bool(
        chunk.has_dictionary_page
        and stop - chunk.data_page_offset <= indices + (64 << 10)
        and chunk.total_uncompressed_size <= indices + _DICTIONARY_BYTES
    )


def _lengths(column: pa.Array) -> Ints | None:
    """The bytes of each value of a dictionary column, expanded or not; None unless they are text or bytes."""
    if not is_dictionary(column.type):
        return np.diff(offsets_of(column)) if is_bytes(column.type) else None
    values = cast(column.dictionary, normal_type(column.type))
    if not is_bytes(values.type) or not len(values):
        return None
    indices, valid = values_of(column.indices, f"u{column.type.index_type.byte_width}"), validity(column)
    lengths: Ints = np.diff(offsets_of(values)).take(indices, mode="clip")
    return lengths if valid is None else lengths * valid


def _cut(rows: Rows, encoded: Sequence[pa.Array]) -> Iterator[Rows]:
    """Slices that stay small when the dictionary columns among them are expanded."""
    sizes = None
    for lengths in map(_lengths, encoded):
        if lengths is not None:
            sizes = lengths if sizes is None else sizes + lengths
    cuts = [] if sizes is None else (np.flatnonzero(np.diff(np.cumsum(sizes) // PARQUET_BATCH_BYTES)) + 1).tolist()
    for start, stop in pairwise([0, *cuts, rows.num_rows]):
        yield rows.slice(start, stop - start) if cuts else rows
