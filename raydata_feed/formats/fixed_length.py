"""Files of records of one size, such as CIFAR-10's binary files and MNIST's idx files.

A record's place follows from its number, so nothing is framed or guessed. It belongs to the block in which it starts.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import ordering
from raydata_feed.checks import whole
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.numbered import ORIGIN_BYTES, RECORD_LIMIT, Runs, read_items
from raydata_feed.formats.numpy.columns import fields_of
from raydata_feed.formats.records.framing import REST_IS_LOST
from raydata_feed.formats.signatures import HEAD_BYTES, NPY, Signature, npy_header_bytes
from raydata_feed.formats.source import Block, Report, Sample, Shards, Stream, block_table
from raydata_feed.storage.base import Bytes, Ints
from raydata_feed.storage.compression import Compressions, InflateError, Inflater, other_compression, spread
from raydata_feed.storage.listing import Paths

_MAGIC = (b"\x1f\x8b\x08", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")  # gzip, and zlib at each level


class FixedLengthSource(FileSource):
    """A column for each field of a structured dtype, or the column `item` for any other."""

    kind, placed = "read_fixed_length", True

    def __init__(
        self,
        paths: Paths,
        dtype: DTypeLike,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        self.dtype = _record_dtype(dtype)
        self.header, self.footer = whole("header_bytes", header_bytes, 0), whole("footer_bytes", footer_bytes, 0)
        columns = self._columns(np.empty(0, np.uint8)).schema
        super().__init__(paths, on_error=on_error, key_column=key_column)
        self.compressions = Compressions(self.storage, _is_plain)
        self.shards = Shards(self.names, self.storage.sizes, self.compressions.compressed())
        self.set_columns(columns)
        self.batch_rows = max(self.storage.tuning.batch_bytes // (self.dtype.itemsize + ORIGIN_BYTES), 1)
        bodies = self.storage.sizes - self.header - self.footer
        self._counts: Ints = np.maximum(bodies, 0) // self.dtype.itemsize
        self._uneven = (self._counts * self.dtype.itemsize != bodies) & (self.storage.sizes > 0) & ~self.shards.streamed
        # Most often the dtype is wrong, and then so is every row: that cannot wait until the file's end is read.
        if on_error == "raise":
            for shard in np.flatnonzero(self._uneven)[:1].tolist():
                self.compressions.check(np.array([shard]))
                self.check_size(shard, int(self.storage.sizes[shard]), Report())

    def accepts(self, signature: Signature, shard: int, head: bytes) -> bool:
        if signature is NPY:  # its values are records, once all of its header is passed over
            return self.header >= npy_header_bytes(head)
        return signature.short or (self.header > 0 and not signature.stands_in)

    def arguments(self) -> dict[str, object]:
        return {"record_bytes": self.dtype.itemsize, "header_bytes": self.header, "footer_bytes": self.footer}

    def known_count(self) -> int | None:
        return None if self.shards.streamed.any() or self._uneven.any() else int(self._counts.sum())

    def sample(self) -> Sample:
        size = self.dtype.itemsize
        count = max(min(ordering.FIXED_SAMPLE_ROWS, ordering.FIXED_SAMPLE_BYTES // size), 1)
        parts, stored = [self.rows(np.empty(0, np.uint8), *np.empty((2, 0), np.int64))], 0.0
        filled = np.flatnonzero(np.where(self.shards.streamed, self.storage.sizes, self._counts))
        files = min(ordering.FIXED_SAMPLE_FILES, max(ordering.FIXED_SAMPLE_TOTAL_BYTES // size, 2))
        chosen = spread(filled, files).tolist()
        for tried, shard in enumerate(chain(chosen, filled.tolist())):
            if tried >= len(chosen) and stored:  # a compressed file can be empty, so others are tried if need be
                break
            if self.shards.streamed[shard]:
                with closing(_FixedStream(self, shard)) as stream:
                    rows, ratio = stream.head(count)
            else:
                rows, ratio = self._read_runs(Runs.one(shard, 0, min(count, self._counts[shard]))), 1.0
            parts.append(rows)
            stored += rows.num_rows * size * ratio
        return Sample(join(parts) if stored else parts[0], stored)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        shards, starts, stops = block_table(blocks).T
        self.compressions.check(shards[starts == 0])
        for shard in shards[self._uneven[shards] & (starts < stops) & (stops >= self.storage.sizes[shards])].tolist():
            self.check_size(shard, int(self.storage.sizes[shard]), report)
        firsts, lasts = (
            np.clip(-((self.header - cuts) // self.dtype.itemsize), 0, self._counts[shards]) for cuts in (starts, stops)
        )
        yield from map(self._read_runs, Runs(shards, firsts, lasts - firsts).batches(self.batch_rows))

    def stream(self, segment: Block) -> Stream:
        self.compressions.check(np.array([segment.shard]))
        stream = _FixedStream(self, segment.shard)
        stream.skip(segment.start)
        return stream

    def rows(self, data: Bytes, shards: Ints, offsets: Ints) -> Rows:
        """Finished rows for whole records, side by side. They may keep `data`."""
        return self.finish(self._columns(data), shards, offsets)

    def check_size(self, shard: int, size: int, report: Report) -> None:
        """Rejects the end of a file whose contents, of `size` bytes, are not a header, whole records and a footer."""
        body, record = size - self.header - self.footer, self.dtype.itemsize
        mend = "check dtype, header_bytes and footer_bytes; if the file was cut short, copy it again"
        if size and body < 0:
            cause = f"the file has {size:,} bytes, fewer than its header and footer of {size - body:,}; {mend}"
            self.reject(shard, 0, cause, report)
        elif size and (left := body % record):
            cause = (
                f"the last record is partial: the {body:,} bytes between header and footer are {body // record:,} "
                f"records of {record:,} bytes, with {left:,} left over; {mend}"
            )
            self.reject(shard, self.header + body - left, cause, report)

    def _read_runs(self, runs: Runs) -> Rows:
        size = self.dtype.itemsize
        data = read_items(self.storage, runs.shards, self.header + runs.firsts * size, runs.counts * size, np.uint8)
        return self.rows(data, runs.shards.repeat(runs.counts), self.header + runs.numbers() * size)

    def _columns(self, data: Bytes) -> Rows:
        columns = fields_of(data.view(self.dtype))
        return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


class _FixedStream(Stream):
    """A record is given once a footer's worth of bytes has followed it, since the file's size is not known."""

    def __init__(self, source: FixedLengthSource, shard: int):
        self._source, self._shard, self._size = source, shard, int(source.storage.sizes[shard])
        self._inflater = Inflater(source.storage, shard, source.compressions[shard])
        self._head = b""  # of the contents, by which another format is told
        self._held = bytearray()  # what has been inflated of the records from `_offset`
        self._offset, self._inflated, self._ended = source.header, 0, False

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        return (self._rows(offset, data) for offset, data in self._advance(stop, report))

    def skip(self, stop: int) -> None:
        for _ in self._advance(stop, Report()):  # skipped damage was counted when this part was first read
            pass

    def close(self) -> None:
        self._ended, self._held = True, bytearray()
        self._inflater.close()

    def head(self, count: int) -> tuple[Rows, float]:
        """Up to `count` first rows, and the stored size of an inflated byte."""
        stop, found, size = 0, bytearray(), count * self._source.dtype.itemsize
        with suppress(InflateError):
            while len(found) < size and stop < self._size:
                stop = min(stop + ordering.SAMPLE_STREAM_STEP, self._size)
                for part in self._inflater.inflate(stop):
                    self._hold(part)
                    found += self._take(self._source.batch_rows)[1][: size - len(found)].data
        return self._rows(self._source.header, np.frombuffer(found, np.uint8)), stop / max(self._inflated, 1)

    def _advance(self, stop: int, report: Report) -> Iterator[tuple[int, Bytes]]:
        if self._ended:
            return
        source, damage = self._source, None
        try:
            for part in self._inflater.inflate(stop):
                self._hold(part)
                while self._ready() >= source.batch_rows:
                    yield self._take(source.batch_rows)
        except InflateError as error:
            damage = str(error) + REST_IS_LOST * (source.on_error == "skip")
        if self._ready():
            yield self._take(source.batch_rows)
        if damage or stop >= self._size:
            self.close()
            if damage:
                source.reject(self._shard, self._offset, damage, report)
            else:
                source.check_size(self._shard, self._inflated, report)

    def _hold(self, part: bytes) -> None:
        if self._inflated < HEAD_BYTES:
            self._head += part[: HEAD_BYTES - self._inflated]
            self._source.check_format(self._shard, self._head)
        self._held += memoryview(part)[max(self._source.header - self._inflated, 0) :]
        self._inflated += len(part)

    def _ready(self) -> int:
        return max(len(self._held) - self._source.footer, 0) // self._source.dtype.itemsize

    def _take(self, most: int) -> tuple[int, Bytes]:
        """The offset and the bytes of the records that are ready."""
        size = min(self._ready(), most) * self._source.dtype.itemsize
        data, self._held = np.frombuffer(self._held, np.uint8, size), self._held[size:]
        self._offset += size
        return self._offset - size, data

    def _rows(self, offset: int, data: Bytes) -> Rows:
        offsets = np.arange(offset, offset + len(data), self._source.dtype.itemsize)
        return self._source.rows(data, np.full_like(offsets, self._shard), offsets)


def _record_dtype(given: DTypeLike) -> np.dtype[Any]:
    example = "such as [('label', 'u1'), ('image', 'u1', (3, 32, 32))]"
    try:
        if given is None:
            raise TypeError  # which numpy would take for float64
        dtype = np.dtype(given)
    except (TypeError, ValueError):
        raise TypeError(f"dtype is {given!r}; it must be a numpy dtype, {example}") from None
    if not 0 < dtype.itemsize <= RECORD_LIMIT:
        raise ValueError(f"dtype has {dtype.itemsize:,} bytes; a record must have 1 to {RECORD_LIMIT:,}, {example}")
    if dtype.hasobject:
        raise TypeError(f"dtype is {given!r}, which holds Python objects; it must have numbers or bytes, {example}")
    return dtype if dtype.names else np.dtype([("item", dtype)])


def _is_plain(head: bytes) -> bool:
    """Records are arbitrary bytes, and a label followed by flat pixels can pass for zlib with an unusual header."""
    if not head.startswith(_MAGIC):
        return other_compression(head) is None
    try:
        zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(head, 1)  # 32: either header
    except zlib.error:
        return True
    return False
