"""The calls that only a GPU can run, each with its counterpart for the CPU."""

import time
from collections.abc import Callable

import torch

CYCLES_A_SECOND = 1.5e9  # roughly, of a GPU's clock


def name(device: str) -> str | None:
    """None if there is no such device."""
    if device == "cpu":
        return "the CPU"
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def prepare(device: str) -> None:
    """Shortens a run on the CPU, before its trials are forked."""
    if device == "cpu":
        torch.set_num_threads(1)
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer spends seconds on imports, which might start CUDA


def wait(device: str) -> None:
    """Waits for the trainer's stream, and not for those that prefetch."""
    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def delay(device: str, seconds: float) -> None:
    """Holds up the trainer's stream while its thread goes on."""
    if device == "cuda":
        torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))


def captured(device: str, work: Callable[[], torch.Tensor], seconds: float) -> Callable[[], torch.Tensor]:
    """`work` as a CUDA graph. The capture stays open for `seconds`, and in torch's default mode, in which an unsafe
    call on any thread spoils it."""
    if device == "cpu":
        return work
    work()  # kernels must be loaded before a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
        time.sleep(seconds)

    def replay() -> torch.Tensor:
        graph.replay()
        return result.clone()

    return replay
