"""What a pipeline's stages and its number of rows were, when its source had only some of its files."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

import numpy as np

from raydata_feed.plan.added_files import digest
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.plan.windows import Ints
from raydata_feed.stages.order import Batch
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.split import Split
from raydata_feed.stages.stage import Stage

LONGEST_TEXT = 1000
ALL_FILES = slice(None)


@dataclass(frozen=True)
class Outline:
    """It holds no source and no function, so it is cheap to send to every loader."""

    calls: tuple[str | Split, ...]  # each stage as a checkpoint has it. A split's text follows from the files
    counts: Ints | None  # by file, if the rows of an epoch follow from them
    slices: tuple[slice, ...]  # that `take` and `skip` make of those rows

    @staticmethod
    def of(pipeline: Pipeline, trainers: int = 1, counted: bool = False) -> Outline:
        step_rows = trainers * next((stage.size for stage in pipeline.stages if isinstance(stage, Batch)), 1)
        stages = [stage for stage in pipeline.row_stages if not stage.caches]
        calls = tuple(_sourceless(each) if isinstance(each, Split) else _call(each, step_rows) for each in stages)
        counted = counted and all(stage.known_rows is None for stage in stages) and pipeline.known_rows() is not None
        cuts = [(stage.drops_first, stage.rows(step_rows)) for stage in stages if isinstance(stage, Slice)]
        slices = tuple(slice(rows, None) if drops_first else slice(rows) for drops_first, rows in cuts)
        return Outline(calls, pipeline.source.row_counts() if counted else None, slices)

    def stages(self, kept: Ints | slice = ALL_FILES) -> str:
        """The text that a checkpoint is bound to. If it is the same, a split keeps the same records of these files."""
        return short(".".join(each if isinstance(each, str) else _call(_of_files(each, kept)) for each in self.calls))

    def rows(self, kept: Ints) -> int | None:
        """In an epoch of only these files."""
        if self.counts is None:
            return None
        rows = range(int(self.counts[kept].sum()))
        for each in self.slices:
            rows = rows[each]
        return len(rows)

    @property
    def splits(self) -> bool:
        """Whether it has a split, of its own or in a member of `concat`."""
        return any(isinstance(each, Split) or f"[{Split.kind!r}" in each for each in self.calls)


def short(text: str, longest: int = LONGEST_TEXT) -> str:
    return text if len(json.dumps(text)) <= longest else f"{ascii(text)[1 : longest // 2]}...{digest(text)}"


def _call(stage: Stage, step_rows: int = 1) -> str:
    arguments = stage.arguments() | ({"global_batch_size": step_rows} if stage.sorts_steps else {})
    return f"{stage.kind}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _sourceless(split: Split) -> Split:
    return replace(split, ranking=replace(split.ranking, numbers=np.asarray, within=None))


def _of_files(split: Split, kept: Ints | slice) -> Split:
    return replace(split, ranking=replace(split.ranking, bases=split.ranking.bases[kept]))
