"""Joins this process to a Ray cluster, and starts an embedded one where there is none.

An embedded cluster is held by a process of its own (head.py) in a session of its own. That gives it an environment
apart from the user's, keeps the terminal's Ctrl-C from it, and leaves someone to clean up after a SIGKILL.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raydata_feed.errors import FeedError
from raydata_feed.runtimes.ray.head import GUEST_BOOK, temporary_folder
from raydata_feed.runtimes.ray.internals import driver_settings, runs_on_this_machine
from raydata_feed.runtimes.ray.silence import host_and_port, join_address, probe

STOP_SECONDS = 3  # that a creator waits for its cluster to end, which it does only once the others have left
LEAST_FREE_BYTES, LEAST_FREE_FILES = 8 << 20, 200  # for an embedded cluster's logs and sockets

# Ray reads these when it is imported.
CLOSED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: loopback only, and no probe for a route
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class NoCluster(FeedError):
    """There is no Ray cluster to attach to."""


@dataclass
class _Connection:
    """What this process's attachments share."""

    address: str
    head: subprocess.Popen[str] | None = None
    connected_here: bool = False
    users: set[Attachment] = field(default_factory=set)
    pid: int = field(default_factory=os.getpid)


# Re-entrant, because a finalizer or signal handler may release while its thread is in here.
_lock = threading.RLock()
_connection: _Connection | None = None
_signed = contextlib.ExitStack()  # this process's lock on an embedded cluster's guest book


class Attachment:
    """A claim on this process's connection to Ray.

    Another process on any of the cluster's nodes can pass `address` to `attach`. `embedded` says that this process
    started the cluster, which ends with it or with the last process that joined.
    """

    def __init__(self, connection: _Connection):
        self.address = connection.address
        self.embedded = connection.head is not None
        self._connection = connection
        connection.users.add(self)

    def release(self) -> None:
        """Gives up the claim; again, it does nothing. The last release undoes what `attach` did, and no more."""
        if self._connection.pid != os.getpid():
            return
        with _lock:
            self._connection.users.discard(self)
            if self._connection is _connection and not self._connection.users:
                _close()


def attach(address: str | None = None, *, start: bool = True) -> Attachment:
    """Makes this process part of a Ray cluster until the attachment is released. Any thread may call it.

    The cluster is the first of: the one this process is already in, `address`, RAY_ADDRESS, one that `ray start` runs
    on this machine, and, if `start`, a new embedded one. Raises NoCluster if there is none, or a named one is down.
    """
    global _connection
    with _lock, _environment_kept():
        running = _running_address()
        if _connection is None:
            _connection = _Connection(_for_other_nodes(running)) if running else _open(address, start)
            # Registered after Ray's own exit hook, so that it runs before it.
            atexit.unregister(_close)
            atexit.register(_close)
        elif running is None:  # the user called ray.shutdown()
            _connect(_connection.address)
            _connection.connected_here = True
        return Attachment(_connection)


def is_connected() -> bool:
    """Whether this process is in a cluster. If it is not, almost any call to Ray starts a new one."""
    if "ray" not in sys.modules:
        return False
    import ray

    return bool(ray.is_initialized())


def _running_address() -> str | None:
    return str(sys.modules["ray"].get_runtime_context().gcs_address) if is_connected() else None


def _open(address: str | None, start: bool) -> _Connection:
    named = address or os.environ.get("RAY_ADDRESS") or None
    # Ray's "auto" may pick any cluster on the machine, another job's embedded one too.
    found = started_cluster() if named in (None, "auto") else named
    if found is not None and found != "local":
        _connect(found)
        return _Connection(_for_other_nodes(found), connected_here=True)
    if not start or named == "auto":
        raise NoCluster(
            "No Ray cluster was found: this process is in none, none was named, and `ray start` runs none on this "
            "machine. Start one with `ray start --head`, or name one with address= or RAY_ADDRESS."
        )
    return _start_embedded()


def _is_loopback(address: str) -> bool:
    host = host_and_port(address)[0]
    return host in ("::1", "localhost") or host.startswith("127.")


