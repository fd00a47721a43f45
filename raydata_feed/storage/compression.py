"""Which files are compressed, and their contents in bounded steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from raydata_feed.errors import DataError
from raydata_feed.storage.base import Ints, Storage

if TYPE_CHECKING:  # zlib-ng has the same interface, but its own stubs are wrong
    import zlib
else:
    from zlib_ng import zlib_ng as zlib  # it inflates to the same bytes, over twice as fast

_HEAD = 512  # bytes by which a file is told
_PROBE_ALL = 256  # files; with more, only a sample is opened before the first batch
_PROBE_SOME = 32
_SUFFIXES = (".gz", ".gzip", ".tgz", ".zlib", ".zz", ".z", ".deflate")
_TEXT = re.compile(rb"[ -~]{2}[^\x00-\x08\x0e-\x1f]*")
_OTHERS = re.compile(rb"(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<Zstandard>\(\xb5/\xfd)|(?P<zip>PK\x03\x04)")
_INPUT_STEP = 256 << 10
_OUTPUT_STEP = 1 << 20
_MOST_PADDING = 10_240  # zeros after the last member: one block of a tape, as tar writes it
_TRAILER_ZEROS = 16  # more than a member can end with


class Compression(IntEnum):
    """The values are zlib's `wbits`."""

    PLAIN = 0
    ZLIB = 15
    GZIP = 31


class InflateError(Exception):
    """Compressed bytes are damaged. Everything before the damage has been given."""


