"""Keeps work on a device in order with the trainer's. These are all the calls into CUDA, except the JPEG decoder's."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Stream:
    """For a device that has no streams, on which work is done in the order in which it is asked for."""

    pins = False  # whether copies start from pinned memory
    handle = 0

    def __init__(self, device: torch.device):
        self.device = device

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Within it, this thread's work goes to the stream."""
        return contextlib.nullcontext()

    def mark(self) -> Any:
        """Stands for the stream's work so far."""

    def wait(self, mark: Any) -> None:
        """Blocks this thread until that work is done."""

    def hand_over(self, mark: Any, tensors: Sequence[torch.Tensor], users: list[Any]) -> Any:
        """Lets this thread's own stream use the tensors, which are whole at the mark. It does not block.

        `users` are the streams that may use them already, and it joins those. If it is new to them, the result
        is a mark of its own work so far.
        """


class CudaStream(Stream):
    """A stream beside the trainer's, so that copies and decoding overlap its step."""

    pins = True

    def __init__(self, device: torch.device):
        super().__init__(device)
        self._cuda: Any = torch.cuda
        # Torch deals out 32 streams of each priority in turn, and a graph is captured on one of the usual priority.
        self._stream = self._cuda.Stream(device, priority=-1)
        self.handle = self._stream.cuda_stream

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with self._cuda.device(self.device), self._cuda.stream(self._stream):
            self._cuda.set_device(self.device)  # on GPU 0 the line above gives a new thread no context of the driver's
            with _beside_graph_captures():
                yield

    def mark(self) -> Any:
        return self._mark_of(self._stream)

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()

    def hand_over(self, mark: Any, tensors: Sequence[torch.Tensor], users: list[Any]) -> Any:
        if (user := self._cuda.current_stream(self.device)) in users:
            return None
        user.wait_event(mark)
        # Or else this stream could reuse a dropped batch's memory while the trainer's, lagging, still reads it.
        for tensor in tensors:
            tensor.record_stream(user)
        users.append(user)
        return self._mark_of(user)

    def _mark_of(self, stream: Any) -> Any:
        return stream.record_event(self._cuda.Event(blocking=True))  # so that a wait does not spin


@cache
def stream_on(device: torch.device, for_images: bool) -> Stream:
    """Loaders share streams, as torch keeps freed memory apart for each. No plain copy waits behind images."""
    return CudaStream(device) if device.type == "cuda" else Stream(device)


@contextlib.contextmanager
def _beside_graph_captures() -> Iterator[None]:
    """By default, a thread that allocates or waits while another captures a CUDA graph makes both fail."""
    mode = ctypes.c_int(_RELAXED)
    _exchange_capture_mode()(ctypes.byref(mode))
    try:
        yield
    finally:
        _exchange_capture_mode()(ctypes.byref(mode))


@cache
def _exchange_capture_mode() -> Any:
    """Torch does not offer this call, and its builds for AMD have no such library."""
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode if torch.version.cuda else lambda mode: None
