"""A rank's connection to its coordinator.

Two threads serve it. The fetcher asks for leases and turns them into batches, a little ahead of the trainer. The
watcher waits for news of a stop, and tells the coordinator where the trainer is. The trainer takes what is ready,
and runs the functions after `batch` on it.

While the trainer skips steps, the fetcher hands over each lease without its rows, and asks for no other until the
trainer has said how many of its steps it passed. So the coordinator still has the rows of the rest.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, NoReturn

from raydata_feed.errors import FeedError, FeedTimeout, portable
from raydata_feed.loader.batches import Batcher
from raydata_feed.loader.outputs.deferred import Deferred
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.protocol.coordinator import Calls, Link, P, T
from raydata_feed.protocol.messages import FeedSpec, Lease, Point, Progress, Reply
from raydata_feed.protocol.reader import InputLost
from raydata_feed.protocol.stopping import RankSide
from raydata_feed.runtimes.cleanup import start_thread

DELIVERIES_AHEAD = 2
PARTING_SECONDS = 10.0  # how long a last word to the coordinator may take


@dataclass
class Delivery:
    """A lease, or one step of it, made into batches."""

    point: Point  # before its first step
    lease: Lease
    batches: deque[Any]
    error: FeedError | None = None
    unfetched: bool = False  # it has no batches, since it was asked for while steps were being skipped

    @property
    def end(self) -> int:
        """The epoch's steps up to its last."""
        return self.point.step + (self.lease.rank_rows.count if self.lease.rank_rows else 0)

    @property
    def share(self) -> float:
        """How much of a full delivery it is. The short ones that end an epoch must not hold up the next one's first."""
        return max((self.end - self.point.step) / self.lease.at_once, 1 / 3)


