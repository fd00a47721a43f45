"""PNG, through OpenCV.

Its libpng writes every complaint to stderr, even of a harmless colour profile. So the chunks are checked and inflated
here, and OpenCV gets a bare copy that it can find no fault with.
"""

from __future__ import annotations

import struct
import zlib

import cv2
import numpy as np

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, exif_orientation

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLES = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _RGB: (8, 16), _PALETTE: (1, 2, 4, 8), _GREY_ALPHA: (8, 16), _RGBA: (8, 16)}
# The first row, first column, row step and column step of each pass of an interlaced image.
_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_HEADER = struct.Struct(">IIBBHB")
_USED = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT")
CHUNK_BYTES = 1 << 20  # OpenCV refuses very large chunks


class Png(Encoded):
    def __init__(self, data: memoryview):
        self._signature, self._chunks = data[:8], _chunks(data)
        if len(self._chunks[b"IHDR"]) != _HEADER.size:
            raise BadImage("the PNG's header is damaged")
        header = _HEADER.unpack(self._chunks[b"IHDR"])
        self.width, self.height, self._depth, self._colour, methods, self._interlaced = header
        if self._depth not in _DEPTHS.get(self._colour, ()) or methods or self._interlaced > 1:
            raise BadImage("the PNG's header is damaged")
        check_size(self.height, self.width)
        if self._chunks[b"eXIf"]:
            self.orientation = exif_orientation(memoryview(self._chunks[b"eXIf"]))

    def decode(self, shrink: float) -> Pixels:
        pixels: Pixels | None = cv2.imdecode(np.frombuffer(self._bare(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise BadImage("OpenCV cannot decode the PNG")
        if pixels.ndim == 3:
            blue_first, pixels = pixels, np.empty_like(pixels)
            cv2.mixChannels([blue_first], [pixels], [0, 2, 1, 1, 2, 0, 3, 3][: 2 * pixels.shape[2]])
        # Samples of under 8 bits come stretched to 8.
        stretch = max(1, 255 // ((1 << self._depth) - 1))
        if self._colour == _PALETTE:
            return self._looked_up(pixels // stretch)
        clear = self._chunks[b"tRNS"]
        if self._colour in (_GREY, _RGB) and len(clear) == 2 * _SAMPLES[self._colour]:
            colours = np.broadcast_to(np.atleast_3d(pixels), (self.height, self.width, 3))
            opaque = (colours != np.frombuffer(clear, ">u2").astype(np.int32) * stretch).any(axis=2)
            return np.dstack([colours, opaque.astype(pixels.dtype) * np.iinfo(pixels.dtype).max])
        return pixels

    def _looked_up(self, indices: Pixels) -> Pixels:
        count = len(self._chunks[b"PLTE"]) // 3
        if int(indices.max()) >= count:
            raise BadImage(f"the PNG is damaged (it uses colour {indices.max()}, but its palette has {count})")
        palette = np.full((count, 4), 255, np.uint8)
        palette[:, :3] = np.frombuffer(self._chunks[b"PLTE"], np.uint8, count * 3).reshape(count, 3)
        alpha = np.frombuffer(self._chunks[b"tRNS"], np.uint8)[:count]
        palette[: len(alpha), 3] = alpha
        return (palette if len(alpha) else palette[:, :3]).take(indices, axis=0)

    def _bare(self) -> bytes:
        """The same samples, uncompressed, with a palette's indices as grey."""
        colour = _GREY if self._colour == _PALETTE else self._colour
        stored = memoryview(zlib.compress(self._lines(), 0))
        chunks = [
            (b"IHDR", memoryview(_HEADER.pack(self.width, self.height, self._depth, colour, 0, self._interlaced))),
            *((b"IDAT", stored[start : start + CHUNK_BYTES]) for start in range(0, len(stored), CHUNK_BYTES)),
            (b"IEND", stored[:0]),
        ]
        parts: list[bytes | memoryview] = [self._signature]
        for name, body in chunks:
            parts += len(body).to_bytes(4), name, body, zlib.crc32(body, zlib.crc32(name)).to_bytes(4)
        return b"".join(parts)

    def _lines(self) -> bytes:
        """The inflated lines, each after the byte that names its filter."""
        passes = []
        for top, left, down, across in _PASSES if self._interlaced else ((0, 0, 1, 1),):
            if bits := len(range(left, self.width, across)) * _SAMPLES[self._colour] * self._depth:
                passes.append((len(range(top, self.height, down)), 1 + (bits + 7) // 8))
        size, inflater = sum(count * length for count, length in passes), zlib.decompressobj()
        try:
            lines = inflater.decompress(self._chunks[b"IDAT"], size + 1)
        except zlib.error as error:
            raise BadImage(f"the PNG is damaged ({error})") from None
        if len(lines) != size or not inflater.eof:
            raise BadImage(f"the PNG is damaged (its data is not that of {self.width}x{self.height} pixels)")
        start = 0
        for count, length in passes:
            if max(lines[start : start + count * length : length], default=0) > 4:
                raise BadImage("the PNG is damaged (a line has an unknown filter)")
            start += count * length
        return lines


def _chunks(data: memoryview) -> dict[bytes, bytearray]:
    """The content of the chunks that bear on the pixels, with their CRCs checked."""
    found = {name: bytearray() for name in _USED}
    offset, name = 8, b""
    while name != b"IEND":
        name = bytes(data[offset + 4 : offset + 8])
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        if end + 4 > len(data):
            raise BadImage("the PNG is cut short")
        if zlib.crc32(data[offset + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise BadImage(f"the PNG is damaged (the chunk at byte {offset} fails its CRC)")
        if name in found:
            found[name] += data[offset + 8 : end]
        offset = end + 4
    return found
