"""Ray mode, as a driver or a trainer sees it: starting a coordinator, finding one by name, and calling it."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from raydata_feed.columns.origin import Rows
from raydata_feed.control.coordinator import Settings
from raydata_feed.control.members import InputLost
from raydata_feed.control.program import Work
from raydata_feed.errors import FeedError, FeedTimeout
from raydata_feed.runtimes.cluster import Attachment, NoCluster, announce, announced, attach
from raydata_feed.runtimes.link import Link
from raydata_feed.runtimes.placement import reader_count, sites

NAMESPACE = "raydata_feed"
POLL_SECONDS = 0.1  # Ray has no way to wait for a name
NAME_SECONDS = 5.0  # how long a name may stay taken after the death of the feed that had it
CLOSE_SECONDS = 20.0


class RayLink:
    """A link that can be pickled. It joins the cluster when it is first used."""

    def __init__(self, address: str, name: str, identity: str):
        self._address, self._name, self._identity = address, name, identity
        self._attachment: Attachment | None = None
        self._actor: Any = None
        self._lifeline: Any = None
        self._closed = False
        self._lock = threading.RLock()  # keeps `close` from shutting Ray down under another thread's call

    def __reduce__(self) -> tuple[Any, ...]:
        return RayLink, (self._address, self._name, self._identity)

    def call(self, method: str, *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        try:
            with self._lock:
                actor = self._actor or self._open()
                if method == "connect":
                    self._lifeline = actor.lifeline.remote(*args)
                    ref = actor.connect.remote(*args, [self._lifeline])
                else:
                    ref = actor.close.remote() if method == "close" else actor.call.remote(method, *args)
                reply = ref.future()
            reply.add_done_callback(lambda reply: self._pass_on(reply, answer))
        except Exception as error:
            answer.set_exception(error if isinstance(error, FeedError) else self._gone(error))
        return answer

    def fetch(self, refs: Sequence[Any], wanted: Callable[[], bool]) -> Sequence[Rows]:
        import ray

        from raydata_feed.runtimes.actors import is_loss

        while wanted():
            try:
                rows: list[Rows] = ray.get(list(refs), timeout=1)
                return rows
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as error:
                if not is_loss(error):
                    raise self._gone(error) from None
                break
        raise InputLost

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._actor = self._lifeline = None
        if self._attachment is not None:
            self._attachment.release()

    def _open(self) -> Any:
        if self._closed:
            raise FeedError("the feed was closed")
        self._attachment = self._attachment or attach(self._address, start=False)
        actor = named_actor(self._name)
        if actor is None or actor._actor_id.hex() != self._identity:
            raise FeedError(f"the feed {self._name!r} has ended: it was closed, or its process died")
        self._actor = actor
        return actor

    def _pass_on(self, reply: Future[Any], answer: Future[Any]) -> None:
        if (error := reply.exception()) is not None:
            answer.set_exception(self._gone(error))
        elif isinstance(reply.result(), FeedError):
            answer.set_exception(reply.result())
        else:
            answer.set_result(reply.result())

    def _gone(self, error: BaseException) -> FeedError:
        return FeedError(
            f"the coordinator of the feed {self._name!r} is gone: the feed was closed, or the coordinator or the "
            f"process that made it died. Start the feed again with resume= and a checkpoint.\nRay says: {error}"
        )


class RayRuntime:
    def __init__(
        self,
        settings: Settings,
        work: Work,
        name: str | None,
        address: str | None,
        readers: int | None,
        resources: dict[str, float],
    ):
        """Without `readers`, their number suits the cluster."""
        with contextlib.ExitStack() as undo:
            attachment = attach(address)
            undo.callback(attachment.release)
            self._address, self.name = attachment.address, name or f"feed-{uuid.uuid4().hex[:12]}"
            self._actor = _start(settings, work, self.name, readers, resources)
            self._identity = self._actor._actor_id.hex()
            undo.callback(self._kill)
            undo.callback(announce(self.name, attachment.address))
            self.link = self.new_link()
            undo.callback(self.link.close)
            self.link.call("terms")  # the first call sets the coordinator going
            self._undo = undo.pop_all()

    def new_link(self) -> Link:
        return RayLink(self._address, self.name, self._identity)

    def close(self) -> None:
        with self._undo, contextlib.suppress(FeedError, TimeoutError):
            self.link.call("close").result(CLOSE_SECONDS)

    def _kill(self) -> None:
        import ray

        if ray.is_initialized():
            ray.kill(self._actor)
            _poll(
                lambda: (actor := named_actor(self.name)) is None or actor._actor_id.hex() != self._identity,
                NAME_SECONDS,
            )


def find(name: str, address: str | None, timeout: float | None) -> RayLink:
    """Waits for the feed called `name` to exist, and returns a link to it."""
    attachment: Attachment | None = None

    def look() -> Any:
        nonlocal attachment
        given = None if address == "local" else address
        nearby = None if given else announced(name)
        if attachment is None:
            try:
                attachment = attach(nearby or address, start=False)
            except NoCluster:
                if given:
                    raise
                return None  # the feed may be about to start an embedded one
        actor = named_actor(name)
        if actor is None and nearby not in (None, attachment.address) and _is_private():
            raise FeedError(
                f"the feed {name!r} is on the Ray cluster at {nearby}, but this process is in another, at "
                f"{attachment.address}. A bare ray.init() starts a cluster for each process: leave it out"
            )
        return actor

    try:
        if (actor := _poll(look, timeout)) is None or attachment is None:
            where = f"on the Ray cluster at {attachment.address}" if attachment else "and found no Ray cluster either"
            raise FeedTimeout(
                f"waited {timeout:g} s for a feed named {name!r} {where}. Start it with "
                f"rf.Feed(data, mode='ray', name={name!r}), or pass the address= of its cluster"
            )
    except BaseException:
        if attachment is not None:
            attachment.release()
        raise
    link = RayLink(attachment.address, name, actor._actor_id.hex())
    link._attachment = attachment
    return link


def _start(settings: Settings, work: Work, name: str, readers: int | None, resources: dict[str, float]) -> Any:
    import ray

    from raydata_feed.runtimes.actors import FeedCoordinator, on_this_node

    if not _poll(lambda: named_actor(name) is None, NAME_SECONDS):
        raise ValueError(f"a feed named {name!r} already runs on this cluster. Close it, or choose another name")
    places = sites(ray.nodes(), resources)  # type: ignore[no-untyped-call]
    readers = reader_count(places, resources, readers)
    budget = replace(settings.budget, store=min(site.store for site in places) * min(readers, len(places)))
    settings = replace(settings, readers=readers, budget=budget)
    options = FeedCoordinator.options(name=name, namespace=NAMESPACE, scheduling_strategy=on_this_node())  # type: ignore[attr-defined]
    # In a list, so that the coordinator gets the reference and never loads the user's code or data.
    return options.remote(name, settings, resources, [ray.put(work)])


def _is_private() -> bool:
    """Whether ray.init() started the cluster that this process is in."""
    from ray._private import worker

    return bool(worker._global_node is not None and worker._global_node.is_head())


def named_actor(name: str) -> Any:
    import ray

    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def _poll(look: Callable[[], Any], timeout: float | None) -> Any:
    began = time.monotonic()
    while not (found := look()) and (timeout is None or time.monotonic() - began < timeout):
        time.sleep(POLL_SECONDS)
    return found
