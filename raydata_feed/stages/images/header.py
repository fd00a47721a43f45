"""What is known of an image before its pixels are decoded."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[Any]  # uint8 or uint16; (height, width) for grey, else RGB or RGBA on a third axis

MOST_PIXELS = 1 << 28
LONGEST_SIDE = 1_000_000  # libpng's own limit


class BadImage(Exception):
    """Bytes that cannot be decoded. The text gives the cause."""


class Encoded(ABC):
    """An image whose header has been read. Its height and width are as stored, before the orientation is applied."""

    height: int
    width: int
    orientation: int = 1  # EXIF's, from 1 to 8

    @abstractmethod
    def decode(self, shrink: float) -> Pixels:
        """The pixels. The caller will make both sides `shrink` times smaller, and any part of that may be done here."""


def check_size(height: int, width: int, what: str = "the image has") -> None:
    if not height or not width:
        raise BadImage(f"the header gives a size of {width}x{height} pixels, so it is damaged")
    if height * width > MOST_PIXELS or max(height, width) > LONGEST_SIDE:
        raise BadImage(
            f"{what} {width}x{height} pixels, and the limit is {MOST_PIXELS:,} in all and {LONGEST_SIDE:,} a side"
        )


def exif_orientation(tiff: memoryview) -> int:
    """The orientation in EXIF data. As in a viewer, an image whose EXIF data is unreadable is upright."""
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, type = struct.unpack_from(order + "HH", tiff, entry)
            if tag == 0x0112:
                value: int = struct.unpack_from(order + ("I" if type == 4 else "H"), tiff, entry + 8)[0]
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
