"""WebP, through libwebp. Of an animation, the first frame."""

from __future__ import annotations

import struct

import imagecodecs

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, exif_orientation

_CHUNK = struct.Struct("<4sI")
_FIRST_CHUNK = 12
_SPARE_ZEROS = {b"VP8 ": 16, b"VP8L": 4}  # more than an encoder adds after its last pixel


class WebP(Encoded):
    def __init__(self, data: memoryview):
        size = 8 + int.from_bytes(data[4:8], "little")
        if size > len(data):
            raise BadImage(f"the WebP is cut short (it has {len(data):,} of {size:,} bytes)")
        self._data = data[:size]
        self._chunks = _chunks(self._data)
        self.height, self.width = _size(self._chunks)
        check_size(self.height, self.width)
        if exif := self._chunks.get(b"EXIF"):
            self.orientation = exif_orientation(exif[6:] if bytes(exif[:6]) == b"Exif\0\0" else exif)

    def decode(self, shrink: float) -> Pixels:
        try:
            pixels: Pixels = imagecodecs.webp_decode(bytes(self._data), index=0)
        except (RuntimeError, ValueError) as error:
            raise BadImage(f"the WebP is damaged ({error})") from None
        if self._ends_in_filler():
            raise BadImage("the WebP is damaged or cut short (its data ends in filler)")
        return pixels

    def _ends_in_filler(self) -> bool:
        """Zeros decode as pixels, and a flat picture ends in them too. But only that picture needs them all."""
        name = b"VP8L" if b"VP8L" in self._chunks else b"VP8 "
        spare = _SPARE_ZEROS[name]
        if (coded := self._chunks.get(name)) is None or coded[-spare:] != bytes(spare):
            return False
        size = (len(coded) - spare) // 2 * 2
        try:
            imagecodecs.webp_decode(_CHUNK.pack(b"RIFF", 12 + size) + b"WEBP" + _CHUNK.pack(name, size) + coded[:size])
        except (RuntimeError, ValueError):
            return False
        return True


def _chunks(data: memoryview) -> dict[bytes, memoryview]:
    """The first chunk of each name, with those inside the frames of an animation."""
    found: dict[bytes, memoryview] = {}
    offset = _FIRST_CHUNK
    while offset + _CHUNK.size <= len(data):
        name, size = _CHUNK.unpack_from(data, offset)
        start = offset + _CHUNK.size
        if 0 in name or start + size > len(data):
            raise BadImage(f"the WebP is damaged or cut short (at byte {offset})")
        found.setdefault(name, data[start : start + size])
        offset = start + (16 if name == b"ANMF" else size + size % 2)
    return found


def _size(chunks: dict[bytes, memoryview]) -> tuple[int, int]:
    if canvas := chunks.get(b"VP8X"):
        return 1 + int.from_bytes(canvas[7:10], "little"), 1 + int.from_bytes(canvas[4:7], "little")
    if lossless := chunks.get(b"VP8L"):
        bits = int.from_bytes(lossless[1:5], "little")
        return 1 + (bits >> 14 & 0x3FFF), 1 + (bits & 0x3FFF)
    if lossy := chunks.get(b"VP8 "):
        bits = int.from_bytes(lossy[6:10], "little")
        return bits >> 16 & 0x3FFF, bits & 0x3FFF
    raise BadImage("the WebP's header is damaged")
