"""Runs a trial in a process of its own, so that its failure or its hanging costs no other trial."""

import contextlib
import faulthandler
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil

Result = dict[
    str, Any
]  # figures by name. "failed" or "not_run" gives a reason, and "log" the output of one that failed
LOG_CHARACTERS = 20_000


class NotRun(Exception):
    """A trial needs a peer that is missing."""


def run(trial: Callable[[], Result], limit: float) -> Result:
    """Forks, which saves each trial the seconds of importing torch. So the caller must never have used CUDA."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        result, log = Path(scratch, "result"), Path(scratch, "log")
        log.touch()
        sys.stdout.flush()
        if not (pid := os.fork()):
            _child(trial, limit, result, log)
        os.setpgid(pid, pid)
        child = psutil.Process(pid)
        try:
            ending = f"its process ended with status {int(child.wait(limit))}"
        except psutil.TimeoutExpired:
            ending = f"it was stopped after {limit:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError, psutil.TimeoutExpired):
                os.killpg(pid, signal.SIGKILL)  # with its readers or workers
                child.wait(2)
        figures = json.loads(result.read_text()) if result.exists() else {"failed": ending}
        if "failed" in figures:
            figures["log"] = log.read_text(errors="replace")[-LOG_CHARACTERS:]
        return figures


def _child(trial: Callable[[], Result], limit: float, result: Path, log: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)
        with log.open("a") as file:
            for stream in 1, 2:
                os.dup2(file.fileno(), stream)
        signal.alarm(int(limit) + 5)  # in case the caller is killed
        tempfile.tempdir = str(log.parent)
        faulthandler.enable(2)
        faulthandler.dump_traceback_later(0.95 * limit, file=2)  # shows where it hangs
        try:
            figures = trial()
        except NotRun as reason:
            figures = {"not_run": str(reason)}
        except Exception as error:
            traceback.print_exc()
            figures = {"failed": f"{type(error).__name__}: {error}"}
        draft = result.with_suffix(".draft")
        draft.write_text(json.dumps(figures))
        draft.rename(result)
        os._exit(0)
    finally:
        os._exit(1)  # never into the caller's code
