"""Decodes one row group in batches of bounded size.

Where the batches are cut depends on the file alone, since it decides which rows come out before any damage.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_bytes, offsets_of, validity, values_of
from raydata_feed.columns.casts import cast, normal_type
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.parquet_file import ARROW_ERRORS, Damage, Footer, RangedFile, chunk_start, open_reader
from raydata_feed.formats.storage import Storage

BATCH_BYTES = 2 << 20  # an open stream holds one batch
ROW_LIMIT = 1 << 30  # for a row group's average, since the footer tells no single row's size
_FIRST_ROWS, _GROWTH, _MOST_ROWS = 16, 16, 4096  # for rows whose size the footer does not tell
_DICTIONARY_BYTES = 32 << 20
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


def fetch_bytes(storage: Storage, asked: int) -> int:
    """The stored bytes that an open row group may hold, besides a page and a dictionary for each column.

    A group that fits is fetched in one call, and decodes in two thirds of the time. `asked` is what the read covers.
    """
    return min(max(asked, 4 << 20), 16 << 20) if storage.local else 16 << 20


class TooLarge(Damage):
    """Rows that may be sound, but are over the limit."""


class RowGroup:
    """The chosen leaves of a row group. `added` is the bytes that the caller will add to each row. Raises Damage."""

    def __init__(self, storage: Storage, shard: int, footer: Footer, index: int, leaves: Sequence[int], added: int):
        self._storage, self._shard, self._footer, self._index, self._leaves = storage, shard, footer, index, leaves
        group = footer.metadata.row_group(index)
        self.count: int = group.num_rows
        self.ranges: list[tuple[int, int]] = []
        self._dictionaries: list[int] = []
        self._uneven = False
        decoded = 0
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
                width = footer.metadata.schema.column(leaf).length
            decoded += chunk.num_values * width
            if kind == "BYTE_ARRAY" and not nested and _only_indices(chunk, stop):
                self._dictionaries.append(leaf)
            elif kind == "BYTE_ARRAY" or nested:
                self._uneven = True
                decoded += chunk.total_uncompressed_size * (kind == "BYTE_ARRAY")
        if decoded > ROW_LIMIT * self.count:
            size = f"{decoded // self.count:,} bytes a row"
            raise TooLarge(f"row group {index} holds {size}, over the limit of {ROW_LIMIT:,}")
        self._most = max(BATCH_BYTES // max(decoded // max(self.count, 1) + added, 16), 1)

    def batches(self, fetch: int) -> Generator[tuple[int, Rows | None]]:
        """The row count and stored columns of each batch; None if no leaf is chosen. Raises Damage."""
        if not self.ranges:
            yield from ((min(self._most, self.count - row), None) for row in range(0, self.count, self._most))
            return
        file, buffer, left = RangedFile(self._storage, self._shard), 0, self.count
        if sum(stop - start for start, stop in self.ranges) <= fetch:
            file.hold(self.ranges)
        else:
            buffer = max(fetch // len(self.ranges), 16 << 10)
        try:
            for rows in self._decode(file, buffer):
                left -= rows.num_rows
                yield rows.num_rows, rows
        except ARROW_ERRORS as error:
            if file.failure or isinstance(error, MemoryError):
                raise (file.failure or error) from None
            raise Damage(f"row group {self._index} is damaged ({str(error).strip()})") from None
        if left:
            raise Damage(f"row group {self._index} is damaged: it ends {left:,} rows before its footer says")

    def _decode(self, file: RangedFile, buffer: int) -> Iterator[Rows]:
        metadata = self._footer.metadata
        reader = open_reader(file, metadata=metadata, buffer_size=buffer, read_dictionary=self._dictionaries)
        count = min(self._most, _FIRST_ROWS) if self._uneven else self._most
        varying = None
        for rows in reader.iter_batches(count, [self._index], column_indices=self._leaves, use_threads=False):
            if varying is None:
                varying = [index for index, type in enumerate(rows.schema.types) if not pa.types.is_primitive(type)]
            columns = [rows.column(index) for index in varying]
            for column in columns:
                column.validate(full=True)  # pyarrow takes text and dictionary indices on trust
            if self._uneven:
                fitting = BATCH_BYTES * rows.num_rows // max(sum(map(_plain_size, columns)), 1)
                count = max(min(self._most, _MOST_ROWS, count * _GROWTH, fitting), 1)
                reader.set_batch_size(count)
            yield from _cut(rows, [column for column in columns if pa.types.is_dictionary(column.type)])


def _only_indices(chunk: Any, stop: int) -> bool:
    """Whether a chunk's pages seem to hold just indices into its dictionary, which may stand for any amount of data."""
    indices = 4 * chunk.num_values
    return bool(
        chunk.has_dictionary_page
        and stop - chunk.data_page_offset <= indices + (64 << 10)
        and chunk.total_uncompressed_size <= indices + _DICTIONARY_BYTES
    )


def _plain_size(column: pa.Array) -> int:
    return 0 if pa.types.is_dictionary(column.type) else int(column.nbytes)


def _cut(rows: Rows, encoded: Sequence[pa.Array]) -> Iterator[Rows]:
    """Slices that stay small when the dictionary columns among them are expanded."""
    sizes = None
    for column in encoded:
        values = cast(column.dictionary, normal_type(column.type))
        if is_bytes(values.type) and len(values):
            indices, valid = values_of(column.indices, f"u{column.type.index_type.byte_width}"), validity(column)
            lengths = np.diff(offsets_of(values)).take(indices, mode="clip") * (1 if valid is None else valid)
            sizes = lengths if sizes is None else sizes + lengths
    cuts = [] if sizes is None else (np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_BYTES)) + 1).tolist()
    for start, stop in pairwise([0, *cuts, rows.num_rows]):
        yield rows.slice(start, stop - start) if cuts else rows
