"""The peak memory of a script and its reader processes. The script imports this, and is started by `measured`."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil


def measured(script, *arguments):
    """The JSON that the script prints last. It finds its arguments, as JSON, in sys.argv[1]."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", start + script, json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def _status(pid, name):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{name}:")[2].partition("kB")[0] or 0) << 10


def _family():
    return [os.getpid(), *(child.pid for child in psutil.Process().children())]


def _now(family):
    """Each process's own pages, and once each the libraries' and the shared memory's."""
    shared = {}
    for file in Path("/proc/self/fd").iterdir():
        if file.is_symlink() and "memfd:" in os.readlink(file):
            shared[file.stat().st_ino] = file.stat().st_blocks * 512
    return sum(_status(pid, "RssAnon") for pid in family) + _status("self", "RssFile") + sum(shared.values())


class Peak:
    def __init__(self):
        self._bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def mebibytes(self):
        return max(self._bytes, _status("self", "VmHWM")) >> 20

    def _watch(self):
        while True:
            with contextlib.suppress(OSError):  # a process or a file has just gone
                family = _family()
                for _ in range(10):
                    self._bytes = max(self._bytes, _now(family))
                    time.sleep(0.02)


def until_readers_rest(pause):
    """Waits until every buffer is full."""

    def worked():
        threads = [each.native_id for each in threading.enumerate() if each.name == "raydata-feed-reader"]
        own = [each.user_time + each.system_time for each in psutil.Process().threads() if each.id in threads]
        return sum(own) + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    used = -1
    while abs(-used + (used := worked())) > 0.015:
        time.sleep(pause)
