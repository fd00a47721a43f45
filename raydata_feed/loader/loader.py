"""The Loader: epochs, steps and checkpoints, as a trainer sees them."""

from __future__ import annotations

import contextlib
import enum
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from types import TracebackType
from typing import Any, Self

from raydata_feed import checks
from raydata_feed.errors import EpochLimitReached, FeedError, portable
from raydata_feed.loader import sending
from raydata_feed.loader.batches import Batcher
from raydata_feed.loader.client import Client, Delivery
from raydata_feed.loader.ending import Ending
from raydata_feed.loader.lightning.unread import keep_unread_positions
from raydata_feed.loader.options import LoaderOptions
from raydata_feed.loader.progress import checkpoint_after, is_complete, rows_delivered
from raydata_feed.plan.checkpoint import EPOCH_END, Checkpoint
from raydata_feed.protocol.coordinator import Calls, Link
from raydata_feed.protocol.messages import FeedSpec, Point
from raydata_feed.protocol.stopping import Stopped
from raydata_feed.runtimes import launchers
from raydata_feed.runtimes.cleanup import Closer
from raydata_feed.runtimes.prepared_loaders import refuse_if_prepared

keep_unread_positions()  # a Trainer may read its checkpoint before a hook makes the first loader


class Phase(enum.Enum):
    """Where the loader is with its current epoch."""

    AHEAD = enum.auto()  # not begun
    OPEN = enum.auto()  # begun, and the next pass goes on with it
    PASSING = enum.auto()  # a pass has it, so the next pass leaves it
    LEFT = enum.auto()


