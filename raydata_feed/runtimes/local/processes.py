"""The feed's handle on a reader in a process of its own. It is used on the coordinator's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeAlias

from raydata_feed.errors import DataError, FeedError
from raydata_feed.protocol.reader import Host, Outcome, ReaderLost, Request
from raydata_feed.runtimes.local.child import LENGTH_BYTES, Answer, framed
from raydata_feed.runtimes.local.shared_memory import Arena
from raydata_feed.runtimes.local.stored import Stored, View, owning_view

# The readers are the parallelism, so a library's own pool would only multiply the threads.
ONE_THREAD = dict.fromkeys(
    [
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "NUMBA_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "RAYON_NUM_THREADS",
        "POLARS_MAX_THREADS",
    ],
    "1",
)
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from raydata_feed.runtimes.local.child import main; main(*map(int, sys.argv[1:5]))"
)
_Reply: TypeAlias = "asyncio.Future[tuple[Outcome | FeedError, Sequence[Stored]]]"


class ReaderProcess(asyncio.Protocol):
    def __init__(self, arena: Arena, work: BinaryIO, hear: Callable[[DataError], None]):
        """`hear` is told each place that the reader traces."""
        self._arena, self._hear = arena, hear
        self._socket, theirs = socket.socketpair()
        files = theirs.fileno(), arena.file.fileno(), work.fileno()
        with theirs:
            # In a group of its own, so that Ctrl-C reaches only the trainer, and stopping it stops what it has started.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, [os.getpid(), *files, *sys.path])],
                stdin=subprocess.DEVNULL,
                env=os.environ | ONE_THREAD,
                pass_fds=files,
                process_group=0,
            )
        self._transport: Any = None
        self._received = bytearray()
        self._waiting: deque[tuple[_Reply, dict[int, View]]] = deque()  # each with its inputs, by number
        self._kept: dict[int, View] = {}
        self._numbers = itertools.count()
        self._started = self._expect({})
        self._connecting = asyncio.ensure_future(self._connect())
        self.ended = asyncio.get_running_loop().create_future()

    async def start(self) -> Host:
        outcome, _ = await self._started
        if isinstance(outcome, FeedError):
            raise outcome
        return Host(self._process.pid, socket.gethostname())

    def run(self, task: Request[Any], inputs: Sequence[Stored]) -> _Reply:
        views = {next(self._numbers): each.shared(self._arena) for each in inputs}
        reply = self._expect(views)
        if self.ended.done():
            self._lose()
        elif not self._transport.is_closing():
            self._transport.write(framed((task, [(number, view.packed) for number, view in views.items()])))
        return reply

    def stop(self) -> None:
        if self._process.returncode is None:  # until it has been waited for, its id is no one else's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := LENGTH_BYTES + int.from_bytes(received[:LENGTH_BYTES])):
            message = pickle.loads(received[LENGTH_BYTES:end])
            del received[:end]
            if isinstance(message, Answer):
                self._answer(message)
            elif isinstance(message, DataError):
                self._hear(message)
            else:
                logging.getLogger("raydata_feed").log(message[0], "%s", message[1])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.stop()
        self._process.wait()  # only a dead process is sure to write to the arena no more
        self._arena.free_left_by(self._process.pid)
        self._kept.clear()
        self._lose()
        self.ended.set_result(None)

    async def _connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)

    def _expect(self, inputs: dict[int, View]) -> _Reply:
        self._waiting.append((asyncio.get_running_loop().create_future(), inputs))
        return self._waiting[-1][0]

    def _answer(self, answer: Answer) -> None:
        reply, inputs = self._waiting.popleft()
        self._kept = {number: view for number, view in (self._kept | inputs).items() if number in answer.kept}
        outputs = [Stored(view=owning_view(self._arena, packed)) for packed in answer.outputs]
        if not reply.done():
            reply.set_result((answer.outcome, outputs))

    def _lose(self) -> None:
        while self._waiting:
            if not (reply := self._waiting.popleft()[0]).done():
                reply.set_exception(ReaderLost(f"its process ended with code {self._process.returncode}"))
                reply.exception()  # no one may be waiting any more
