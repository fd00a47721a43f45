"""The Feed: a running pipeline that serves a fixed number of trainers."""

from __future__ import annotations

import contextlib
import numbers
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from raydata_feed import checks
from raydata_feed.api.caches import with_fingerprints
from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.coordinator import Settings
from raydata_feed.coordinator.loans import borrow
from raydata_feed.errors import FeedError, afresh, portable
from raydata_feed.loader import sending
from raydata_feed.loader.accessors import dismiss, ending_of, halt
from raydata_feed.loader.client import Client
from raydata_feed.loader.ending import Ending
from raydata_feed.loader.loader import Loader
from raydata_feed.loader.options import LoaderOptions
from raydata_feed.loader.outputs.output import Format, RaggedForm
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.identity import as_checkpointed, identify, listings_of
from raydata_feed.plan.program import Program, compile_pipeline, reads
from raydata_feed.plan.stage_order import check_fresh
from raydata_feed.plan.steps import Steps
from raydata_feed.protocol.coordinator import Calls, Link, Runtime
from raydata_feed.protocol.messages import FeedSpec
from raydata_feed.runtimes import launchers
from raydata_feed.runtimes.cleanup import Closer
from raydata_feed.runtimes.local.readers import ReadersIn
from raydata_feed.runtimes.local.runtime import LocalRuntime
from raydata_feed.runtimes.ray.placement import checked_resources
from raydata_feed.runtimes.ray.runtime import RayRuntime

if TYPE_CHECKING:
    from raydata_feed.api.dataset import Dataset

CONNECT_TIMEOUT = 600.0
LAST_WORD_SECONDS = 10.0
PARTING_SECONDS = 2.0


