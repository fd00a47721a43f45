"""Timing of whole epochs, and the summary of several figures."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.digest import Batch, WrongRows, count_rows

Figures = dict[str, dict[str, Any]]  # summaries, by side or by what was measured


def summary(runs: list[float], unit: str) -> dict[str, Any]:
    return {"median": statistics.median(runs), "min": min(runs), "max": max(runs), "runs": runs, "unit": unit}


def rows_per_second(epochs: Iterator[Iterable[Batch]], rows: int, seconds: float) -> float:
    """Takes whole epochs, at least one, until `seconds` have passed."""
    start, count = time.perf_counter(), 0
    while True:
        delivered = sum(map(count_rows, next(epochs)))
        if delivered != rows:
            raise WrongRows(f"an epoch had {delivered} rows, but the data holds {rows}")
        count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return count * rows / elapsed


def trained(epoch: Iterable[Batch], step: Callable[[Batch], object]) -> Iterator[Batch]:
    for batch in epoch:
        step(batch)
        yield batch


def timed(epoch: Iterable[Batch], waits: list[float]) -> Iterator[Batch]:
    """Adds to `waits` the seconds spent asking for each batch, and for the epoch's end."""
    asked = time.perf_counter()
    for batch in epoch:
        waits.append(time.perf_counter() - asked)
        yield batch
        asked = time.perf_counter()
    waits.append(time.perf_counter() - asked)
