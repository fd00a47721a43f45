"""`head` and `reduce`, which run a dataset's first epoch in this process."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from raydata_feed.api.feed import Feed
from raydata_feed.api.showing import Head

if TYPE_CHECKING:
    from raydata_feed.api.dataset import Dataset

T = TypeVar("T")


def head(rows: Dataset, n: int) -> Head:
    """`rows` has no batches."""
    stages = [stage for part in rows.pipeline.parts() for stage in part.stages]
    # `take` spares the stages all later rows. But it changes the sample, and so what is packed or mapped together.
    if all(stage.row_by_row or stage.shuffles for stage in stages):
        rows = rows.take(n)
    with Feed(rows, epochs=1, prefetch_bytes=1) as feed:
        return Head(islice(feed.loader(), n))


def reduced(dataset: Dataset, initial: T, fn: Callable[[T, Any], T]) -> T:
    if not callable(fn):
        raise TypeError(f"reduce takes a first value and then a function, not {fn!r}. Write reduce(initial, fn)")
    with Feed(dataset, epochs=1) as feed:
        return reduce(fn, feed.loader(), initial)
