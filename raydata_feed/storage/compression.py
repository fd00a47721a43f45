"""Which files are compressed, and their contents in bounded steps."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from raydata_feed.errors import DataError
from raydata_feed.storage.base import Ints, Storage
from raydata_feed.storage.decoders import TRAILER_ZEROS, Damage, decoder_bytes, decoder_for
from raydata_feed.storage.decoders import Compression as Compression

_HEAD = 512  # bytes by which a file is told
_PROBE_ALL = 256  # files; with more, only a sample is opened before the first batch
_PROBE_SOME = 32
_SUFFIX = re.compile(r"gz|gzip|tgz|zlib|zz|z|deflate|zstd?|tzst|bz2|tbz2?|t?xz")
_TEXT = re.compile(rb"[ -~]{2}[^\x00-\x08\x0e-\x1f]*")
_OTHERS = re.compile(
    rb"(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"  # a block, or the end of an empty stream
    rb"|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<Zstandard>\(\xb5/\xfd|[P-_]\*M\x18)"  # a frame, or a skippable one
    rb"|(?P<zip>PK\x03\x04)"
)
_FIRST_STEP, _INPUT_STEP = 4 << 10, 256 << 10
_MOST_PADDING = 10_240  # zeros after the last member: one block of a tape, as tar writes it


class InflateError(Exception):
    """Compressed bytes are damaged. Everything before the damage has been given."""


def spread(items: Ints, count: int) -> Ints:
    """At most `count` items, evenly spaced, with the first and the last."""
    return items if len(items) <= count else items[np.arange(count) * (len(items) - 1) // (count - 1)]


def probe(storage: Storage, shards: Ints, is_plain: Callable[[bytes], bool]) -> NDArray[np.int8]:
    """Each file's compression, by its first bytes. `is_plain` is the format's say, which comes first."""
    return np.array([kind for kind, _ in _probed(storage, shards, is_plain)], np.int8)


def _probed(storage: Storage, shards: Ints, is_plain: Callable[[bytes], bool]) -> Iterator[tuple[Compression, bytes]]:
    """A zip file is an error even where damage is skipped, since parts of it can pass for records."""
    for shard, head in zip(shards.tolist(), storage.first_bytes(_HEAD, shards), strict=True):
        if is_plain(head):
            yield Compression.PLAIN, head
        elif other_compression(head) == "zip":
            cause = "the file is compressed with zip, which cannot be read; unpack it, or save a workbook as CSV"
            raise DataError(cause, storage.paths[shard], 0)
        else:
            yield _tell(head), head


def head_of(storage: Storage, shard: int, compression: Compression, size: int) -> bytes:
    """Up to `size` first bytes of a file's contents. Damage ends them, and is left for the file's reader to report."""
    if not compression:
        return storage.read(shard, 0, size).tobytes()
    head = b""
    with closing(Inflater(storage, shard, compression)) as inflater, suppress(InflateError):
        for part in inflater.parts():
            if len(head := head + part[:size]) >= size:
                break
    return head[:size]


def other_compression(head: bytes) -> str | None:
    """The name of the compression that a file starts like, other than gzip and zlib."""
    match = _OTHERS.match(head)
    return match.lastgroup if match else None


class Compressions:
    """Each file's compression. Among many files it is presumed from others with the same suffix, until `check`."""

    def __init__(self, storage: Storage, is_plain: Callable[[bytes], bool]):
        self._storage, self._is_plain = storage, is_plain
        self._kinds, self._presumed = np.zeros(len(storage.sizes), np.int8), np.zeros(len(storage.sizes), np.bool_)
        self.decoder_bytes = 0  # the most memory that one of the probed files takes while it is open
        filled = np.flatnonzero(storage.sizes)
        groups: dict[str, list[int]] = {}
        for shard in filled.tolist():
            suffix = storage.paths[shard].rpartition(".")[2].lower()
            groups.setdefault(suffix if _SUFFIX.fullmatch(suffix) else "", []).append(shard)
        for shards in map(np.array, groups.values()):
            seen = set(self._probe(spread(shards, _PROBE_SOME))) if len(filled) > _PROBE_ALL else set()
            if len(seen) == 1:
                self._kinds[shards], self._presumed[shards] = seen.pop(), True
            else:
                self._kinds[shards] = self._probe(shards)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _presumed=state["_presumed"].copy())  # arrays from Ray's store are read-only

    def _probe(self, shards: Ints) -> list[Compression]:
        kinds = []
        for kind, head in _probed(self._storage, shards, self._is_plain):
            kinds.append(kind)
            self.decoder_bytes = max(self.decoder_bytes, decoder_bytes(kind, head))
        return kinds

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
                raise DataError(
                    f"the file is {Compression(kind)!s}, but the others with its suffix are {self[shard]!s}; end the "
                    "names of compressed files, and no others, in their own suffix: .gz, .zlib, .zst, .bz2 or .xz",
                    self._storage.paths[shard],
                )
        self._presumed[shards] = False

    def holding(self, shards: Ints, starts: Ints, stops: Ints) -> AbstractContextManager[None]:
        """Makes the requests that inflating these ranges would make one after another, all at once."""
        self.check(shards)
        return self._storage.holding(shards, starts, stops)


