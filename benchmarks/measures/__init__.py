"""Measures other than rows per second. Each module has `measure(settings)`, which runs in a process of its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.sides import MODES
from benchmarks.workload import Data, Workload


class Settings(NamedTuple):
    cache: str
    scale: float
    rounds: int
    seconds: float
    sides: list[str]
    workloads: list[str] | None = None  # for a measure that runs on several; None for its own choice

    def data(self, workload: Workload) -> Data:
        return workload.data(Path(self.cache), self.scale)

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if mode in self.sides]


@contextlib.contextmanager
def cluster_for(mode: str) -> Iterator[None]:
    """Keeps Ray mode's cluster up from one feed to the next."""
    from raydata_feed.runtimes.ray.cluster import attach

    with contextlib.ExitStack() as stack:
        if mode == "ray":
            stack.callback(attach(None).release)
        yield
