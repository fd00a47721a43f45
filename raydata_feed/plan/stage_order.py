"""Which stage may follow which, by their traits."""

from __future__ import annotations

from collections.abc import Sequence

from raydata_feed.stages.stage import Stage


def check_follows(before: Sequence[Stage], stage: Stage) -> None:
    """Raises ValueError unless `stage` can be written after the stages that are planned as `before`."""
    if stage.drops_first and any(earlier.reorders for earlier in before):
        raise ValueError(
            "skip cannot follow shuffle or bucket_by_length: each epoch would skip other rows, so such a split leaks. "
            "Put take and skip before shuffle, where they cut in file order"
        )
    if stage.caches:
        _check_cache(before)
    if any(earlier.batches for earlier in before):
        _check_after_batch(before[-1], stage)
    elif stage.shuffles:
        _check_shuffle(before)


def check_fresh(stages: Sequence[Stage]) -> None:
    """Raises ValueError for planned stages that may finish a run from its checkpoint, but not start one."""
    for index, stage in enumerate(stages):
        grouping = next((earlier for earlier in stages[:index] if earlier.takes_groups), None)
        if stage.slices and grouping and any(later.shuffles for later in stages[index:]):
            raise ValueError(
                f"{stage.kind} cannot come between {grouping.kind} and shuffle: a shuffle changes which rows are put "
                f"together, so such a split leaks. Put take and skip before {grouping.kind}"
            )


def _check_after_batch(last: Stage, stage: Stage) -> None:
    if stage.batches:
        raise ValueError("the rows are in batches already. Use only one of batch, padded_batch and bucket_by_length")
    if stage.shuffles:
        raise ValueError("shuffle cannot follow batch: the order would depend on the batch size. Put shuffle first")
    if stage.takes_batches and stage.row_by_row and not stage.keeps_count:
        raise ValueError(
            f"{stage.kind} cannot follow batch: ranks would take unequal numbers of steps. Put {stage.kind} first"
        )
    ignores_padding = stage.caches or stage.owns_padding
    moves_ahead = last.batches and (ignores_padding or (stage.row_by_row and not last.pads_with_values))
    if not (stage.takes_batches or stage.slices or moves_ahead):
        raise ValueError(f"{stage.kind} works on rows, so it cannot follow {last.kind} here. Put it before batch")


def _check_cache(before: Sequence[Stage]) -> None:
    for stage in before:
        if stage.caches:
            raise ValueError("this dataset is cached already. Keep the later cache(), which holds the work of both")
        if stage.shuffles or stage.random:
            raise ValueError(
                f"cache cannot follow {stage.kind}, which is random: every epoch would repeat the first. "
                f"Put cache before {stage.kind}"
            )


def _check_shuffle(before: Sequence[Stage]) -> None:
    if any(stage.shuffles for stage in before):
        raise ValueError("this dataset is shuffled already. For a better mix, raise buffer_bytes= of the one shuffle")
    random = varies = False
    for stage in before:
        if stage.slices and varies:
            raise ValueError(
                f"{stage.kind} before shuffle cuts at one place in the files, but a random stage decides which rows "
                f"reach it. Put {stage.kind} before the random stage"
            )
        if not stage.slices:
            varies |= random and not stage.keeps_count
            random |= stage.random
