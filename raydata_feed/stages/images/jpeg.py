"""JPEG. Our own code decodes the crop of a plain file, and simplejpeg, which raises on any warning, all else.

native/jpeg/jpeg_header.h says which files are plain. Pillow decodes the unusual files that simplejpeg refuses and
that prove to be whole.
"""

from __future__ import annotations

import io
import struct

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from raydata_feed import _native
from raydata_feed.stages.images.header import BadImage, Box, Encoded, Pixels, check_size, exif_orientation
from raydata_feed.stages.images.jpeg_scans import (
    HUFFMAN_FRAMES,
    ZEROS_AT_END,
    Frame,
    check_zeros,
    has_all_scans,
    proved_whole,
)
from raydata_feed.stages.images.jpeg_segments import FRAMES, PROGRESSIVE, SCAN, segments

_EXIF = 0xE1
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
PLAIN_CHROMA = 1.5  # from this shrink on, the resize smooths the colours about as much as the decoder would


class Jpeg(Encoded):
    def __init__(self, data: memoryview):
        self._data = data
        frame, exif, scan = None, None, None
        for marker, start, stop in segments(data):
            body = data[start:stop]
            if marker == SCAN:
                scan, self._coded_start = body, stop
                break
            if marker in FRAMES and frame is None and len(body) >= 6:
                frame, self._process = body, marker
            elif marker == _EXIF and exif is None and bytes(body[:6]) == b"Exif\0\0":
                exif = body[6:]
        if frame is None or not scan:
            raise BadImage("the JPEG's header is damaged or cut short")
        self._frame = frame
        bits, self.height, self.width, self._components = struct.unpack_from(">BHHB", frame)
        check_size(self.height, self.width)
        if bits != 8 or self._components not in _SPACES:
            raise BadImage(f"the JPEG has {self._components} channels of {bits} bits, not 1, 3 or 4 channels of 8")
        several_scans = self._process == PROGRESSIVE or (self._process in HUFFMAN_FRAMES and scan[0] < self._components)
        if several_scans and not has_all_scans(data, Frame(self._process, frame)):
            raise BadImage("the JPEG is cut short (it lacks a scan)")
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
            if self._process not in HUFFMAN_FRAMES:
                raise BadImage(f"the JPEG is damaged or cut short ({error})") from None
            pixels = self._decode_leniently(proved_whole(self._data), factor)
        else:
            self._note_whole()
        # A last row or column that stands for less than half of its pixels would shift the rest if it were kept.
        pixels = pixels[: round(self.height / factor), : round(self.width / factor)]
        if self._components == 4:
            light = pixels.astype(np.uint16)  # 255 is no ink
            return ((light[..., :3] * light[..., 3:] + 127) // 255).astype(np.uint8)
        return pixels[..., 0] if self._components == 1 else pixels

    def decode_part(self, box: Box) -> Pixels:
        if (pixels := _native.decode_jpeg_part(self._data, *box)) is None:
            return super().decode_part(box)
        self._note_whole()
        shape = (box.height, box.width, 3) if self._components == 3 else (box.height, box.width)
        return np.frombuffer(pixels, np.uint8).reshape(shape)

    def cut_out(self, box: Box) -> tuple[bytes, Box] | None:
        """A smaller JPEG with the same pixels in `box`, and the box that it holds. None unless plain and whole."""
        if (cut := _native.crop_jpeg(self._data, *box)) is None:
            return None
        self._note_whole()
        return cut[0], Box(*cut[1:])

    def _note_whole(self) -> None:
        """For a file whose codes were all read with no complaint. Zeros in place of lost bytes can pass for codes."""
        self.read_by_version_1 = True
        # Looking at every 64th byte is enough to find a lost sector, and costs next to nothing.
        sampled = np.frombuffer(self._data, np.uint8)[self._coded_start :: 64].tobytes()
        if (self._data[-4:] == ZEROS_AT_END or b"\0\0\0" in sampled) and self._process in HUFFMAN_FRAMES:
            check_zeros(self._data, Frame(self._process, self._frame))

    def _decode_leniently(self, data: bytes, factor: int) -> Pixels:
        """The same array as simplejpeg's, for a file that it refuses."""
        try:
            image = JpegImageFile(io.BytesIO(data))
            image.draft(None, (self.width // factor, self.height // factor))
            pixels = np.atleast_3d(np.asarray(image))
        except (OSError, SyntaxError, ValueError) as error:
            raise BadImage(f"the JPEG is damaged ({error})") from None
        return ~pixels if self._components == 4 else pixels


def decode_cut(file: bytes | memoryview) -> Pixels:
    """The RGB pixels of what `Jpeg.cut_out` gave."""
    pixels: Pixels = simplejpeg.decode_jpeg(file)
    return pixels
