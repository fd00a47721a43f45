"""BMP. Its pixels are nearly always stored plain, and are then read where they lie."""

from __future__ import annotations

import struct

import cv2
import numpy as np

from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size, looked_up, unpacked

_PLAIN, _RLE8, _RLE4, _FIELDS, _ALPHA_FIELDS = 0, 1, 2, 3, 6
_DEPTHS = {_PLAIN: (1, 2, 4, 8, 16, 24, 32), _RLE8: (8,), _RLE4: (4,), _FIELDS: (16, 24, 32), _ALPHA_FIELDS: (16, 32)}
_END_OF_LINE, _END_OF_IMAGE, _JUMP = 0, 1, 2
_INFO = 14  # where the second header starts
_OS2_INFO_BYTES = 12


class Bmp(Encoded):
    def __init__(self, data: memoryview):
        self._data = data
        try:
            start, info_bytes = struct.unpack_from("<II", data, 10)
            if info_bytes == _OS2_INFO_BYTES:
                self.width, height, self._depth = struct.unpack_from("<HH2xH", data, 18)
                self._coding, colours, colour_bytes = _PLAIN, 0, 3
            else:
                self.width, height, self._depth, self._coding, colours = struct.unpack_from("<Ii2xHI12xI", data, 18)
                colour_bytes = 4
            self._fields: tuple[int, ...] = (0x7C00, 0x3E0, 0x1F) if self._depth == 16 else ()
            if self._coding in (_FIELDS, _ALPHA_FIELDS):
                has_alpha = info_bytes >= 56 or self._coding == _ALPHA_FIELDS
                self._fields = tuple(filter(None, struct.unpack_from("<4I" if has_alpha else "<3I", data, 54)))
            colours = (colours or 1 << self._depth) if self._depth <= 8 else 0
            palette = np.frombuffer(data, np.uint8, colours * colour_bytes, _INFO + info_bytes)
        except (struct.error, ValueError):
            raise BadImage("the BMP's header is damaged or cut short") from None
        self.height, self._upwards = abs(height), height > 0
        check_size(self.height, self.width)
        if self._depth not in _DEPTHS.get(self._coding, ()) or len(self._fields) in (1, 2):
            raise BadImage(f"the BMP has {self._depth} bits a pixel and compression {self._coding}, which is unknown")
        self._palette = palette.reshape(colours, colour_bytes)[:, 2::-1]
        # Some writers leave the start of the pixels at zero, or at that of the palette.
        self._start: int = start if start > _INFO + info_bytes else _INFO + info_bytes + len(palette)

    def decode(self, shrink: float) -> Pixels:
        pixels = self.stored()
        return looked_up(pixels, self._palette, "BMP") if self._depth <= 8 else pixels

    def stored(self) -> Pixels:
        if self._coding in (_RLE8, _RLE4):
            pixels = self._from_runs()
        elif self._depth <= 8:
            pixels = unpacked(self._lines(), self._depth, self.width)
        elif self._depth == 24 or not self._fields:
            pixels = cv2.cvtColor(self._lines().reshape(self.height, self.width, -1), cv2.COLOR_BGR2RGB)
            return cv2.flip(pixels, 0, dst=pixels) if self._upwards else pixels
        else:
            pixels = self._from_fields()
        return cv2.flip(pixels, 0) if self._upwards else pixels

    def _lines(self) -> Pixels:
        size = (self.width * self._depth + 7) // 8
        stride = (size + 3) // 4 * 4
        if self._start + (self.height - 1) * stride + size > len(self._data):
            raise BadImage("the BMP is cut short")
        return np.ndarray((self.height, size), np.uint8, self._data, self._start, (stride, 1))

    def _from_fields(self) -> Pixels:
        words = self._lines().view(f"<u{self._depth // 8}")
        pixels = np.empty((self.height, self.width, len(self._fields)), np.uint8)
        for channel, field in enumerate(self._fields):
            shift = (field & -field).bit_length() - 1
            if field >> self._depth:
                raise BadImage("the BMP's header is damaged")
            values, top = (words & field) >> shift, field >> shift
            pixels[..., channel] = values if top == 255 else values.astype(np.uint64) * 255 // top
        return pixels

    def _from_runs(self) -> Pixels:
        """Pixels that the runs jump over have index 0."""
        data, nibbles = bytes(self._data[self._start :]), self._coding == _RLE4
        pixels = bytearray(self.height * self.width)
        row = column = offset = 0
        while row < self.height and offset + 2 <= len(data):
            count, value = data[offset], data[offset + 1]
            offset += 2
            if count:
                run = (bytes(divmod(value, 16)) if nibbles else data[offset - 1 : offset]) * count
            elif value == _END_OF_LINE:
                if data.startswith(bytes(2), offset) and data.count(0, offset) == len(data) - offset:
                    break  # the rest is filler
                row, column = row + 1, 0
                continue
            elif value == _END_OF_IMAGE:
                row += column > 0
                break
            elif value == _JUMP:
                across, up = data[offset : offset + 2].ljust(2, b"\0")
                row, column, offset = row + up, column + across, offset + 2
                continue
            else:
                count, size = value, (value + 1) // 2 if nibbles else value
                run, offset = data[offset : offset + size], offset + size + size % 2
                if offset > len(data):
                    break
                if nibbles:
                    run = bytes(half for byte in run for half in divmod(byte, 16))
            at, count = row * self.width + column, max(0, min(count, self.width - column))
            pixels[at : at + count] = run[:count]
            column += count
        if row < self.height:
            raise BadImage(f"the BMP is damaged or cut short (it has {row} of {self.height} lines)")
        return np.frombuffer(pixels, np.uint8).reshape(self.height, self.width)
