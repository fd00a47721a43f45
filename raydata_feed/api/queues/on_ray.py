"""A queue's actor, as its creator and the pickled copies see it."""

from __future__ import annotations

import contextlib
import threading
import uuid
from concurrent import futures
from typing import Any

from raydata_feed.api.queues.state import Method, QueueState
from raydata_feed.errors import FeedError
from raydata_feed.protocol.coordinator import P, T
from raydata_feed.runtimes.cleanup import Closer
from raydata_feed.runtimes.ray.cluster import NoCluster, answers, attach, is_connected
from raydata_feed.runtimes.ray.runtime import NAMESPACE, kill, named_actor
from raydata_feed.runtimes.ray.silence import Silence

WAIT_SECONDS = 1.0  # the longest that the actor holds a call
SILENCE_SECONDS = 2.0  # how long a reply may take before the cluster is checked


class ActorHome:
    """It can be pickled, and a copy joins the cluster when it is first used. The actor ends with the original."""

    def __init__(self, address: str, name: str):
        self._address, self._name = address, name
        self._actor: Any = None
        self._closer: Closer | None = None
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHome, (self._address, self._name)

    @classmethod
    def start(cls) -> ActorHome:
        with contextlib.ExitStack() as undo:
            attachment = attach()
            undo.callback(attachment.release)
            from raydata_feed.api.queues.actor import FeedQueue
            from raydata_feed.runtimes.ray.actors import on_this_node

            home = cls(attachment.address, f"queue-{uuid.uuid4().hex}")
            options = FeedQueue.options(name=home._name, namespace=NAMESPACE, scheduling_strategy=on_this_node())  # type: ignore[attr-defined]
            home._actor = options.remote()
            undo.callback(kill, home._actor, attachment.address)
            home._ask("ready")
            home._closer = Closer(home, undo.pop_all().close)
        return home

    def load(self, state: QueueState) -> None:
        self._ask("load", state)

    def call(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> tuple[T, int]:
        reply: tuple[T, int] | Exception = self._ask("call", method, *args, **kwargs)
        if method is QueueState.open_loan:
            self._actor.watch_over.remote(*args, [self._actor.lifeline.remote(*args)])
        if not isinstance(reply, Exception):
            return reply
        # A new error: one that a local variable holds makes a cycle, which would keep a dropped queue's actor alive.
        raise type(reply)(*reply.args)

    def wait(self, version: int, timeout: float | None) -> None:
        self._ask("wait", version, WAIT_SECONDS if timeout is None else min(timeout, WAIT_SECONDS))

    def close(self) -> None:
        if self._closer is not None:
            self._closer()

    def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        actor = self._actor or self._open()

        def connected() -> bool:
            return is_connected() and not (self._closer and self._closer.closed)

        if connected():
            try:
                reply, silence = getattr(actor, method).remote(*args, **kwargs).future(), Silence()
                # Ray never fails a call whose whole cluster is gone.
                while not futures.wait([reply], SILENCE_SECONDS).done:
                    if not connected() or silence.check([self._address]):
                        break
                else:
                    return reply.result()
            except Exception as error:
                raise self._gone() from error
        raise self._gone()

    def _open(self) -> Any:
        with self._opening, contextlib.ExitStack() as undo:
            if self._actor is None:
                if not answers(self._address):
                    raise self._gone()
                try:
                    attachment = attach(self._address, start=False)
                except NoCluster:
                    raise self._gone() from None
                undo.callback(attachment.release)
                if (actor := named_actor(self._name)) is None:
                    if attachment.address != self._address:
                        raise FeedError(
                            f"the queue is on the Ray cluster at {self._address}, but this process is in the one at "
                            f"{attachment.address}. Use one cluster for both"
                        )
                    raise self._gone()
                self._closer = Closer(self, undo.pop_all().close)
                self._actor = actor
        return self._actor

    def _gone(self) -> FeedError:
        return FeedError(
            f"the queue is gone: the process that made it dropped it or ended, or its actor or the Ray cluster at "
            f"{self._address} stopped. Keep the original queue for as long as its copies are in use"
        )
