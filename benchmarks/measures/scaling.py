"""The rows per second of 16 readers over those of one, where a stage sleeps in place of computing."""

import itertools
import os
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.encoding import write_examples
from benchmarks.measures import Settings, cluster_for
from benchmarks.timing import Figures, rows_per_second, summary
from benchmarks.workload import Data, Workload

READERS, ROWS, ROW_SECONDS = 16, 64_000, 100e-6
START_SECONDS = 60.0  # for every reader to have delivered rows


def write_shard(path: Path, ids: range) -> Batch:
    return write_examples(path, {"id": np.array(ids, np.int64)})


FILES = {
    "64 files": Workload("ids-64", 1, ROWS, write_shard, shards=64),
    "one file": Workload("ids-1", 1, ROWS, write_shard, shards=1),
}


def measure(settings: Settings) -> Figures:
    figures = {}
    for mode in settings.modes:
        with cluster_for(mode):
            for files, place in itertools.product(FILES, ("before", "after")):
                data, case = settings.data(FILES[files]), f"{mode}, {files}, {place} shuffle"
                [one] = _rates(data, mode, place, 1, settings.seconds, 1)
                many = _rates(data, mode, place, READERS, settings.seconds, settings.rounds)
                figures[f"{case}: one reader"] = summary([one], "rows/s")
                figures[f"{case}: {READERS} over one"] = summary([rate / one for rate in many], "")
    return figures


def _pipeline(data: Data, place: str) -> Any:
    import raydata_feed as rf

    def sleep(batch: Batch) -> Batch:
        time.sleep(len(batch["id"]) * ROW_SECONDS)
        return {**batch, "reader": np.full(len(batch["id"]), hash((os.getpid(), threading.get_ident())))}

    rows = rf.read_tfrecord(data.shards, {"id": rf.FixedLen("int64")})
    return (rows.map_batches(sleep).shuffle() if place == "before" else rows.shuffle().map_batches(sleep)).batch(256)


def _rates(data: Data, mode: str, place: str, readers: int, seconds: float, rounds: int) -> list[float]:
    import raydata_feed as rf

    with rf.Feed(_pipeline(data, place), mode=mode, readers=readers) as feed:
        loader, seen = feed.loader(), set()
        deadline = time.monotonic() + (START_SECONDS if mode == "ray" else seconds)
        while not seen or (len(seen) < readers and time.monotonic() < deadline):
            seen.update(*(batch["reader"].tolist() for batch in loader))
        epochs = itertools.repeat(loader)
        if readers > 1:
            rows_per_second(epochs, data.rows, seconds / 4)
        return [rows_per_second(epochs, data.rows, seconds) for _ in range(rounds)]
