"""Ray mode, as a driver or a trainer sees it: starting a coordinator, finding one by name, and calling it."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from functools import partial
from typing import Any

from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.coordinator import Settings
from raydata_feed.errors import FeedError, FeedTimeout, afresh
from raydata_feed.plan.program import Work
from raydata_feed.protocol.coordinator import Call, Calls, Link, P, T
from raydata_feed.protocol.messages import Span
from raydata_feed.protocol.reader import InputLost
from raydata_feed.runtimes.cleanup import start_thread
from raydata_feed.runtimes.ray.announcements import announce, announced
from raydata_feed.runtimes.ray.cluster import Attachment, NoCluster, answers, attach, is_connected
from raydata_feed.runtimes.ray.internals import identity_of, init_started_the_cluster
from raydata_feed.runtimes.ray.liveness import this_process
from raydata_feed.runtimes.ray.placement import reader_count, sites
from raydata_feed.runtimes.ray.silence import Silence

NAMESPACE = "raydata_feed"
POLL_SECONDS = 0.1  # Ray has no way to wait for a name
NAME_SECONDS = 5.0  # how long a name may stay taken after the death of the feed that had it
CLOSE_SECONDS = 20.0
# Seconds of silence after which the coordinator is asked, its host and the head are probed, and it is given up.
ASK_AFTER, PROBE_AFTER, GIVE_UP_AFTER = 2, 3, 25


class RayLink:
    """A link that can be pickled. It joins the cluster when it is first used."""

    def __init__(self, address: str, name: str, identity: str, attachment: Attachment | None = None):
        """It releases `attachment` when it closes."""
        self._address, self._name, self._identity = address, name, identity
        self._attachment = attachment
        self._actor: Any = None
        self._lifeline: Any = None
        self._dealers: Any = None
        self._closed = threading.Event()
        self._pending: set[Future[Any]] = set()
        self._broken: list[Callable[[], None]] = []  # each sends a call again whose connection broke
        self._replies = 0
        self._given_up: str | None = None  # why
        self._listener: threading.Thread | None = None
        self._lock = threading.RLock()  # keeps `close` from shutting Ray down under another thread's call

    def __reduce__(self) -> tuple[Any, ...]:
        return RayLink, (self._address, self._name, self._identity)

    def call(self, method: Call[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        answer: Future[Any] = Future()
        self._pending.add(answer)
        self._send(answer, method, args, kwargs)
        return answer

    def _send(self, answer: Future[Any], method: Call[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._check_reachable()
            with self._lock:
                actor = self._actor or self._open()
                if method is Calls.connect:
                    self._lifeline = self._lifeline or actor.lifeline.remote(*args)
                    ref = actor.connect.remote(*args, [self._lifeline], this_process())
                else:
                    ref = actor.close.remote() if method is Calls.close else actor.call.remote(method, *args, **kwargs)
                reply = ref.future()
            reply.add_done_callback(partial(self._pass_on, answer, partial(self._send, answer, method, args, kwargs)))
        except Exception as error:
            self._settle(answer, error if isinstance(error, FeedError) else self._gone(error))

    def fetch(self, spans: Sequence[Span], dealt: bool, wanted: Callable[[], bool]) -> Sequence[Rows] | None:
        import ray

        from raydata_feed.runtimes.ray.actors import is_loss
        from raydata_feed.runtimes.ray.dealing import Dealers

        self._check_reachable()
        dealers = self._dealers = self._dealers or Dealers(self._actor)
        try:
            if (found := dealers.fetch(spans, dealt, wanted)) is None:
                return None
            refs = list({span.part.ref for index, span in enumerate(spans) if index not in found})
            chunks = dict(zip(refs, ray.get(refs, timeout=1), strict=True))
        except ray.exceptions.GetTimeoutError:
            # Waiting on could be for ever. With threads that receive and drop one reference, Ray at times forgets
            # where its object is, and learns it only from another copy of the reference.
            return None
        except ray.exceptions.RayError as error:
            raise (InputLost() if is_loss(error) else self._gone(error)) from None
        return [
            found[index] if index in found else chunks[part.ref].slice(start, rows)
            for index, (part, start, rows) in enumerate(spans)
        ]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._actor = self._lifeline = self._dealers = None
        if self._listener not in (None, threading.current_thread()):
            self._listener.join(1)
        self._give_up(FeedError("the feed was closed"))
        if self._attachment is not None:
            self._attachment.release()

    def _check_reachable(self) -> None:
        if self._actor is not None and not is_connected():
            self._given_up = "This process has called ray.shutdown()"
        if self._given_up is not None:
            raise self._gone(self._given_up)

    def _open(self) -> Any:
        if self._closed.is_set():
            raise FeedError("the feed was closed")
        self._attachment = self._attachment or attach(self._address, start=False)
        actor = named_actor(self._name)
        if actor is None or identity_of(actor) != self._identity:
            if self._attachment.address != self._address:
                raise FeedError(
                    f"the feed {self._name!r} was started on the Ray cluster at {self._address}, and is not on the one "
                    f"that this process is in, at {self._attachment.address}. Use one cluster for both"
                )
            raise FeedError(f"the feed {self._name!r} has ended: it was closed, or its process died")
        self._actor = actor
        listen = partial(self._listen, self._attachment.address, actor.raylet.remote().future())
        self._listener = start_thread("listener", listen)
        return actor

    def _listen(self, head: str, raylet: Future[str]) -> None:
        """Fails the calls to a coordinator that has fallen silent, unless the cause is an outage that may yet end.

        `raylet` gives the address of its node. Where its cluster went with it, Ray would never fail them.
        """
        silent = replies = 0
        silence = Silence()
        while not self._closed.wait(1):
            for _ in range(len(self._broken)):
                self._broken.pop(0)()
            silent = silent + 1 if self._pending and replies == self._replies else 0
            replies = self._replies
            if not silent:
                silence = Silence()
            elif silent % ASK_AFTER == 0:  # again and again, since an outage may have closed the connection
                self.call(Calls.stopping)
            if silent >= PROBE_AFTER:
                known = raylet.done() and not raylet.exception()
                reason = silence.check([head, raylet.result()] if known else [head])
                if silence.unexplained >= GIVE_UP_AFTER and replies:  # a start may take any time
                    reason = reason or f"It has not answered for {GIVE_UP_AFTER} s"
                self._given_up = self._given_up or reason
            if self._given_up is not None:
                self._give_up(self._gone(self._given_up))
                return

    def _give_up(self, error: FeedError) -> None:
        for answer in self._pending.copy():
            self._settle(answer, afresh(error))

    def _pass_on(self, answer: Future[Any], send_again: Callable[[], None], reply: Future[Any]) -> None:
        from ray.exceptions import ActorUnavailableError

        # Ray's own retries would print a warning at each close.
        if isinstance(reply.exception(), ActorUnavailableError):
            self._broken.append(send_again)
            return
        self._replies += 1
        self._settle(answer, reply.result() if (error := reply.exception()) is None else self._gone(error))

    def _settle(self, answer: Future[Any], result: object) -> None:
        self._pending.discard(answer)
        with contextlib.suppress(InvalidStateError):  # it has been given up
            if isinstance(result, FeedError):
                answer.set_exception(result)
            else:
                answer.set_result(result)

    def _gone(self, cause: BaseException | str) -> FeedError:
        return FeedError(
            f"the coordinator of the feed {self._name!r} is gone: the feed was closed, or the coordinator, its host "
            "or the process that made it died. Start the feed again with resume= and a checkpoint.\n"
            + (cause if isinstance(cause, str) else f"Ray says: {cause}")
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
        self._resources = resources
        with contextlib.ExitStack() as undo:
            attachment = attach(address)
            undo.callback(attachment.release)
            self._address, self.name = attachment.address, name or f"feed-{uuid.uuid4().hex[:12]}"
            self._actor = _start(settings, work, self.name, readers, resources)
            self._identity = identity_of(self._actor)
            undo.callback(self._kill)
            undo.callback(announce(self.name, attachment.address))
            self.link = self.new_link()
            undo.callback(self.link.close)
            self.link.call(Calls.spec)  # the first call sets the coordinator going
            self._undo = undo.pop_all()

    def check_room(self, readers: int) -> None:
        import ray

        reader_count(sites(ray.nodes(), self._resources), self._resources, readers)  # type: ignore[no-untyped-call]

    def new_link(self) -> Link:
        return RayLink(self._address, self.name, self._identity)

    def close(self) -> None:
        with self._undo, contextlib.suppress(FeedError, TimeoutError):
            self.link.call(Calls.close).result(CLOSE_SECONDS)

    def _kill(self) -> None:
        def name_is_free() -> bool:
            return (actor := named_actor(self.name)) is None or identity_of(actor) != self._identity

        if kill(self._actor, self._address):
            _poll(name_is_free, NAME_SECONDS)


def find(name: str, address: str | None, timeout: float | None) -> RayLink:
    """Waits for the feed called `name` to exist, and returns a link to it."""
    attachment: Attachment | None = None
    given = None if address == "local" else address

    def look() -> Any:
        nonlocal attachment
        nearby = None if given else announced(name)
        if attachment is None:
            try:
                attachment = attach(nearby or address, start=False)
            except NoCluster:
                if given:
                    raise
                return None  # the feed may be about to start an embedded one
        actor = named_actor(name)
        if actor is None and nearby not in (None, attachment.address) and init_started_the_cluster():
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
    return RayLink(attachment.address, name, identity_of(actor), attachment)


def _start(settings: Settings, work: Work, name: str, readers: int | None, resources: dict[str, float]) -> Any:
    import ray

    from raydata_feed.runtimes.ray.actors import FeedCoordinator, on_this_node

    if not _poll(lambda: named_actor(name) is None, NAME_SECONDS):
        raise ValueError(f"a feed named {name!r} already runs on this cluster. Close it, or choose another name")
    places = sites(ray.nodes(), resources)  # type: ignore[no-untyped-call]
    readers = reader_count(places, resources, readers, settings.spec.steps.ranks)
    store = min(site.store for site in places) * min(readers, len(places))
    budget = replace(settings.budget, store=store, cores=sum(site.cpus for site in places))
    settings = replace(settings, readers=readers, budget=budget)
    options = FeedCoordinator.options(name=name, namespace=NAMESPACE, scheduling_strategy=on_this_node())  # type: ignore[attr-defined]
    # In a list, so that the coordinator gets the reference and never loads the user's code or data.
    return options.remote(name, settings, resources, [ray.put(work)], this_process())


def named_actor(name: str) -> Any:
    import ray

    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def kill(actor: Any, address: str) -> bool:
    """Ends an actor that this process made. Returns False if it has already gone, with its cluster or connection."""
    import ray

    if is_connected() and answers(address):
        with contextlib.suppress(ValueError):  # the handle is from before a ray.shutdown()
            ray.kill(actor)
            return True
    return False


def _poll(look: Callable[[], Any], timeout: float | None) -> Any:
    began = time.monotonic()
    while not (found := look()) and (timeout is None or time.monotonic() - began < timeout):
        time.sleep(POLL_SECONDS)
    return found
