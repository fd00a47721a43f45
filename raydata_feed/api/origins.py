"""`origins`: the records in a step, found by replaying the feed with each row's provenance."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.feed import Feed, check_dataset, count_data_ranks, steps_of
from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, provenance, visible, with_own_provenance
from raydata_feed.columns.provenance import UNKNOWN
from raydata_feed.errors import FeedError
from raydata_feed.formats.combined.concatenation import Concatenation
from raydata_feed.formats.combined.pairs import Pairs
from raydata_feed.formats.source import Source
from raydata_feed.loader.loader import Loader
from raydata_feed.plan.identity import as_checkpointed
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.plan.program import compile_pipeline
from raydata_feed.plan.steps import Steps
from raydata_feed.stages.order import Batch

_Place: TypeAlias = tuple[str | None, str | None, int | None]  # a source's name, a path and an offset
SCHEMA = pa.schema(
    {"source": pa.string(), "path": pa.string(), "offset": pa.int64(), "rank": pa.int64(), "row": pa.int64()}
)


def origins(
    dataset: Dataset,
    step: int,
    *,
    trainers: int = 1,
    replicas: int = 1,
    resume: Mapping[str, Any] | None = None,
    **options: Any,
) -> pa.Table:
    """The `source`, `path` and `offset` of each record in a step, with the `rank` and the `row` that it went to.

    `step` counts from 0: it is `loader.step` before that batch was taken. The dataset is read again up to there, from
    its start or from the checkpoint `resume`. What cannot be known is null. `options` are those of `Feed`.
    """
    return traced_step(dataset, step, trainers, replicas, resume, options)[0]


def traced_step(
    dataset: Dataset,
    step: int,
    trainers: int,
    replicas: int,
    resume: Mapping[str, Any] | None,
    options: Mapping[str, Any],
) -> tuple[pa.Table, Rows]:
    """A step's origins, and its rows in the same order, as they are before `batch`."""
    check_dataset(dataset)
    step = checks.whole("step", step, 0)
    ranks = count_data_ranks(checks.whole("trainers", trainers, 1), replicas)
    if dataset.pipeline.live:
        raise ValueError("a generator or a queue cannot be replayed, so a step's origins cannot be found again")
    pipeline = as_checkpointed(dataset.pipeline, resume)
    steps = steps_of(compile_pipeline(pipeline, ranks), ranks)
    with Feed(Dataset(_in_whole_steps(pipeline, steps)), resume=resume, **options) as feed:
        rows, sizes = _take(feed.loader(format="arrow"), step, steps)
    counts, records = provenance(with_own_provenance(rows, 0))
    sources = list(_sources(pipeline, ""))
    places = [_places(sources, *record) for record in records.tolist()]
    rank = np.arange(ranks).repeat(sizes)
    row = np.arange(rows.num_rows) - running_total(sizes)[rank]
    owners = np.arange(rows.num_rows).repeat(counts).repeat(list(map(len, places)))
    columns = [*zip(*chain.from_iterable(places), strict=True), rank[owners], row[owners]]
    return pa.table(columns, schema=SCHEMA), visible(rows)


def _in_whole_steps(pipeline: Pipeline, steps: Steps) -> Pipeline:
    """The pipeline for one trainer that takes the rows of all, with their provenance and no functions after `batch`."""
    whole = Batch(steps.stride, "drop" if steps.remainder == "drop" else "keep")
    stages = pipeline.stages
    place = next((index for index, stage in enumerate(stages) if stage.batches), len(stages))
    after = (stage for stage in stages[place + 1 :] if not stage.takes_batches)
    return replace(pipeline, stages=(*stages[:place], whole, *after), provenance=True)


def _take(loader: Loader, step: int, steps: Steps) -> tuple[Rows, list[int]]:
    """A step's rows, and how many of them each rank gets.

    An epoch's last step may borrow rows from the one before it. So it takes the steps on both sides too, and cuts anew.
    """
    if step < loader.step:
        raise ValueError(f"step is {step}, but the checkpoint is from step {loader.step}. Pass an earlier one, or none")
    borrows = steps.remainder == "keep" and steps.trainers > 1
    loader.skip_steps(max(step - borrows - loader.step, 0))
    run: list[Rows] = []  # neighbouring steps of one epoch
    for table in loader.steps(step + 1):
        run = [] if loader.step == step and loader.epoch_complete else [*run, *table.to_batches()]
    if loader.step <= step:
        raise ValueError(f"step is {step}, but the feed ends after {loader.step} steps. Raise epochs=, or leave it out")
    index = len(run) - 1
    if borrows and not loader.epoch_complete:
        with contextlib.suppress(FeedError):  # a later step's error is no concern of this one
            run += next(loader.steps(step + 2)).to_batches()
    rows = join(run)
    whole = index < steps.shape(rows.num_rows)[0]
    ranks = range(steps.trainers)
    shares = [steps.whole(rank, index, 1) if whole else steps.tail(rank, index, rows.num_rows) for rank in ranks]
    sizes = [share.size for share in shares]
    return rows.slice(shares[0].start, sum(sizes)), sizes


def _sources(pipeline: Pipeline, name: str) -> Iterator[tuple[str, Source]]:
    """Each source with its name, in the order in which provenance numbers them."""
    source = pipeline.source
    yield name, source
    if isinstance(source, Mixture):
        names = source.names or map(str, range(len(source.pipelines)))
        for own, part in zip(names, source.pipelines, strict=True):
            yield from _sources(part, _joined(name, own))


def _places(sources: list[tuple[str, Source]], number: int, shard: int, offset: int) -> list[_Place]:
    """One for a record, or for a row of `zip`, one for each side."""
    if number == UNKNOWN:
        return [(None, None, None)]
    name, source = sources[number]
    return list(_within(source, name, None if shard == UNKNOWN else shard, None if offset == UNKNOWN else offset))


def _within(source: Source, name: str, shard: int | None, offset: int | None) -> Iterator[_Place]:
    if shard is None or (isinstance(source, Pairs) and offset is None):
        yield name or source.kind, None, None
    elif isinstance(source, Concatenation):
        member, inner = source.locate(shard)
        yield from _within(member, _joined(name, source.member_of(shard)), inner, offset)
    elif isinstance(source, Pairs) and offset is not None:
        for side, (member, inner, row) in enumerate(source.locate(shard, offset)):
            # A shard of `concat` may be part of a file, and then `row` does not count from the file's start.
            yield from _within(member, _joined(name, side), inner, None if isinstance(member, Concatenation) else row)
    else:
        path, place = source.place(shard, offset or 0)
        # As in Python's own error messages, a byte of a name that is not UTF-8 is written with a backslash.
        path = path and path.encode(errors="backslashreplace").decode()
        yield name or source.kind, path, None if offset is None else place


def _joined(outer: str, inner: str | int) -> str:
    return f"{outer}/{inner}" if outer else str(inner)
