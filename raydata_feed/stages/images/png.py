"""PNG, through zlib. Image libraries accept some damaged files, and print to stderr for some sound ones."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from raydata_feed import _native
from raydata_feed.stages.images.header import (
    BadImage,
    Encoded,
    Pixels,
    check_size,
    exif_orientation,
    looked_up,
    unpacked,
)

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLES = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _RGB: (8, 16), _PALETTE: (1, 2, 4, 8), _GREY_ALPHA: (8, 16), _RGBA: (8, 16)}
# The first row, first column, row step and column step of each pass of an interlaced image.
_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_HEADER, _CHUNK, _CRC = struct.Struct(">IIBBHB"), struct.Struct(">I4s"), struct.Struct(">I")
_USED = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT")


class Png(Encoded):
    read_by_version_1 = True

    def __init__(self, data: memoryview):
        self._chunks = _chunks(data)
        if len(header := self._chunks.get(b"IHDR", b"")) != _HEADER.size:
            raise BadImage("the PNG's header is damaged")
        self.width, self.height, self._depth, self._colour, methods, self._interlaced = _HEADER.unpack(header)
        if self._depth not in _DEPTHS.get(self._colour, ()) or methods or self._interlaced > 1:
            raise BadImage("the PNG's header is damaged")
        check_size(self.height, self.width)
        self._pixel_bits: int = _SAMPLES[self._colour] * self._depth
        if b"eXIf" in self._chunks:
            self.orientation = exif_orientation(memoryview(self._chunks[b"eXIf"]))

    def decode(self, shrink: float) -> Pixels:
        samples = self._all_samples()
        if self._colour == _PALETTE:
            return self._looked_up(samples[..., 0])
        if self._colour == _GREY_ALPHA:
            return samples.take([0, 0, 0, 1], axis=2)
        pixels = samples if self._depth >= 8 else samples * np.uint8(255 // ((1 << self._depth) - 1))
        clear = self._chunks.get(b"tRNS", b"")
        if self._colour != _RGBA and len(clear) == 2 * samples.shape[2]:
            opaque = (samples != np.frombuffer(clear, ">u2")).any(axis=2)
            colours = np.broadcast_to(pixels, (self.height, self.width, 3))
            return np.dstack([colours, opaque.astype(pixels.dtype) * np.iinfo(pixels.dtype).max])
        return pixels[..., 0] if self._colour == _GREY else pixels

    def stored(self) -> Pixels:
        samples = self._all_samples()
        return samples if self._colour in (_RGB, _RGBA) else samples[..., 0]

    def _all_samples(self) -> Pixels:
        if self._interlaced:
            return self._deinterlaced()
        return self._samples(self._inflated(self._size(self.height, self.width)), self.height, self.width)

    def _looked_up(self, indices: Pixels) -> Pixels:
        colours = self._chunks.get(b"PLTE", b"")
        count = len(colours) // 3
        palette = np.full((count, 4), 255, np.uint8)
        palette[:, :3] = np.frombuffer(colours, np.uint8, count * 3).reshape(count, 3)
        alpha = np.frombuffer(self._chunks.get(b"tRNS", b""), np.uint8)[:count]
        palette[: len(alpha), 3] = alpha
        return looked_up(indices, palette if len(alpha) else palette[:, :3], "PNG")

    def _deinterlaced(self) -> Pixels:
        image = np.empty((self.height, self.width, _SAMPLES[self._colour]), np.uint16 if self._depth > 8 else np.uint8)
        passes = [part for top, left, down, across in _PASSES if (part := image[top::down, left::across]).size]
        sizes = [self._size(*part.shape[:2]) for part in passes]
        lines = self._inflated(sum(sizes))
        for part, size in zip(passes, sizes, strict=True):
            part[...], lines = self._samples(lines[:size], *part.shape[:2]), lines[size:]
        return image

    def _size(self, height: int, width: int) -> int:
        """The bytes of these many lines, each after the byte that names its filter."""
        return height * (1 + (width * self._pixel_bits + 7) // 8)

    def _inflated(self, size: int) -> memoryview:
        inflater = zlib.decompressobj()
        try:
            lines = inflater.decompress(self._chunks.get(b"IDAT", b""), size + 1)
        except zlib.error as error:
            raise BadImage(f"the PNG is damaged ({error})") from None
        if len(lines) != size or not inflater.eof:
            raise BadImage(f"the PNG is damaged (its data is not that of {self.width}x{self.height} pixels)")
        return memoryview(lines)

    def _samples(self, lines: memoryview, height: int, width: int) -> Pixels:
        """The values that the lines hold, as (height, width, samples)."""
        line_bytes = len(lines) // height - 1
        plain: Pixels = np.empty((height, line_bytes), np.uint8)
        if not _native.unfilter_png(lines, line_bytes, self._pixel_bits // 8 or 1, plain):
            raise BadImage("the PNG is damaged (a line has an unknown filter)")
        if self._depth == 16:
            plain = plain.view(">u2").astype(np.uint16)
        elif self._depth < 8:
            plain = unpacked(plain, self._depth, width)
        return plain.reshape(height, width, -1)


def _chunks(data: memoryview) -> dict[bytes, bytearray]:
    """The content of the chunks that bear on the pixels, with their CRCs checked."""
    found: dict[bytes, bytearray] = {}
    offset, name = 8, b""
    while name != b"IEND":
        try:
            size, name = _CHUNK.unpack_from(data, offset)
            (crc,) = _CRC.unpack_from(data, end := offset + 8 + size)
        except struct.error:
            raise BadImage("the PNG is cut short") from None
        if zlib.crc32(data[offset + 4 : end]) != crc:
            raise BadImage(f"the PNG is damaged (the chunk at byte {offset} fails its CRC)")
        if name in found:
            found[name] += data[offset + 8 : end]
        elif name in _USED:
            found[name] = bytearray(data[offset + 8 : end])
        offset = end + 4
    return found
