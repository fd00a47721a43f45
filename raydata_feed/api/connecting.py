"""The two short ways to a loader: `load` starts a feed for it, and `connect` joins one that runs."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any

from raydata_feed import checks
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.feed import CONNECT_TIMEOUT, Feed, check_dataset, count_data_ranks, owning_loader, steps_of
from raydata_feed.errors import FeedError
from raydata_feed.loader import sending
from raydata_feed.loader.accessors import connected
from raydata_feed.loader.loader import Loader
from raydata_feed.loader.options import LoaderOptions
from raydata_feed.loader.outputs.output import Format, RaggedForm
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.identity import as_checkpointed, differences, identify, listings_of
from raydata_feed.plan.program import Program, compile_pipeline
from raydata_feed.protocol.coordinator import Calls
from raydata_feed.protocol.messages import FeedSpec
from raydata_feed.runtimes import launchers
from raydata_feed.runtimes.ray.cluster import Attachment, NoCluster, attach
from raydata_feed.runtimes.ray.runtime import find

_loads: Counter[str] = Counter()  # by job; its ranks call `load` in the same order, and so agree on each feed's name

_IN_PLACE_OF = {  # DataLoader's arguments
    "num_workers": "Pass readers=, or leave the number to the feed",
    "batch_size": "End the dataset with .batch(size)",
    "shuffle": "Add .shuffle() to the dataset",
    "drop_last": "Use .batch(size, remainder='drop')",
    "pin_memory": "Pass format='torch' and device='cuda'",
    "collate_fn": "Add .map(fn) after .batch(size)",
}


def connect(
    name: str,
    *,
    rank: int | None = None,
    trainers: int | None = None,
    mesh: Any = None,
    address: str | None = None,
    format: Format = "numpy",
    device: Any = None,
    sharding: Any = None,
    ragged: RaggedForm = "objects",
    timeout: float | None = None,
    connect_timeout: float | None = CONNECT_TIMEOUT,
) -> Loader:
    """The loader of one rank of the Ray feed called `name`, once that exists.

    The rank is by default that of torch.distributed, JAX, Ray Train or torchrun. Their world size, or `trainers`, must
    then be the feed's. `mesh` and `sharding` are as for `load`, and must fit the feed's replicas.
    """
    if not isinstance(name, str):
        raise TypeError(f"connect takes the name of a feed, not a {type(name).__name__}. For a dataset, use load")
    loader_options = LoaderOptions(format, timeout, device, sharding, ragged)
    wait = checks.seconds("connect_timeout", connect_timeout)
    rank, trainers = _place(rank, trainers)
    with contextlib.ExitStack() as undo:
        link = find(
            name, address, min((each for each in (wait, loader_options.timeout) if each is not None), default=None)
        )
        undo.callback(link.close)
        spec: FeedSpec = link.call(Calls.spec).result()
        rank = _checked_rank(name, spec, rank, trainers)
        loader_options = loader_options.fitted(mesh, spec)
        loader = Loader(link, rank, loader_options, sending.requested(link, spec, wait), spec=spec)
        undo.pop_all()
    return connected(loader)


def load(
    dataset: Dataset,
    *,
    rank: int | None = None,
    mesh: Any = None,
    format: Format = "numpy",
    device: Any = None,
    sharding: Any = None,
    ragged: RaggedForm = "objects",
    timeout: float | None = None,
    **options: Any,
) -> Loader:
    """A loader with a feed of its own, which closes with it. `options` are those of `Feed`.

    Under torch.distributed, JAX, Ray Train or torchrun, every rank makes the same calls in the same order. Rank 0
    starts the feed on Ray, and the others join it. `mesh` is the data-parallel dimension of a torch DeviceMesh, or the
    JAX sharding that the batches will be given: processes at one place in it get the same batches. With `format="jax"`,
    `sharding` does that too, and makes each step's batches into one global array.
    """
    check_dataset(dataset)
    if unknown := sorted(options.keys() - inspect.signature(Feed).parameters.keys()):
        raise TypeError(
            f"load got an unexpected keyword argument {unknown[0]!r}. {_IN_PLACE_OF.get(unknown[0], '')}".strip()
        )
    loader_options = LoaderOptions(format, timeout, device, sharding, ragged)
    rank, trainers = _place(rank, options.get("trainers"))
    if trainers is None and rank is not None and (launch := launchers.launch()):
        trainers = launch.world_size
    if rank is None and trainers not in (None, 1):
        raise ValueError(f"trainers is {trainers}, but nothing says which of them this is. Pass rank=, or use torchrun")
    if trainers is None and rank is not None:
        launchers.check_alone()
    rank, options["trainers"] = rank or 0, trainers or 1
    if rank >= options["trainers"]:
        raise ValueError(f"rank is {rank}, but there are {options['trainers']} trainer(s). Pass trainers= too")
    loader_options, replicas = loader_options.placed(mesh, options["trainers"])
    if replicas is not None:
        if "replicas" in options:
            given = "sharding" if mesh is None else "mesh"
            raise ValueError(f"{given}= and replicas= both say which processes take the same batches. Pass only one")
        options["replicas"] = replicas
    if options["trainers"] == 1:
        return owning_loader(_started(dataset, loader_options, options), loader_options)
    if options.setdefault("mode", "ray") != "ray":
        raise ValueError(f"mode is {options['mode']!r}, but {trainers} trainer processes can share a feed only on Ray")
    options["name"] = options.get("name") or _name()
    with contextlib.ExitStack() as held:
        if launchers.on_several_machines():
            held.callback(_cluster(options.get("address")).release)
        return _follow(dataset, rank, loader_options, options) if rank else _lead(dataset, loader_options, options)


def _place(rank: int | None, trainers: int | None) -> tuple[int | None, int | None]:
    """This process's rank, and the number of ranks, as far as the caller or a launcher says."""
    launchers.refuse_in_data_loader()
    trainers = None if trainers is None else checks.whole("trainers", trainers, 1)
    if rank is not None:
        return checks.whole("rank", rank, 0), trainers
    launch = launchers.launch()
    if launch is None:
        launchers.check_alone()
        return None, trainers
    if trainers not in (None, launch.world_size):
        raise ValueError(
            f"trainers is {trainers}, but the world size from {launch.by} is {launch.world_size}. Leave trainers= out, "
            "or pass rank= too if the feed is for only some of the processes"
        )
    return launch.rank, launch.world_size


