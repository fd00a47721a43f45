"""The last step of decoding: from whole-numbered pixels to the dtype, scale and layout that the model takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raydata_feed import checks
from raydata_feed.stages.images.header import Pixels

DTYPES = ("uint8", "uint16", "float16", "float32", "float64")

Layout: TypeAlias = Literal["hwc", "chw"]
PerChannel: TypeAlias = float | Sequence[float] | None


@dataclass(frozen=True)
class Finish:
    channels: int
    dtype: np.dtype[Any]
    layout: Layout
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    @staticmethod
    def checked(channels: int, dtype: DTypeLike | None, layout: Layout, mean: PerChannel, std: PerChannel) -> Finish:
        if checks.whole("channels", channels) not in (1, 3, 4):
            raise ValueError(f"channels is {channels}; it must be 1 (grey), 3 (RGB) or 4 (RGBA)")
        if layout not in get_args(Layout):
            raise ValueError(f"layout is {layout!r}; it must be 'hwc', or 'chw' for channels first, as torch has them")
        scaled = mean is not None or std is not None
        found = checked_dtype("dtype", ("float32" if scaled else "uint8") if dtype is None else dtype, DTYPES)
        if scaled and found.kind != "f":
            raise ValueError(f"mean and std give floats, but dtype is {found}. Leave dtype out, or give a float's")
        means, stds = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
        if means and not all(0 <= each <= 1 for each in means):
            raise ValueError(f"mean is {mean!r}, but it is taken from values that run from 0 to 1. Divide it by 255")
        if stds and not all(0 < each <= 1 for each in stds):
            raise ValueError(f"std is {std!r}; it must be over 0 and at most 1, as it divides values from 0 to 1")
        return Finish(int(channels), found, layout, means, stds)

    @property
    def is_plain(self) -> bool:
        return self.layout == "hwc" and self.mean is None and self.std is None

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (height, width, self.channels) if self.layout == "hwc" else (self.channels, height, width)

    def terms(self, white: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each channel, what a pixel is divided by and what is then taken from it, to make a float."""
        mean, std = np.array(self.mean or [0.0] * self.channels), np.array(self.std or [1.0] * self.channels)
        exact = np.promote_types(self.dtype, np.float32)
        return (white * std).astype(exact), (mean / std).astype(exact)

    def write(self, pixels: Pixels, out: Pixels) -> None:
        """`pixels` are (height, width, channels), and `out` is C-contiguous."""
        import cv2

        if self.is_plain and pixels.dtype == self.dtype:
            out[...] = pixels
        elif pixels.itemsize > 1:
            out[...] = self._values(pixels) if self.layout == "hwc" else self._values(pixels).transpose(2, 0, 1)
        elif self.layout == "hwc":
            table = _table(self)
            cv2.LUT(pixels, table, dst=out.view(table.dtype))
        elif self.dtype == np.uint8:
            cv2.split(pixels, list(out))
        else:
            table = _table(self)
            for channel, plane in enumerate(cv2.split(pixels)):
                cv2.LUT(plane, table[..., channel].copy(), dst=out[channel].view(table.dtype))

    def _values(self, pixels: Pixels) -> Pixels:
        """Scaled to the range of the dtype."""
        values: Pixels
        if self.dtype.kind == "f":
            divisor, shift = self.terms(np.iinfo(pixels.dtype).max)
            values = pixels / divisor - shift
        elif self.dtype.itemsize > pixels.itemsize:
            values = pixels * np.uint16(257)
        else:
            values = (pixels + np.uint32(128)) // 257 if self.dtype.itemsize < pixels.itemsize else pixels
        return values.astype(self.dtype)


@lru_cache(16)
def _table(finish: Finish) -> Pixels:
    """What each byte becomes in each channel. A look-up is several times as fast as numpy's arithmetic."""
    table = finish._values(np.arange(256, dtype=np.uint8).reshape(256, 1, 1).repeat(finish.channels, 2))
    return table.view(np.uint16) if table.itemsize == 2 else table  # OpenCV 4 has no tables of float16


def checked_dtype(argument: str, dtype: DTypeLike, allowed: tuple[str, ...]) -> np.dtype[Any]:
    if not any(np.dtype(name) == dtype for name in allowed if dtype is not None):
        raise ValueError(f"{argument} is {dtype!r}; it must be one of {', '.join(allowed)}")
    return np.dtype(dtype)


def _per_channel(argument: str, given: PerChannel, channels: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        return tuple(np.broadcast_to(np.ravel(given), channels).astype(np.float64, casting="same_kind").tolist())
    except (TypeError, ValueError):
        raise ValueError(
            f"{argument} is {given!r}; it must be a number, or one for each of {channels} channels"
        ) from None
