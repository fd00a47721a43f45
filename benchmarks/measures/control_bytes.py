"""The TCP bytes that reach or leave the coordinator and the shuffler, for equal rows and windows at three row sizes.

They are the kernel's counts, so they include what Ray adds, such as small objects that it sends inline to their owner.
It needs Linux's `ss`.
"""

import itertools
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.digest import Batch
from benchmarks.measures import Settings, cluster_for
from benchmarks.timing import Figures, rows_per_second, summary
from benchmarks.workload import Data, Workload

ROWS, WINDOWS, EPOCHS = 16_384, 4, 10
ROW_BYTES = (256, 4096, 16_384)
ACTORS = {"coordinator": "ray::FeedCoord", "shuffler": "ray::FeedShuff"}  # how their processes' names start


def write_shard(size: int, path: Path, ids: range) -> Batch:
    rows = np.random.default_rng(ids.start).integers(256, size=(len(ids), size), dtype=np.uint8)
    rows.tofile(path)
    return {"item": rows}


def rows_of(size: int) -> Workload:
    return Workload(f"bytes-{size}", 1, ROWS, partial(write_shard, size))


def measure(settings: Settings) -> Figures:
    if "ray" not in settings.modes:
        return {}
    with cluster_for("ray"):
        counts = {size: _bytes_an_epoch(settings.data(rows_of(size)), size, settings.rounds) for size in ROW_BYTES}
    return {
        f"{actor}, rows of {size:,} bytes": summary([count[actor] for count in counts[size]], "bytes an epoch")
        for actor, size in itertools.product(ACTORS, ROW_BYTES)
    }


def _bytes_an_epoch(data: Data, size: int, rounds: int) -> list[dict[str, float]]:
    import raydata_feed as rf

    rows = rf.read_fixed_length(data.shards, np.dtype([("item", "u1", (size,))]))
    with rf.Feed(rows.shuffle(buffer_bytes=data.rows * size // WINDOWS).batch(256), mode="ray") as feed:
        epochs, totals = itertools.repeat(feed.loader()), []
        for _ in range(1 + rounds):  # the first is a warm-up
            for _ in range(EPOCHS):
                rows_per_second(epochs, data.rows, 0)
            totals.append(_traffic())
    return [{actor: (new[actor] - old[actor]) / EPOCHS for actor in ACTORS} for old, new in itertools.pairwise(totals)]


def _traffic() -> dict[str, int]:
    import psutil

    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    sockets = subprocess.check_output(["ss", "--tcp", "--info", "--numeric", "--processes", "--oneline"], text=True)
    totals = dict.fromkeys(ACTORS, 0)
    for line, (actor, name) in itertools.product(sockets.splitlines(), ACTORS.items()):
        if (owner := re.search(rf'"{name}[^"]*",pid=(\d+)', line)) and int(owner[1]) in ours:
            totals[actor] += sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", line)))
    if not all(totals.values()):
        raise RuntimeError(f"the traffic is {totals}, so an actor was not found. This needs an embedded cluster")
    return totals