def _checked_rank(name: str, spec: FeedSpec, rank: int | None, trainers: int | None) -> int:
    served = spec.steps.ranks
    if trainers not in (None, served):
        raise ValueError(
            f"the world size here is {trainers}, but the feed {name!r} serves {served} trainer(s). "
            f"Start the feed with trainers={trainers}"
        )
    if rank is None and served > 1:
        raise ValueError(f"the feed {name!r} serves {served} trainers, and this process has no rank. Pass rank=")
    if (rank or 0) >= served:
        raise ValueError(f"rank is {rank}, but the ranks of the feed {name!r} are 0 to {served - 1}")
    return rank or 0


def _name() -> str:
    job = launchers.job_key()
    if not job:
        raise ValueError("no launcher says which processes belong together. Give load the same name= on every rank")
    _loads[job] += 1
    return f"load-{hashlib.sha256(job.encode()).hexdigest()[:8]}-{_loads[job]}"


def _cluster(address: str | None) -> Attachment:
    try:
        return attach(address, start=False)
    except NoCluster as error:
        if address or os.environ.get("RAY_ADDRESS"):
            raise
        head = os.environ.get("MASTER_ADDR", "HEAD")
        raise NoCluster(
            "this job runs on several machines, which must form a Ray cluster, and this one is in none.\n"
            f"On {head}, run:\n    ray get-auth-token --generate\n    ray start --head --port=6379\n"
            f"Copy ~/.ray/auth_token from there to every other machine, and run there:\n"
            f"    ray start --address={head}:6379"
        ) from error


def _check_steps(program: Program, data_ranks: int, loader_options: LoaderOptions) -> None:
    """Every rank raises alike, so that none waits for a feed that will never come."""
    if program.batching.batch is None:
        loader_options.check_steps(None, program.graph.rows)
    loader_options.check_steps(steps_of(program, data_ranks), program.graph.rows)


def _started(dataset: Dataset, loader_options: LoaderOptions, options: dict[str, Any]) -> Feed:
    if loader_options.shards is not None:  # the feed itself knows nothing of a sharding
        data_ranks = count_data_ranks(options["trainers"], options.get("replicas", 1))
        _check_steps(compile_pipeline(dataset.pipeline, data_ranks), data_ranks, loader_options)
    return Feed(dataset, **options)


def _lead(dataset: Dataset, loader_options: LoaderOptions, options: dict[str, Any]) -> Loader:
    feed = _started(dataset, loader_options, options)
    _keep_cluster()
    return connected(owning_loader(feed, loader_options))


@cache
def _keep_cluster() -> Attachment:
    """Holds the cluster until exit. The other ranks are drivers on it, and Ray ends a driver whose cluster has gone."""
    return attach()


def _follow(dataset: Dataset, rank: int, loader_options: LoaderOptions, options: dict[str, Any]) -> Loader:
    data_ranks = count_data_ranks(options["trainers"], options.get("replicas", 1))
    pipeline = as_checkpointed(dataset.pipeline, options.get("resume"))
    name, identity = options["name"], identify(pipeline, data_ranks)
    program = compile_pipeline(pipeline, data_ranks)
    batching = program.batching
    _check_steps(program, data_ranks, loader_options)
    wait = checks.seconds("connect_timeout", options.get("connect_timeout", CONNECT_TIMEOUT))
    with contextlib.ExitStack() as undo:
        link = find(name, options.get("address"), wait)
        undo.callback(link.close)
        spec: FeedSpec = link.call(Calls.spec).result()
        _checked_rank(name, spec, rank, options["trainers"])
        found = list(differences(spec.identity, identity))
        if batching.batch is None or batching.batch.size != spec.steps.batch:
            found.append(f"its batch size is {spec.steps.batch}")
        if data_ranks != spec.steps.trainers:
            found.append(f"it has replicas={spec.steps.replicas}")
        if options.get("resume") and not found:
            start = Checkpoint.from_dict(options["resume"], spec.identity, partial(listings_of, pipeline))
            if start != spec.start:
                found.append("it starts from another checkpoint")
        if found:
            message = (
                f"rank 0's feed is not the one that rank {rank} asks for: {'; '.join(found)}. Every rank must make "
                "the same calls to load in the same order, with the same seed"
            )
            with contextlib.suppress(FeedError):
                link.call(Calls.request_stop, FeedError(message), True).result()
            raise ValueError(message)
        # Functions after `batch` are this rank's own, since they may hold its device or its model.
        loader = Loader(
            link, rank, loader_options, batching.stages, spec=replace(spec, batching=replace(batching, stages=()))
        )
        undo.pop_all()
    return connected(loader)