class Loader:
    """One rank's batches. Each pass over it is the next epoch. Get one from `load`, `connect` or `Feed.loader`."""

    def __init__(
        self,
        link: Link,
        rank: int,
        loader_options: LoaderOptions,
        functions: sending.Functions | bytes,
        *,
        spec: FeedSpec | None = None,
        owner: object = None,
        after_close: Callable[[bool], None] | None = None,
    ):
        launchers.allow_in_data_loader(Loader)
        keep_unread_positions()
        self.rank = rank
        self._link, self._options = link, loader_options
        self._functions = functions  # those after `batch`; pickled, if this loader came from another process
        if spec is not None:
            self._spec = spec
        self._owner = owner  # the feed runs for as long as one of its loaders is in use
        self._ending = Ending(self, link, after_close)
        self._closer = Closer(self, self._ending)
        self._sent_away = False
        self._phase = Phase.AHEAD
        self._generation = self._passes = 0
        self._epoch_steps: int | None = None
        self._rows_before = 0  # that this rank had taken when the epoch began
        # The epoch's steps taken so far, and the delivery of the latest. One value, so a signal handler sees it whole.
        self._taken: tuple[int, Delivery | None] = 0, None

    @cached_property
    def _spec(self) -> FeedSpec:
        return self._link.call(Calls.spec).result()

    @cached_property
    def _start(self) -> Checkpoint:
        """Where the current epoch began, or was resumed."""
        return self._spec.start

    @property
    def _client(self) -> Client:
        if self._ending.client is None:
            if self._closer.closed:
                raise FeedError("this loader is closed")
            spec = self._spec  # first, since it joins the cluster, whose objects the functions may hold
            functions = sending.unpickled(self._functions) if isinstance(self._functions, bytes) else self._functions
            batcher = Batcher(spec, functions, self._options, self.data_rank)
            self._ending.client = Client(self._link, spec, self.rank, self.data_rank, batcher, self._ending.stop)
        return self._ending.client

    @property
    def world_size(self) -> int:
        return self._spec.steps.ranks

    @property
    def data_rank(self) -> int:
        """Which share of each step it gets. Without replicas, that is its rank."""
        given = self._options.data_rank
        return self.rank // self._spec.steps.replicas if given is None else given

    @property
    def epoch(self) -> int:
        """The number of the epoch under way, or of the latest one, counting from 0."""
        return self._start.epoch

    @property
    def step(self) -> int:
        """The steps taken or skipped in all epochs, those before a resume included."""
        return self._start.step + self._taken[0]

    @property
    def epoch_complete(self) -> bool:
        """Whether the epoch's last step has been taken. It is false after a stop or a `break` in mid-epoch."""
        taken, delivery = self._taken
        if delivery is None:
            return bool(self._start.position == EPOCH_END)
        return is_complete(taken, delivery)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch's batches. The first pass after a resume goes on from the checkpoint."""
        return _for_lightning(self) or next_pass(self)

    def __len__(self) -> int:
        """The steps in a whole epoch. Where only reading can tell, it raises TypeError until one has been taken."""
        if self._phase is Phase.LEFT or (earlier := self._start.earlier) is None:
            return usual_steps(self)
        if earlier.rows is None:
            raise TypeError("the steps in this epoch are not known, since files were added after it began")
        return self._spec.steps.count(earlier.rows)

    def __bool__(self) -> bool:
        return True

    def epochs(self) -> Iterator[int]:
        """Yields epoch numbers until the limit or a stop. Pass over the loader once for each."""
        while self._enter(leave=self._phase is Phase.PASSING):
            entered = self._generation, self.epoch
            yield self.epoch
            if self._phase is Phase.OPEN and entered == (self._generation, self.epoch):
                self._phase = Phase.PASSING

    def steps(self, n: int) -> Iterator[Any]:
        """Yields batches, across epochs, until `step` is `n`, or the epoch limit or a stop comes first."""
        return self._steps(checks.whole("n", n, 0))

    def skip_steps(self, n: int) -> int:
        """Passes over the next `n` steps, across epochs. Every rank must call it, at the same step and with one `n`.

        They count in `step` and in a checkpoint, but no batch is made of them. Returns how many it passed over, which
        is less than `n` if the epoch limit or a stop comes first.
        """
        first, n = self.step, checks.whole("n", n, 0)
        self._check_open()
        with self._client.skipping():
            while self.step < first + n and self._enter(leave=False) and self._skip_in_epoch(first + n):
                self._check_has_batches(first + n)
        return self.step - first

    def request_stop(self, error: BaseException | None = None) -> None:
        """Ends all ranks at one step; with `error`, makes them raise it. It may be called from a signal handler."""
        if not self._closer.closed:
            sent = None if error is None else portable(error, f"The trainer of rank {self.rank}")
            self._ending.stop.halt()
            self._link.call(Calls.request_stop, sent, error is not None)

    def should_stop(self) -> bool:
        """Whether this rank has had its last step, by a stop or by the epoch limit."""
        if self._closer.closed or self._beyond_limit(self.epoch + (self._phase is Phase.LEFT)):
            return True
        return self._client.at_stop()

    def stats(self) -> dict[str, Any]:
        """The figures of its feed, as `Feed.stats` gives them. The loader must be open."""
        self._check_open()
        if self._ending.client is not None:
            self._ending.client.flush()
        return self._link.call(Calls.stats).result()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint of the steps consumed, as JSON. It is the same on every rank at the same step."""
        return self._checkpoint(leave=self._phase is Phase.LEFT).to_dict(self._spec.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves the feed to a checkpoint. Every rank must call it, with the same one."""
        self._check_open()
        if self._spec.steps.eager:
            raise ValueError("a generator or a queue cannot be replayed, so its feed cannot be moved to a checkpoint")
        start = Checkpoint.from_dict(state, self._spec.identity)
        try:
            self._client.seek(start)
        except Stopped:
            raise FeedError("the feed has stopped, so it cannot be moved. Make a new one with resume=") from None
        self._generation += 1
        self._passes += 1
        self._start, self._taken, self._phase = start, (0, None), Phase.AHEAD

    def close(self) -> None:
        """Leaves the feed. The other ranks stop too, but none before the step that this one reached."""
        if self._ending.client is None and not self._sent_away and not self._closer.closed:
            with contextlib.suppress(FeedError):
                self._client  # noqa: B018  (the others must not wait for a rank that leaves before its first batch)
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        clean = isinstance(error, GeneratorExit | EpochLimitReached) or (
            isinstance(error, SystemExit) and not error.code
        )
        self._ending.error = None if clean else error
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._ending.client is not None:
            raise TypeError(f"the loader of rank {self.rank} is in use here. Send a loader away before its first use")
        pickle.dumps(self._link)  # a local feed's refuses, before any work is spent on the functions
        functions = self._functions
        if functions and not isinstance(functions, bytes):
            functions = sending.pickled(functions)  # the caller's pickler may not know lambdas
        self._sent_away = True
        return Loader, (self._link, self.rank, self._options, functions)

    def _check_open(self) -> None:
        launchers.refuse_in_data_loader()
        refuse_if_prepared()
        if self._closer.closed:
            raise FeedError("this loader is closed")

    def _beyond_limit(self, epoch: int) -> bool:
        return self._spec.epochs is not None and epoch >= self._spec.epochs

    def _checkpoint(self, leave: bool) -> Checkpoint:
        start = checkpoint_after(self._start, *self._taken)
        return replace(start, epoch=start.epoch + 1, position=None) if leave else start

    def _enter(self, leave: bool) -> bool:
        """Opens an epoch, the next if the current one is over or `leave` is set. False at the limit or a stop."""
        self._check_open()
        client = self._client
        if self._phase is not Phase.AHEAD and self._phase is not Phase.LEFT and not leave:
            return True
        start = self._checkpoint(leave=self._phase is not Phase.AHEAD)
        try:
            client.begin(Point(self._generation, start.epoch, 0))
        except Stopped:
            client.finish()
            return False
        self._leave()
        if self._beyond_limit(start.epoch):
            client.finish()
            return False
        self._start, self._taken, self._phase = start, (0, None), Phase.OPEN
        self._passes += 1
        self._rows_before = client.rows
        return True

    def _leave(self) -> None:
        if self._phase in (Phase.OPEN, Phase.PASSING):
            self._phase = Phase.LEFT
            own, delivered = self._client.rows - self._rows_before, rows_delivered(*self._taken)
            self._client.leave_epoch(Point(self._generation, self.epoch, 0), own, delivered)
            if self._beyond_limit(self.epoch + 1):
                self._client.finish()

    def _pass(self) -> Iterator[Any]:
        if self._enter(leave=self._phase is Phase.PASSING):
            self._phase = Phase.PASSING
            yield from self._batches(None)

    def _steps(self, n: int) -> Iterator[Any]:
        yield from _for_lightning(self) or ()  # raises if a Trainer is training on these steps
        while self.step < n and self._enter(leave=False):
            self._phase, before = Phase.OPEN, (self._generation, self._client.skipped_steps)
            ended = yield from self._batches(n)
            if before == (self._generation, self._client.skipped_steps):  # or else the loop's body has moved it
                if not ended:
                    return
                self._check_has_batches(n)

    def _check_has_batches(self, n: int) -> None:
        """For an epoch that has ended."""
        if self._start.position is None and not self._taken[0] and self._spec.epochs is None:
            raise FeedError(
                f"epoch {self.epoch} has no batches, so step {n} may never come. The dataset is empty, or "
                "remainder='drop' leaves nothing of it"
            )

    def _skip_in_epoch(self, until: int) -> bool:
        """Passes over the open epoch's steps, up to step `until`. Returns whether the epoch ended."""
        while True:
            taken, delivery = self._taken
            if is_complete(taken, delivery):
                self._complete()
                return True
            if self.step >= until:
                return False
            point = Point(self._generation, self.epoch, taken + 1)
            try:
                delivery, count = self._client.skip(point, until - self.step, self._options.timeout)
            except Stopped:
                self._client.finish()
                return False
            if not taken and delivery.lease.plan_sizes is not None:
                self._start = replace(self._start, plan_sizes=delivery.lease.plan_sizes)
            self._taken = taken + count, delivery

    def _complete(self) -> None:
        """Leaves an epoch that has had its last step."""
        if self._spec.steady and self._start.position is None:
            self._epoch_steps = self._taken[0]
        self._leave()

    def _batches(self, until: int | None) -> Any:
        """Yields the open epoch's batches, up to step `until`. Returns whether the epoch ended."""
        client, passes, generation, epoch = self._client, self._passes, self._generation, self.epoch
        take, timeout = client.take, self._options.timeout
        while passes == self._passes:
            taken, delivery = self._taken
            if delivery is not None and delivery.lease.last and taken == delivery.end:  # `is_complete`, with no call
                self._complete()
                return True
            if until is not None and self._start.step + taken >= until:
                break
            try:
                delivery, batch = take(Point(generation, epoch, taken + 1), timeout)
            except Stopped:
                client.finish()
                break
            if not taken and delivery.lease.plan_sizes is not None:
                self._start = replace(self._start, plan_sizes=delivery.lease.plan_sizes)
            self._taken = taken + (batch is not None), delivery
            if batch is not None:
                yield batch
                del batch
        return False


