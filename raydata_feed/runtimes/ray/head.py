"""The process that holds an embedded Ray cluster. Run as a script: `head.py CREATOR_PID`.

It prints the cluster's address, waits for SIGTERM or its creator's death and for all who joined to leave, and then
removes every process and file of the cluster. Ray's own entry points always start an API server that asks cloud
metadata addresses who hosts it, so the node is started here without one.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import tempfile
import time
from importlib.util import module_from_spec, spec_from_file_location
from typing import IO

import psutil

GUEST_BOOK = "raydata-feed-guests"  # in Ray's session folder. A process has a shared lock on it while it is connected
SOCKET_PATH_BYTES = 103  # macOS's limit; Linux allows 107
# In a folder of their own, since Ray opens the folder of a socket to all users.
STORE_SOCKET, RAYLET_SOCKET = "sockets/store", "sockets/raylet"


def temporary_folder() -> str:
    """The folder in which a cluster makes its own."""
    return os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())


def _socket_folder(folder: str) -> contextlib.AbstractContextManager[str]:
    """`folder`, or a new one with a short path if that of a socket in it would be too long."""
    if len(os.fsencode(os.path.join(folder, RAYLET_SOCKET))) <= SOCKET_PATH_BYTES:
        return contextlib.nullcontext(folder)
    short = ("/tmp", "/var/tmp", "/dev/shm")
    for parent in short:
        with contextlib.suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="rf-ray-", dir=parent)
    raise OSError(f"{folder} is too long a path for a socket, and none of {short} can be written. Set a shorter TMPDIR")


def _start_node(folder: str, sockets: str) -> str:
    # By its path: importing the package would delay the start, and it may be only on the creator's sys.path.
    spec = spec_from_file_location("internals", os.path.join(os.path.dirname(__file__), "internals.py"))
    assert spec is not None and spec.loader is not None
    internals = module_from_spec(spec)
    spec.loader.exec_module(internals)
    address: str = internals.start_head_node(
        temp_dir=folder,  # not Ray's shared folder, where unrelated drivers look for a cluster
        session_name="session",
        plasma_store_socket_name=os.path.join(sockets, STORE_SOCKET),
        raylet_socket_name=os.path.join(sockets, RAYLET_SOCKET),
        no_monitor=True,
        dashboard_agent_listen_port=0,  # the default is a fixed port, which another cluster may want
        resources={"TPU": 0},  # Ray describes a TPU that it finds by asking a metadata address
    )
    return address


def _all_have_left(book: IO[str]) -> bool:
    try:
        fcntl.lockf(book, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _kill_session() -> None:
    """Kills the rest of this session, which holds Ray's processes and, even as orphans, what they started."""
    while True:
        living = 0
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                ours = process.pid != os.getpid() and os.getsid(process.pid) == os.getpid()
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    living += 1
        if not living:
            return
        time.sleep(0.01)


def main(creator: int) -> None:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    # Ray's processes get the log as their standard output, so the creator's pipe closes when the address is out.
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    parent = temporary_folder()
    os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="rf-ray-", dir=parent) as folder, _socket_folder(folder) as sockets:
        try:
            address = _start_node(folder, sockets)
            with open(os.path.join(folder, "session", GUEST_BOOK), "w") as book:
                with reply:
                    print(address, file=reply)
                # A pipe from the creator would not tell of its death: its forked children would hold it open.
                while not stops and os.getppid() == creator:
                    time.sleep(0.05)
                stops.clear()
                # Ray ends, without a word, a process that touches an object store that has gone.
                while not stops and not _all_have_left(book):
                    time.sleep(0.05)
        finally:
            _kill_session()


if __name__ == "__main__":
    main(int(sys.argv[1]))
