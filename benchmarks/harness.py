"""Runs trials one at a time, each in a new process, and sums them up."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.digest import require_same_rows
from benchmarks.sides import MODES
from benchmarks.workload import Data

ROOT = Path(__file__).resolve().parents[1]
Figures = dict[str, dict[str, Any]]  # by side


class TrialFailed(Exception):
    """A side's process ended with an error."""


def throughput(workload: str, data: Data, sides: Sequence[str], rounds: int, seconds: float) -> Figures:
    """Each side's rows/s, and its `ratio` to the fastest peer, which is None where no peer ran."""
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(1, rounds + 1):
        for side in rates:
            result = _trial(workload, side, data, str(seconds))
            require_same_rows(side, result["digest"], data.digest)
            rates[side].append(result["rows_per_second"])
            print(f"{workload} {number}/{rounds}: {side} {rates[side][-1]:,.0f} rows/s", file=sys.stderr)
    return compare(rates)


def compare(rates: dict[str, list[float]]) -> Figures:
    peer = max((statistics.median(runs) for side, runs in rates.items() if side not in MODES), default=None)
    return {
        side: _summary(runs) | {"unit": "rows/s", "ratio": statistics.median(runs) / peer if peer else None}
        for side, runs in rates.items()
    }


def first_batch(workload: str, data: Data, rounds: int) -> Figures:
    """Seconds from starting Python to holding the first batch in local mode."""
    waits = []
    for _ in range(rounds):
        started = time.time()
        waits.append(_trial(workload, "local", data)["arrived"] - started)
    return {"local": _summary(waits) | {"unit": "s", "ratio": None}}


def _summary(runs: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(runs), "min": min(runs), "max": max(runs), "runs": runs}


def _trial(workload: str, side: str, data: Data, *options: str) -> dict[str, Any]:
    # Output goes to a file, since a pipe would stay open for as long as any process that the side started.
    with tempfile.NamedTemporaryFile("r") as result, tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "benchmarks.trial", result.name, workload, side, str(data.folder.resolve())]
        if status := subprocess.call([*command, *options], cwd=ROOT, stdout=log, stderr=log):
            output = Path(log.name).read_text(errors="replace")
            raise TrialFailed(f"{side} ended with status {status} on {workload}:\n{output}")
        figures: dict[str, Any] = json.load(result)
        return figures
