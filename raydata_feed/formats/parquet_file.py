"""A Parquet file's footer, and its bytes in the form that pyarrow reads."""

from __future__ import annotations

import io
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import allocate, running_total
from raydata_feed.columns.casts import normal_type
from raydata_feed.errors import DataError
from raydata_feed.formats.storage import Bytes, Storage

FOOTER_LIMIT = 256 << 20
# A parsed footer is about ten times its stored size, so far more are kept as bytes.
_PARSED_BYTES, _STORED_BYTES = 8 << 20, 64 << 20
_TAIL = 8  # the footer's length, and the magic number
ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)

T = TypeVar("T")


class Damage(Exception):
    """Bytes that were read, but are not sound Parquet."""


def open_reader(file: object, pre_buffer: bool = False, **options: object) -> Any:
    from pyarrow.parquet import ParquetReader

    reader = ParquetReader()
    reader.open(
        file,
        pre_buffer=pre_buffer,
        binary_type=pa.binary() if options.get("read_dictionary") else pa.large_binary(),  # large ones are expanded
        list_type=pa.LargeListType,
        coerce_int96_timestamp_unit="us",  # in nanoseconds, a date such as 9999-12-31 would wrap around
        page_checksum_verification=True,
        **options,
    )
    return reader


def chunk_start(chunk: Any) -> int:
    """Where a column chunk's first page lies. Some writers give 0 for a page that is not there."""
    return int(min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0))


class Footer:
    """A file's columns and row groups. Raises Damage."""

    def __init__(self, stored: bytes, file_size: int):
        try:
            reader = open_reader(pa.BufferReader(stored))
            self.metadata = reader.metadata
            self.types = {field.name: normal_type(field.type) for field in reader.schema_arrow}
            self.names: list[str] = reader.schema_arrow.names
            self.paths: list[list[str]] = reader.column_paths  # of the leaves, which are what is stored
            groups = [self.metadata.row_group(index) for index in range(self.metadata.num_row_groups)]
            if any(group.num_rows < 0 or group.num_columns != len(self.paths) for group in groups):
                raise Damage("the footer is damaged: a row group does not fit the schema")
            _check_chunks(self.metadata, file_size)
            starts = [chunk_start(group.column(0)) if self.paths else 0 for group in groups]
        except ARROW_ERRORS as error:
            raise Damage(f"the footer cannot be read ({str(error).strip()})") from None
        self.first_rows = running_total([group.num_rows for group in groups])
        # Whatever a footer says, each group starts in exactly one block, and groups keep their order.
        self.starts = np.maximum.accumulate(np.clip(np.array(starts, np.int64), 0, file_size - 1))
        self.stored_size = len(stored)

    def groups(self, start: int, stop: int) -> range:
        """The row groups whose first byte is in this range."""
        return range(*self.starts.searchsorted([start, stop]).tolist())


def _check_chunks(metadata: Any, file_size: int) -> None:
    """Has pyarrow plan a read of every column chunk, and stops it at the first byte.

    Planning raises for a chunk whose description is damaged, where `row_group.column()` would abort the process.
    """
    with suppress(_Planned):
        reader = open_reader(_Blank(file_size), pre_buffer=True, metadata=metadata)
        next(reader.iter_batches(1, range(metadata.num_row_groups), use_threads=False), None)


class Footers:
    """Reads footers when they are first needed, and keeps the latest. A pickled copy starts empty."""

    def __init__(self, storage: Storage):
        self._storage = storage
        self._stored: _Latest[bytes] = _Latest(_STORED_BYTES, len)
        self._parsed: _Latest[Footer] = _Latest(_PARSED_BYTES, lambda footer: footer.stored_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._storage,)

    def __getitem__(self, shard: int) -> Footer:
        size = int(self._storage.sizes[shard])
        return self._parsed.get(shard, lambda: Footer(self._stored.get(shard, lambda: self._fetch(shard, size)), size))

    def _fetch(self, shard: int, size: int) -> bytes:
        # The guess saves a request for most files, and wastes little of any.
        tail = self._storage.read(shard, max(size - max(min(size // 64, 64 << 10), _TAIL), 0), size).tobytes()
        if tail.endswith(b"PARE"):
            raise DataError("the file is encrypted; save it without encryption", self._storage.paths[shard])
        if size < _TAIL + 4 or not tail.endswith(b"PAR1"):
            raise Damage(_not_parquet(self._storage.read(shard, 0, 4).tobytes()))
        length = int.from_bytes(tail[-_TAIL:-4], "little") + _TAIL
        if length > min(size, FOOTER_LIMIT):
            raise Damage(f"the footer claims {length:,} bytes, over the file's size or the limit of {FOOTER_LIMIT:,}")
        if length > len(tail):
            tail = self._storage.read(shard, size - length, size - len(tail)).tobytes() + tail
        return b"PAR1" + tail[-length:]


def _not_parquet(head: bytes) -> str:
    if head == b"PAR1":
        return "the file is truncated or still being written: it has no Parquet footer"
    if head.startswith(b"\x1f\x8b"):
        return "the whole file is gzipped, but Parquet compresses its own pages and must be unpacked with gunzip"
    return f"this is not a Parquet file (it starts with {head!r}); a glob such as '*.parquet' leaves it out"


class _Latest(Generic[T]):
    """The values last used, up to a total weight, and always the very last."""

    def __init__(self, room: int, weigh: Callable[[T], int]):
        self._room, self._weigh = room, weigh
        self._values: OrderedDict[int, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: int, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._room -= self._weigh(value)
            while self._room < 0 and len(self._values) > 1:
                self._room += self._weigh(self._values.popitem(last=False)[1])
        return value


class _Planned(Exception):
    """A reader has asked for its first bytes."""


class _Blank(io.RawIOBase):
    """A file with a size, but nothing to read."""

    def __init__(self, size: int):
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        raise _Planned


class RangedFile(_Blank):
    """A shard as a file. `failure` tells a read that failed from damage, whatever pyarrow makes of the error."""

    def __init__(self, storage: Storage, shard: int):
        super().__init__(int(storage.sizes[shard]))
        self._storage, self._shard = storage, shard
        self._starts: list[int] = []
        self._held: list[Bytes] = []
        self.failure: BaseException | None = None

    def hold(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Fetches these ranges in one call, with neighbours joined, and serves later reads from them."""
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start <= joined[-1][1] + (stop - start) // 16:
                joined[-1][1] = max(stop, joined[-1][1])
            else:
                joined.append([start, stop])
        starts, stops = np.array(joined, np.int64).T.copy()
        places = running_total(stops - starts)
        data = allocate([int(places[-1])])
        self._storage.read_ranges(np.full_like(starts, self._shard), starts, stops, data, places[:-1])
        self._starts, self._held = starts.tolist(), np.split(data, places[1:-1])

    def read(self, size: int = -1) -> Any:
        start = self._position
        self._position = stop = max(start, self._size if size < 0 else min(start + size, self._size))
        index = bisect_right(self._starts, start) - 1
        if index >= 0 and stop - self._starts[index] <= len(self._held[index]):
            return self._held[index][start - self._starts[index] : stop - self._starts[index]].data
        try:
            return self._storage.read(self._shard, start, stop).data
        except BaseException as error:
            self.failure = error
            raise
