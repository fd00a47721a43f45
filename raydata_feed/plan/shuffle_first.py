"""The pass that shuffles a sequence's indices in place of its items."""

from __future__ import annotations

from raydata_feed.stages.order import Shuffle
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import RowStage, Stage


def shuffle_first(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Moves the shuffle ahead of a stage that fetches rows, if all that lies between them works row by row.

    The buffer then holds 16 million indices, and the first batch waits for its own items only. It runs after the pass
    that moves `take` and `skip` ahead.
    """
    fetch = next((index for index, stage in enumerate(stages) if stage.fetches), len(stages))
    for index, stage in enumerate(stages[fetch:], fetch):
        if isinstance(stage, Shuffle):
            return (*stages[:fetch], stage, *stages[fetch:index], *stages[index + 1 :])
        if isinstance(stage, Slice) or not (isinstance(stage, RowStage) and stage.row_by_row):
            break
    return stages
