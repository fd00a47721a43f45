"""Ray mode's actors: thin shells around the coordinator, the shuffler and readers.

The coordinator creates the others and submits every data call, so it owns all stored rows. They outlive any reader, and
everything ends with the coordinator. By default no actor holds a CPU, so trainers can always be scheduled beside them.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydata_feed.columns.origin import Rows
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.coordinator.pool.roster import FAILED_STARTS, PING_SECONDS
from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import DataError, FeedError, portable
from raydata_feed.plan.shuffler import Shuffler
from raydata_feed.protocol.coordinator import Call, Calls, P
from raydata_feed.protocol.messages import Lease
from raydata_feed.protocol.reader import Host, InputLost, Outcome, ReaderLost, Request
from raydata_feed.reader.reader import Reader, Runs
from raydata_feed.runtimes.cores import ONE_THREAD
from raydata_feed.runtimes.ray.dealing import NUDGE_SECONDS, FeedDealer, nudge
from raydata_feed.runtimes.ray.internals import owner_host_and_port, ping, preferably_on
from raydata_feed.runtimes.ray.liveness import Process, has_died, this_process
from raydata_feed.runtimes.ray.metrics import Metrics
from raydata_feed.runtimes.ray.nodes import NodeLost, NodeWatch, raylet_address
from raydata_feed.runtimes.ray.placement import Site, emptiest, sites
from raydata_feed.runtimes.ray.runtime import named_actor
from raydata_feed.runtimes.ray.silence import join_address, probe
from raydata_feed.runtimes.ray.stored import storable

DEATH_SECONDS = 10.0  # how long closing waits for killed actors to end
START_SECONDS = 3.0  # how long an actor that is to be killed is given to finish starting
METRICS_SECONDS = 2.0
SILENT_SECONDS = 4.0  # after which a trainer's process is looked for
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}  # Ray's own resources


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return _on(ray.get_runtime_context().get_node_id())


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def is_loss(error: BaseException) -> bool:
    """Whether an error says that a stored object, or a task's stored argument, is gone.

    That includes one whose owner Ray says has died, as it does after an outage. If the coordinator really has, the
    next call to it tells.
    """
    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    return isinstance(cause, exceptions.ObjectLostError)


@ray.remote(num_cpus=0, enable_task_events=False)  # type: ignore[call-overload]
class FeedReader:
    def start(self, feed: str, work: list[Any]) -> Host | FeedError:
        os.environ.update(ONE_THREAD | dict(os.environ))  # Ray's own setting follows the CPUs in `reader_resources`
        try:
            self._reader = Reader(ray.get(work[0]), partial(_tell, feed))
        except Exception as error:
            return portable(error, "Loading the pipeline on a reader")
        return Host(os.getpid(), ray.get_runtime_context().get_node_id())

    def run(self, pickled: bytes, *inputs: Rows | Runs) -> Any:
        task = pickle.loads(pickled)
        outcome, outputs = self._reader.run(task, inputs)
        if not task.output_count():
            return outcome
        return outcome, *(map(storable, outputs) if outputs else [None] * task.output_count())


def _tell(feed: str, place: DataError) -> None:
    ray.get(named_actor(feed).call.remote(Calls.hear, place))


@ray.remote(num_cpus=0, enable_task_events=False)  # type: ignore[call-overload]
class FeedShuffler(Shuffler):
    def answer(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
        return pickle.dumps(method(self, *args, **kwargs))


class _ShufflerActor:
    """Replaces the shuffler when it dies. Ray's own restarts would log errors in a healthy run."""

    def __init__(self, shards: object):
        self._shards, self._stopped = shards, False
        self.actor = self._create()
        spawn(self._keep_alive())

    async def ask(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for _ in range(FAILED_STARTS):
            actor = self.actor
            try:
                return pickle.loads(await actor.answer.remote(method, *args, **kwargs))
            except (exceptions.RayActorError, exceptions.OutOfMemoryError) as error:
                if self._stopped:
                    raise FeedError("the feed was closed") from None
                cause = str(error)
                if actor is self.actor:
                    ray.kill(actor)
                    self.actor = self._create()
        raise FeedError(f"the shuffler died {FAILED_STARTS} times in one call: {cause}")

    def stop(self) -> None:
        self._stopped = True
        spawn(_kill_once_started(self.actor, ping(self.actor)))

    async def _keep_alive(self) -> None:
        """Finds a death while nothing is asked, so that the next window waits for no new process."""
        while not self._stopped:
            await self.ask(bool)
            await asyncio.sleep(PING_SECONDS)

    def _create(self) -> Any:
        return FeedShuffler.options(scheduling_strategy=on_this_node()).remote(self._shards)  # type: ignore[attr-defined]


class _ReaderActor:
    def __init__(self, feed: str, work: list[Any], resources: dict[str, float], node: str | None, watch: NodeWatch):
        custom = dict(resources)
        options = {option: custom.pop(name) for name, option in _OPTIONS.items() if name in custom}
        options.setdefault("memory", 1)  # Ray ignores where an actor that needs nothing asks to be
        place = "SPREAD" if node is None else preferably_on(node)
        self.actor = FeedReader.options(scheduling_strategy=place, resources=custom, **options).remote()  # type: ignore[attr-defined]
        self.node, self.stopped, self._watch = node, False, watch
        self._methods: dict[int, Any] = {}  # by the number of outputs
        self._started = self.actor.start.remote(feed, work)

    async def start(self) -> Host:
        host = await self._reply(self._started)
        if isinstance(host, FeedError):
            raise host
        assert isinstance(host, Host)
        self.node = host.node
        return host

    def run(self, task: Request[Any], inputs: Sequence[Any]) -> Awaitable[tuple[Outcome | FeedError, Sequence[Any]]]:
        count = task.output_count()
        if count not in self._methods:
            self._methods[count] = self.actor.run.options(num_returns=1 + count)
        # A task holds no user code, and Ray's own serializer is slow on many small arrays.
        refs = self._methods[count].remote(pickle.dumps(task), *inputs)
        return self._answer(*(refs if count else [refs]))

    async def _answer(self, outcome: Any, *outputs: Any) -> tuple[Outcome | FeedError, Sequence[Any]]:
        return await self._reply(outcome), outputs

    def stop(self) -> None:
        self.stopped = True
        spawn(_kill_once_started(self.actor, self._started))

    async def _reply(self, ref: Any) -> Any:
        pinging = spawn(self._keep_pinging())
        try:
            return await self._watch.result(ref, self.node)
        except (
            NodeLost,
            exceptions.RayActorError,
            exceptions.OutOfMemoryError,
            exceptions.WorkerCrashedError,
        ) as error:
            raise ReaderLost(str(error)) from None
        except exceptions.RayError as error:
            if is_loss(error):
                raise InputLost from None
            raise FeedError(f"a reader's call failed: {error}") from None
        finally:
            pinging.cancel()

    async def _keep_pinging(self) -> None:
        """Makes a call fail if an outage has closed its connection: see silence.py.

        The pings queue up behind the call, so they grow rarer: an hour has about 65.
        """
        waited = 0.0
        while True:
            await asyncio.sleep(pause := max(PING_SECONDS, waited / 10))
            waited += pause
            ping(self.actor)


class _ReaderFactory:
    def __init__(self, feed: str, work: list[Any], resources: dict[str, float], watch: NodeWatch):
        self._feed, self._work, self._resources, self._watch = feed, work, resources, watch
        self.created: list[_ReaderActor] = []
        self._sites: list[Site] | None = None

    def create(self) -> _ReaderActor:
        if self._sites is None:  # readers that are hired together share one look at the cluster
            self._sites = sites(ray.nodes(), self._resources)  # type: ignore[no-untyped-call]
            asyncio.get_running_loop().call_soon(setattr, self, "_sites", None)
        self.created = [handle for handle in self.created if not handle.stopped]
        node = emptiest(self._sites, Counter(handle.node for handle in self.created if handle.node))
        self.created.append(_ReaderActor(self._feed, self._work, self._resources, node, self._watch))
        return self.created[-1]

    async def live_nodes(self) -> Collection[str]:
        return {node["NodeID"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]}


@ray.remote(num_cpus=0, max_concurrency=100_000, enable_task_events=False)  # type: ignore[call-overload]
class FeedCoordinator:
    """Its concurrency has no real limit, since every rank keeps three calls open.

    An outage of 20 s breaks Ray's connections, and a link then sends its open calls again. So any call may run twice.
    """

    def __init__(self, name: str, settings: Settings, resources: dict[str, float], work: list[Any], creator: Process):
        self._name, self._settings, self._watch = name, settings, NodeWatch()
        self._factory = _ReaderFactory(name, work, resources, self._watch)
        self._coordinator: Coordinator | None = None
        self._shuffler: _ShufflerActor | None = None
        self._creator = creator
        self._trainer_nodes: set[str] = set()
        self._welcomes: dict[str, Any] = {}  # the answers to `connect`, by the trainer's lifeline
        self._dealers: dict[str, Any] = {}  # by node

    async def call(self, method: Call[P, Any], *args: P.args, **kwargs: P.kwargs) -> Any:
        """Returns a failure in place of raising it, since Ray would wrap it in a class of its own."""
        try:
            answer = await getattr(self._open(), method.__name__)(*args, **kwargs)
        except Exception as error:
            return portable(error, "The coordinator")
        return answer._replace(dealt=True) if isinstance(answer, Lease) and len(self._trainer_nodes) > 1 else answer

    async def dealers(self, nodes: Collection[str]) -> dict[str, Any]:
        for node in set(nodes) - self._dealers.keys():
            self._dealers[node] = FeedDealer.options(scheduling_strategy=_on(node)).remote()  # type: ignore[attr-defined]
        return {node: self._dealers[node] for node in nodes}

    async def has_lost(self, nodes: list[str]) -> bool:
        return any(map(self._watch.is_lost, nodes))

    async def raylet(self) -> str:
        return await asyncio.to_thread(raylet_address)

    async def connect(self, rank: int, lifeline: list[Any], process: Process) -> Any:
        if (key := lifeline[0].hex()) in self._welcomes:
            return self._welcomes[key]
        answer = self._welcomes[key] = await self.call(Calls.connect, rank)
        if not isinstance(answer, FeedError):
            self._trainer_nodes.add(process.node)
            # They start beside the readers, so that the first batch does not wait for one after the other.
            await self.dealers({handle.node for handle in self._factory.created if handle.node} - {process.node})
            spawn(self._watch_over(rank, lifeline[0], process.node))
            spawn(self._look_for(rank, process))
        return answer

    async def lifeline(self, rank: int) -> None:
        """Never returns. Its result belongs to the calling trainer, so awaiting that fails when the trainer dies.

        Ray answers for an owner from its own threads, so a trainer that holds the GIL still counts as alive.
        """
        await asyncio.Event().wait()

    async def close(self) -> None:
        await self.call(Calls.close)
        actors = [*(handle.actor for handle in self._factory.created), *self._dealers.values()]
        for dealer in self._dealers.values():
            spawn(_kill_once_started(dealer, ping(dealer)))
        if self._shuffler is not None:
            self._shuffler.stop()
            actors.append(self._shuffler.actor)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(_ended, actors)), DEATH_SECONDS)

    def _open(self) -> Coordinator:
        # The constructor does not run on the actor's event loop.
        if self._coordinator is None:
            graph = self._settings.graph
            if graph.buffers:
                self._shuffler = _ShufflerActor(graph.shards)
            self._coordinator = Coordinator(self._settings, self._factory, self._ask_shuffler)
            spawn(self._publish(self._coordinator))
            spawn(self._end_with_creator())
            spawn(self._keep_nudging())
            spawn(self._watch.run(self._coordinator.fail))
        return self._coordinator

    async def _publish(self, coordinator: Coordinator) -> None:
        metrics = Metrics(self._name)
        while True:
            await asyncio.sleep(METRICS_SECONDS)
            metrics.publish(await coordinator.stats(exact=False))

    async def _keep_nudging(self) -> None:
        while True:
            await asyncio.sleep(NUDGE_SECONDS)
            if dealers := [dealer for node, dealer in self._dealers.items() if not self._watch.is_lost(node)]:
                with contextlib.suppress(exceptions.RayError):  # the store may be full
                    await asyncio.to_thread(nudge, dealers)

    async def _ask_shuffler(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._shuffler is not None
        return await self._shuffler.ask(method, *args, **kwargs)

    async def _watch_over(self, rank: int, lifeline: Any, node: str) -> None:
        with contextlib.suppress(NodeLost, exceptions.RayError):
            await self._watch.result(lifeline, node)
        # An outage breaks the lifeline too. From then on, the trainer lives for as long as its port is open.
        address = join_address(*owner_host_and_port(lifeline))
        await self._watch.unless_lost(_refused(address), node)
        self._open().lose(rank)

    async def _look_for(self, rank: int, process: Process) -> None:
        coordinator = self._open()
        while await coordinator.falls_silent(rank, SILENT_SECONDS):
            with contextlib.suppress(exceptions.RayError):  # `_watch_over` tells of a lost node
                if await _has_died(process):
                    coordinator.lose(rank)

    async def _end_with_creator(self) -> None:
        while not has_died(self._creator):
            await asyncio.sleep(1)
        os._exit(1)


async def _refused(address: str) -> None:
    while await asyncio.to_thread(probe, address) != "refused":
        await asyncio.sleep(1)


async def _has_died(process: Process) -> bool:
    if process.node == this_process().node:
        return has_died(process)
    return bool(await _ask_node.options(scheduling_strategy=_on(process.node)).remote(process))


@ray.remote(num_cpus=0, memory=1)  # Ray ignores where a call that needs nothing asks to be
def _ask_node(process: Process) -> bool:
    return has_died(process)


async def _kill_once_started(actor: Any, started: Any) -> None:
    """Ray logs errors if an actor is killed while it is being registered or given a process."""
    with contextlib.suppress(exceptions.RayError, TimeoutError):
        await asyncio.wait_for(started, START_SECONDS)
    ray.kill(actor)


async def _ended(actor: Any) -> None:
    with contextlib.suppress(exceptions.RayActorError):
        while True:
            await ping(actor)
