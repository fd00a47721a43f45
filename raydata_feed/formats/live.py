"""Sources whose rows come from running Python, once: a generator, or a queue."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from raydata_feed.columns.from_python import snapshot
from raydata_feed.columns.sizes import value_size
from raydata_feed.formats.memory import as_row
from raydata_feed.formats.source import Unread

TAP_ROWS, TAP_BYTES = 1024, 4 << 20  # how far a tap runs ahead
POLL_SECONDS = 0.05


class Tap:
    """One pass over a live source, on a thread of its own, so that no reader ever waits in the user's code."""

    def __init__(self, items: Callable[[Callable[[], bool]], Iterator[Any]]):
        self._rows: deque[tuple[dict[str, Any], int]] = deque()
        self._size = 0
        self._changed = threading.Condition()
        self._closed = self._ended = False
        self._error: BaseException | None = None
        self.taken = 0
        self._thread = threading.Thread(target=self._run, args=[items], name="raydata-feed-tap", daemon=True)
        self._thread.start()

    def peek(self, least: int, timeout: float) -> list[dict[str, Any]] | None:
        """The rows at hand, once they are `least`, all that the tap holds, or the last. None after `timeout`."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._rows) >= least or self._full() or self._ended, timeout):
                return None
            return [row for row, _ in self._rows]

    def take(self) -> list[dict[str, Any]] | None:
        """The rows at hand, after a short wait for one. None at the end."""
        with self._changed:
            rows = self.peek(1, POLL_SECONDS) or []
            if not rows and self._ended:
                if self._error is not None:
                    raise self._error
                return None
            self._rows.clear()
            self._size, self.taken = 0, self.taken + len(rows)
            self._changed.notify_all()
        return rows

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(1)  # a generator that is blocked cannot be interrupted; the thread ends when it next yields

    def _full(self) -> bool:
        return len(self._rows) >= TAP_ROWS or self._size >= TAP_BYTES

    def _run(self, items: Callable[[Callable[[], bool]], Iterator[Any]]) -> None:
        try:
            for item in items(lambda: self._closed):
                # A generator may fill the same array again for its next row.
                row = {name: snapshot(value) for name, value in as_row(item).items()}
                size = sum(map(value_size, row.values()))
                with self._changed:
                    self._rows.append((row, size))
                    self._size += size
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or not self._full())
                if self._closed:
                    break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()


class LiveSource(Unread, ABC):
    """One reader opens a tap on it for each epoch, and its columns are those of its first rows."""

    @abstractmethod
    def items(self, closed: Callable[[], bool], round: int) -> Iterator[Any]:
        """`round` counts the feed's epochs from 0."""


class GeneratorSource(LiveSource):
    kind = "from_generator"

    def __init__(self, fn: Callable[[], Iterable[Any]]):
        if not callable(fn):
            raise TypeError(
                f"from_generator takes a function that it calls for each epoch, not a {type(fn).__name__}. "
                "Pass it uncalled, or use from_items for a list"
            )
        self._fn = fn

    def items(self, closed: Callable[[], bool], round: int) -> Iterator[Any]:
        yield from self._fn()


class Loan(Protocol):
    """What one feed has borrowed from a queue. Each epoch is a round, whose items are numbered from 0."""

    def borrow(self, round: int, most: int, timeout: float) -> list[Any] | None:
        """Up to `most` items as soon as there is one, [] after `timeout`, or None if the round will have no more."""

    def settle(self, numbers: list[int]) -> None:
        """Lets the queue forget these items of the current round."""

    def renew(self, keep: list[int]) -> None:
        """Gives back what is not settled, except `keep`, and begins the next round."""

    def end(self) -> None:
        """Gives back all that is not settled."""


class Lender(Protocol):
    def _open_loan(self) -> Loan: ...


class QueueSource(LiveSource):
    kind = "from_queue"
    loan: Loan

    def __init__(self, queue: Lender):
        self._queue = queue

    def lent(self) -> QueueSource:
        """A copy for one feed to read, with a loan of its own."""
        source = QueueSource(self._queue)
        source.loan = self._queue._open_loan()
        return source

    def items(self, closed: Callable[[], bool], round: int) -> Iterator[Any]:
        while not closed() and (items := self.loan.borrow(round, 256, POLL_SECONDS)) is not None:
            yield from items