def _for_other_nodes(address: str) -> str:
    """The address of the cluster that this process is in. KubeRay gives the head's processes a loopback one."""
    import ray

    here = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    return join_address(here, host_and_port(address)[1]) if _is_loopback(address) else address


def started_cluster() -> str | None:
    """Returns the address that `ray start` recorded on this machine, if that cluster still runs."""
    # Ray's rule, repeated so that an embedded cluster can start while this process imports Ray.
    system = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    try:
        address = Path(os.environ.get("RAY_TMPDIR", system), "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None
    # The file outlives a cluster that was killed, and something else may have its port by now.
    return address if runs_on_this_machine(address) and answers(address) else None


def answers(address: str) -> bool:
    """Whether anything accepts a connection there. Raises ValueError if the address is not host:port."""
    return probe(address, timeout=5) == "accepted"


def _check_room(folder: str) -> None:
    """With no room for their files, Ray's processes die without a word, and it waits half a minute for them."""
    path = Path(folder)
    room = os.statvfs(next(each for each in (path, *path.parents) if each.exists()))
    free = room.f_bavail * room.f_frsize
    # A file system that has no limit may report a total of 0.
    if room.f_blocks and free < LEAST_FREE_BYTES:
        lack = f"{free >> 10:,} KiB free, and the cluster needs {LEAST_FREE_BYTES >> 20} MiB"
    elif room.f_files and room.f_favail < LEAST_FREE_FILES:
        lack = f"room for {room.f_favail} more files, and the cluster needs {LEAST_FREE_FILES}"
    else:
        return
    variable = "RAY_TMPDIR" if os.environ.get("RAY_TMPDIR") else "TMPDIR"
    raise FeedError(
        f"The embedded Ray cluster cannot start, because the temporary folder {folder} is full: it has {lack}. "
        f"Free some space there, or set {variable} to another folder."
    )


def _start_embedded() -> _Connection:
    _check_room(temporary_folder())
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("head.py")), str(os.getpid())],
            env=os.environ | CLOSED_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
        try:
            assert head.stdout is not None
            with head.stdout:
                import ray  # noqa: F401  (while the head starts)

                address = head.stdout.readline().strip()
            if not address:
                head.wait()
                log.seek(0)
                raise FeedError(f"The embedded Ray cluster did not start:\n{log.read()[-4000:]}")
            _connect(address)
        except BaseException:
            _stop(head)
            raise
    return _Connection(address, head, connected_here=True)


def _connect(address: str) -> None:
    # Ray itself retries an address that is down for minutes.
    if not answers(address):
        raise NoCluster(f"No Ray cluster answers at {address}. Check the address, and that its cluster still runs.")
    import ray

    with driver_settings(_is_loopback(address)) as config:
        try:
            context: Any = ray.init(address, job_config=config)
        except BaseException as error:
            ray.shutdown()
            if not isinstance(error, Exception):
                raise
            raise FeedError(f"Could not join the Ray cluster at {address}: {error}") from error
    with contextlib.suppress(FileNotFoundError):  # only an embedded cluster has one
        book = _signed.enter_context(Path(context.address_info["session_dir"], GUEST_BOOK).open())  # noqa: SIM115
        fcntl.lockf(book, fcntl.LOCK_SH)  # unlike flock's, this lock does not pass to forked children


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Undoes what importing and initialising Ray write to os.environ."""
    before = {name: os.environ.get(name) for name in ("RAY_CLIENT_MODE", "PYTHONBREAKPOINT")}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _close() -> None:
    global _connection
    if _connection is None or _connection.pid != os.getpid():
        return
    with _lock:
        connection, _connection = _connection, None
        if connection is None:
            return
        try:
            if connection.connected_here:
                import ray

                ray.shutdown()
        finally:
            _signed.close()
            if connection.head is not None:
                _stop(connection.head)


def _stop(head: subprocess.Popen[str]) -> None:
    head.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        head.wait(STOP_SECONDS)