class Feed:
    """Reads a dataset and serves it to `trainers` ranks. It starts reading at once, and runs until it is closed.

    `mode="local"` runs on this machine without Ray. Its readers begin on threads and move to processes in a long job,
    unless `readers_in` says where they run. `mode="ray"` runs on the Ray cluster that this process is in, else the one
    at `address` or that is configured or running on this machine, else on an embedded one. `epochs=None` sets no limit.
    `resume` is a loader's `state_dict()`. With `allow_changes`, it and `load_state_dict` may be from before a mixture's
    weights or sources changed, or files were added. Each `replicas` neighbouring ranks get the same batches. No
    argument here changes the order of the rows.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        mode: Literal["local", "ray"] = "local",
        trainers: int = 1,
        replicas: int = 1,
        readers: int | None = None,
        readers_in: ReadersIn | None = None,
        epochs: int | None = None,
        name: str | None = None,
        resume: Mapping[str, Any] | None = None,
        allow_changes: bool = False,
        address: str | None = None,
        prefetch_bytes: int | None = None,
        connect_timeout: float | None = CONNECT_TIMEOUT,
        reader_resources: Mapping[str, float] | None = None,
        max_skipped_share: float = 0.1,
    ):
        check_dataset(dataset)
        launchers.refuse_in_data_loader()
        if mode not in ("local", "ray"):
            raise ValueError(f"mode is {mode!r}; it must be 'local' or 'ray'")
        if mode == "local" and address is not None:
            raise ValueError("address= names a Ray cluster, which needs mode='ray'")
        if readers_in not in (None, "threads", "processes"):
            raise ValueError(
                f"readers_in is {readers_in!r}; it must be 'threads' or 'processes', or None to let it choose"
            )
        if mode == "ray" and readers_in == "threads":
            raise ValueError(
                "readers_in='threads' needs mode='local' and one trainer process. On Ray, readers are actors"
            )
        if name is not None and (not isinstance(name, str) or not name):
            raise ValueError(f"name is {name!r}; it must be a string that is not empty")
        if not isinstance(allow_changes, bool):
            raise TypeError(f"allow_changes is {allow_changes!r}; it must be True or False")
        self.trainers = checks.whole("trainers", trainers, 1)
        data_ranks = count_data_ranks(self.trainers, replicas)
        readers = None if readers is None else checks.whole("readers", readers, 1)
        epochs = None if epochs is None else checks.whole("epochs", epochs, 0)
        prefetch = None if prefetch_bytes is None else checks.whole("prefetch_bytes", prefetch_bytes, 1)
        _check_share(max_skipped_share)
        resources = checked_resources(reader_resources)
        timeout = checks.seconds("connect_timeout", connect_timeout)

        pipeline = as_checkpointed(dataset.pipeline, resume)
        program = compile_pipeline(pipeline, data_ranks)
        identity = identify(pipeline, data_ranks, allow_changes)
        start = (
            Checkpoint() if resume is None else Checkpoint.from_dict(resume, identity, partial(listings_of, pipeline))
        )
        for part in pipeline.parts() if start.plan_sizes is None else ():
            check_fresh(part.planned)
        # A gather's result is new memory, and in local mode nothing else holds it.
        gathered = all(node.shuffle for node in reads(program.graph.root)) and not program.graph.live
        private = mode == "local" and gathered and replicas == 1
        steps = replace(steps_of(program, data_ranks), replicas=self.trainers // data_ranks)
        self._functions, batching = program.batching.stages, replace(program.batching, stages=())
        steady = pipeline.steady
        spec = FeedSpec(
            steps, epochs, batching, identity, start, program.graph.rows, private, steady, bool(self._functions)
        )

        budget = Budget(data_ranks, prefetch, local=mode == "local")
        self.name, self._spec = name, spec
        self._runtime: Runtime
        with contextlib.ExitStack() as undo:
            work, borrowing = borrow(with_fingerprints(program.work))
            undo.callback(borrowing.end)  # the coordinator does this, unless it dies or never starts
            settings = Settings(program.graph, spec, readers or 0, budget, max_skipped_share, timeout, borrowing)
            if mode == "local":
                self._runtime = LocalRuntime(settings, work, readers, readers_in)
            else:
                self._runtime = runtime = RayRuntime(settings, work, name, address, readers, resources)
                self.name = runtime.name
                if self._functions:
                    sending.send_on_request(runtime.link, self._functions)
            undo.callback(self._runtime.close)
            self._closer = Closer(self, undo.pop_all().close)
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._endings: weakref.WeakSet[Ending] = weakref.WeakSet()  # a dropped loader's stays until it has closed
        self._ranks: set[int] = set()
        self._last_stats: dict[str, Any] | None = None
        self._error: FeedError | None = None
        self._stop_requested = False

    def loader(
        self,
        rank: int = 0,
        format: Format = "numpy",
        timeout: float | None = None,
        *,
        device: Any = None,
        sharding: Any = None,
        ragged: RaggedForm = "objects",
    ) -> Loader:
        """The loader of one rank. In Ray mode it can be pickled to another process, before its first use.

        With `timeout`, a wait of more than that many seconds for a batch raises FeedTimeout. A loader with a
        `sharding` cannot be pickled, since its devices cannot: use `connect` there.
        """
        options = LoaderOptions(format, timeout, device, sharding, ragged)
        return self._loader(rank, options.fitted(None, self._spec), None)

    def request_stop(self, error: BaseException | None = None) -> None:
        """Ends all ranks at one step; with `error`, makes them raise it. It may be called from a signal handler."""
        if not self._closer.closed:
            sent = None if error is None else portable(error, "The driver")
            for loader in list(self._loaders):
                halt(loader)
            self._stop_requested = True
            self._runtime.link.call(Calls.request_stop, sent, error is not None)

    def should_stop(self) -> bool:
        """Whether a stop has been requested, the feed has failed, or every rank has finished."""
        if self._closer.closed or self._stop_requested:
            return True
        return bool(self._runtime.link.call(Calls.stopping).result())

    def join(self, timeout: float | None = None) -> None:
        """Waits until every rank has finished, and raises the feed's first error.

        After `timeout` seconds it raises FeedTimeout, which names the ranks still at work.
        """
        if not self._closer.closed:
            self._runtime.link.call(Calls.join, checks.seconds("timeout", timeout)).result()
        elif self._error is not None:
            raise afresh(self._error)

    def resize(self, readers: int) -> None:
        """Adds or removes readers, at any time, with no change to the order. It returns once new ones have started."""
        if self._closer.closed:
            raise FeedError("the feed was closed")
        readers = checks.whole("readers", readers, 1)
        self._runtime.check_room(readers)
        self._runtime.link.call(Calls.resize, readers).result()

    def stats(self) -> dict[str, Any]:
        """The feed's figures, ready for JSON. After `close`, the last ones."""
        if self._last_stats is not None:
            return self._last_stats
        for client in self._clients():
            client.flush()
        return self._runtime.link.call(Calls.stats).result()

    def close(self) -> None:
        """Ends the feed and all that it started. A rank that has not finished gets a FeedError."""
        try:
            if not self._closer.closed:
                self._end()
        finally:
            self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            self.request_stop(error)
        self.close()

    def _loader(self, rank: int, loader_options: LoaderOptions, after: Callable[[bool], None] | None) -> Loader:
        if self._closer.closed:
            raise FeedError("the feed was closed")
        if not 0 <= checks.whole("rank", rank) < self.trainers:
            raise ValueError(
                f"rank is {rank}, but with trainers={self.trainers} the ranks are 0 to {self.trainers - 1}"
            )
        if rank in self._ranks:
            raise FeedError(f"rank {rank} has its loader already. Each rank takes one loader, once")
        link = self._runtime.new_link()
        loader = Loader(
            link, int(rank), loader_options, self._functions, spec=self._spec, owner=self, after_close=after
        )
        self._ranks.add(rank)
        self._loaders.add(loader)
        self._endings.add(ending_of(loader))
        return loader

    def _close_after_ranks(self, failing: bool) -> None:
        """Closes once the other ranks have had their steps. Raises an error of theirs, unless this one had its own."""
        try:
            if not self._closer.closed:
                try:
                    self._runtime.link.call(Calls.join, LAST_WORD_SECONDS if failing else None, True).result()
                except FeedError:
                    if not failing:
                        raise
                finally:
                    with contextlib.suppress(FeedError):
                        self._runtime.link.call(Calls.parted, PARTING_SECONDS).result()
        finally:
            self.close()

    def _clients(self) -> list[Client]:
        return [client for ending in list(self._endings) if (client := ending.client) and not ending.parted]

    def _end(self) -> None:
        """Keeps the last figures, and ends the threads of the loaders in this process."""
        for client in self._clients():
            client.flush()
        try:
            self._last_stats, self._error = self._runtime.link.call(Calls.end).result(LAST_WORD_SECONDS)
        except FeedError as error:
            self._error = afresh(error)
        except TimeoutError:
            self._error = FeedError("the coordinator did not answer when the feed was closed")
        for client in self._clients():
            client.fail(self._error or FeedError("the feed was closed"))
        for loader in list(self._loaders):
            dismiss(loader)


