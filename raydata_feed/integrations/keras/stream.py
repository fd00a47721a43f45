"""Keras peeks at batches and reads ahead of the model, so reading a batch must not count as training on it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from raydata_feed.errors import FeedError
from raydata_feed.loader.accessors import lazy_state
from raydata_feed.loader.loader import Loader
from raydata_feed.plan.checkpoint import EPOCH_END


class _Read(NamedTuple):
    batch: Any  # None marks the end of an epoch
    state: Callable[[], dict[str, Any]]  # the checkpoint after it


class Stream:
    """A loader's batches, epoch after epoch. Each can be read many times and from any thread, until it is consumed."""

    def __init__(self, loader: Loader, resumed: bool):
        self.loader, self.resumed = loader, resumed
        self.first, self._state = loader.state_dict(), lazy_state(loader)
        self._interrupted = False
        self._lock = threading.RLock()
        self._ahead: deque[_Read] = deque()
        self._consumed = 0
        self._pass: Iterator[Any] | None = None

    @property
    def state(self) -> dict[str, Any]:
        """The checkpoint after what has been consumed."""
        return self._state()

    def next_epoch(self, steps_per_epoch: int | None) -> int:
        """The epoch of the next step, as Keras counts them."""
        if steps_per_epoch:
            return int(self.state["step"] // steps_per_epoch)
        return int(self.state["epoch"] + (self.state["position"] == EPOCH_END))

    def batches(self, count: int | None, across_epochs: bool) -> Iterator[Any]:
        """The next `count` batches, or all. It ends if it is overtaken, as an iterator that Keras has dropped is."""
        index, given, was_end = self._consumed, 0, False
        while given != count:
            with self._lock:
                if index < self._consumed:
                    return
                batch = self._read(index - self._consumed).batch
            if batch is None and (was_end or not across_epochs):
                return
            index, was_end = index + 1, batch is None
            if batch is not None:
                given += 1
                yield batch

    def consume(self, count: int, across_epochs: bool) -> None:
        with self._lock:
            while count and self._ahead and (across_epochs or self._ahead[0].batch is not None):
                count -= self._pop().batch is not None

    def open_epoch(self) -> None:
        """Passes the end of an epoch, if that comes next."""
        with self._lock:
            if self._interrupted:
                self.seek(self.state)
            if self._read(0).batch is None:
                self._pop()
            if self._read(0).batch is None:
                raise FeedError(
                    "there is no batch for Keras: the dataset is empty, remainder='drop' leaves nothing of it, or its "
                    "feed was stopped by another rank"
                )

    def seek(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self.loader.load_state_dict(state)
            self._consumed += len(self._ahead) + 1
            self._ahead.clear()
            self._state, self._pass, self._interrupted = lazy_state(self.loader), None, False

    def _pop(self) -> _Read:
        read = self._ahead.popleft()
        self._consumed, self._state = self._consumed + 1, read.state
        return read

    def _read(self, index: int) -> _Read:
        if index == len(self._ahead):
            if self._interrupted:
                raise FeedError("reading failed or was interrupted earlier in this epoch")
            self._interrupted = True  # Ctrl-C or a timeout ends a pass, which must not look like the epoch's end
            self._pass = self._pass or iter(self.loader)
            if (batch := next(self._pass, None)) is None:
                self._pass = None
            self._ahead.append(_Read(batch, lazy_state(self.loader)))
            self._interrupted = False
        return self._ahead[index]