class Client:
    def __init__(self, link: Link, spec: FeedSpec, rank: int, data_rank: int, batcher: Batcher, stop: RankSide):
        self._link, self._epochs, self._rank, self._batcher = link, spec.epochs, rank, batcher
        self._steps, self._stop, self._data_rank = spec.steps, stop, data_rank
        self._lock = threading.RLock()  # quicker to enter than its condition
        self._changed = threading.Condition(self._lock)
        self._telling = threading.RLock()  # progress is sent in the order in which it was taken
        stop.connect(link.call(Calls.connect, rank).result(), spec.start.epoch)
        self._cut_off = False
        self._numbers = itertools.count()
        self._left: list[tuple[int, ...]] = []
        self._deliveries: deque[Delivery] = deque()
        self._wanted: Point | None = Point(0, spec.start.epoch, 0)  # what the fetcher asks for next
        self._began: float | None = None
        self._waiting_since: float | None = None
        self._waited = self._elapsed = 0.0
        self._skipping = False
        self.rows = self.skipped_steps = self._skipped_rows = 0
        self._fetcher = start_thread("fetcher", self._fetch_all)
        self._watcher = start_thread("watcher", self._watch)

    @property
    def holds_up_others(self) -> bool:
        """Whether there are other ranks, and this one has not had its last step."""
        return self._steps.ranks > 1 and not self._stop.done

    def begin(self, point: Point) -> None:
        """Passes the start of an epoch, and lets go of all that is before it. Raises Stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._stop.may_pass(point))
            self._stop.point = point
            self._go_to(point)

    def take(self, point: Point, timeout: float | None) -> tuple[Delivery, Any]:
        """Passes `point` and returns its batch, or None if the epoch has no such step. Raises Stopped."""
        with self._lock:
            if self._stop.halted or not self._deliveries:
                self._wait_for_data(point, timeout)
            delivery = self._deliveries[0]
            if delivery.batches and type(delivery.batches[0]) is Deferred:
                self._make(delivery)
            if delivery.error is not None:
                self._stop_for(delivery.error)
            batch, rank_rows = None, delivery.lease.rank_rows
            if rank_rows is not None:
                batch, self._stop.point = delivery.batches.popleft(), point
            if not delivery.batches:
                self._deliveries.popleft()
                self._changed.notify_all()
            if self._began is None:
                self._began = time.perf_counter()
            if rank_rows is None:
                return delivery, None
            if not self._batcher.needs_finish:
                self.rows += rank_rows.size
                return delivery, batch
        batch = self._finished(batch, delivery, point)
        self.rows += rank_rows.size
        return delivery, batch

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Within it no rows are fetched, and `skip` stands in for `take`."""
        try:
            with self._changed:
                self._skipping = True
                if self._deliveries and self._deliveries[-1].error is not None and not self._stop.halted:
                    self._ask_again()  # if the error came from making batches, skipping does not meet it
            yield
        finally:
            with self._changed:
                self._skipping = False
                if self._deliveries and self._deliveries[-1].unfetched:
                    self._ask_again()
        self.report()

    def skip(self, point: Point, most: int, timeout: float | None) -> tuple[Delivery, int]:
        """Passes up to `most` steps from `point` on, and says how many: 0 if the epoch has none. Raises Stopped."""
        with self._changed:
            self._wait_for_data(point, timeout)
            delivery, stop, taken = self._deliveries[0], self._stop.state.stop, point.step - 1
            if delivery.error is not None:
                self._stop_for(delivery.error)
            count = min(most, delivery.end - taken)
            if stop is not None and stop[:2] == point[:2]:
                count = min(count, stop.step - taken)
            self._stop.point = point._replace(step=taken + count)
            self.skipped_steps += count
            self._skipped_rows += count * delivery.lease.rank_rows.size if delivery.lease.rank_rows else 0
            if delivery.unfetched:
                self._wanted = _following(delivery) if taken + count == delivery.end else self._stop.point
            for _ in range(min(count, len(delivery.batches))):
                delivery.batches.popleft()
            if not delivery.batches:
                self._deliveries.popleft()
                self._changed.notify_all()
            return delivery, count

    def leave_epoch(self, epoch: Point, rows: int, delivered: int) -> None:
        """The watcher tells the coordinator, since a call would keep the trainer waiting."""
        with self._changed:
            self._left.append((epoch.generation, epoch.epoch, rows, delivered))
            self._go_to(Point(epoch.generation, epoch.epoch + 1, 0))

    def seek(self, start: Checkpoint) -> None:
        point = Point(self._stop.point.generation + 1, start.epoch, -1)
        with self._changed:
            self._changed.wait_for(lambda: self._stop.may_pass(point))
            self._stop.seek(point)
            self._wanted = None
            self._deliveries.clear()
        self.flush()  # of the epochs that it has left, which count for nothing once the feed has moved
        self._link.call(Calls.seek, self._rank, point.generation, start).result()
        with self._changed:
            self._go_to(point._replace(step=0))
        self.report()

    def finish(self) -> None:
        """Says that the trainer has reached the epoch limit or the stop."""
        if not self._stop.done:
            self._elapsed = self._progress_seconds()
            self._stop.finish()
            self.flush()

    def fail(self, error: FeedError) -> None:
        """Takes note that the coordinator is gone."""
        with self._changed:
            self._stop.lose(error)
            self._changed.notify_all()

    def at_stop(self) -> bool:
        """Whether the trainer has come to the stop."""
        with self._changed:
            self._changed.wait_for(self._stop.is_settled)
            return self._stop.at_stop()

    def report(self) -> Future[Reply]:
        return self._tell(Calls.report)

    def flush(self) -> None:
        """Brings the coordinator's figures up to date."""
        with contextlib.suppress(FeedError, TimeoutError):
            self.report().result(PARTING_SECONDS)

    def close(self, error: FeedError | None, urgent: bool) -> None:
        with self._changed:
            self._stop.close()
            while self._deliveries:
                self._deliveries.pop().batches.clear()
            self._changed.notify_all()
        with contextlib.suppress(FeedError, TimeoutError):
            self._tell(Calls.disconnect, error, urgent).result(PARTING_SECONDS)
        for thread in (self._fetcher, self._watcher):
            thread.join(PARTING_SECONDS)

    def _tell(
        self,
        method: Callable[Concatenate[Calls, int, Progress, P], Awaitable[Reply]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[Reply]:
        with self._telling:
            future = self._link.call(method, self._rank, self._progress(), *args, **kwargs)
        future.add_done_callback(_log)
        return future

    def _ask_again(self) -> None:
        """For the last delivery, after which the fetcher has asked for nothing."""
        self._wanted = self._deliveries.pop().point
        self._changed.notify_all()

    def _make(self, delivery: Delivery) -> None:
        """Makes the next batches, which were deferred. It counts as waiting."""
        self._waiting_since = None if self._began is None else time.perf_counter()
        try:
            for index, batch in enumerate(delivery.batches[0].make()):
                delivery.batches[index] = batch
        except Exception as error:
            delivery.error = portable(error, "The loader")
        finally:
            self._stop_waiting()

    def _finished(self, batch: Any, delivery: Delivery, point: Point) -> Any:
        """Runs the user's functions, without the lock, so that a stop is settled meanwhile. It counts as waiting."""
        self._waiting_since = time.perf_counter()
        try:
            return self._batcher.finish(batch, point.epoch, delivery.lease, point.step - delivery.point.step - 1)
        except BaseException as error:
            # The step was not taken, and it cannot be tried again: the function may have changed its batch.
            failure = portable(error, "The loader")
            with self._lock:
                self._stop.point = point._replace(step=point.step - 1)
                self._deliveries.appendleft(Delivery(self._stop.point, Lease(None, False, []), deque(), failure))
            if not isinstance(error, Exception):
                raise  # Ctrl-C, or an exit, is the trainer's own
            self._stop_for(failure)
        finally:
            self._stop_waiting()

    def _stop_for(self, error: FeedError) -> NoReturn:
        """Raises an error that belongs to the next step, and has the other ranks raise it at the stop."""
        self._stop.halt()
        self._link.call(Calls.request_stop, error, False)
        raise self._stop.raising(error)

    def _wait_for_data(self, point: Point, timeout: float | None) -> None:
        self._waiting_since = None if self._began is None else time.perf_counter()
        try:
            ready = self._changed.wait_for(lambda: self._stop.may_pass(point) and self._deliveries, timeout)
        finally:
            self._stop_waiting()
        if not ready:
            raise FeedTimeout(
                f"rank {self._rank} got no batch within timeout={timeout:g} s, at epoch {point.epoch}. Either the "
                "readers are slow, or another rank is far behind or has not connected: see feed.stats()"
            )

    def _go_to(self, point: Point) -> None:
        point = point._replace(step=0)
        while self._deliveries and self._deliveries[0].point < point:
            self._deliveries.popleft().batches.clear()  # the loader may still hold it, for its position
        if not self._deliveries and (self._wanted is None or self._wanted < point):
            self._wanted = point
        self._changed.notify_all()

    def _stop_waiting(self) -> None:
        with self._lock:
            self._waited, self._waiting_since = self._seconds_waited(), None

    def _seconds_waited(self) -> float:
        return self._waited + (0 if self._waiting_since is None else time.perf_counter() - self._waiting_since)

    def _progress_seconds(self) -> float:
        return self._elapsed if self._stop.done or self._began is None else time.perf_counter() - self._began

    def _progress(self) -> Progress:
        with self._changed:
            left, self._left = self._left, []
            stop, times = self._stop, (self._seconds_waited(), self._progress_seconds(), dict(self._batcher.seconds))
            skipped = self.skipped_steps, self._skipped_rows
            return Progress(next(self._numbers), stop.point, stop.halted, stop.done, self.rows, *times, left, *skipped)

    def _answer(self, future: Future[T], wanted: Callable[[], bool]) -> T | None:
        """The future's result, or None if the client closes or `wanted` turns false first."""

        def wake(_: object) -> None:
            with self._changed:
                self._changed.notify_all()

        future.add_done_callback(wake)
        with self._changed:
            self._changed.wait_for(lambda: future.done() or self._stop.closed or not wanted())
        return future.result() if future.done() else None

    def _watch(self) -> None:
        while not self._stop.closed:
            try:
                watch = self._tell(Calls.watch, self._stop.seen)
                while (reply := self._answer(watch, lambda: not self._left)) is None and not self._stop.closed:
                    self.report()
            except FeedError as error:
                self.fail(error)
                self._let_go()
                return
            if reply is not None:
                with self._changed:
                    self._stop.hear(reply.state)
                    self._changed.notify_all()

    def _let_go(self) -> None:
        """Closes the link without waiting for the trainer to: Ray kills a process that outlives its cluster."""
        with self._changed:
            self._cut_off = True
            self._changed.notify_all()
        self._fetcher.join()
        self._link.close()

    def _fetch_all(self) -> None:
        def has_work() -> bool:
            wanted = self._wanted
            if wanted is None or self._stop.state.urgent or wanted.epoch > self._stop.point.epoch + 1:
                return False
            room = sum(each.share for each in self._deliveries) < DELIVERIES_AHEAD
            return room and (self._epochs is None or wanted.epoch < self._epochs)

        def has_moved() -> bool:
            return expected is not None and self._wanted != expected

        deliveries: Iterator[Delivery] = iter(())
        expected: Point | None = None  # where `deliveries` goes on
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stop.closed or self._cut_off or has_moved() or has_work())
                if self._stop.closed or self._cut_off:
                    return
                if has_moved() or (point := self._wanted) is None:
                    deliveries, expected = iter(()), None  # and with them the rest of a lease's rows
                    continue
            expected = point
            try:
                delivery = next(deliveries, None)
                if delivery is None:
                    deliveries = self._fetch(point)
                    delivery = next(deliveries, None)
            except BaseException as error:
                delivery = Delivery(point, Lease(None, False, []), deque(), portable(error, "The loader"))
            with self._changed:
                if delivery is None:  # the trainer has moved on, or the feed is ending
                    self._changed.wait_for(lambda point=point: not self._wants(point))  # type: ignore[misc]
                elif self._wanted == point and (self._skipping or not delivery.unfetched):
                    self._deliveries.append(delivery)
                    self._wanted = expected = None if delivery.unfetched else _following(delivery)
                    self._changed.notify_all()
            del delivery

    def _wants(self, point: Point) -> bool:
        return self._wanted == point and not self._stop.closed and not self._cut_off

    def _fetch(self, point: Point) -> Iterator[Delivery]:
        def wanted() -> bool:
            return self._wants(point)

        if self._steps.eager:
            self.report()  # a queue keeps its items until it hears that they were taken
        lost: list[tuple[int, int]] = []
        while wanted():
            asked = self._link.call(Calls.lease, self._rank, point, lost, self._data_rank)
            lease: Lease | None = self._answer(asked, wanted)
            if lease is None:
                break
            if self._skipping:
                yield Delivery(point, self._batcher.without_rows(lease), deque(), unfetched=True)
                return
            try:
                chunks = self._link.fetch(self._batcher.spans(lease), lease.dealt, wanted)
            except InputLost:
                lost = [(part.first, part.serial) for part in lease.parts if part.ref is not None]
                continue
            if chunks is None:
                lost = []
                continue
            pieces = self._batcher.deliver(lease, chunks)
            del lease, chunks  # so that the stored rows can go
            for piece, batches in pieces:
                yield (delivery := Delivery(point, piece, deque(batches)))
                point = point._replace(step=delivery.end)
                if self._skipping:
                    break
            return


def _log(future: Future[Reply]) -> None:
    for line in () if future.exception() else future.result().lines:
        logging.getLogger("raydata_feed").warning("%s", line)


def _following(delivery: Delivery) -> Point | None:
    point = delivery.point
    if delivery.error is not None:
        return None
    if delivery.lease.last:
        return Point(point.generation, point.epoch + 1, 0)
    return point._replace(step=delivery.end)
