"""Runs a whole training job, and checks that it ends cleanly."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_python(*arguments, timeout=170, **variables):
    """The output of a job that must exit with 0 and leave no process."""
    mark = uuid.uuid4().hex
    # Ray writes its processes' titles over their environment, unless SPT_NOENV is set.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "SPT_NOENV": "1", "RF_TEST_JOB": mark} | variables
    with tempfile.TemporaryFile("w+") as log:
        try:
            command = [sys.executable, *map(str, arguments)]
            code = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=timeout).returncode
        except subprocess.TimeoutExpired:
            code = "a timeout"
        finally:
            deadline = time.monotonic() + 30
            while (left := _marked(mark)) and time.monotonic() < deadline:
                time.sleep(0.1)
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        log.seek(0)
        output = log.read()
    assert code == 0, f"the job ended with {code}:\n{output}"
    assert not left
    return output


def torchrun(*arguments, ranks=2, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return run_python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *arguments, **options)


def _marked(mark):
    return [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("RF_TEST_JOB") == mark
    ]
