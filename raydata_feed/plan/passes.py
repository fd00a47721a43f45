"""Which stage may follow which."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from raydata_feed.stages.functions import Filter, FunctionStage
from raydata_feed.stages.order import Batch, Cache, Shuffle
from raydata_feed.stages.slices import Skip, Slice
from raydata_feed.stages.stage import RowStage, Stage
from raydata_feed.stages.text.bucket import Bucket


def extended(before: tuple[Stage, ...], stage: Stage) -> tuple[Stage, ...]:
    """The stages `before`, then `stage`. Raises ValueError if it cannot follow them.

    A stage written after `batch` goes before it where that gives the same result, so that it runs on the readers.
    """
    shuffled = any(isinstance(earlier, Shuffle) for earlier in before)
    batch = next((index for index, earlier in enumerate(before) if isinstance(earlier, Batch)), None)
    if isinstance(stage, Skip) and (shuffled or any(isinstance(earlier, Bucket) for earlier in before)):
        raise ValueError(
            "skip cannot follow shuffle or bucket_by_length: each epoch would skip other rows, so such a split leaks. "
            "Put take and skip before shuffle, where they cut in file order"
        )
    if isinstance(stage, Cache):
        _check_cache(before)
    if batch is None:
        if isinstance(stage, Shuffle):
            _check_shuffle(before, shuffled)
        return _sliced(before, stage) if isinstance(stage, Slice) else (*before, stage)
    if isinstance(stage, Batch):
        raise ValueError("the rows are in batches already. Use only one of batch, padded_batch and bucket_by_length")
    if isinstance(stage, Shuffle):
        raise ValueError("shuffle cannot follow batch: the order would depend on the batch size. Put shuffle first")
    if isinstance(stage, Filter):
        raise ValueError("filter cannot follow batch: ranks would take unequal numbers of steps. Put filter first")
    if isinstance(stage, FunctionStage):
        return (*before, stage)
    if isinstance(stage, Slice):
        return (*_sliced(before[:batch], replace(stage, by_step=True)), *before[batch:])
    last = before[-1]
    by_row = isinstance(stage, RowStage) and stage.row_by_row
    if not (
        isinstance(last, Batch)
        and (isinstance(stage, Cache) or (by_row and not (last.padding and last.padding.has_values)))
    ):
        raise ValueError(f"{stage.kind} works on rows, so it cannot follow {before[-1].kind} here. Put it before batch")
    return (*before[:batch], stage, *before[batch:])


def without_skipping(stages: tuple[Stage, ...], raising: Collection[Stage]) -> tuple[Stage, ...]:
    """The order in which the stages ran while those in `raising` did not have on_error="skip" yet."""
    result: tuple[Stage, ...] = ()
    for stage in stages:
        result = _sliced(result, stage, raising) if isinstance(stage, Slice) else (*result, stage)
    return result


def _sliced(before: tuple[Stage, ...], stage: Slice, raising: Collection[Stage] = ()) -> tuple[Stage, ...]:
    """The cut goes ahead of stages that give one row for each, so that they never see the rows that it leaves out."""
    place = len(before)
    while place and (_one_for_one(before[place - 1]) or before[place - 1] in raising):
        place -= 1
    return (*before[:place], stage, *before[place:])


def _one_for_one(stage: Stage) -> bool:
    return isinstance(stage, Cache) or (isinstance(stage, RowStage) and stage.keeps_count and stage.row_by_row)


def _check_cache(before: tuple[Stage, ...]) -> None:
    for stage in before:
        if isinstance(stage, Cache):
            raise ValueError("this dataset is cached already. Keep the later cache(), which holds the work of both")
        if isinstance(stage, Shuffle) or (isinstance(stage, RowStage) and stage.random):
            raise ValueError(
                f"cache cannot follow {stage.kind}, which is random: every epoch would repeat the first. "
                f"Put cache before {stage.kind}"
            )


def _check_shuffle(before: tuple[Stage, ...], shuffled: bool) -> None:
    if shuffled:
        raise ValueError("this dataset is shuffled already. For a better mix, raise buffer_bytes= of the one shuffle")
    random = varies = False
    for stage in before:
        if isinstance(stage, Slice) and varies:
            raise ValueError(
                f"{stage.kind} before shuffle cuts at one place in the files, but a random stage decides which rows "
                f"reach it. Put {stage.kind} before the random stage"
            )
        if isinstance(stage, RowStage) and not isinstance(stage, Slice):
            varies |= random and not stage.keeps_count
            random |= stage.random
