"""What a clicks batch costs the trainer: its process's CPU time, and its waiting at half the feed's top rate."""

import itertools
import time
from typing import Any

from benchmarks import clicks
from benchmarks.measures import Settings
from benchmarks.timing import Figures, rows_per_second, summary, timed

PACED_EPOCHS = 5  # at least


def measure(settings: Settings) -> Figures:
    import raydata_feed as rf

    data, figures = settings.data(clicks.CLICKS), {}
    for mode in settings.modes:
        with rf.Feed(clicks.pipeline(data), mode=mode) as feed:
            loader = feed.loader()
            rows_per_second(itertools.repeat(loader), data.rows, settings.seconds)
            rounds = [_round(loader, data.rows, settings.seconds) for _ in range(settings.rounds)]
        cpu, waiting, pace = map(list, zip(*rounds, strict=True))
        if mode == "ray":  # in local mode, the process holds the readers too
            figures["ray: CPU a batch"] = summary(cpu, "µs")
        figures[f"{mode}: waiting at half the top rate"] = summary(waiting, "%")
        figures[f"{mode}: pace reached, of the top rate"] = summary(pace, "%")
    return figures


def _round(loader: Any, rows: int, seconds: float) -> tuple[float, float, float]:
    epochs = itertools.repeat(loader)
    rows_per_second(epochs, rows, seconds / 2)  # uses up what was prefetched
    step, cpu = loader.step, time.process_time()
    top = rows_per_second(epochs, rows, seconds)
    cpu = (time.process_time() - cpu) / (loader.step - step)

    step_seconds = 2 * clicks.BATCH / top
    _train(loader, step_seconds, 1)
    count = max(PACED_EPOCHS, round(seconds * top / 2 / rows))
    waited, elapsed = _train(loader, step_seconds, count)
    return cpu * 1e6, 100 * waited / elapsed, 100 * count * rows / elapsed / top


def _train(loader: Any, step_seconds: float, epochs: int) -> tuple[float, float]:
    """Sleeps through each step, as a trainer does while its accelerator works. Returns the waiting and total time."""
    waits: list[float] = []
    start, owed = time.perf_counter(), 0.0
    for _ in range(epochs):
        for _ in timed(loader, waits):
            # A sleep overshoots, which would slow the trainer down. The next one is shorter by as much.
            owed += step_seconds
            began = time.perf_counter()
            time.sleep(max(0, owed))
            owed -= time.perf_counter() - began
    return sum(waits), time.perf_counter() - start
