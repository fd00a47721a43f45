"""The task that interleaves the rows of a mixture's sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.origin import Rows
from raydata_feed.plan.pipeline import Mixture
from raydata_feed.reader.reader import Reader, Task


def schedule(weights: Sequence[int], counts: Sequence[int], rows: int) -> NDArray[np.int32]:
    """The input of each of the next rows."""
    picks = np.empty(rows, np.int32)
    _native.schedule(np.array(weights, np.int64), np.array(counts, np.int64), picks)
    return picks


@dataclass(frozen=True)
class Blend(Task[None]):
    source: int
    chain: int
    counts: list[int]
    spans: list[tuple[int, int, int, int]]  # for each of the task's inputs: the mixture's input, turn, first row, rows

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        mixture = reader.work.sources[self.source]
        assert isinstance(mixture, Mixture)
        with reader.timing("mix"):
            schema = reader.survey.inlets[self.source]
            parts = [
                mixture.labelled(number, reader.finish(self.chain, rows.slice(start, count)), schema, turn)
                for rows, (number, turn, start, count) in zip(inputs, self.spans, strict=True)
            ]
            picks = schedule(mixture.weights, self.counts, sum(rows.num_rows for rows in parts))
            order = np.empty(len(picks), np.uint32)
            order[np.argsort(picks, kind="stable")] = np.arange(len(picks))
            return gather(parts, order, len(order), reader.allocate), None
