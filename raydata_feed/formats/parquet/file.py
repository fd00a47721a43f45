"""A Parquet file's footer, and its bytes in the form that pyarrow reads."""

from __future__ import annotations

import io
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raydata_feed import _native
from raydata_feed.columns.buffers import allocate, running_total
from raydata_feed.errors import DataError
from raydata_feed.formats.signatures import HEAD_BYTES, signature_of
from raydata_feed.formats.tensors import column_types
from raydata_feed.storage.base import Bytes, Ints, Storage
from raydata_feed.storage.remote.requests import side_by_side

FOOTER_LIMIT = 256 << 20
# A parsed footer is about ten times its stored size, so far more are kept as bytes.
_PARSED_RATIO, _PARSED_BYTES, _STORED_BYTES = 10, 80 << 20, 64 << 20
_LARGE_BYTES = 4 << 20  # a footer is large if it has this much in all, or `large_group_bytes` for each row group
_PART_BYTES = 2 << 20  # of a large footer that are parsed at once
_LEAF_BYTES = 400  # that a leaf takes up in a Schema
_MAGIC, _TAIL = 4, 8  # before a stored footer, the magic number; after it, its length and that number again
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
        arrow_extensions_enabled=True,  # or a column of JSON would be text
        **options,
    )
    return reader


def chunk_start(chunk: Any) -> int:
    """Where a column chunk's first page lies. Some writers give 0 for a page that is not there."""
    return int(min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0))


class Schema(NamedTuple):
    types: dict[str, pa.DataType]
    names: list[str]
    paths: list[list[str]]  # of the leaves, which are what is stored
    tensors: dict[str, str | None]  # the columns that hold a library's tensors, each with why it cannot be read, if so


