"""Rewrites the stages as written into the order in which they run. Each pass goes by the stages' traits alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from raydata_feed.stages.stage import Stage


def planned(written: Sequence[Stage], raising: Collection[Stage] = ()) -> tuple[Stage, ...]:
    """`raising` are stages to treat as they were before they were given on_error="skip"."""
    stages = _slice_early(_batch_late(written), raising)
    return tuple(_slice_early(_shuffle_first(stages), raising))


def _batch_late(stages: Sequence[Stage]) -> list[Stage]:
    """A stage that takes no batches goes ahead of `batch`, so that it runs on the readers: `batch(8).cast(...)`."""
    place = next((index for index, stage in enumerate(stages) if stage.batches), len(stages))
    moved = [stage.before_batch() for stage in stages[place + 1 :] if not stage.takes_batches]
    return [*stages[:place], *moved, *(stage for stage in stages[place:] if stage.batches or stage.takes_batches)]


def _slice_early(stages: Sequence[Stage], raising: Collection[Stage]) -> list[Stage]:
    """`take` and `skip` go ahead of stages that give one row for each, which then never see the rows left out."""
    result: list[Stage] = []
    for stage in stages:
        place = len(result)
        while stage.slices and place and (result[place - 1].one_for_one or result[place - 1] in raising):
            place -= 1
        result.insert(place, stage)
    return result


def _shuffle_first(stages: Sequence[Stage]) -> Sequence[Stage]:
    """The shuffle goes ahead of a stage that fetches rows, if all that lies between them works row by row.

    The buffer then holds 16 million indices, and the first batch waits for its own items only.
    """
    fetch = next((index for index, stage in enumerate(stages) if stage.fetches), len(stages))
    for index, stage in enumerate(stages[fetch:], fetch):
        if stage.shuffles:
            return [*stages[:fetch], stage, *stages[fetch:index], *stages[index + 1 :]]
        if stage.slices or stage.caches or stage.batches or not stage.row_by_row:
            break
    return stages
