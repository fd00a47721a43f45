"""One trial of one side: the program that the harness starts in a new process. It writes its result as JSON."""

import contextlib
import json
import sys
import time
from pathlib import Path

from benchmarks.catalogue import WORKLOADS
from benchmarks.digest import WrongRows, count_rows, digest
from benchmarks.workload import Data, Epochs

LEAD_IN = 0.25  # as a share of the timed seconds


def throughput(epochs: Epochs, rows: int, seconds: float) -> dict[str, object]:
    delivered = digest(next(epochs))
    # Hashing is slow, so the side has read ahead. Those rows must be used up before the clock starts.
    _consume(epochs, rows, seconds * LEAD_IN)
    count, elapsed = _consume(epochs, rows, seconds)
    return {"digest": delivered, "rows_per_second": count * rows / elapsed}


def first_batch(epochs: Epochs) -> dict[str, object]:
    next(iter(next(epochs)))
    return {"arrived": time.time()}


def _consume(epochs: Epochs, rows: int, seconds: float) -> tuple[int, float]:
    """Takes whole epochs, at least one, until `seconds` have passed. Returns how many, and the time they took."""
    start, count = time.perf_counter(), 0
    while True:
        delivered = sum(map(count_rows, next(epochs)))
        if delivered != rows:
            raise WrongRows(f"an epoch had {delivered} rows, but the data holds {rows}")
        count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return count, elapsed


def main(result: str, workload: str, side: str, folder: str, seconds: str | None = None) -> None:
    """Without `seconds`, it stops at the first batch."""
    data = Data(Path(folder))
    with contextlib.closing(WORKLOADS[workload].sides[side](data)) as epochs:
        figures = first_batch(epochs) if seconds is None else throughput(epochs, data.rows, float(seconds))
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
