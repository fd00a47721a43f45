"""Runs trials one at a time, each in a new process, and sums them up."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.digest import require_same_rows
from benchmarks.measures import Settings
from benchmarks.timing import Figures, summary
from benchmarks.workload import BARE, Data

ROOT = Path(__file__).resolve().parents[1]


class TrialFailed(Exception):
    """A side's process ended with an error."""


def throughput(workload: str, data: Data, sides: Sequence[str], rounds: int, seconds: float) -> Figures:
    """Each side's rows/s. A peer so slow that it was timed on its check epoch sits out the later rounds."""
    rates: dict[str, list[float]] = {side: [] for side in sides}
    slow, folder = set(), str(data.folder.resolve())
    for number in range(1, rounds + 1):
        for side in [side for side in sides if side not in slow]:
            if side == BARE:
                result = _trial("bare_loop", workload, folder, seconds)
            else:
                result = _trial("throughput", workload, side, folder, seconds)
                require_same_rows(side, result["digest"], data.digest)
            if result.get("one_epoch"):
                slow.add(side)
            rates[side].append(result["rows_per_second"])
            print(f"{workload} {number}/{rounds}: {side} {rates[side][-1]:,.0f} rows/s", file=sys.stderr)
    return {side: summary(runs, "rows/s") | {"one_epoch": side in slow} for side, runs in rates.items()}


def first_batch(workload: str, data: Data, rounds: int) -> Figures:
    """Seconds from starting Python to holding the first batch in local mode."""
    waits = []
    for _ in range(rounds):
        started = time.time()
        waits.append(_trial("first_batch", workload, str(data.folder.resolve()))["arrived"] - started)
    return {"local": summary(waits, "s")}


def measure(name: str, settings: Settings) -> Figures:
    print(f"{name}: running", file=sys.stderr)
    return _trial("measure", name, settings)


def _trial(kind: str, *arguments: object) -> dict[str, Any]:
    # Output goes to a file, since a pipe would stay open for as long as any process that the side started.
    with tempfile.NamedTemporaryFile("r") as result, tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "benchmarks.trial", result.name, kind, json.dumps(arguments)]
        if status := subprocess.call(command, cwd=ROOT, stdout=log, stderr=log):
            output = Path(log.name).read_text(errors="replace")
            raise TrialFailed(f"{kind} {command[-1]} ended with status {status}:\n{output}")
        figures: dict[str, Any] = json.load(result)
        return figures
