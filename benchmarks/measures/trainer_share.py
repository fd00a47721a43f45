"""The share of its speed that a trainer keeps when it is fed, if its step is 5 ms of pure Python.

A shared machine's speed drifts within seconds. So the figure is the CPU time of the trainer's steps over the time that
passed, which leaves out waits for batches, for the GIL and for a core. A second figure compares two spans of the clock.
"""

import contextlib
import time
from collections.abc import Iterable

from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.measures import Settings, cluster_for
from benchmarks.sides import SETTLE, settle
from benchmarks.timing import Figures, summary
from benchmarks.workload import Epochs

STEP_SECONDS = 0.005


def measure(settings: Settings) -> Figures:
    from benchmarks.catalogue import WORKLOADS

    turns = round(10_000 * STEP_SECONDS / _unfed(10_000, 0.1))
    figures = {}
    for mode in settings.modes:
        with cluster_for(mode):
            for name in settings.workloads or WORKLOADS:
                workload = WORKLOADS[name]
                data, before = settings.data(workload), _unfed(turns, settings.seconds / 4)
                with contextlib.closing(workload.sides[mode](data)) as epochs:
                    require_same_rows(mode, digest(workload.exact(data, batch) for batch in next(epochs)), data.digest)
                    settle(epochs, settings.seconds * SETTLE)
                    fed = [_fed(epochs, turns, settings.seconds) for _ in range(settings.rounds)]
                unfed = (before + _unfed(turns, settings.seconds / 4)) / 2
                figures[f"{name}, {mode}"] = summary([working / whole for whole, working in fed], "")
                figures[f"{name}, {mode}, by the clock"] = summary([unfed / whole for whole, _ in fed], "")
    return figures


def _train(batches: Iterable[Batch | None], turns: int) -> list[float]:
    """The seconds of CPU that each step took."""
    steps = []
    for _ in batches:
        start, total = time.thread_time(), 0
        for number in range(turns):
            total += number & 3
        steps.append(time.thread_time() - start)
    return steps


def _unfed(turns: int, seconds: float) -> float:
    steps = _train([None], turns)
    while sum(steps) < seconds:
        steps += _train([None], turns)
    return sum(steps) / len(steps)


def _fed(epochs: Epochs, turns: int, seconds: float) -> tuple[float, float]:
    """The seconds from one step to the next, and a step's own CPU. Readers work in bursts, so epochs are whole."""
    start, steps = time.perf_counter(), []
    while not steps or time.perf_counter() - start < seconds:
        steps += _train(next(epochs), turns)
    return (time.perf_counter() - start) / len(steps), sum(steps) / len(steps)
