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
from typing import Any, BinaryIO, NamedTuple, NoReturn, TypeAlias

from raydata_feed.errors import DataError, FeedError
from raydata_feed.protocol.reader import Host, Outcome, ReaderLost, Request
from raydata_feed.runtimes.cores import ONE_THREAD
from raydata_feed.runtimes.local.child import LENGTH_BYTES, Answer, framed
from raydata_feed.runtimes.local.shared_memory import Arena
from raydata_feed.runtimes.local.stored import Stored, View, owning_view

_PROGRAM = """import sys
*arguments, paths = map(int, sys.argv[1:6])
sys.path[:], sys.argv[:] = sys.argv[6 : 6 + paths], sys.argv[6 + paths :]
from raydata_feed.runtimes.local.child import main
main(*arguments)"""
RETRY_SECONDS = 0.1
_Reply: TypeAlias = "asyncio.Future[tuple[Outcome | FeedError, Sequence[Stored]]]"


class Surroundings(NamedTuple):
    """The trainer's, at one moment, so that a reader that starts later is like the others."""

    folder: str
    environment: dict[str, str]
    path: list[str]
    argv: list[str]  # a module may parse them as it is imported

    @classmethod
    def now(cls) -> Surroundings:
        return cls(os.getcwd(), os.environ | ONE_THREAD, list(sys.path), list(sys.argv))


class Unstarted:
    """Stands for a process that the system refused, so that the pool tries again as it does after a death."""

    def __init__(self, error: OSError):
        self._cause = str(error)

    async def start(self) -> Host:
        await asyncio.sleep(RETRY_SECONDS)
        raise ReaderLost(self._cause)

    def run(self, task: Request[Any], inputs: Sequence[Stored]) -> NoReturn:
        raise ReaderLost(self._cause)

    def stop(self) -> None:
        pass


class ReaderProcess(asyncio.Protocol):
    def __init__(self, arena: Arena, work: BinaryIO, surroundings: Surroundings, hear: Callable[[DataError], None]):
        """`hear` is told each place that the reader traces."""
        self._arena, self._hear = arena, hear
        self._socket, theirs = socket.socketpair()
        files = theirs.fileno(), arena.file.fileno(), work.fileno()
        folder, environment, path, argv = surroundings
        python = [sys.executable, "-u", *["-O"] * sys.flags.optimize]
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._socket.close)
            # In a group of its own, so that Ctrl-C reaches only the trainer, and stopping it stops what it has started.
            self._process = subprocess.Popen(
                [*python, "-c", _PROGRAM, *map(str, [os.getpid(), *files, len(path), *path, *argv])],
                stdin=subprocess.DEVNULL,
                cwd=folder if os.path.isdir(folder) else None,
                env=environment,
                pass_fds=files,
                process_group=0,
            )
            on_failure.pop_all()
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
