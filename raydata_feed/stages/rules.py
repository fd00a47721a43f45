"""Which stage may follow which."""

from __future__ import annotations

from collections.abc import Sequence

from raydata_feed.stages.functions import Filter
from raydata_feed.stages.order import Batch, Shuffle
from raydata_feed.stages.stage import Stage


def check_order(before: Sequence[Stage], stage: Stage) -> None:
    """Raises ValueError if `stage` cannot follow the stages `before`."""

    def after(kind: type[Stage]) -> bool:
        return any(isinstance(earlier, kind) for earlier in before)

    if after(Batch):
        if isinstance(stage, Batch):
            raise ValueError(f"{stage.kind} cannot follow batch: the rows are in batches already")
        if isinstance(stage, Shuffle):
            raise ValueError("shuffle cannot follow batch: the order would depend on the batch size. Put shuffle first")
        if isinstance(stage, Filter):
            raise ValueError("filter cannot follow batch: ranks would take unequal numbers of steps. Put filter first")
    if isinstance(stage, Shuffle) and after(Shuffle):
        raise ValueError("this dataset is shuffled already. For a better mix, raise buffer_bytes= of the one shuffle")
