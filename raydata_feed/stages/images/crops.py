"""Which part of an image is kept, and at what size. Pure arithmetic on sizes and random draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from raydata_feed import checks
from raydata_feed.stages.images.header import MOST_PIXELS, Box, check_size

AREA = (0.08, 1.0)  # the share of the image in a random-resized crop
RATIO = 4 / 3  # its widest shape, and the inverse of its tallest
TRIES = 10
DRAWS = 3 + 2 * TRIES  # two for the place, two for each try at a shape, and the last for the flip

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "draft"]
REACH = {"bilinear": 1, "bicubic": 2}  # of a filter to each side, in pixels of the smaller image


class Axis(NamedTuple):
    """One direction of a resize. It reads pixels `start` to `stop`, and makes `size` of a stretch within those."""

    start: int
    stop: int
    offset: float  # of the stretch, from `start`
    length: float
    size: int

    @property
    def is_whole(self) -> bool:
        return self.length == self.stop - self.start

    def moved(self, by: int) -> Axis:
        return Axis(self.start + by, self.stop + by, *self[2:])


class Window(NamedTuple):
    down: Axis
    across: Axis

    def within(self, box: Box) -> Window:
        """The same window, in a part of the image that holds it."""
        return Window(self.down.moved(-box.top), self.across.moved(-box.left))


class Cut(NamedTuple):
    """`source` is resized to `height` by `width`, and `kept` is the part of that which becomes the result."""

    source: Box
    height: int
    width: int
    kept: Box
    flip: bool  # whether the result is then mirrored

    def keeps_all(self, height: int, width: int) -> bool:
        """Whether it leaves an image of this size as large as it is, and whole."""
        return self.source == self.kept == (0, 0, self.height, self.width) == (0, 0, height, width)

    def window(self, interpolation: Interpolation) -> Window:
        """What must be read and resized to make only the part that is kept."""
        source, kept, reach = self.source, self.kept, REACH[interpolation]
        return Window(
            _axis(source.top, source.height, self.height, kept.top, kept.height, reach),
            _axis(source.left, source.width, self.width, kept.left, kept.width, reach),
        )


def around(windows: Sequence[Window]) -> Box:
    """The least box with all that the windows read."""
    down, across = windows[0]
    top, bottom, left, right = down.start, down.stop, across.start, across.stop
    for down, across in windows[1:]:
        top, bottom = min(top, down.start), max(bottom, down.stop)
        left, right = min(left, across.start), max(right, across.stop)
    return Box(top, left, bottom - top, right - left)


def _axis(start: int, old: int, new: int, first: int, count: int, reach: int) -> Axis:
    """`old` pixels from `start` are resized to `new`, of which `count` from `first` are kept."""
    if count == new:
        return Axis(start, start + old, 0, old, count)
    if old == new:
        return Axis(start + first, start + first + count, 0, count, count)
    # In 65,536ths of a pixel, so that no sum is rounded and the stretch never ends outside the image.
    low, high = (edge * old * 65536 // new / 65536 for edge in (first, first + count))
    margin = reach * max(old / new, 1)
    first_read, stop = max(0, math.floor(low - margin)), min(old, math.ceil(high + margin))
    return Axis(start + first_read, start + stop, low - first_read, high - low, count)


@dataclass(frozen=True)
class Cropping:
    size: tuple[int, int] | None
    crop: str | None
    shorter: int | None
    flip: bool

    @staticmethod
    def checked(size: object, crop: str | None, shorter: object, flip: bool) -> Cropping:
        if not isinstance(flip, bool):
            raise TypeError(f"flip is {flip!r}; it must be True, to mirror half of the images, or False")
        if crop not in (None, "center", "random"):
            raise ValueError(f"crop is {crop!r}; it must be 'center', 'random' or None")
        side = None if shorter is None else checks.whole("resize_shorter", shorter, 1)
        if size is None:
            if crop:
                raise ValueError(f"crop is {crop!r}, but there is no size to crop to; add size=(height, width)")
            return Cropping(None, None, side, flip)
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
        return Cropping((height, width), crop, side, flip)

    @property
    def random(self) -> bool:
        return self.flip or self.crop == "random"

    def cut(self, height: int, width: int, draws: Sequence[float]) -> Cut:
        """The cut for an upright image. A random one needs `DRAWS` numbers in [0, 1)."""
        source, flip = Box(0, 0, height, width), self.flip and draws[-1] < 0.5
        if self.shorter:
            tall, wide = (side * self.shorter // min(height, width) for side in (height, width))
            check_size(tall, wide, "resized, it would have")
            place = draws if self.crop == "random" else None
            return Cut(source, tall, wide, _placed(tall, wide, *(self.size or (tall, wide)), place), flip)
        tall, wide = self.size or (height, width)
        if self.crop == "center":
            source = _largest(height, width, wide / tall)
        elif self.crop == "random":
            source = _random(height, width, draws)
        return Cut(source, tall, wide, Box(0, 0, tall, wide), flip)


def _placed(height: int, width: int, tall: int, wide: int, draws: Sequence[float] | None) -> Box:
    """A box of `tall` by `wide` at a random place, or without draws at the centre."""
    if draws is None:
        return Box(round((height - tall) / 2), round((width - wide) / 2), tall, wide)
    return Box(int(draws[0] * (height - tall + 1)), int(draws[1] * (width - wide + 1)), tall, wide)


def _largest(height: int, width: int, ratio: float) -> Box:
    tall, wide = min(height, round(width / ratio)), min(width, round(height * ratio))
    return _placed(height, width, max(tall, 1), max(wide, 1), None)


def _random(height: int, width: int, draws: Sequence[float]) -> Box:
    for index in range(2, DRAWS - 1, 2):
        area = height * width * (AREA[0] + (AREA[1] - AREA[0]) * draws[index])
        ratio = RATIO ** (2 * draws[index + 1] - 1)
        tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < tall <= height and 0 < wide <= width:
            return _placed(height, width, tall, wide, draws)
    return _largest(height, width, min(max(width / height, 1 / RATIO), RATIO))
