"""The task that interleaves the rows of a mixture's sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_feed.columns.gathering import gather
from raydata_feed.columns.origin import Rows
from raydata_feed.plan.pipeline import Mixture
from raydata_feed.plan.shares import Label, Stretch
from raydata_feed.plan.windows import Layout
from raydata_feed.reader.reader import Reader, Task


@dataclass(frozen=True)
class Blend(Task[None]):
    source: int
    chain: int
    stretch: Stretch
    spans: list[tuple[int, int, int, int]]  # for each of the task's inputs: the mixture's input, turn, first row, rows
    layouts: dict[int, Layout]  # of the mixture's inputs that have gained files in this epoch

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        mixture = reader.work.sources[self.source]
        assert isinstance(mixture, Mixture)
        with reader.timing("mix"):
            schema = reader.survey.inlets[self.source]
            labels = dict(zip(self.stretch.inputs, map(Label._make, self.stretch.labels or ()), strict=False))
            parts = []
            for given, (number, turn, start, count) in zip(inputs, self.spans, strict=True):
                rows = reader.finish(self.chain, given.slice(start, count))
                rows = self.layouts[number].added.as_before(rows) if number in self.layouts else rows
                parts.append(mixture.labelled(number, rows, schema, turn, labels.get(number)))
            picks = self.stretch.picks(sum(rows.num_rows for rows in parts))
            order = np.empty(len(picks), np.uint32)
            order[np.argsort(picks, kind="stable")] = np.arange(len(picks))
            return gather(parts, order, len(order), reader.allocate), None
