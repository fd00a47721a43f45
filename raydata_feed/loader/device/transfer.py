"""Sends any number of arrays to a device in one copy, from two pinned buffers that are used in turn.

numpy fills the buffers. Torch's own copies on the CPU would wake its pool of threads, which then spin.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raydata_feed.loader.device.streams import Stream

ALIGNMENT = 16  # bytes; compiled kernels count on it
LEAST_BUFFER_BYTES = 1 << 20


class Cargo:
    """Arrays of one dtype that become one tensor, joined along their first axis."""

    __slots__ = ("dtype", "nbytes", "pieces", "shape", "start", "tensor")
    start: int  # in its column
    tensor: torch.Tensor  # once it has been sent

    def __init__(self, pieces: Sequence[NDArray[Any]], dtype: torch.dtype | None = None):
        """`dtype` is that of the tensor, if the pieces hold its bits as integers."""
        first = pieces[0]
        self.pieces, self.dtype = pieces, dtype or torch.from_numpy(np.empty(0, first.dtype)).dtype
        self.shape = first.shape if len(pieces) == 1 else (sum(map(len, pieces)), *first.shape[1:])
        self.nbytes = math.prod(self.shape) * first.itemsize


@dataclass
class _Buffer:
    tensor: torch.Tensor | None = None
    copied: Any = None  # the stream's mark after the last copy from it


class Transfers:
    """For one thread at a time, on which the stream is current."""

    def __init__(self, stream: Stream):
        self._stream, self._buffers = stream, deque([_Buffer(), _Buffer()])

    def send(self, columns: Sequence[Sequence[Cargo]]) -> list[torch.Tensor]:
        """Gives each cargo its tensor, and returns the memory of each column.

        Columns share no memory, so a trainer that keeps its labels does not keep its images with them.
        """
        sizes = [_laid_out(column) for column in columns]
        if not sizes:
            return []
        buffer, pinned = self._next_buffer(sum(sizes))
        memory, start = pinned.numpy(), 0
        for column, size in zip(columns, sizes, strict=True):
            for cargo in column:
                _fill(np.ndarray(cargo.shape, cargo.pieces[0].dtype, memory, start + cargo.start), cargo.pieces)
            start += size
        landed = pinned.to(self._stream.device, non_blocking=self._stream.pins, copy=True)
        buffer.copied = self._stream.mark()
        parts: list[torch.Tensor] = [landed] if len(sizes) == 1 else torch.ops.aten.split_with_sizes_copy(landed, sizes)
        for column, part in zip(columns, parts, strict=True):
            for cargo in column:
                # Views share a count of changes, by which autograd would take a change of one for a change of all.
                cargo.tensor = part[cargo.start : cargo.start + cargo.nbytes].view(cargo.dtype).view(cargo.shape).data
        return parts

    def _next_buffer(self, size: int) -> tuple[_Buffer, torch.Tensor]:
        self._buffers.rotate()
        buffer = self._buffers[0]
        self._stream.wait(buffer.copied)
        if buffer.tensor is None or len(buffer.tensor) < size:
            room = max(LEAST_BUFFER_BYTES, 1 << (size - 1).bit_length())  # torch pins in powers of two
            with torch.inference_mode(False):
                buffer.tensor = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=self._stream.pins)
        return buffer, buffer.tensor[:size]


def _laid_out(column: Sequence[Cargo]) -> int:
    """Gives each cargo its start, and returns the column's size."""
    size = 0
    for cargo in column:
        cargo.start, size = size, size + cargo.nbytes + -cargo.nbytes % ALIGNMENT
    return size


def _fill(out: NDArray[Any], pieces: Sequence[NDArray[Any]]) -> None:
    if len(pieces) == 1:
        out[...] = pieces[0]
    else:
        np.concatenate(pieces, out=out)
