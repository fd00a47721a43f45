"""What `concat` and `zip` make of the datasets that they are given, before any feed runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from raydata_feed.columns.origin import MADE, origin
from raydata_feed.formats.combined.concatenation import Concatenation, Member
from raydata_feed.formats.source import Report
from raydata_feed.formats.walking import Walker
from raydata_feed.plan.combined import Combined
from raydata_feed.plan.pipeline import Mixture, Pipeline, shared_schema
from raydata_feed.plan.program import compile_pipeline
from raydata_feed.reader.reader import Reader
from raydata_feed.reader.tasks.survey import survey
from raydata_feed.stages.members import Bound, Branch, ConcatStages
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import Context, RowStage, Stage

CUT_ROWS = 1024  # that go through a member's stages at a time, in the search for its `take` or `skip`


class Surveyed(NamedTuple):
    branch: Branch  # with its slices
    schema: pa.Schema | None  # of its rows; None if no row of the sample came through


def surveyed(call: str, number: int, pipeline: Pipeline) -> Surveyed:
    """Raises ValueError unless the pipeline can be a member. Runs its stages on a sample, to find its columns."""
    which = f"dataset {number} of {call}"
    if pipeline.live:
        raise ValueError(
            f"{which} is a generator or a queue, whose rows have no fixed places. Use from_items, or files"
        )
    if isinstance(pipeline.source, Mixture):
        raise ValueError(f"{which} is a mixture, which {call} cannot take. Put mix after {call}")
    stages: list[RowStage] = []
    for stage in pipeline.planned:
        if not isinstance(stage, RowStage) or stage.takes_groups:
            raise ValueError(f"{which} has {stage.kind}, which works on a whole dataset. Put {stage.kind} after {call}")
        if stage.owns_padding and call == "zip":
            raise ValueError(f"{which} has {stage.kind}, which also shapes the batches. Put {stage.kind} after {call}")
        stages.append(stage)
    if all(stage.slices or stage.splits for stage in stages):
        schema = pipeline.source.schema
        return Surveyed(Branch(pipeline.source, tuple(stages), (schema,) * len(stages)), schema or None)
    work = compile_pipeline(pipeline).work
    with closing(Reader(work)) as reader:
        found = survey(reader)
    ran = (zip(chain.stages, schemas, strict=True) for chain, schemas in zip(work.chains, found.schemas, strict=True))
    by_stage = {id(stage): schema for chain in ran for stage, schema in chain}
    return Surveyed(
        Branch(pipeline.source, tuple(stages), tuple(by_stage.get(id(each)) for each in stages)), found.schema
    )


def span(stages: Sequence[Stage], count: int = sys.maxsize) -> range:
    """Which of `count` rows the `take` and `skip` among these stages leave."""
    rows = range(count)
    for stage in stages:
        if isinstance(stage, Slice):
            rows = rows[stage.count :] if stage.drops_first else rows[: stage.count]
    return rows


class Concat(Concatenation, Combined):
    def combining(self, pipelines: Sequence[Pipeline]) -> Pipeline:
        return concatenated(pipelines)


def concatenated(pipelines: Sequence[Pipeline]) -> Pipeline:
    found = [surveyed("concat", number, pipeline) for number, pipeline in enumerate(pipelines)]
    try:
        schema = shared_schema([each.schema for each in found])
    except ValueError as error:
        raise ValueError(str(error).replace("the mixture", "concat")) from None
    members, branches = zip(*(_with_cuts(number, each.branch) for number, each in enumerate(found)), strict=True)
    staged = any(branch.stages for branch in branches)
    source = Concat(members, None if staged else schema or pa.schema([]))
    source.pipelines = tuple(pipelines)
    counts = [pipeline.known_rows() for pipeline in pipelines] if staged else [None]
    rows = None if None in counts else sum(filter(None, counts))
    return Pipeline(source, (ConcatStages(source, branches, schema, rows),) if staged else ())


def _with_cuts(number: int, branch: Branch) -> tuple[Member, Branch]:
    """Turns each `take` and `skip` into a place in the files, by reading up to it. What lies beyond is never read."""
    sample = branch.source.sample()
    walker = Walker(branch.source, sample)
    lengths = walker.segments[:, 2] - walker.segments[:, 1]
    stages = list(branch.stages)
    for index, stage in enumerate(stages):
        if not isinstance(stage, Slice):
            continue
        refusal = ValueError(
            f"dataset {number} of concat has {stage.kind} after a stage that makes new rows or draws random numbers, "
            f"so it cuts at no fixed place in the files. Put {stage.kind} before that stage"
        )
        if not all(each.row_by_row and not each.random for each in stages[:index]):
            raise refusal
        cut = _cut(walker, Branch(branch.source, tuple(stages[:index]), branch.schemas[:index]), stage.count, refusal)
        stages[index] = Bound(branch.source, not stage.drops_first, cut.shard, cut.number)
        if stage.drops_first:
            lengths[: cut.segment] = 0
        else:
            lengths[cut.segment + 1 :] = 0
            lengths[cut.segment : cut.segment + 1].clip(max=cut.length, out=lengths[cut.segment : cut.segment + 1])
    return Member(walker, sample, lengths), branch._replace(stages=tuple(stages))


@dataclass(frozen=True)
class _Cut:
    """The first record past a cut."""

    shard: int
    number: int
    segment: int
    length: int  # of that segment, which holds all its records before this one


def _cut(walker: Walker, before: Branch, count: int, refusal: ValueError) -> _Cut:
    source = walker.source
    context = Context(0, None, Report(), source.error, {})
    with closing(walker.all_rows()) as runs:
        for rows, segment, stop in runs:
            step = CUT_ROWS if before.stages else rows.num_rows
            for first in range(0, rows.num_rows, step):
                made = before.apply(0, rows.slice(first, step), context)
                if not made.num_rows:
                    continue
                shards, offsets = origin(made.slice(0, count + 1))
                within_a_record = 0 < count < made.num_rows and (shards[-2], offsets[-2]) == (shards[-1], offsets[-1])
                if within_a_record or shards.min() <= MADE:
                    raise refusal
                if count < made.num_rows:
                    exact = source.placed and not walker.streamed[segment]
                    length = int(offsets[-1]) if exact else stop - walker.segment(segment).start
                    return _Cut(int(shards[-1]), int(source.row_numbers(offsets)[-1]), segment, length)
                count -= made.num_rows
    return _Cut(len(source.shards.sizes), 0, len(walker.segments), 0)
