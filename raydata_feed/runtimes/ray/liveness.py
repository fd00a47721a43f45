"""Asks the system whether a process has died.

Ray knows of a death by a socket that closes, so it misses one while a forked child of the dead process lives on.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

import psutil


class Process(NamedTuple):
    node: str  # Ray's id
    namespace: str  # a pid means nothing in another container
    pid: int


def this_process() -> Process:
    import ray

    return Process(ray.get_runtime_context().get_node_id(), _namespace(), os.getpid())


def has_died(process: Process) -> bool:
    """Must run on the process's node. False where it cannot tell."""
    if process.namespace != _namespace():
        return False
    with contextlib.suppress(psutil.Error):
        return not psutil.pid_exists(process.pid) or psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE
    return False


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
