"""A decoder for each compression.

A block of a compressed file holds the records that its bytes complete. So what a decoder has given after some bytes
shapes the order, and must not depend on how they were cut, nor on how much a library keeps back. Deflate gives all that
its input determines. Zstandard and xz are handed to their libraries in the format's own whole blocks. Those of bzip2
end at any bit, but give nothing until they are whole, so it is handed over in fixed steps.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from raydata_feed.ordering import BZIP2_STEP

if TYPE_CHECKING:  # zlib-ng has the same interface, but its own stubs are wrong
    import zlib
else:
    from zlib_ng import zlib_ng as zlib  # it inflates to the same bytes, over twice as fast

TRAILER_ZEROS = 16  # more than a gzip member can end with
_OUTPUT_STEP = 1 << 20
_ZEROS_STEP = 4096
_SKIPPED_STEP = 64 << 10
_ZSTANDARD_MAGIC = b"(\xb5/\xfd"
_ZSTANDARD_BLOCK = 128 << 10
_MOST_EMPTY_BLOCKS = 16  # in a row. Three zero bytes are an empty block, so a hole in a file would be passed over
_USUAL_WINDOW = 8 << 20  # for a file whose first bytes do not say

# Yields the size of a frame's next piece, and is sent that piece once the library has accepted it.
Pieces: TypeAlias = Generator[int, bytes, None]


class Compression(IntEnum):
    """The values of ZLIB and GZIP are zlib's `wbits`."""

    PLAIN = 0
    ZSTANDARD = 1
    BZIP2 = 2
    XZ = 3
    ZLIB = 15
    GZIP = 31

    def __str__(self) -> str:
        return "Zstandard" if self is Compression.ZSTANDARD else self.name.lower()


class Damage(Exception):
    """The bytes are not valid in their compression."""


class Decoder(Protocol):
    """Decodes members or frames that follow one another, and passes over zeros between them."""

    @property
    def eof(self) -> bool:
        """Whether the input so far ends where a member or frame does."""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """What `data` adds to the contents, in parts of at most 1 MiB. Raises Damage."""

    def finish(self) -> Iterator[bytes]:
        """What is left to give at the file's end."""

    def feed_zeros(self, count: int) -> tuple[list[bytes], int]:
        """Tries to reach `eof` with the zeros at a file's end. Gives their output, and about how many it took."""


def decoder_for(compression: Compression) -> Decoder:
    # Imported here, since Python can be built without any of these.
    if compression == Compression.BZIP2:
        import bz2

        return _Piecewise(bz2.BZ2Decompressor, OSError, _bzip2_pieces)
    if compression == Compression.XZ:
        import lzma

        return _Piecewise(lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError, _xz_pieces)
    if compression == Compression.ZSTANDARD:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        limit = zstd.DecompressionParameter.window_log_max  # by default, `zstd --long=28` and up are refused
        options: dict[int, int] = {limit: limit.bounds()[1]}
        return _Piecewise(lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError, _zstandard_pieces)
    return _Deflate(compression)


def decoder_bytes(compression: Compression, head: bytes) -> int:
    """About the memory that an open file takes, by its first bytes; or 0 if that is too little to plan for."""
    if compression == Compression.BZIP2:
        return 400_000 * int(head[3:4])
    if compression == Compression.ZSTANDARD:
        return _zstandard_window(head) + 3 * _ZSTANDARD_BLOCK
    return _xz_dictionary(head) if compression == Compression.XZ else 0


