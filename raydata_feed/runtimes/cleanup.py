"""Closes feeds and loaders that the program drops, or leaves open when it ends."""

from __future__ import annotations

import atexit
import contextlib
import dis
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable

_THREAD_PREFIX = "raydata-feed-"
_open: dict[int, Callable[[], None]] = {}
_numbers = itertools.count()


def start_thread(role: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=_THREAD_PREFIX + role, daemon=True)
    thread.start()
    return thread


class Closer:
    """Calls `close` once: when asked, when `owner` is dropped, or at exit. `close` must not refer to `owner`."""

    def __init__(self, owner: object, close: Callable[[], None]):
        self._close: Callable[[], None] | None = close
        self._lock = threading.RLock()
        self._number, self._pid = next(_numbers), os.getpid()
        _open[self._number] = self
        self._finalizer = weakref.finalize(owner, self._aside)
        self._finalizer.atexit = False
        # Exit hooks run last to first, and Ray's may have been registered since.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @property
    def closed(self) -> bool:
        return self._close is None

    def __call__(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has the object, but none of its threads
        name = threading.current_thread().name
        if name.startswith(_THREAD_PREFIX) and not name.endswith("closer"):
            self._aside()  # closing waits for this very thread
            return
        self._run()

    def _aside(self) -> None:
        # The garbage collector may call this on any thread, holding any lock.
        if os.getpid() == self._pid and not self.closed:
            start_thread("closer", self._run)

    def _run(self) -> None:
        with self._lock:
            close, self._close = self._close, None
            try:
                if close is not None:
                    self._finalizer.detach()
                    close()
            finally:
                _open.pop(self._number, None)


def fatal_error(wait: float = 0.0) -> BaseException | None:
    """The uncaught exception that ended the script, if it has ended, or does so within `wait` seconds."""
    main = threading.main_thread()
    if main is not threading.current_thread():
        main.join(wait)
    error: BaseException | None = getattr(sys, "last_value", None)
    if main.is_alive() or hasattr(sys, "ps1") or error is None or error.__traceback__ is None:
        return None
    # Consoles, debuggers and test runners also leave errors there, which they caught. An uncaught one has come up to
    # the outermost frame, and that frame's last instruction either met it or raised it again.
    frame, met_at = error.__traceback__.tb_frame, error.__traceback__.tb_lasti
    stopped_by_it = frame.f_lasti == met_at or "RAISE" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return error if frame.f_back is None and stopped_by_it else None


def _close_all() -> None:
    with contextlib.ExitStack() as stack:  # loaders before their feeds, and all even if one raises
        for close in list(_open.values()):
            stack.callback(close)
