"""Which part of an image is kept, and at what size. Pure arithmetic on sizes and random draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydata_feed import checks
from raydata_feed.stages.images.header import MOST_PIXELS

AREA = (0.08, 1.0)  # the share of the image in a random-resized crop
RATIO = 4 / 3  # its widest shape, and the inverse of its tallest
TRIES = 10
DRAWS = 2 + 2 * TRIES


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Cut(NamedTuple):
    """`source` is resized to `height` by `width`, and `kept` is the part of that which becomes the result."""

    source: Box
    height: int
    width: int
    kept: Box


@dataclass(frozen=True)
class Cropping:
    size: tuple[int, int] | None
    crop: str | None
    shorter: int | None

    @staticmethod
    def checked(size: object, crop: str | None, shorter: object) -> Cropping:
        if crop not in (None, "center", "random"):
            raise ValueError(f"crop is {crop!r}; it must be 'center', 'random' or None")
        side = None if shorter is None else checks.whole("resize_shorter", shorter, 1)
        if size is None:
            if crop:
                raise ValueError(f"crop is {crop!r}, but there is no size to crop to; add size=(height, width)")
            return Cropping(None, None, side)
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size is {size!r}; it must be (height, width). Give the channels as channels=")
        height, width = (checks.whole("size", value, 1) for value in sides)
        if height * width > MOST_PIXELS:
            raise ValueError(f"size is {size!r}; an image may have at most {MOST_PIXELS:,} pixels")
        if side and not crop:
            raise ValueError("size and resize_shorter each set the size; add crop='center', or leave one out")
        if side and side < max(height, width):
            raise ValueError(
                f"resize_shorter is {side}, too small for size {size!r}; give {max(height, width)} or more"
            )
        return Cropping((height, width), crop, side)

    def cut(self, height: int, width: int, draws: Sequence[float]) -> Cut:
        """The cut for an upright image. A random crop needs `DRAWS` numbers in [0, 1)."""
        source = Box(0, 0, height, width)
        if self.shorter:
            tall, wide = (side * self.shorter // min(height, width) for side in (height, width))
            place = draws if self.crop == "random" else None
            return Cut(source, tall, wide, _placed(tall, wide, *(self.size or (tall, wide)), place))
        tall, wide = self.size or (height, width)
        if self.crop == "center":
            source = _largest(height, width, wide / tall)
        elif self.crop == "random":
            source = _random(height, width, draws)
        return Cut(source, tall, wide, Box(0, 0, tall, wide))


def _placed(height: int, width: int, tall: int, wide: int, draws: Sequence[float] | None) -> Box:
    """A box of `tall` by `wide` at a random place, or without draws at the centre."""
    if draws is None:
        return Box(round((height - tall) / 2), round((width - wide) / 2), tall, wide)
    return Box(int(draws[0] * (height - tall + 1)), int(draws[1] * (width - wide + 1)), tall, wide)


def _largest(height: int, width: int, ratio: float) -> Box:
    tall, wide = min(height, round(width / ratio)), min(width, round(height * ratio))
    return _placed(height, width, max(tall, 1), max(wide, 1), None)


def _random(height: int, width: int, draws: Sequence[float]) -> Box:
    for index in range(2, DRAWS, 2):
        area = height * width * (AREA[0] + (AREA[1] - AREA[0]) * draws[index])
        ratio = RATIO ** (2 * draws[index + 1] - 1)
        tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < tall <= height and 0 < wide <= width:
            return _placed(height, width, tall, wide, draws)
    return _largest(height, width, min(max(width / height, 1 / RATIO), RATIO))
