"""Logs a stage that seems never to return, so that a feed does not just fall silent. It runs beside each reader."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from raydata_feed.columns.origin import Rows
from raydata_feed.stages.stage import Context


class _Call(NamedTuple):
    label: str
    rows: Rows
    context: Context
    thread: int


class Watchdog:
    def __init__(self, interrupted: Callable[[], bool], seconds: float):
        """It ends once `interrupted` is true, since a reader that is stuck can never close it."""
        self._interrupted, self._seconds = interrupted, seconds
        self._call: _Call | None = None
        self._calls = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, label: str, rows: Rows, context: Context) -> Iterator[None]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="raydata-feed-watchdog", daemon=True)
            self._thread.start()
        self._calls += 1
        self._call = _Call(label, rows, context, threading.get_ident())
        try:
            yield
        finally:
            self._call = None

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(1)

    def _watch(self) -> None:
        latest, due = None, None
        while not self._closed.wait(min(1, self._seconds / 10)) and not self._interrupted():
            # A long call is not stuck while it moves from row to row.
            call = self._call
            place = call and (self._calls, call.context.meter.done)
            if place != latest:
                latest, due = place, time.monotonic() + self._seconds
            elif call and due is not None and time.monotonic() >= due:
                due = None
                self._log(call)
            del call

    def _log(self, call: _Call) -> None:
        row = min(call.context.meter.done, call.rows.num_rows - 1)
        cause = f"{call.label} has not returned for {self._seconds:g} s, at this row or a later one of its call"
        stack = "".join(traceback.format_stack(sys._current_frames().get(call.thread)))
        message = "%s. The feed is still waiting for it, here:\n%s"
        logging.getLogger("raydata_feed").warning(message, call.context.error(call.rows, row, cause), stack.rstrip())