@runtime_checkable
class Compressible(Protocol):
    """A source whose streams are compressed files. An open one holds its decoder, and part of a record."""

    compressions: Compressions


def _tell(head: bytes) -> Compression:
    if head.startswith(b"\x1f\x8b\x08"):
        return Compression.GZIP
    if name := other_compression(head):
        return Compression[name.upper()]
    if _TEXT.fullmatch(head):  # which can start with zlib's two bytes, as "x^2" does, and even inflate
        return Compression.PLAIN
    try:
        inflater = zlib.decompressobj()
        output = inflater.decompress(head)
    except zlib.error:
        return Compression.PLAIN
    return Compression.ZLIB if inflater.eof or output else Compression.PLAIN


class Inflater:
    """The contents of one compressed file, which may be several members or frames one after another."""

    def __init__(self, storage: Storage, shard: int, compression: Compression):
        self._file, self._size, self._compression = storage.open(shard), int(storage.sizes[shard]), compression
        self._codec = decoder_for(compression)
        self._storage, self._shard = storage, shard
        self._in_zeros = False

    def inflate(self, stop: int) -> Iterator[bytes]:
        """What compressed bytes up to `stop` add to the contents, in parts of at most 1 MiB. Raises InflateError."""
        try:
            while self._file.offset < min(stop, self._size) and not self._in_zeros:
                start = self._file.offset
                data = self._file.read(min(stop - start, _INPUT_STEP)).tobytes()
                if data.endswith(b"\0") and self._file.offset > self._zeros_start:
                    yield from self._codec.feed(data[: max(self._zeros_start - start, 0)])
                    yield from self._end_in_zeros()
                else:
                    yield from self._codec.feed(data)
            if stop >= self._size:
                yield from self._codec.finish()
        except Damage as error:
            raise InflateError(f"the {self._compression!s} data is damaged ({error})") from None
        if stop >= self._size and not self._codec.eof:
            raise InflateError(f"the {self._compression!s} data is truncated: it ends before its trailer")

    def parts(self) -> Iterator[bytes]:
        """All the contents. It reads little at first, since only their start may be wanted."""
        stop = 0
        while stop < self._size:
            stop += max(stop, _FIRST_STEP)
            yield from self.inflate(stop)

    def close(self) -> None:
        self._file.close()
        self._codec = decoder_for(self._compression)  # lets go of a window, which can be large

    @cached_property
    def _zeros_start(self) -> int:
        """Where the zeros start with which the file ends, if they are more than a trailer's; or else its size."""
        end, step = self._size, 4 * TRAILER_ZEROS
        while end:
            start, step = max(end - step, 0), _INPUT_STEP
            end = start + len(self._storage.read(self._shard, start, end).tobytes().rstrip(b"\0"))
            if end > start:
                break
        return end if self._size - end > TRAILER_ZEROS else self._size

    def _end_in_zeros(self) -> Iterator[bytes]:
        """Zeros in place of lost data would inflate to rows that were never written, so they may only end a member."""
        self._in_zeros, count = True, self._size - self._zeros_start
        output, used = self._codec.feed_zeros(count)
        if self._codec.eof:
            yield from output
        block = self._size & -self._size  # a writer may have padded the file to a multiple of any power of two
        if not self._codec.eof or count - used > max(_MOST_PADDING, block):
            raise InflateError(
                f"the {self._compression!s} data is truncated: its last {count:,} bytes are zeros, "
                "as after a broken download; copy it again"
            )
