"""One trial or measure: the program that the harness starts in a new process. It writes its result as JSON."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.catalogue import MEASURES, WORKLOADS
from benchmarks.digest import digest
from benchmarks.measures import Settings
from benchmarks.sides import MODES
from benchmarks.timing import rows_per_second, timed, trained
from benchmarks.workload import Data

LEAD_IN = 0.25  # as a share of the timed seconds
SLOW_SECONDS = 15.0  # a peer that keeps the check waiting this long, after its first batch, is not timed again


def throughput(name: str, side: str, folder: str, seconds: float) -> dict[str, object]:
    workload, data, waits = WORKLOADS[name], Data(Path(folder)), []
    with contextlib.closing(workload.sides[side](data)) as epochs:
        delivered = digest(workload.exact(data, batch) for batch in timed(next(epochs), waits))
        if side not in MODES and (waited := sum(waits[1:])) > SLOW_SECONDS:
            return {"digest": delivered, "rows_per_second": data.rows / waited, "one_epoch": True}
        if workload.model:
            step = workload.model()
            epochs = (trained(epoch, step) for epoch in epochs)
        # Hashing is slow, so the side has read ahead. Those rows must be used up before the clock starts.
        rows_per_second(epochs, data.rows, seconds * LEAD_IN)
        return {"digest": delivered, "rows_per_second": rows_per_second(epochs, data.rows, seconds)}


def bare_loop(name: str, folder: str, seconds: float) -> dict[str, object]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    counts = WORKLOADS[name].bare(Data(Path(folder)))
    next(counts)
    for share in (LEAD_IN / 2, 1 / 2):  # it has nothing to settle, so half the time is enough
        start, rows = time.perf_counter(), 0
        while not rows or time.perf_counter() - start < seconds * share:
            rows += next(counts)
    return {"rows_per_second": rows / (time.perf_counter() - start)}


def first_batch(name: str, folder: str) -> dict[str, object]:
    with contextlib.closing(WORKLOADS[name].sides["local"](Data(Path(folder)))) as epochs:
        next(iter(next(epochs)))
        return {"arrived": time.time()}


def measure(name: str, settings: list[Any]) -> object:
    return MEASURES[name](Settings(*settings))


if __name__ == "__main__":
    result, kind, arguments = sys.argv[1:]
    run = {"throughput": throughput, "bare_loop": bare_loop, "first_batch": first_batch, "measure": measure}[kind]
    Path(result).write_text(json.dumps(run(*json.loads(arguments))))