class Footer:
    """A file's columns and row groups. Raises Damage.

    A large footer is never parsed whole, nor kept. Each row group's description is read again when it is needed, and
    made into a footer of its own. `known` is another file's schema, which is shared if it is the same.
    """

    def __init__(self, storage: Storage, shard: int, stored: bytes, known: Schema | None):
        self._storage, self._shard, self._size = storage, shard, int(storage.sizes[shard])
        self.stored_size = len(stored)
        self._places = _places_if_large(stored, storage.tuning.large_group_bytes)
        self._metadata: Any = None
        counts, starts = [], []
        with _as_damage():
            for number, part in enumerate(self._parts(stored)):
                reader = open_reader(pa.BufferReader(part))
                metadata = reader.metadata
                if not number:
                    arrow = reader.schema_arrow
                    types, tensors = column_types(arrow)
                    schema = Schema(types, arrow.names, reader.column_paths, tensors)
                groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
                if any(group.num_rows < 0 or group.num_columns != len(schema.paths) for group in groups):
                    raise Damage("the footer is damaged: a row group does not fit the schema")
                _check_chunks(metadata, self._size)
                counts += [group.num_rows for group in groups]
                starts += [chunk_start(group.column(0)) if schema.paths else 0 for group in groups]
        self.schema = known if known is not None and known == schema else schema
        self.types, self.names, self.paths, self.tensors = self.schema
        self.first_rows = running_total(counts)
        # Whatever a footer says, each group starts in exactly one block, and groups keep their order.
        self.starts = np.maximum.accumulate(np.clip(np.array(starts, np.int64), 0, self._size - 1))
        if self._places is None:
            self._metadata, self.memory = metadata, _PARSED_RATIO * len(stored)
        else:
            self.memory = 1024 + 24 * len(counts) + _LEAF_BYTES * len(self.paths) * (self.schema is not known)

    @property
    def is_large(self) -> bool:
        return self._places is not None

    def groups(self, start: int, stop: int) -> range:
        """The row groups whose first byte is in this range."""
        return range(*self.starts.searchsorted([start, stop]).tolist())

    def metadata(self, index: int) -> tuple[Any, int]:
        """pyarrow's metadata that describes a row group, and the group's index there."""
        if self._places is None:
            return self._metadata, index
        base = self._size - self.stored_size

        def read(start: int, stop: int) -> Bytes:
            return self._storage.read(self._shard, base + start, base + stop)

        part = self._part(read, self._places, index, index + 1)
        with _as_damage():
            metadata = open_reader(pa.BufferReader(part)).metadata
            _check_chunks(metadata, self._size)
        return metadata, 0

    def _parts(self, stored: bytes) -> Iterator[bytes]:
        """Small footers that together describe every row group."""
        if self._places is None:
            yield stored
            return
        count, view = len(self._places) - 2, np.frombuffer(stored, np.uint8)
        step = max(count * _PART_BYTES // len(stored), 1)
        for first in range(0, count, step):
            yield self._part(lambda start, stop: view[start:stop], self._places, first, min(first + step, count))

    def _part(self, read: Callable[[int, int], Bytes], places: Ints, first: int, stop: int) -> bytes:
        """The footer with only the row groups from `first` up to `stop`."""
        count = stop - first
        list_header = bytes([0xFC, count & 127 | 128, count >> 7 & 127 | 128, count >> 14])  # structs, and a varint
        spans = (_MAGIC, places[0]), (places[first + 1], places[stop + 1]), (places[-1], self.stored_size - _TAIL)
        head, groups, tail = (read(int(start), int(end)).tobytes() for start, end in spans)
        body = head + list_header + groups + tail
        return b"PAR1" + body + len(body).to_bytes(4, "little") + b"PAR1"


def _places_if_large(stored: bytes, group_bytes: int) -> Ints | None:
    """Where the list of row groups starts, where each starts, and where the last ends."""
    if len(stored) < group_bytes:
        return None
    places = np.empty(len(stored) // 16, np.int64)
    count = _native.find_row_groups(memoryview(stored)[_MAGIC:-_TAIL], places)
    if count < 3:  # it has no row group, or damage that pyarrow will name
        return None
    large = len(stored) > min(_LARGE_BYTES, (count - 2) * group_bytes)
    return places[:count] + _MAGIC if large else None


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except ARROW_ERRORS as error:
        raise Damage(f"the footer cannot be read ({str(error).strip()})") from None


def _check_chunks(metadata: Any, file_size: int) -> None:
    """Has pyarrow plan a read of every column chunk, and gives it no bytes.

    Planning raises for a chunk whose description is damaged, where `row_group.column()` would abort the process.
    """
    file = _Blank(file_size)
    try:
        reader = open_reader(file, pre_buffer=True, metadata=metadata)
        next(reader.iter_batches(1, range(metadata.num_row_groups), use_threads=False), None)
    except ARROW_ERRORS:
        if not file.asked:
            raise


class Footers:
    """Reads footers when they are first needed, and keeps the latest. A pickled copy starts empty."""

    def __init__(self, storage: Storage):
        self._storage = storage
        self._stored: _Latest[bytes] = _Latest(_STORED_BYTES, len)
        self._parsed: _Latest[Footer] = _Latest(_PARSED_BYTES, lambda footer: footer.memory)
        self._schema: Schema | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._storage,)

    def __getitem__(self, shard: int) -> Footer:
        return self._parsed.get(shard, lambda: self._parse(shard))

    def fetch(self, shards: Sequence[int]) -> None:
        """Reads these footers side by side where a request is slow. Damage is left for when they are parsed."""

        def fetch(shard: int) -> None:
            with suppress(Damage):
                self._stored.get(shard, lambda: self._fetch(shard, int(self._storage.sizes[shard])))

        if not self._storage.local:
            list(side_by_side(fetch, shards))

    def _parse(self, shard: int) -> Footer:
        stored = self._stored.get(shard, lambda: self._fetch(shard, int(self._storage.sizes[shard])))
        footer = Footer(self._storage, shard, stored, self._schema)
        self._schema = footer.schema
        if footer.is_large:
            self._stored.drop(shard)
        return footer

    def _fetch(self, shard: int, size: int) -> bytes:
        # The guess saves a request for most files, and wastes little of any.
        tail = self._storage.read(shard, max(size - max(min(size // 64, 64 << 10), _TAIL), 0), size).tobytes()
        if tail.endswith(b"PARE"):
            raise DataError("the file is encrypted; save it without encryption", self._storage.paths[shard])
        if size < _TAIL + 4 or not tail.endswith(b"PAR1"):
            raise Damage(_not_parquet(self._storage.read(shard, 0, HEAD_BYTES).tobytes()))
        length = int.from_bytes(tail[-_TAIL:-4], "little") + _TAIL
        if length > min(size, FOOTER_LIMIT):
            raise Damage(f"the footer claims {length:,} bytes, over the file's size or the limit of {FOOTER_LIMIT:,}")
        if length > len(tail):
            tail = self._storage.read(shard, size - length, size - len(tail)).tobytes() + tail
        return b"PAR1" + tail[-length:]


def _not_parquet(head: bytes) -> str:
    if head.startswith(b"PAR1"):
        return "the file is truncated or still being written: it has no Parquet footer"
    if head.startswith(b"\x1f\x8b"):
        return "the whole file is gzipped, but Parquet compresses its own pages and must be unpacked with gunzip"
    if signature := signature_of(head):
        return signature.cause()
    return f"this is not a Parquet file (it starts with {head[:4]!r}); a glob such as '*.parquet' leaves it out"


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

    def drop(self, key: int) -> None:
        with self._lock:
            if key in self._values:
                self._room += self._weigh(self._values.pop(key))


class _Blank(io.RawIOBase):
    """A file with a size, but nothing to read."""

    def __init__(self, size: int):
        self._size, self._position = size, 0
        self.asked = False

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
        # It must not raise: pyarrow would keep the exception in a cycle that holds the metadata and is never freed.
        self.asked = True
        return b""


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
