"""The time to the first batch when resuming at 90% of an epoch, over that of a fresh start."""

import statistics
import time
from typing import Any

import numpy as np

from benchmarks import clicks
from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.measures import Settings, cluster_for
from benchmarks.timing import Figures, summary

WINDOWS = 25  # which puts 90% in the middle of one
STARTS = {"local": 5, "ray": 1}  # of each kind, a round


def measure(settings: Settings) -> Figures:
    import raydata_feed as rf

    data, figures = settings.data(clicks.CLICKS), {}
    size = data.rows * sum(np.dtype(dtype).itemsize for dtype in clicks.DTYPES.values())

    def dataset() -> Any:
        return clicks.source(data).shuffle(seed=0, buffer_bytes=size // WINDOWS).batch(clicks.BATCH)

    def start(mode: str, checkpoint: Any) -> tuple[float, Batch]:
        began = time.perf_counter()
        with rf.Feed(dataset(), mode=mode, resume=checkpoint) as feed:
            batch = next(iter(feed.loader()))
            return time.perf_counter() - began, batch

    with rf.Feed(dataset()) as feed:
        loader = feed.loader()
        batches = iter(loader)
        for _ in range(int(0.9 * data.rows / clicks.BATCH)):
            next(batches)
        checkpoint, following = loader.state_dict(), digest([next(batches)])

    for mode in settings.modes:
        fresh, resumed = [], []
        with cluster_for(mode):
            start(mode, None)  # imports, and the cluster's first workers
            for _ in range(settings.rounds * STARTS[mode]):
                fresh.append(start(mode, None)[0])
                seconds, batch = start(mode, checkpoint)
                require_same_rows(f"the resumed {mode} feed", digest([batch]), following)
                resumed.append(seconds)
        figures[f"{mode}: fresh"], figures[f"{mode}: resumed"] = summary(fresh, "s"), summary(resumed, "s")
        figures[f"{mode}: resumed over fresh"] = summary([statistics.median(resumed) / statistics.median(fresh)], "")
    return figures
