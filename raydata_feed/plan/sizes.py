"""What the survey finds: the sizes and rules that fix an order, and the stages' schemas."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from raydata_feed.ordering import RULES, Rules
from raydata_feed.plan.windows import Layout

UNSURVEYED = Layout(0, 0, 0)  # of a source that is new to a checkpoint, or has new files


class Files(NamedTuple):
    """What a checkpoint holds of a source's files."""

    number: int
    size: int
    digest: str


class Earlier(NamedTuple):
    """How a source that has gained files is read for the rest of the epoch in which it gained them."""

    epoch: int
    source: int
    files: Files  # that the epoch began with
    layout: Layout
    rows: int | None = None  # in that epoch, if the source is the whole dataset and they are known


class PlanSizes(NamedTuple):
    """Where the data is cut. A checkpoint carries it, so that mending a function cannot move the order."""

    layouts: tuple[Layout, ...]  # by source
    chain_rows: tuple[int, ...]  # by chain, the rows in one call
    rules: Rules = RULES
    earlier: tuple[Earlier, ...] = ()

    def layout(self, source: int, epoch: int) -> Layout:
        return next((each.layout for each in self.earlier if each[:2] == (epoch, source)), self.layouts[source])

    def at(self, epoch: int) -> PlanSizes:
        """With the layouts of that epoch."""
        return self._replace(layouts=tuple(self.layout(source, epoch) for source in range(len(self.layouts))))

    def completed(self, surveyed: PlanSizes) -> PlanSizes:
        """With the survey's sizes for each source and chain that a checkpoint's pipeline did not have."""
        rows = zip(self.chain_rows, surveyed.chain_rows, strict=True)
        layouts = zip(self.layouts, surveyed.layouts, strict=True)
        return self._replace(
            layouts=tuple(found if saved == UNSURVEYED else saved for saved, found in layouts),
            chain_rows=tuple(saved or found for saved, found in rows),
        )


@dataclass(frozen=True)
class Survey:
    plan_sizes: PlanSizes
    schemas: tuple[tuple[pa.Schema | None, ...], ...]  # by chain and stage; None where no row of the sample came out
    schema: pa.Schema | None  # of the pipeline's rows
    inlets: dict[int, pa.Schema | None]  # of the rows that come into each live source or mixture
    records: float  # an estimate of those in an epoch
    digests: tuple[str, ...] = ()  # of each column made of the sample, if it runs a user's code
    # By source with a named cache, a digest of what its stages made of the sample and of the files that they name.
    cache_digests: dict[int, str] = field(default_factory=dict)
