"""GIF: the first frame, through Pillow's LZW decoder. Its whole reader obeys `LOAD_TRUNCATED_IMAGES`."""

from __future__ import annotations

import struct

import numpy as np
from PIL import Image

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, looked_up

_SCREEN, _FRAME = struct.Struct("<6xHHB2x"), struct.Struct("<HHHHB")
_EXTENSION, _IMAGE, _CONTROL = 0x21, 0x2C, 0xF9
_HAS_PALETTE, _INTERLACED = 0x80, 0x40


class Gif(Encoded):
    def __init__(self, data: memoryview):
        self._data = data
        self._palette = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
        self._clear: int | None = None  # the index that is transparent
        try:
            self._check_rest(self._read_to_end_of_first_frame())
        except (IndexError, struct.error, ValueError):
            raise BadImage("the GIF is damaged or cut short") from None

    def decode(self, shrink: float) -> Pixels:
        palette = self._palette
        if self._clear is not None:
            palette = np.zeros((max(len(palette), self._clear + 1), 4), np.uint8)
            palette[: len(self._palette), :3], palette[:, 3] = self._palette, 255
            palette[self._clear, 3] = 0
        return looked_up(self.stored(), palette, "GIF")

    def stored(self) -> Pixels:
        left, top, width, height, flags = self._frame
        try:
            code_bits, coded = self._coded[0], bytes(self._coded[1:])
            frame = Image.frombytes("L", (width, height), coded, "gif", code_bits, bool(flags & _INTERLACED), -1)
        except (OSError, ValueError) as error:
            raise BadImage(f"the GIF is damaged or cut short ({error})") from None
        canvas = np.full((self.height, self.width), self._clear or 0, np.uint8)
        canvas[top : top + height, left : left + width] = np.asarray(frame)
        return canvas

    def _read_to_end_of_first_frame(self) -> int:
        data = self._data
        screen_width, screen_height, flags = _SCREEN.unpack_from(data)
        offset = self._read_palette(_SCREEN.size, flags)
        while data[offset] != _IMAGE:
            if data[offset] != _EXTENSION:
                offset += 1
                continue
            if data[offset + 1] == _CONTROL:
                self._clear = data[offset + 6] if data[offset + 3] & 1 else None
            offset = self._after_blocks(offset + 2)
        self._frame = left, top, width, height, flags = _FRAME.unpack_from(data, offset + 1)
        self.height, self.width = max(screen_height, top + height), max(screen_width, left + width)
        check_size(height, width)
        check_size(self.height, self.width)
        start = self._read_palette(offset + 1 + _FRAME.size, flags)
        stop = self._after_frame(start)
        self._coded = data[start:stop]
        return stop

    def _check_rest(self, offset: int) -> None:
        """Raises if an animation is cut in a later frame. Only the trailer may be missing."""
        data = self._data
        while offset < len(data) and data[offset] in (_EXTENSION, _IMAGE):
            if data[offset] == _EXTENSION:
                offset = self._after_blocks(offset + 2)
            else:
                offset = self._after_frame(offset + 1 + _FRAME.size + _palette_bytes(data[offset + _FRAME.size]))

    def _read_palette(self, offset: int, flags: int) -> int:
        if size := _palette_bytes(flags):
            self._palette = np.frombuffer(self._data, np.uint8, size, offset).reshape(-1, 3)
        return offset + size

    def _after_frame(self, start: int) -> int:
        stop = self._after_blocks(start + 1)
        # Zeros decode as pixels. A whole frame ends in an end code, which is not zero, and no zeros follow it.
        if self._data[stop - 4 : stop] == bytes(4) or self._data[stop - 2 : stop + 1] == bytes(3):
            raise BadImage("the GIF is damaged or cut short (a frame ends in filler)")
        return stop

    def _after_blocks(self, offset: int) -> int:
        data = self._data
        while size := data[offset]:
            offset += 1 + size
        return offset + 1


def _palette_bytes(flags: int) -> int:
    return 3 * (2 << (flags & 7)) if flags & _HAS_PALETTE else 0
