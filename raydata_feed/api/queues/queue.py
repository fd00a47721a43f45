"""The queues that users hold."""

from __future__ import annotations

import contextlib
import random
import secrets
import time
from typing import Any, Self

from raydata_feed.api.queues.homes import Home
from raydata_feed.api.queues.items import pack, split, stack, unpack
from raydata_feed.api.queues.state import Method, QueueState
from raydata_feed.checks import seconds, whole
from raydata_feed.errors import FeedError, FeedTimeout, QueueClosed
from raydata_feed.protocol.coordinator import P, T


class Queue:
    """A bounded queue of rows (dicts), tuples or bare values, which any thread may use.

    Pickling it moves its items to a Ray actor, so that every copy is the same queue. That actor ends when the original
    is dropped or its process exits. A `timeout` is in seconds, and None waits without limit.
    """

    def __init__(self, state: QueueState):
        self._home = Home(state)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def enqueue(self, item: Any, *, timeout: float | None = None) -> None:
        """Adds a copy of `item`, and waits while the queue is full. After FeedTimeout or QueueClosed it is not in."""
        self._enqueue([item], timeout)

    def enqueue_many(self, items: Any, *, timeout: float | None = None) -> None:
        """Adds copies of a list of items, the rows of a dict of columns, or an array's entries along its first axis.

        They go in as there is room, in order and with no other items between them. After FeedTimeout or QueueClosed,
        the first `error.enqueued` are in and the others are not.
        """
        self._enqueue(split(items), timeout)

    def dequeue(self, *, timeout: float | None = None) -> Any:
        """Removes one item, and waits until there is one. Raises QueueClosed once the queue is closed and empty."""
        return self._dequeue(1, False, timeout)[0]

    def dequeue_many(self, n: int, *, timeout: float | None = None) -> Any:
        """Removes exactly `n` items and stacks them: into an array, or a dict of arrays for rows.

        It removes none if it times out, or raises QueueClosed because a closed queue holds fewer. Where `n` needs
        more room than the capacity gives, the queue grows to hold them.
        """
        return stack(self._dequeue(whole("n", n, 1), False, timeout))

    def dequeue_up_to(self, n: int, *, timeout: float | None = None) -> Any:
        """As `dequeue_many`, but a closed queue gives its last items even if they are fewer than `n`."""
        return stack(self._dequeue(whole("n", n, 1), True, timeout))

    def size(self) -> int:
        """The number of items in the queue, without those that wait for room or that a running feed has read ahead."""
        return self._home.call(QueueState.size)[0]

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Makes later enqueues raise QueueClosed, and lets the queue drain. It may be called again.

        Enqueues that wait for room still go in, unless `cancel_pending_enqueues` makes them raise QueueClosed too.
        """
        self._home.call(QueueState.close, bool(cancel_pending_enqueues))

    def _open_loan(self) -> QueueLoan:
        return QueueLoan(self)

    def _enqueue(self, items: list[Any], timeout: float | None) -> None:
        timeout = seconds("timeout", timeout)
        packed, layout = pack(items)
        ticket = secrets.randbits(128)
        try:
            if self._home.call(QueueState.offer, ticket, packed, layout)[0]:
                return
            self._until(timeout, QueueState.settled, ticket)
        except (FeedError, ValueError):
            raise  # the offer was refused, or the queue is gone
        except BaseException:
            with contextlib.suppress(FeedError):
                self._home.call(QueueState.withdraw, ticket)
            raise
        (left, cancelled), _ = self._home.call(QueueState.withdraw, ticket)
        if left:
            raise _cut_short(len(items) - left, len(items), None if cancelled else timeout)

    def _dequeue(self, count: int, rest: bool, timeout: float | None) -> list[Any]:
        timeout = seconds("timeout", timeout)
        try:
            packed = self._until(timeout, QueueState.take, count, count, rest)
        except KeyboardInterrupt:
            self._home.call(QueueState.relax)
            raise
        if packed is None:
            self._home.call(QueueState.relax)
            raise FeedTimeout(
                f"waited {timeout:g} s for the queue to give {count} item{'s' * (count > 1)}, and took none. "
                "Enqueue more, or close the queue to mark its end"
            )
        return unpack(packed)

    def _until(self, timeout: float | None, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a method of the state after each change, until its result is true or the time is up."""
        began = time.monotonic()
        while True:
            result, version = self._home.call(method, *args, **kwargs)
            left = None if timeout is None else timeout - (time.monotonic() - began)
            if result or (left is not None and left <= 0):
                return result
            self._home.wait(version, left)


class QueueLoan:
    """One feed's loan from a queue. Any copy of it, in any process, is the same loan."""

    def __init__(self, queue: Queue):
        self._queue, self._borrower = queue, secrets.token_hex(16)
        queue._home.call(QueueState.open_loan, self._borrower)

    def borrow(self, round: int, most: int, timeout: float) -> list[Any] | None:
        try:
            return unpack(self._queue._until(timeout, QueueState.lend, self._borrower, round, most))
        except QueueClosed:
            return None

    def settle(self, numbers: list[int]) -> None:
        self._queue._home.call(QueueState.settle, self._borrower, numbers)

    def renew(self, keep: list[int]) -> None:
        self._queue._home.call(QueueState.renew_loan, self._borrower, keep)

    def end(self) -> None:
        self._queue._home.call(QueueState.end_loan, self._borrower)


class FIFOQueue(Queue):
    """A queue of up to `capacity` items, which leave in the order they came."""

    def __init__(self, capacity: int):
        super().__init__(QueueState(whole("capacity", capacity, 1)))


class RandomShuffleQueue(Queue):
    """A queue of up to `capacity` items, which leave in random order.

    Until it is closed, it holds `min_after_dequeue` items back, so that they mix. With a `seed`, the same calls in the
    same order give the same items.
    """

    def __init__(self, capacity: int, min_after_dequeue: int, seed: int | None = None):
        capacity, keep = whole("capacity", capacity, 1), whole("min_after_dequeue", min_after_dequeue, 0)
        if keep >= capacity:
            raise ValueError(f"min_after_dequeue is {keep}; it must be less than the capacity, {capacity}")
        super().__init__(QueueState(capacity, keep, random.Random(None if seed is None else whole("seed", seed, 0))))


def _cut_short(enqueued: int, total: int, timeout: float | None) -> FeedError:
    """The error of an enqueue that waited for `timeout`, or was cancelled if that is None."""
    outcome = "The item was not enqueued" if total == 1 else f"The first {enqueued} of {total} items were enqueued"
    error: QueueClosed | FeedTimeout
    if timeout is None:
        error = QueueClosed(f"the queue was closed while this enqueue waited for room. {outcome}")
    else:
        error = FeedTimeout(f"waited {timeout:g} s for room in the queue. {outcome}")
    error.enqueued = enqueued
    return error
