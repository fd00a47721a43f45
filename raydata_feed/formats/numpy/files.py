"""Where the arrays of a `.npy` or `.npz` file lie. Nothing is ever unpickled."""

from __future__ import annotations

import ast
import math
import struct
import zipfile
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

from raydata_feed.columns.buffers import allocate
from raydata_feed.formats.numbered import Damage
from raydata_feed.storage.base import Bytes, Storage
from raydata_feed.storage.compression import Compression, InflateError, Inflater
from raydata_feed.storage.seekable import SeekableFile

if TYPE_CHECKING:  # as in storage/compression.py
    import zlib
else:
    from zlib_ng import zlib_ng as zlib

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_HEADER_LIMIT = 1 << 20
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extra field that follow
_FIRST_STEP, _LARGEST_STEP = 4 << 10, 1 << 20  # stored bytes of a member that are read at a time
_INFLATE_STEP = 256 << 10


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool  # False where both orders are the same
    size: int  # of the header itself

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def total_bytes(self) -> int:
        """Of this header and its array."""
        return self.size + math.prod(self.shape) * self.dtype.itemsize

    def check_size(self, size: int) -> None:
        """Raises Damage unless `size` bytes are this header and its array."""
        expected, rows = self.total_bytes, self.shape[0] if self.shape else 1
        if size != expected:
            fix = "copy it again" if size < expected else "if several arrays were saved to it, give each its own file"
            raise Damage(f"it has {size:,} bytes, but an array of shape {self.shape} takes {expected:,}; {fix}", rows)


class Member(NamedTuple):
    """The bytes of one array, with its header: a member of a `.npz` file, or all of a `.npy` file."""

    start: int
    stop: int
    size: int  # once inflated
    deflated: bool = False
    crc: int | None = None
    compression: Compression = Compression.PLAIN  # of a `.npy` file as a whole


class Contents:
    """Reads a member from its start to its end. Raises Damage."""

    def __init__(self, storage: Storage, shard: int, member: Member):
        self._storage, self._shard, self._member = storage, shard, member
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if member.deflated else None
        self._next, self._held, self._crc = member.start, b"", 0
        self._parts = Inflater(storage, shard, member.compression).parts() if member.compression else None
        self._inflated = memoryview(b"")
        self.offset = 0

    def read(self, size: int) -> Bytes:
        out, done = allocate([size]), 0
        while done < size:
            part = self._part(min(size - done, _INFLATE_STEP))
            out[done : done + len(part)] = np.frombuffer(part, np.uint8)
            done, self._crc = done + len(part), zlib.crc32(part, self._crc)
        self.offset += size
        if self.offset == self._member.size and self._member.crc not in (None, self._crc):
            raise Damage("an array fails its checksum, so its earlier rows may be wrong too; copy the file again")
        if self.offset == self._member.size and self._parts and self._inflate(1):  # which checks the trailer too
            raise Damage("more follows its array; if several arrays were saved to it, give each its own file")
        return out

    def _inflate(self, most: int) -> memoryview:
        """The next bytes of a file that is compressed as a whole, or none at its end."""
        try:
            self._inflated = self._inflated or memoryview(next(filter(None, self._parts or ()), b""))
        except InflateError as error:
            raise Damage(f"{error}; copy the file again") from None
        part, self._inflated = self._inflated[:most], self._inflated[most:]
        return part

    def _part(self, most: int) -> bytes | memoryview:
        if self._parts:
            if inflated := self._inflate(most):
                return inflated
            raise Damage("its array ends too soon; copy the file again")
        member = self._member
        if not self._held and self._next < member.stop:
            largest = _INFLATE_STEP // 4 if self._storage.local else _LARGEST_STEP
            step = min(max(self._next - member.start, _FIRST_STEP), largest)
            self._held = self._storage.read(self._shard, self._next, min(self._next + step, member.stop)).tobytes()
            self._next += step
        given = self._held
        if self._inflater is None:
            part, self._held = given[:most], given[most:]
        else:
            try:
                part, self._held = self._inflater.decompress(given, most), self._inflater.unconsumed_tail
            except zlib.error as error:
                raise Damage(f"an array's compressed data is damaged ({error}); copy the file again") from None
        if not part and (not given or given == self._held):
            raise Damage("an array ends too soon; copy the file again")
        return part


def read_header(read: Callable[[int], Bytes]) -> Header:
    """From a function that gives the next bytes. Raises Damage."""
    start = read(len(NPY_MAGIC) + 2).tobytes()
    if not start.startswith(NPY_MAGIC) or start[-2] not in (1, 2, 3):
        raise Damage("an array has no header that numpy wrote; save it again with numpy.save")
    width = 2 if start[-2] == 1 else 4
    length = int.from_bytes(read(width).tobytes(), "little")
    if length > _HEADER_LIMIT:
        raise Damage(f"an array's header has {length:,} bytes, and the limit is {_HEADER_LIMIT:,}; copy the file again")
    return Header(*_parsed(read(length).tobytes(), start[-2]), len(start) + width + length)


@lru_cache(64)
def _parsed(text: bytes, version: int) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    try:
        # Python 2 wrote a long integer as 5L.
        source = text.decode("utf-8" if version == 3 else "latin-1")
        before, key, after = source.rpartition("'shape'")
        fields = ast.literal_eval(before + key + after.replace("L", ""))
        dtype, shape = descr_to_dtype(fields["descr"]), tuple(fields["shape"])
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"the shape is {shape}")
        return dtype, shape, bool(fields["fortran_order"]) and sum(length > 1 for length in shape) > 1
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError) as error:
        raise Damage(f"an array's header is damaged ({error}); copy the file again") from None


def zip_members(storage: Storage, shard: int) -> dict[str, Member]:
    """The arrays of a `.npz` file, by name. Raises Damage."""
    file = SeekableFile(storage, shard, _FIRST_STEP)
    try:
        with zipfile.ZipFile(file) as archive:
            infos = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise file.failure or Damage(f"its list of arrays cannot be read ({error}); copy the file again") from None
    members = {}
    for info in infos:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damage(
                f"{info.filename!r} is encrypted, or not compressed as numpy does it; save it with numpy.savez"
            )
        place = max(info.header_offset, 0)
        local = storage.read(shard, place, place + _ZIP_HEADER.size).tobytes()
        magic, *lengths = _ZIP_HEADER.unpack(local.ljust(_ZIP_HEADER.size, b"\0"))
        start, deflated = place + _ZIP_HEADER.size + sum(lengths), info.compress_type == zipfile.ZIP_DEFLATED
        stop = start + (info.compress_size if deflated else info.file_size)
        if magic != ZIP_MAGIC or stop > storage.sizes[shard]:
            raise Damage(f"{info.filename!r} is not where the file's list says; copy the file again")
        members[info.filename.removesuffix(".npy")] = Member(start, stop, info.file_size, deflated, info.CRC)
    return members
