"""Batches as torch tensors, and their way to a device. Imported only for `format="torch"`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from raydata_feed.columns.buffers import NUMBER_DTYPES
from raydata_feed.errors import FeedError
from raydata_feed.loader.outputs.numbers import complete
from raydata_feed.loader.outputs.numpy import Arrays
from raydata_feed.loader.outputs.output import map_leaves

_SINGLE = frozenset({int, float, bool, str, bytes, type(None), *(dtype.type for dtype in NUMBER_DTYPES)})


class Tensors(Arrays):
    def __init__(self, device: Any = None):
        super().__init__(device)
        self._mover = None if device is None else Mover(device)

    def send(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        if self._mover is not None:  # a step at a time, since a device has little memory to spare
            yield from ([self._mover.send(to_tensors(batch))] for run in runs for batch in run)
            return
        for run in runs:
            made = []
            try:
                for batch in run:
                    made.append(to_tensors(batch))
            except FeedError:
                if made:  # the error belongs to its own step
                    yield made
                raise
            yield made

    def receive(self, sent: Any) -> Any:
        return sent if self._mover is None else self._mover.receive(sent)


FORMAT = Tensors


def to_tensors(batch: Any) -> Any:
    """Numbers become tensors over the same memory, ragged columns and text become lists, and times stay in numpy."""
    if type(batch) is dict:
        return {name: value if type(value) in _SINGLE else _tensor(value, name) for name, value in batch.items()}
    return _tensor(batch, "the batch")


def _tensor(value: Any, name: str) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return torch.from_numpy(value)
    if not isinstance(value, np.ndarray):
        return map_leaves(value, lambda leaf: _tensor(leaf, name) if isinstance(leaf, np.ndarray) else leaf)
    value = complete(value, name)
    if value.dtype.kind in "biuf":
        return torch.from_numpy(value)
    if value.dtype.kind != "O":
        return value
    items = value.tolist()
    nested = isinstance(next((item for item in items if item is not None), None), np.ndarray)
    return [_tensor(item, name) for item in items] if nested else items


class Mover:
    """Copies batches to a device. For CUDA that is through pinned memory on a side stream, so it overlaps the step."""

    def __init__(self, device: Any):
        """Must be called on the trainer's thread, whose current device "cuda" means."""
        self._device = torch.empty(0, device=device).device
        self._stream: Any = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None  # type: ignore[no-untyped-call, unused-ignore]

    def send(self, batch: Any) -> tuple[Any, Any]:
        """Starts the copy. `receive` takes the result."""
        if self._stream is None:
            return _each(batch, lambda tensor: tensor.to(self._device)), None
        maker = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = _each(batch, lambda tensor: self._copy(tensor, maker))
            return moved, self._stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        """Makes the trainer's stream, not its thread, wait for the copy."""
        batch, copied = sent
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Or else the side stream could reuse a freed batch's memory while the trainer's still reads it.
            _each(batch, lambda tensor: tensor.record_stream(stream))
        return batch

    def _copy(self, tensor: torch.Tensor, maker: Any) -> torch.Tensor:
        if tensor.device.type == "cpu":
            tensor = tensor.pin_memory()
        else:  # a function after `batch` made it, and its kernels may still be running
            self._stream.wait_stream(maker)
        return tensor.to(self._device, non_blocking=True)


def _each(batch: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(batch, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)
