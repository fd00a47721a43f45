"""A pipeline as the user wrote it, and what can be told of it without reading."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, product, takewhile

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import is_json, wrap
from raydata_feed.columns.loss_masks import masked, with_shared_mask
from raydata_feed.columns.origin import MADE, Rows, has_origin, keep_provenance, origin, visible, with_origin
from raydata_feed.columns.padding import dimensions
from raydata_feed.columns.types import conform, unify, with_json_of
from raydata_feed.errors import DataError, FeedError
from raydata_feed.formats.live import LiveSource
from raydata_feed.formats.source import Source, Unread
from raydata_feed.ordering import RULES, TURN_SPREAD, Rules
from raydata_feed.plan.passes import planned
from raydata_feed.plan.shares import Label, Schedule, scaled
from raydata_feed.plan.stage_order import check_follows
from raydata_feed.plan.tuning import TUNING, Tuning
from raydata_feed.stages.order import Shuffle
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import Stage


@dataclass(frozen=True)
class Pipeline:
    source: Source
    stages: tuple[Stage, ...] = ()  # as written
    rules: Rules = RULES
    tuning: Tuning = TUNING
    raising: tuple[Stage, ...] = ()  # stages to plan as they were before they were given on_error="skip"
    provenance: bool = False  # whether rows say which records they were made of, for `origins`

    def then(self, stage: Stage) -> Pipeline:
        """Raises ValueError if the stage cannot follow."""
        check_follows(self.planned, stage)
        if stage.drops_first and any(each.shuffles for part in list(self.parts())[1:] for each in part.stages):
            raise ValueError(
                "skip cannot follow a mix of shuffled sources: each epoch would skip other rows, so a split made this "
                "way leaks. Split each source, before its shuffle"
            )
        made = replace(self, stages=(*self.stages, stage))
        if self.scheduled and _recounts(stage, made.row_stages):
            raise ValueError(
                f"{stage.kind} cannot follow a mix whose weights have a schedule: that counts the rows delivered, and "
                f"{stage.kind} changes their number. Put it on each source, before the mix"
            )
        return made

    @property
    def planned(self) -> tuple[Stage, ...]:
        """The stages in the order in which they run."""
        return planned(self.stages, self.raising)

    @property
    def row_stages(self) -> list[Stage]:
        """Those of them that run before batching."""
        return list(takewhile(lambda stage: not stage.batches, self.planned))

    def parts(self) -> Iterator[Pipeline]:
        """This pipeline, and all those that are mixed into it."""
        yield self
        for pipeline in self.source.pipelines if isinstance(self.source, Mixture) else ():
            yield from pipeline.parts()

    @property
    def seed(self) -> int | None:
        """That of its first shuffle."""
        return next((stage.seed for part in self.parts() for stage in part.stages if isinstance(stage, Shuffle)), None)

    @property
    def live(self) -> bool:
        return any(isinstance(part.source, LiveSource) for part in self.parts())

    @property
    def scheduled(self) -> bool:
        """Whether it is a mixture whose weights change with the rows delivered."""
        return isinstance(self.source, Mixture) and len(self.source.schedule) > 1

    @property
    def steady(self) -> bool:
        """Whether all epochs have the same number of rows."""
        inner = list(self.parts())[1:]
        if self.live or self.scheduled or not all(part.steady for part in inner):
            return False
        shuffled = False  # whether the rows' order differs between epochs
        varied = bool(inner)  # or the rows themselves
        for stage in self.row_stages:
            if stage.slices:
                varied |= shuffled
            elif not stage.shuffles:
                varied |= stage.random or (shuffled and not stage.row_by_row)
                if varied and not stage.keeps_count:
                    return False
            shuffled |= stage.shuffles
        return True

    def known_rows(self, step_rows: int = 1) -> int | None:
        """The rows in an epoch."""
        stages = self.row_stages
        told = max((index for index, stage in enumerate(stages) if stage.known_rows is not None), default=-1)
        rows, stages = stages[told].known_rows if told >= 0 else None, stages[told + 1 :]
        if not all(stage.keeps_count or stage.slices for stage in stages):
            return None
        rows = self.source.known_count() if rows is None else rows
        for stage in stages:
            if isinstance(stage, Slice) and rows is not None:
                before = min(rows, stage.rows(step_rows))
                rows = rows - before if stage.drops_first else before
        return rows


def _recounts(stage: Stage, row_stages: Sequence[Stage]) -> bool:
    """Whether it is there to change the number of rows. `map_batches` only may, and bad rows are few."""
    meant = stage.row_by_row or stage.takes_groups or stage.expands
    return (
        meant and not (stage.keeps_count or stage.skips or stage.slices) and any(each is stage for each in row_stages)
    )


class Mixture(Unread):
    """Pipelines that take turns.

    A row's origin counts the shards of all of them, one pipeline after the other, and then counts them all again for
    each repeat of its pipeline. So a row that comes again draws other random numbers.
    """

    kind = "mix"

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        schedule: Schedule,
        until: str,
        column: str | None,
        schema: pa.Schema,
        names: tuple[str, ...] | None = None,
    ):
        self.until, self.column, self.schema = until, column, schema
        self.schedule, self.names = schedule, names
        shares = ([Fraction(weight, sum(weights)) for weight in weights] for _, weights in schedule)
        self.weights = scaled(list(map(sum, zip(*shares, strict=True))))  # of a schedule, their mean over its points
        self._set_pipelines(pipelines)

    def with_pipelines(self, pipelines: Sequence[Pipeline]) -> Mixture:
        mixture = copy.copy(self)
        mixture._set_pipelines(pipelines)
        return mixture

    def _set_pipelines(self, pipelines: Sequence[Pipeline]) -> None:
        self.pipelines = tuple(pipelines)
        sources = (pipeline.source for pipeline in pipelines)
        counts = (each.firsts[-1] if isinstance(each, Mixture) else len(each.shards.sizes) or 1 for each in sources)
        self.firsts: list[int] = [0, *accumulate(counts)]

    def arguments(self) -> dict[str, object]:
        return {"weights": self.weights if len(self.schedule) == 1 else self.schedule, "until": self.until}

    def input_of(self, shard: int) -> tuple[int, int]:
        """The pipeline that a row with this origin is from, and its shard there."""
        shard %= self.firsts[-1]
        index = bisect_right(self.firsts, shard) - 1
        return index, shard - self.firsts[index]

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        index, shard = self.input_of(shard)
        return self.pipelines[index].source.error(shard, offset, cause)

    def labelled(
        self, number: int, rows: Rows, schema: pa.Schema | None, turn: int = 0, label: Label | None = None
    ) -> Rows:
        """Rows of one pipeline as the mixture gives them. `schema` is that of them all, without the source column."""
        made = visible(rows if schema is None else conform(masked(rows, schema), with_json_of(schema, rows.schema)))
        if self.column is not None:
            if self.column in made.schema.names:  # `mix` cannot see a generator's or a queue's columns
                raise FeedError(f"source_column is {self.column!r}; it must be the name of a new column")
            made = made.append_column(self.column, wrap(np.full(rows.num_rows, number, np.int64)))
        if not has_origin(rows):
            return made
        shards, offsets = origin(rows)
        built, first = shards <= MADE, self.firsts[number]
        number, first, count, total = label or Label(number, first, self.firsts[number + 1] - first, self.firsts[-1])
        inner_turns, inner = np.divmod(shards.astype(np.int64), count)
        turns = (turn + inner_turns * TURN_SPREAD) % (np.iinfo(np.int32).max // total)
        salt = number ^ (hashing.key(turn) >> 1 if turn else 0)
        shards = np.where(built, shards, turns * total + first + inner)
        return keep_provenance(rows, with_origin(made, shards, offsets ^ (built * salt)))


def shared_schema(schemas: Sequence[pa.Schema | None], names: Sequence[str] | None = None) -> pa.Schema | None:
    """The schema of a mixture of rows with these, where None is unknown. Raises ValueError, naming a column."""
    labels, schemas = map(repr, names or range(len(schemas))), with_shared_mask(schemas)
    known = [(number, schema) for number, schema in zip(labels, schemas, strict=True) if schema is not None]
    for (one, ours), (other, theirs) in product(known[:1], known[1:]):
        for name in sorted(set(ours.names) ^ set(theirs.names)):
            has, lacks = (one, other) if name in ours.names else (other, one)
            raise ValueError(
                f"column {name!r} is in source {has} of the mixture, but not in source {lacks}. Give all sources the "
                "same columns, with columns= or features= in the reader, or with map"
            )
    for name in known[0][1].names if known else ():
        typed = [(number, schema.field(name).type) for number, schema in known]
        typed = [(number, type) for number, type in typed if dimensions(type)[1] != pa.null()]
        if any(is_json(dimensions(type)[1]) for _, type in typed):
            continue  # the others' values become JSON too
        for (one, ours), (other, theirs) in product(typed[:1], typed[1:]):
            (our_sizes, our_item), (their_sizes, their_item) = dimensions(ours), dimensions(theirs)
            # A tensor may stand beside a ragged column, since inference can make either of the same data.
            clash = any(None not in pair and pair[0] != pair[1] for pair in zip(our_sizes, their_sizes, strict=False))
            if our_item != their_item or len(our_sizes) != len(their_sizes) or clash:
                raise ValueError(
                    f"column {name!r} is {ours} in source {one} of the mixture, but {theirs} in source {other}. "
                    "Give it one type in all of them, with cast or map, and pack all to one length"
                )
    return unify(schema for _, schema in known) if known else None