def owning_loader(feed: Feed, loader_options: LoaderOptions) -> Loader:
    """The loader of rank 0. Closing it closes the feed, once any other ranks have had their steps."""
    return feed._loader(0, loader_options, feed._close_after_ranks if feed.trainers > 1 else lambda _: feed.close())


def link_to(feed: Feed) -> Link:
    """The link to a feed's coordinator, for calls that are no part of the public API."""
    return feed._runtime.link


def check_dataset(dataset: object) -> None:
    if not hasattr(dataset, "pipeline"):
        raise TypeError(f"a feed takes a dataset, such as rf.read_tfrecord(...), not a {type(dataset).__name__}")


def count_data_ranks(trainers: int, replicas: int) -> int:
    """The batches in a step."""
    if trainers % checks.whole("replicas", replicas, 1):
        raise ValueError(
            f"replicas is {replicas}, which does not divide the {trainers} trainer(s). trainers counts all processes, "
            "and replicas those that take the same batches"
        )
    return trainers // replicas


def _check_share(share: object) -> None:
    if not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
        raise ValueError(f"max_skipped_share is {share!r}; it must be a number from 0 to 1")


def steps_of(program: Program, trainers: int) -> Steps:
    batch = program.batching.batch
    if batch is None:
        if trainers > 1:
            raise ValueError(f"{trainers} trainers take batches, and this dataset has none. End it with .batch(size)")
        return Steps(1, 1, "keep", program.graph.live)
    if batch.size == 1 and trainers > 1 and batch.remainder is None:
        raise ValueError(
            f"with batch(1) and {trainers} trainers, an epoch's last step may have no row for some ranks. Say what "
            "should happen: remainder='drop', 'pad', or 'keep' for empty batches"
        )
    return Steps(batch.size, trainers, batch.remainder or "keep", program.graph.live)