def spread(items: Ints, count: int) -> Ints:
    """At most `count` items, evenly spaced, with the first and the last."""
    return items if len(items) <= count else items[np.arange(count) * (len(items) - 1) // (count - 1)]


def probe(storage: Storage, shards: Ints, is_plain: Callable[[bytes], bool]) -> NDArray[np.int8]:
    """Each file's compression, by its first bytes. `is_plain` is the format's say, which comes first.

    Another compression is an error even where damage is skipped, since parts of such a file can pass for records.
    """
    padded = zip(storage.read_heads(shards, _HEAD), storage.sizes[shards].tolist(), strict=True)
    heads = [head[:size].tobytes() for head, size in padded]
    for shard, head in zip(shards.tolist(), heads, strict=True):
        if (name := other_compression(head)) and not is_plain(head):
            fix = "unpack it, or save a workbook as CSV" if name == "zip" else "unpack it, or compress it with gzip"
            raise DataError(f"the file is compressed with {name}, which cannot be read; {fix}", storage.paths[shard], 0)
    return np.array([Compression.PLAIN if is_plain(head) else _tell(head) for head in heads], np.int8)


def other_compression(head: bytes) -> str | None:
    """The name of the compression that a file starts like, if it is one that cannot be read."""
    match = _OTHERS.match(head)
    return match.lastgroup if match else None


class Compressions:
    """Each file's compression. Among many files it is presumed from others with the same suffix, until `check`."""

    def __init__(self, storage: Storage, is_plain: Callable[[bytes], bool]):
        self._storage, self._is_plain = storage, is_plain
        self._kinds, self._presumed = np.zeros(len(storage.sizes), np.int8), np.zeros(len(storage.sizes), np.bool_)
        filled = np.flatnonzero(storage.sizes)
        groups: dict[str, list[int]] = {}
        for shard in filled.tolist():
            suffix = "." + storage.paths[shard].rpartition(".")[2].lower()
            groups.setdefault(suffix if suffix in _SUFFIXES else "", []).append(shard)
        for shards in map(np.array, groups.values()):
            seen = set(probe(storage, spread(shards, _PROBE_SOME), is_plain)) if len(filled) > _PROBE_ALL else set()
            if len(seen) == 1:
                self._kinds[shards], self._presumed[shards] = seen.pop(), True
            else:
                self._kinds[shards] = probe(storage, shards, is_plain)

    def __getitem__(self, shard: int) -> Compression:
        return Compression(self._kinds[shard])

    def compressed(self) -> NDArray[np.bool_]:
        return self._kinds.astype(np.bool_)

    def check(self, shards: Ints) -> None:
        """A file that is not what it was presumed to be is whole, so it is an error even where damage is skipped."""
        shards = shards[self._presumed[shards]]
        if not len(shards):
            return
        for shard, kind in zip(shards.tolist(), probe(self._storage, shards, self._is_plain).tolist(), strict=True):
            if kind != self._kinds[shard]:
                found, usual = Compression(kind).name.lower(), self[shard].name.lower()
                raise DataError(
                    f"the file is {found}, but the others with its suffix are {usual}; "
                    "end the names of gzip files, and no others, in .gz, and those of zlib files in .zlib",
                    self._storage.paths[shard],
                )
        self._presumed[shards] = False

    def holding(self, shards: Ints, starts: Ints, stops: Ints) -> AbstractContextManager[None]:
        """Makes the requests that inflating these ranges would make one after another, all at once."""
        self.check(shards)
        return self._storage.holding(shards, starts, stops)


@runtime_checkable
class Compressible(Protocol):
    """A source whose streams are compressed files. An open one takes little memory: 40 KiB, and part of a record."""

    compressions: Compressions


def _tell(head: bytes) -> Compression:
    if head.startswith(b"\x1f\x8b\x08"):
        return Compression.GZIP
    if _TEXT.fullmatch(head):  # which can start with zlib's two bytes, as "x^2" does, and even inflate
        return Compression.PLAIN
    try:
        inflater = zlib.decompressobj()
        output = inflater.decompress(head)
    except zlib.error:
        return Compression.PLAIN
    return Compression.ZLIB if inflater.eof or output else Compression.PLAIN


class Inflater:
    """The contents of one compressed file, which may be several members one after another."""

    def __init__(self, storage: Storage, shard: int, compression: Compression):
        self._file, self._size, self._compression = storage.open(shard), int(storage.sizes[shard]), compression
        self._member = zlib.decompressobj(compression)
        self._storage, self._shard = storage, shard

    def inflate(self, stop: int) -> Iterator[bytes]:
        """What compressed bytes up to `stop` add to the contents, in parts of at most 1 MiB. Raises InflateError."""
        while self._file.offset < min(stop, self._size):
            start = self._file.offset
            data = self._file.read(min(stop - start, _INPUT_STEP)).tobytes()
            if data.endswith(b"\0") and self._file.offset > self._zeros_start:
                yield from self._feed(data[: max(self._zeros_start - start, 0)])
                yield from self._end_in_zeros()
            else:
                yield from self._feed(data)
        if stop >= self._size and not self._member.eof:
            raise InflateError(f"the {self._compression.name.lower()} data is truncated: it ends before its trailer")

    def close(self) -> None:
        self._file.close()

    @cached_property
    def _zeros_start(self) -> int:
        """Where the zeros start with which the file ends, if they are more than a trailer's; or else its size."""
        end, step = self._size, 4 * _TRAILER_ZEROS
        while end:
            start, step = max(end - step, 0), _INPUT_STEP
            end = start + len(self._storage.read(self._shard, start, end).tobytes().rstrip(b"\0"))
            if end > start:
                break
        return end if self._size - end > _TRAILER_ZEROS else self._size

    def _end_in_zeros(self) -> Iterator[bytes]:
        """Zeros in place of lost data would inflate to rows that were never written, so they may only end a member."""
        output, count = b"", self._size - self._zeros_start
        with suppress(zlib.error):
            if not self._member.eof:
                output = self._member.decompress(bytes(_TRAILER_ZEROS))
        if self._member.eof:
            yield output
        block = self._size & -self._size  # a writer may have padded the file to a multiple of any power of two
        if not self._member.eof or count > max(_MOST_PADDING, block) + _TRAILER_ZEROS:
            raise InflateError(
                f"the {self._compression.name.lower()} data is truncated: its last {count:,} bytes are zeros, "
                "as after a broken download; copy it again"
            )

    def _feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._member.eof:
                data = data.lstrip(b"\0")  # the padding of tapes and block devices
                if not data:
                    return
                self._member = zlib.decompressobj(self._compression)
            before = self._member.copy()
            try:
                output = self._member.decompress(data, _OUTPUT_STEP)
            except zlib.error as error:
                # A failed call keeps its output to itself. Going over it again byte by byte makes what is saved
                # independent of where the calls were cut.
                yield _salvage(before.decompress, data)
                raise InflateError(f"the {self._compression.name.lower()} data is damaged ({error})") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield output
            if not data and len(output) < _OUTPUT_STEP:
                return


def _salvage(decompress: Callable[[bytes], bytes], data: bytes) -> bytes:
    saved = bytearray()
    for index in range(-1, len(data)):  # from -1: no input at first, for output that an earlier call had no room for
        try:
            saved += decompress(data[max(index, 0) : index + 1])
        except zlib.error:
            break
    return bytes(saved)