def _for_lightning(loader: Loader) -> Iterator[Any] | None:
    """What stands in for a pass, if it is Lightning's Trainer that asks for one."""
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    from raydata_feed.loader.lightning.attaching import intercept

    return intercept(loader, loader)


# Passes, for the package's own use. `accessors.py` has the rest of what is kept out of the public API.


def usual_steps(loader: Loader) -> int:
    """As `len`, but with all the files, also in an epoch that does not read the added ones yet."""
    if loader._spec.epoch_rows is not None:
        return loader._spec.steps.count(loader._spec.epoch_rows)
    if loader._epoch_steps is not None:
        return loader._epoch_steps
    raise TypeError(
        "the steps in an epoch are not known until a whole one has been taken. dataset.count() reads the rows"
        if loader._spec.steady
        else "the steps in an epoch cannot be known: this dataset's epochs may differ in length"
    )


def next_pass(loader: Loader) -> Iterator[Any]:
    loader._check_open()
    if loader._beyond_limit(loader.epoch + (loader._phase in (Phase.PASSING, Phase.LEFT))):
        raise EpochLimitReached(
            f"the feed has had its {loader._spec.epochs} epoch(s). Raise epochs=, or loop over loader.epochs()"
        )
    return loader._pass()


def next_start(loader: Loader) -> Checkpoint:
    """Where its next batch lies. After an epoch's last step, that is the start of the next epoch."""
    return loader._checkpoint(leave=loader.epoch_complete or loader._phase is Phase.LEFT)
