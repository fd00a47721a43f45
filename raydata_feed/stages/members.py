"""The stages that the members of `concat` and `zip` had of their own. One stage runs them all, after the read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import unsliced, wrap
from raydata_feed.columns.joining import join
from raydata_feed.columns.loss_masks import masked
from raydata_feed.columns.origin import MADE, Rows, keep_provenance, origin, origin_hashes, visible, with_origin
from raydata_feed.columns.types import conform, with_json_of
from raydata_feed.errors import DataError, FeedError
from raydata_feed.formats.combined.concatenation import MEMBER, Concatenation
from raydata_feed.formats.combined.pairs import Pairs
from raydata_feed.formats.source import Source
from raydata_feed.stages.provenance import applied
from raydata_feed.stages.stage import Context, RowStage, Stage


class Branch(NamedTuple):
    """One member's stages."""

    source: Source
    stages: tuple[RowStage, ...]
    schemas: tuple[pa.Schema | None, ...]  # what each gave for the member's sample

    def apply(self, number: int, rows: Rows, context: Context) -> Rows:
        """Takes and gives rows with the member's own origin."""

        def place(shard: int, offset: int, cause: str) -> DataError:
            return self.source.error(int(context.added.shards(np.array(shard))), offset, cause)

        for index, (stage, schema) in enumerate(zip(self.stages, self.schemas, strict=True)):
            if not rows.num_rows:
                break
            state = cast(dict[str, object], context.state.setdefault(f"{number}.{index}", {}))
            key = hashing.key(context.key, number, index, str(stage.own_seed))
            context.meter.rows, context.meter.done, context.meter.size = rows.num_rows, 0, 0
            own = replace(context, key=key, schema=schema, place=place, state=state)
            rows = applied(stage, rows, own)
        return rows


@dataclass(frozen=True, eq=False)
class Bound(RowStage):
    """A member's `take` or `skip`, once it is known which record is the first past the cut."""

    kind = "cut"
    source: Source
    take: bool
    shard: int
    number: int  # of that record, as the source's `row_numbers` gives it

    @property
    def keeps_count(self) -> bool:
        return False

    def arguments(self) -> dict[str, object]:
        return {"take" if self.take else "skip": [self.shard, self.number]}

    def apply(self, rows: Rows, context: Context) -> Rows:
        shards, offsets = origin(rows)
        before = (shards < self.shard) | ((shards == self.shard) & (self.source.row_numbers(offsets) < self.number))
        return _filtered(rows, before == self.take)


class MemberStages(RowStage):
    """It has each trait that the planner must respect in any of the stages."""

    kind = "members"

    def __init__(self, branches: Sequence[Branch], schema: pa.Schema | None):
        self.branches, self._schema = tuple(branches), schema
        stages = self._stages
        self.row_by_row = all(stage.row_by_row for stage in stages)
        self.slow = any(stage.slow for stage in stages)
        self.user_code = any(stage.user_code for stage in stages)
        self.on_error = max((stage.on_error for stage in stages if stage.on_error), default=None)  # "skip" if any does

    @property
    def _stages(self) -> list[RowStage]:
        return [stage for branch in self.branches for stage in branch.stages]

    @property
    def inner(self) -> Sequence[Stage]:
        return self._stages

    @property
    def label(self) -> str:
        return ", ".join(dict.fromkeys(stage.label for stage in self._stages))

    @property
    def random(self) -> bool:
        return any(stage.random for stage in self._stages)

    def columns_after(self, schema: pa.Schema) -> pa.Schema | None:
        return self._schema

    def arguments(self) -> dict[str, object]:
        return {
            str(number): [[stage.kind, *stage.arguments().values()] for stage in branch.stages]
            for number, branch in enumerate(self.branches)
            if branch.stages
        }


class ConcatStages(MemberStages):
    def __init__(self, source: Concatenation, branches: Sequence[Branch], schema: pa.Schema | None, rows: int | None):
        super().__init__(branches, schema)
        self._source = source
        self.known_rows = None if self.keeps_count else rows

    @property
    def keeps_count(self) -> bool:
        return all(stage.keeps_count for stage in self._stages)

    def apply(self, rows: Rows, context: Context) -> Rows:
        rows, members = context.added.as_now(rows), rows[MEMBER].to_numpy()
        parts = []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(members)) + 1).tolist(), len(members)]):
            number = int(members[start])
            own = rows.slice(start, stop - start)
            given = keep_provenance(own, self._source.as_member(number, own))
            added = self._source.added_to(number, context.added)
            made = self.branches[number].apply(number, added.as_before(given), replace(context, added=added))
            made = added.as_now(made)
            if made.num_rows:
                shards, offsets = origin(made)
                built = shards <= MADE
                joined = np.where(built, shards, self._source.shards_of(number, np.maximum(shards, 0)))
                if self._schema is not None:
                    made = conform(masked(made, self._schema), with_json_of(self._schema, made.schema))
                parts.append(keep_provenance(made, with_origin(visible(made), joined, offsets ^ (built * number))))
        return context.added.as_before(join(parts)) if parts else join(parts)


class ZipStages(MemberStages):
    """A row that a member's stage skips takes its whole pair with it."""

    def __init__(
        self, source: Pairs, branches: Sequence[Branch], names: Sequence[Mapping[str, str]], schema: pa.Schema
    ):
        """`names` says, for each member, what the columns that its stages give are called in a pair."""
        super().__init__(branches, schema)
        self._source, self._names = source, names

    def apply(self, rows: Rows, context: Context) -> Rows:
        done: list[Rows] = []
        for number, (side, branch) in enumerate(zip(self._source.sides, self.branches, strict=True)):
            given = rows.select(list(side.names.values())).rename_columns(list(side.names))
            made = branch.apply(number, given, context)
            if branch.stages and not _in_place(given, made):
                kept = np.isin(origin_hashes(given), origin_hashes(made))
                if kept.sum() != made.num_rows or not any(stage.skips for stage in branch.stages):
                    raise FeedError(
                        f"the stages of dataset {number} of zip dropped, added or moved rows, so rows would get wrong "
                        "partners. Put such a stage after zip"
                    )
                if not made.num_rows:
                    return made
                rows, done = _filtered(rows, kept), [_filtered(each, kept) for each in done]
            done.append(made)
        columns = {
            name: made[own] for made, names in zip(done, self._names, strict=True) for own, name in names.items()
        }
        return with_origin(pa.RecordBatch.from_pydict(columns), *origin(rows))


def unfolded(stages: Iterable[Stage]) -> Iterator[Stage]:
    """These stages, with the members' own in place of the one that runs them."""
    for stage in stages:
        if isinstance(stage, MemberStages):
            yield from unfolded(each for branch in stage.branches for each in branch.stages)
        else:
            yield stage


def _in_place(given: Rows, made: Rows) -> bool:
    if made.num_rows != given.num_rows:
        return False
    (shards, offsets), (made_shards, made_offsets) = origin(given), origin(made)
    return np.array_equal(shards, made_shards) and np.array_equal(offsets, made_offsets)


def _filtered(rows: Rows, kept: np.typing.NDArray[np.bool_]) -> Rows:
    return rows if kept.all() else unsliced(rows).filter(wrap(kept))
