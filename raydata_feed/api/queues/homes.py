"""Where a queue's state lives: in this process, until the queue is pickled."""

from __future__ import annotations

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from raydata_feed.api.queues.state import Method, QueueState
from raydata_feed.errors import FeedError
from raydata_feed.protocol.coordinator import P, T

if TYPE_CHECKING:
    from raydata_feed.api.queues.on_ray import ActorHome

_forked_from_ray = False


def _note_fork() -> None:
    global _forked_from_ray
    _forked_from_ray = getattr(sys.modules.get("ray"), "is_initialized", bool)()


os.register_at_fork(after_in_child=_note_fork)


class Home:
    """Runs the methods of one QueueState, here or in its actor. Any thread may call it, also while the state moves."""

    def __init__(self, place: QueueState | ActorHome):
        self._place = place
        self._changed = threading.Condition()
        self._moving = threading.Lock()
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_fork(needs_ray=True)
        with self._moving:
            if isinstance(self._place, QueueState):
                # Ray may be the one pickling, and keeps what it has found so far in thread-local state.
                with ThreadPoolExecutor(1, "raydata-feed-queue") as mover:
                    mover.submit(self._move, self._place).result()
        return Home, (self._place,)

    def call(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> tuple[T, int]:
        """Returns the method's result, and the state's version after it."""
        self._refuse_fork(needs_ray=not isinstance(self._place, QueueState))
        with self._changed:
            place = self._place
            if isinstance(place, QueueState):
                before = place.version
                try:
                    return method(place, *args, **kwargs), place.version
                finally:
                    if place.version != before:
                        self._changed.notify_all()
        return place.call(method, *args, **kwargs)

    def wait(self, version: int, timeout: float | None) -> None:
        """Returns once the state has changed from `version` or the time is up, and possibly sooner."""
        with self._changed:
            place = self._place
            if isinstance(place, QueueState):
                if place.version == version:
                    self._changed.wait(timeout)
                return
        place.wait(version, timeout)

    def _move(self, state: QueueState) -> None:
        from raydata_feed.api.queues.on_ray import ActorHome

        actor = ActorHome.start()  # takes seconds, in which the queue goes on working here
        try:
            with self._changed:
                actor.load(state)
                self._place = actor
                self._changed.notify_all()
        except BaseException:
            actor.close()
            raise

    def _refuse_fork(self, needs_ray: bool) -> None:
        if os.getpid() != self._pid or (needs_ray and _forked_from_ray):
            raise FeedError(
                "this process was forked, so it cannot share its parent's queue. Start it with "
                "multiprocessing.get_context('spawn'), and pass the queue as an argument"
            )
