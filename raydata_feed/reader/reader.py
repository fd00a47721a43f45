"""A reader: runs tasks that read, transform and gather rows.

A task is addressed by position, so any reader gives the same answer to it, any number of times. What a reader keeps
between tasks (open streams, unfinished reads, a held window, rows for later windows) only saves time.
"""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.added_shards import AddedShards
from raydata_feed.columns.joining import runs_of
from raydata_feed.columns.origin import Rows, visible, with_own_provenance
from raydata_feed.columns.sizes import total_size
from raydata_feed.errors import DataError, FeedError, message_of, portable
from raydata_feed.formats.live import LiveSource, Tap
from raydata_feed.formats.source import Block, Report, Stream
from raydata_feed.ordering import Rules
from raydata_feed.plan.outer_mixture import bottom, outer_mixture
from raydata_feed.plan.pipeline import Mixture
from raydata_feed.plan.program import Work
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Layout
from raydata_feed.protocol.reader import Outcome, Request
from raydata_feed.reader.allocators import reuse_freed_memory
from raydata_feed.reader.backlog import Backlog
from raydata_feed.reader.caching import Entry, FeedStore, Store
from raydata_feed.reader.named_cache.keys import key_of
from raydata_feed.reader.named_cache.store import NamedStore
from raydata_feed.reader.watchdog import Watchdog
from raydata_feed.stages.provenance import applied
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import Context, Meter, TooLarge
from raydata_feed.storage.remote.requests import Caller, reading_for

if TYPE_CHECKING:
    from raydata_feed.plan.sizes import Survey

T = TypeVar("T")
Runs: TypeAlias = list[Rows]  # rows on their way to a gather, which has no need for them to be joined

LOGGED_SKIPS = 1000  # a call reports the place of this many; a file that is all damage must not flood the coordinator


class Task(Request[T], ABC):
    """Work that a reader can run any number of times, with the same result."""

    @abstractmethod
    def run(self, reader: Reader, inputs: Sequence[Any]) -> tuple[Sequence[Rows | Runs], T]:
        """Returns the outputs, and the outcome's value."""


