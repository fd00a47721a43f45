"""A reader on a thread of the feed's process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from raydata_feed.errors import FeedError
from raydata_feed.plan.program import Work
from raydata_feed.protocol.reader import Host, Outcome, ReaderLost, Request
from raydata_feed.reader.reader import Reader
from raydata_feed.runtimes.cleanup import start_thread
from raydata_feed.runtimes.local.stored import Stored


class ReaderThread:
    def __init__(self, work: Work, worked: Callable[[Outcome, list[Stored], float], None]):
        """`worked` is given each task's outcome, outputs and seconds of CPU, on the event loop."""
        self.reader, self._worked, self._loop = Reader(work), worked, asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[tuple[Any, Sequence[Stored], Future[Any]] | None] = queue.SimpleQueue()
        self._began_mid_lane, self._stopping = False, threading.Lock()
        self.thread = start_thread("reader", self._serve)

    async def start(self) -> Host:
        return Host(os.getpid(), socket.gethostname())

    def run(
        self, task: Request[Any], inputs: Sequence[Stored]
    ) -> asyncio.Future[tuple[Outcome | FeedError, Sequence[Stored]]]:
        answer: Future[Any] = Future()
        self._inbox.put((task, inputs, answer))
        return asyncio.wrap_future(answer)

    def stop(self) -> None:
        """Its tasks end at their next row, as those of a lost reader."""
        self.reader.interrupted = True
        self._inbox.put(None)

    def stop_unless_mid_lane(self) -> bool:
        """Stops, and returns True, unless it has given some pieces of a lane and still owes others.

        Another reader would make the lane again. If a function draws fresh random numbers, the pieces would then be cut
        elsewhere, and rows lost or repeated.
        """
        with self._stopping:
            if self._began_mid_lane or self.reader.unfinished:
                return False
            self.stop()
            return True

    def _serve(self) -> None:
        while job := self._inbox.get():
            if job[2].set_running_or_notify_cancel():
                self._answer(*job)
            del job
        self.reader.close()

    def _answer(self, task: Any, inputs: Sequence[Stored], answer: Future[Any]) -> None:
        began = time.thread_time()
        with self._stopping:
            self._began_mid_lane = bool(self.reader.unfinished)
        result = None if self.reader.interrupted else self.reader.run(task, [each.rows() for each in inputs])
        with self._stopping:
            self._began_mid_lane, stopped = False, self.reader.interrupted
        if result is None or stopped:
            answer.set_exception(ReaderLost())
            return
        outcome, outputs = result[0], [Stored(rows) for rows in result[1]]
        if isinstance(outcome, Outcome):
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(self._worked, outcome, outputs, time.thread_time() - began)
        answer.set_result((outcome, outputs))