class _Deflate:
    def __init__(self, wbits: int):
        self._wbits, self._member = wbits, zlib.decompressobj(wbits)

    @property
    def eof(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._member.eof:
                data = data.lstrip(b"\0")  # the padding of tapes and block devices
                if not data:
                    return
                self._member = zlib.decompressobj(self._wbits)
            before = self._member.copy()
            try:
                output = self._member.decompress(data, _OUTPUT_STEP)
            except zlib.error as error:
                # A failed call keeps its output to itself. Going over it again byte by byte makes what is saved
                # independent of where the calls were cut.
                yield _salvage(before.decompress, data)
                raise Damage(error) from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield output
            if not data and len(output) < _OUTPUT_STEP:
                return

    def finish(self) -> Iterator[bytes]:
        return iter(())

    def feed_zeros(self, count: int) -> tuple[list[bytes], int]:
        with suppress(zlib.error):
            if not self._member.eof:
                return [self._member.decompress(bytes(TRAILER_ZEROS))], TRAILER_ZEROS
        return [b""], TRAILER_ZEROS


def _salvage(decompress: Callable[[bytes], bytes], data: bytes) -> bytes:
    saved = bytearray()
    for index in range(-1, len(data)):  # from -1: no input at first, for output that an earlier call had no room for
        try:
            saved += decompress(data[max(index, 0) : index + 1])
        except zlib.error:
            break
    return bytes(saved)


class _Piecewise:
    """Gives a decompressor of the standard library the same calls, however its input arrives."""

    def __init__(self, decompressor: Callable[[], Any], error: type[Exception], pieces: Callable[[], Pieces]):
        self._new_decompressor, self._error, self._new_pieces = decompressor, error, pieces
        self._decompressor: Any = None  # None between frames
        self._waiting = b""  # less than the next piece
        self._pieces, self._need = pieces(), 0

    @property
    def eof(self) -> bool:
        return self._decompressor is None

    def feed(self, data: bytes) -> Iterator[bytes]:
        return self._decode(self._waiting + data, last=False)

    def finish(self) -> Iterator[bytes]:
        return self._decode(self._waiting, last=True)

    def feed_zeros(self, count: int) -> tuple[list[bytes], int]:
        """A stored block or a skippable frame may end in any number. Other zeros are damage within a block."""
        output: list[bytes] = []
        used = 0
        with suppress(Damage):
            while used < count and not self.eof:
                output += self.feed(bytes(min(_ZEROS_STEP, count - used)))
                used += _ZEROS_STEP
            output += self.finish()
        return output, used

    def _decode(self, data: bytes, last: bool) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if self._decompressor is None:
                if not data[at]:
                    data, at = data[at:].lstrip(b"\0"), 0
                    continue
                self._decompressor, self._pieces = self._new_decompressor(), self._new_pieces()
                self._need = next(self._pieces)
            if len(data) - at < self._need and not last:
                break
            piece = data[at : at + self._need]
            yield from self._output(piece)
            at += len(piece)
            if self._decompressor.eof:
                at -= len(self._decompressor.unused_data)
                self._decompressor = None
            elif len(piece) == self._need:
                self._need = self._pieces.send(piece)
        self._waiting = data[at:]

    def _output(self, piece: bytes) -> Iterator[bytes]:
        """All that a piece gives, in full steps and a rest. `needs_input` can be true while output is left."""
        parts, room = [], _OUTPUT_STEP
        while not self._decompressor.eof:
            try:
                part = self._decompressor.decompress(piece, room)
            except self._error as error:
                raise Damage(error) from None
            if not part:
                break
            parts.append(part)
            piece, room = b"", room - len(part)
            if not room:
                yield b"".join(parts)
                parts, room = [], _OUTPUT_STEP
        if parts:
            yield b"".join(parts)


def _bzip2_pieces() -> Pieces:
    while True:
        yield BZIP2_STEP


def _zstandard_pieces() -> Pieces:
    """A frame, as RFC 8878 lays it out."""
    if (yield 4) == _ZSTANDARD_MAGIC:
        yield sum(_zstandard_fields((yield 1)[0]))
        last = empty = 0
        while not last:
            header = _number((yield 3))
            last, repeats_a_byte, size = header & 1, header >> 1 & 3 == 1, header >> 3
            if (empty := 0 if header else empty + 1) > _MOST_EMPTY_BLOCKS:
                raise Damage("a run of zeros, as after a broken download")
            if size or repeats_a_byte:
                yield 1 if repeats_a_byte else size
        yield 4  # the checksum, if the frame has not ended
    else:  # a skippable frame
        left = _number((yield 4))
        while left:
            left -= len((yield min(left, _SKIPPED_STEP)))
    raise Damage("a frame is not valid")


def _zstandard_fields(descriptor: int) -> tuple[int, int, int]:
    """The lengths of a frame header's window size, dictionary id and content size."""
    single_segment = descriptor >> 5 & 1
    return 1 - single_segment, (0, 1, 2, 4)[descriptor & 3], (single_segment, 2, 4, 8)[descriptor >> 6]


def _zstandard_window(head: bytes) -> int:
    while len(head) >= 8 and not head.startswith(_ZSTANDARD_MAGIC):  # a skippable frame, as pzstd writes first
        head = head[8 + _number(head[4:8]) :]
    if len(head) < 8:
        return _USUAL_WINDOW
    window, dictionary, content = _zstandard_fields(head[4])
    sizes = [_number(head[5 + window + dictionary :][:content])] if content else []
    return min(sizes + [(8 + (head[5] & 7)) << (7 + (head[5] >> 3))] * window)


def _xz_pieces() -> Pieces:
    """A stream: its header, blocks of LZMA2 chunks, and then an index and a footer."""
    check = (yield 12)[7]
    while words := (yield 1)[0]:  # the size of a block's header, or 0 for the index
        yield 4 * words + 3
        length = 1
        while control := (yield 1)[0]:
            fields = yield 2 if control < 0x80 else 4 if control < 0xC0 else 5
            size = int.from_bytes(fields[:2] if control < 0x80 else fields[2:4]) + 1
            yield size
            length += 1 + len(fields) + size
        if rest := -length % 4 + (4 << (check - 1) // 3 if check else 0):
            yield rest
    yield 3
    while True:
        yield 4


def _xz_dictionary(head: bytes) -> int:
    filters = head[14 : 12 + 4 * _number(head[12:13])]
    if not (lzma2 := re.search(rb"\x21\x01([\0-\x28])\0*\Z", filters)):
        return _USUAL_WINDOW
    return (2 + lzma2[1][0] % 2) << (11 + lzma2[1][0] // 2)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