class Reader:
    def __init__(
        self,
        work: Work,
        tell: Callable[[DataError], object] = lambda place: None,
        allocate: Callable[[int], pa.Buffer] = pa.allocate_buffer,
    ):
        """`tell` returns once the coordinator is sure to hear of a place, even if this reader then dies.

        `allocate` gives memory for a task's outputs, where the runtime can pass them on with no copy.
        """
        reuse_freed_memory()
        self.work, self.tell, self.allocate = work, tell, allocate
        self.tracing = False
        self.misnumbered = False  # whether the task's rows may have the origins of a mixture that has since changed
        self._began = time.monotonic()
        self.survey: Survey
        self.report = Report()
        self.interrupted = False  # set from another thread, to end a long task early
        self.pause: threading.Event | None = None  # given from another thread, to hold a task until it is set
        self.unfinished: dict[tuple[Epoch, object], Generator[tuple[Runs, bool], None, None]] = {}
        self.held: dict[int, tuple[tuple[Epoch, int], Runs]] = {}  # by source, a window that awaits its gather
        self.uneven: set[int] = set()  # sources that have had a lane of several pieces
        self.streams: dict[tuple[Epoch, tuple[int, Block]], tuple[int, Stream]] = {}
        self.backlog = Backlog()
        self.taps: dict[int, Tap] = {}  # by source
        self.live_samples: dict[int, list[dict[str, Any]]] = {}  # by source, the rows of its tap that were surveyed
        self._stores: dict[int, Store] = {}  # by source
        self._named_for: dict[int, Survey] = {}  # by source, the survey that its named cache was opened for
        self._states: dict[tuple[int, int], dict[str, object]] = {}
        self._seconds: Counter[str] = Counter()
        self._staged = 0.0
        self._watchdog = Watchdog(lambda: self.interrupted, work.tuning.stall_seconds)

    def run(self, task: Task[Any], inputs: Sequence[Rows | Runs]) -> tuple[Outcome | FeedError, Sequence[Rows | Runs]]:
        """Never raises: a failure is returned, in a form that any process can unpickle."""
        self.report.clear()
        self._seconds.clear()
        self._staged, self.misnumbered = 0.0, False
        try:
            with reading_for(Caller(self.check_open, self._began)):
                outputs, value = task.run(self, inputs)
        except BaseException as error:  # a user's function may raise SystemExit
            return portable(error, "A reader"), []
        parts = [output if isinstance(output, list) else [output] for output in outputs]
        counts = [sum(rows.num_rows for rows in part) for part in parts]
        sizes = [sum(map(total_size, part)) for part in parts]
        skips = [message_of(error) for error in self.report.errors[:LOGGED_SKIPS]]
        tally = self.report.records, self.report.skipped, self.report.undecoded, self.report.ignored
        named = dict(self.report.counts)
        return Outcome(counts, sizes, value, *tally, skips, dict(self._seconds), self._staged, named), outputs

    def apply(
        self,
        chain: int,
        rows: Rows,
        epoch: Epoch,
        left: list[int] | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> Rows:
        """Runs a chain's stages, or those from `start` to `stop`, over rows that have their origin.

        `left` has, for each `take` or `skip` among them, the rows still to come before its cut. It is counted down.
        Raises TooLarge, having changed neither that nor the report, if the rows must be split into smaller calls.
        """
        stages, rules = self.work.chains[chain].stages, self.survey.plan_sizes.rules
        limit = rules.call_limit if rows.num_rows > 1 else 0
        slices = sum(stage.slices for stage in stages[:start])
        report, counts = self.report.copy(), list(left or ())
        layout = self.layout(self.work.chains[chain].source, epoch)
        try:
            for index, stage in enumerate(stages[start:stop], start):
                if isinstance(stage, Slice) and left is not None:
                    before = min(counts[slices], rows.num_rows)
                    counts[slices] -= before
                    rows, slices = stage.cut(rows, before), slices + 1
                elif rows.num_rows:
                    if self.work.provenance and not stage.slices:
                        rows = with_own_provenance(rows, self.work.chains[chain].source)
                    schema = self.survey.schemas[chain][index]
                    rows = self.apply_stage(chain, index, rows, epoch, schema, limit, rules, layout)
        except TooLarge:
            self.report.restore(report)
            raise
        if left is not None:
            left[:] = counts
        return rows

    def apply_stage(
        self,
        chain: int,
        index: int,
        rows: Rows,
        epoch: Epoch,
        schema: pa.Schema | None,
        limit: int,
        rules: Rules,
        layout: Layout | None = None,
    ) -> Rows:
        """`limit` is on the bytes that the stage makes; 0 for none. `layout` is None in the survey."""
        self.check_open()
        added = layout.added if layout else AddedShards()
        rows = added.as_before(rows)
        stages = self.work.chains[chain]
        state = self._states.setdefault((chain, index), {})
        key = hashing.key(stages.keys[index], *epoch)
        context = Context(
            key,
            schema,
            self.report,
            partial(self._place, stages.source, epoch) if layout else self.work.sources[stages.source].error,
            state,
            self.check_open,
            self.work.step_rows,
            Meter(rows.num_rows, limit or math.inf, rules.split_margin),
            rules,
            added,
            index < stages.cached and bool(stages.cache and stages.cache.name and stages.cache.version is None),
        )
        stage = stages.stages[index]
        if self.tracing:
            for row in range(rows.num_rows):
                self.tell(context.error(rows, row, f"{stage.label} had this row"))
                with suppress(Exception):  # a function may refuse a call of one row
                    stage.apply(rows.slice(row, 1), replace(context, meter=Meter()))
            self.tell(context.error(rows, 0, f"{stage.label} had {rows.num_rows} rows, of which this is the first"))
        began = time.perf_counter()
        with self.timing(stage.label), self._watchdog.watching(stage.label, rows, context):
            made = applied(stage, rows, context)
        self._staged += time.perf_counter() - began
        return added.as_now(made)

    def layout(self, source: int, epoch: Epoch) -> Layout:
        return self.survey.plan_sizes.layout(source, epoch.number)

    def as_hashed(self, chain: int, epoch: Epoch, rows: Rows) -> Rows:
        """The rows with the origins that shape the order, which files that were added in this epoch do not shift."""
        return self.layout(self.work.chains[chain].source, epoch).added.as_before(rows)

    def _place(self, number: int, epoch: Epoch, shard: int, offset: int, cause: str) -> DataError:
        """The error for a row with such an origin."""
        source = self.work.sources[number]
        if self.misnumbered:
            return DataError("in a row that was under way when the mixture changed: " + cause)
        if isinstance(source, Mixture) and (mix := outer_mixture(self.work.root)) and number == mix.source:
            input, shard = source.input_of(shard)
            number = bottom(mix.inputs[input]).source
        shard = int(self.layout(number, epoch).added.shards(np.array(shard)))
        return self.work.sources[number].error(shard, offset, cause)

    def store(self, chain: int) -> Store:
        stages = self.work.chains[chain]
        assert stages.cache is not None
        # A loaded checkpoint brings another survey, whose sizes may cut the data into other blocks.
        if stages.cache.fingerprint and self._named_for.get(stages.source) is not self.survey:
            if old := self._stores.pop(stages.source, None):
                old.close()
            self._stores[stages.source] = NamedStore(stages.cache, *key_of(self.work, self.survey, stages.source))
            self._named_for[stages.source] = self.survey
        elif stages.source not in self._stores:
            self._stores[stages.source] = FeedStore(stages.cache)
        return self._stores[stages.source]

    def remembered(self, chain: int, name: Hashable, make: Iterator[Rows]) -> Iterator[Rows]:
        """The rows that the chain's cache holds under `name`; or else those of `make`, which it then keeps."""
        store, key, entry = self.store(chain), (chain, name), Entry()
        with self.timing("cache"):
            held = store.read(key, self.report)
        self.report.counts["cache_misses" if held is None else "cache_hits"] += 1
        if held is not None:
            yield from self.timed("cache", held)
            return
        for rows in self.reported(make, entry.report):
            with self.timing("cache"):
                store.write(entry, rows)
            yield rows
        store.keep(key, entry)

    def reported(self, batches: Iterator[Rows], copy: Report) -> Iterator[Rows]:
        """Adds to `copy` what is reported while the batches are made, which may take several tasks."""
        while True:
            with self.report.watched(copy.add):
                rows = next(batches, None)
            if rows is None:
                return
            yield rows

    def timed(self, label: str, batches: Iterator[Rows]) -> Iterator[Rows]:
        while True:
            self.check_open()
            with self.timing(label):
                rows = next(batches, None)
            if rows is None:
                return
            yield rows

    def check_open(self) -> None:
        if pause := self.pause:
            pause.wait()
        if self.interrupted:
            raise FeedError("the feed was closed")

    def finish(self, chain: int, rows: Rows) -> Rows:
        """Leaves out the origin if no later stage needs it."""
        # Once sources are joined, a row must say which is its own.
        if self.work.provenance and len(self.work.sources) > 1:
            return with_own_provenance(rows, self.work.chains[chain].source)
        return rows if self.work.chains[chain].keep_origin else visible(rows)

    @contextmanager
    def timing(self, label: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[label] += time.perf_counter() - began  # type: ignore[assignment]

    def open_tap(self, source: int, round: int = 0) -> Tap:
        live = self.work.sources[source]
        assert isinstance(live, LiveSource)
        if source in self.taps:
            self.taps[source].close()
        self.taps[source] = Tap(partial(live.items, round=round))
        return self.taps[source]

    def give_up(self, source: int, epoch: Epoch, window: int) -> Runs | None:
        """That window's rows, if it held them until now."""
        holds = source in self.held and self.held[source][0] == (epoch, window)
        return self.held.pop(source)[1] if holds else None

    def close(self) -> None:
        self.forget()
        self._states.clear()
        self._watchdog.close()
        for tap in self.taps.values():
            tap.close()
        for store in self._stores.values():
            store.close()

    def forget(self, before: float = float("inf")) -> None:
        """Closes what is still open from the epochs before `before`."""
        for read in [key for key in self.unfinished if key[0].number < before]:
            self.unfinished.pop(read).close()
        self.held = {source: held for source, held in self.held.items() if held[0][0].number >= before}
        for stream in [key for key in self.streams if key[0].number < before]:
            self.streams.pop(stream)[1].close()
        self.backlog.forget(before)


def smaller_call(rows: int, error: TooLarge) -> int:
    """The rows in each of the calls that replace one of `rows` rows."""
    return max(1, int(rows * error.share))


def in_small_calls(call: Callable[[Rows], T], rows: Rows) -> Iterator[T]:
    """The result of `call(rows)`, or, if that is too large, the results for smaller runs of the rows."""
    try:
        yield call(rows)
        return
    except TooLarge as error:
        count = smaller_call(rows.num_rows, error)
    for run in runs_of([rows], count):
        yield from in_small_calls(call, run)
