"""What runs in a reader process. It is a new interpreter, so it has neither the trainer's script nor its CUDA state.

Each message is a pickle behind its length. The process answers its start and then each task, in order. In between it
may send a place that it is tracing, or a line to log.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import weakref
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.errors import FeedError
from raydata_feed.ordering import RULES
from raydata_feed.plan.sizes import Survey
from raydata_feed.protocol.reader import Outcome
from raydata_feed.reader.allocators import release_free_memory
from raydata_feed.reader.reader import Reader, Task
from raydata_feed.runtimes.local import pickling
from raydata_feed.runtimes.local.shared_memory import Arena, Extent
from raydata_feed.runtimes.local.stored import Packed, View, pack

LENGTH_BYTES = 8
LARGE_BYTES = 128 << 10  # a smaller buffer is cheaper to copy into the arena than to make there
SPARE_BYTES = 224 << 20  # of free pages that the arena keeps after very large rows: with less, each part costs faults
NICENESS = 5  # where cores are short, the trainer comes first
_SET_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


class Answer(NamedTuple):
    outcome: Outcome | FeedError
    outputs: list[Packed]
    kept: list[int]  # the inputs, of this task or an earlier one, whose memory the reader still refers to


def framed(message: object) -> bytes:
    data = pickle.dumps(message, 5)
    return len(data).to_bytes(LENGTH_BYTES) + data


class _Server(logging.Handler):
    def __init__(self, connection: socket.socket, arena: Arena):
        super().__init__()
        self._connection, self._arena, self._sending = connection, arena, threading.Lock()
        self._inputs = weakref.WeakValueDictionary[int, View]()
        self._made: dict[int, Extent] = {}  # by address, the buffers that the current task has made in the arena

    def serve(self, work_file: int) -> None:
        try:
            reader = Reader(pickling.load(work_file), self._send, self._allocate)
        except BaseException as error:  # a module may exit as it is imported
            self._send(Answer(FeedError(f"a reader process cannot load the pipeline ({error!r})"), [], []))
            return
        self._send(Answer(Outcome(), [], []))
        stream = open(self._connection.fileno(), "rb", closefd=False)  # noqa: SIM115
        while length := stream.read(LENGTH_BYTES):
            outcome, outputs = self._run(reader, *pickle.loads(stream.read(int.from_bytes(length))))
            self._arena.free(self._made.values())
            self._made.clear()
            if isinstance(outcome, Outcome) and _leaves_large_holes(outcome):
                release_free_memory()
                self._arena.release_free_pages(SPARE_BYTES)
            self._send(Answer(outcome, outputs, list(self._inputs)))

    def emit(self, record: logging.LogRecord) -> None:
        self._send((record.levelno, record.getMessage()))

    def _run(
        self, reader: Reader, task: Task[Any], inputs: list[tuple[int, Packed]]
    ) -> tuple[Outcome | FeedError, list[Packed]]:
        views = [self._inputs.setdefault(number, View(self._arena, packed)) for number, packed in inputs]
        outcome, outputs = reader.run(task, [view.unpack() for view in views])
        try:
            return outcome, [pack(self._arena, output, self._made) for output in outputs]
        except MemoryError as error:
            return FeedError(str(error)), []

    def _allocate(self, size: int) -> pa.Buffer:
        if size < LARGE_BYTES:
            return pa.allocate_buffer(size)
        extent = self._arena.allocate(size)
        buffer = pa.py_buffer(self._arena.bytes[extent.start : extent.start + size])
        self._made[buffer.address] = extent
        return buffer

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(framed(message))


def _leaves_large_holes(outcome: Outcome) -> bool:
    """Whether a task was the survey, or made very large rows."""
    return isinstance(outcome.value, Survey) or sum(outcome.sizes) > RULES.call_bytes * sum(outcome.counts)


def main(parent: int, connection_file: int, arena_file: int, work_file: int) -> None:
    if sys.platform == "linux":  # elsewhere it ends when it next finds the connection closed
        ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, int(signal.SIGKILL))
    os.nice(NICENESS)
    for file in (connection_file, arena_file, work_file):
        os.set_inheritable(file, False)
    connection = socket.socket(fileno=connection_file)
    os.register_at_fork(after_in_child=connection.close)  # or a function's own child would hide this one's death
    server = _Server(connection, Arena(open(arena_file, "r+b", buffering=0)))  # noqa: SIM115
    logger = logging.getLogger("raydata_feed")
    logger.addHandler(server)
    logger.propagate = False
    if os.getppid() == parent:
        with contextlib.suppress(ConnectionError):
            server.serve(work_file)
    os._exit(0)  # without waiting for threads that a user's function has started
