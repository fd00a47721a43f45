"""What the image formats have in common: the interface, the limits on size, and steps that several of them take."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[Any]  # uint8 or uint16; (height, width) for grey, else RGB or RGBA on a third axis

MOST_PIXELS = 1 << 28
LONGEST_SIDE = 1_000_000  # libpng's own limit


class BadImage(Exception):
    """Bytes that cannot be decoded. The text gives the cause."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Encoded(ABC):
    """An image whose header has been read. Its height and width are as stored, before the orientation is applied."""

    height: int
    width: int
    orientation: int = 1  # EXIF's, from 1 to 8
    read_by_version_1 = False  # known once it is decoded

    @abstractmethod
    def decode(self, shrink: float) -> Pixels:
        """The pixels. The caller will make both sides `shrink` times smaller, and any part of that may be done here."""

    def decode_part(self, box: Box) -> Pixels:
        """Those pixels of `decode(1)`. Damage outside the box counts too."""
        return self.decode(1)[box.top : box.top + box.height, box.left : box.left + box.width]

    def stored(self) -> Pixels:
        """As `decode`, but a palette's indices are not looked up, and grey values are not scaled."""
        return self.decode(1)

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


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


def unpacked(lines: Pixels, depth: int, count: int) -> Pixels:
    """The first `count` values of `depth` bits, up to 8, in each line of bytes."""
    if depth == 8:
        return lines
    shifts = np.arange(8 - depth, -1, -depth).astype(np.uint8)
    return (lines[..., None] >> shifts).reshape(len(lines), -1)[:, :count] & ((1 << depth) - 1)


def looked_up(indices: Pixels, palette: Pixels, format: str) -> Pixels:
    if int(indices.max()) >= len(palette):
        raise BadImage(f"the {format} is damaged (it uses colour {indices.max()}, but its palette has {len(palette)})")
    return palette.take(indices, axis=0)
