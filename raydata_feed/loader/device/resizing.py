"""Crops, resizes and flips images of many sizes at once, as two products of matrices.

Each weight is a whole number of 2,048ths, which float16 holds exactly, and so every sum is exact. An image's pixels
therefore do not depend on the others in its batch, or on the order in which a GPU adds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raydata_feed.loader.device.transfer import Cargo
from raydata_feed.stages.images.crops import REACH
from raydata_feed.stages.images.parcels import LateImages

PARTS = 2048


class Resize:
    """One view of each of some images. It is planned before the transfer, which must carry its cargo."""

    def __init__(self, geometry: NDArray[Any], images: LateImages):
        """`geometry` has a record for each image, in the order in which their bytes are joined."""
        self._size, self._cubic = images.size, images.interpolation == "bicubic"
        self._reach = REACH[images.interpolation]
        heights, pitches = geometry["size"][:, 0], 3 * geometry["size"][:, 1]
        start, stop, edge, length = geometry["axes"].transpose(2, 1, 0)  # each is (down or across, image)
        read, step = stop - start, length / np.array(images.size)[:, None]
        flipped = np.stack([np.zeros(len(geometry), np.bool_), geometry["flip"] != 0])
        first_bytes = np.cumsum(heights * pitches) - heights * pitches + start[0] * pitches + 3 * start[1]
        self._rows = Cargo([np.stack([first_bytes, pitches, read[0] - 1]).astype(np.int64)])
        self._axes = Cargo([np.stack([read, edge + flipped * length, np.where(flipped, -step, step)], axis=1)])
        self._taps = [math.ceil(2 * self._reach * max(each.max(), 1)) + 1 for each in step]
        # Matrices with sides of a multiple of 8 are the quickest.
        self._spans = [-(-(int(each.max()) + taps) // 8) * 8 for each, taps in zip(read, self._taps, strict=True)]
        self.cargo = [self._rows, self._axes]
        self.spare = 3 * self._spans[1]  # bytes that it may read beyond the last image

    def apply(self, joined: torch.Tensor) -> torch.Tensor:
        """The views, as uint8 of (images, 3, height, width). Like Pillow, it goes across, rounds, and goes down."""
        dtype = torch.float16 if joined.is_cuda else torch.float32
        (height, width), (tall, wide) = self._spans, self._size
        first, pitch, last_row = self._rows.tensor[..., None]
        # Every image is read as a block of one size. What lies beyond its own pixels has no weight.
        starts = first + pitch * torch.arange(height, device=joined.device).minimum(last_row)
        blocks = joined.unfold(0, 3 * width, 1)[starts].view(-1, height, width, 3)
        lines = blocks.transpose(2, 3).to(dtype, memory_format=torch.contiguous_format).view(-1, 3 * height, width)
        narrowed = _levels(lines @ self._weights(1, dtype).mT).view(-1, height, 3 * wide)
        return _levels(self._weights(0, dtype) @ narrowed).view(-1, tall, 3, wide).transpose(1, 2).to(torch.uint8)

    def _weights(self, axis: int, dtype: torch.dtype) -> torch.Tensor:
        """(images, new pixels, old pixels)"""
        read, edge, step = self._axes.tensor[axis, ..., None, None]
        size, taps, device = self._size[axis], self._taps[axis], read.device
        centre = edge + step * (torch.arange(size, dtype=step.dtype, device=device)[:, None] + 0.5)
        scale = step.abs().clamp(min=1)
        places = (centre - self._reach * scale + 0.5).floor().clamp(min=0) + torch.arange(taps, device=device)
        distance = ((places + 0.5 - centre) / scale).abs()
        filtered = _catmull_rom(distance) if self._cubic else (1 - distance).clamp(min=0)
        # Rounding the running total keeps the sum at 1.
        total = (filtered * (places < read) * 2**20).long().cumsum(-1)
        parts = (2 * PARTS * total + total[..., -1:]) // (2 * total[..., -1:])
        weights: torch.Tensor = parts.diff(prepend=torch.zeros_like(parts[..., :1])).to(dtype) / PARTS
        return weights.new_zeros(len(weights), size, self._spans[axis]).scatter_(2, places.long(), weights)


def _catmull_rom(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)


def _levels(values: torch.Tensor) -> torch.Tensor:
    return values.round_().clamp_(0, 255)
