"""JPEG, through simplejpeg: it raises on damage, where OpenCV prints a warning and fills the rest with grey."""

from __future__ import annotations

import re
import struct

import numpy as np
import simplejpeg

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, exif_orientation

_SEGMENT = re.compile(rb"\xff+([^\xff])(..)", re.DOTALL)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
PLAIN_CHROMA = 1.5  # from this shrink on, the resize smooths the colours about as much as the decoder would


class Jpeg(Encoded):
    def __init__(self, data: memoryview):
        self._data, self._adobe = data, False
        frame, exif, offset = None, None, 2
        while (segment := _SEGMENT.match(data, offset)) and (marker := segment[1][0]) != _SCAN:
            offset = segment.start(2) + int.from_bytes(segment[2])
            body = data[segment.end() : offset]
            if marker in _FRAMES and frame is None and len(body) >= 6:
                frame = struct.unpack_from(">BHHB", body)
            elif marker == _EXIF and exif is None and bytes(body[:6]) == b"Exif\0\0":
                exif = body[6:]
            elif marker == _ADOBE and bytes(body[:5]) == b"Adobe":
                self._adobe = True
        if frame is None or segment is None:
            raise BadImage("the JPEG's header is damaged or cut short")
        bits, self.height, self.width, self._components = frame
        check_size(self.height, self.width)
        if bits != 8 or self._components not in _SPACES:
            raise BadImage(f"the JPEG has {self._components} channels of {bits} bits, not 1, 3 or 4 channels of 8")
        if exif is not None:
            self.orientation = exif_orientation(exif)

    def decode(self, shrink: float) -> Pixels:
        # The library can scale by any number of eighths, but those between these are slower than no scaling.
        factor = next((factor for factor in (8, 4, 2) if factor <= shrink), 1)
        height, width = (-(-self.height // factor), -(-self.width // factor)) if factor > 1 else (0, 0)
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                self._data,
                _SPACES[self._components],
                fastupsample=shrink / factor >= PLAIN_CHROMA,
                min_height=height,
                min_width=width,
                strict=True,
            )
        except ValueError as error:
            raise BadImage(f"the JPEG is damaged or cut short ({error})") from None
        # A last row or column that stands for less than half of its pixels would shift the rest if it were kept.
        pixels = pixels[: round(self.height / factor), : round(self.width / factor)]
        if self._components == 4:
            # Adobe's files store 255 for no ink.
            light = (pixels if self._adobe else ~pixels).astype(np.uint16)
            return ((light[..., :3] * light[..., 3:] + 127) // 255).astype(np.uint8)
        return pixels[..., 0] if self._components == 1 else pixels
