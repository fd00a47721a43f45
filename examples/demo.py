"""Feeds TFRecord shards to two trainer processes from an embedded Ray cluster.

It reads the files that the environment variable DATA names (a file, folder or glob), or else writes samples.
"""

import hashlib
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

import raydata_feed as rf

TRAINERS = 2
BATCH = 256
SAMPLE_ROWS, SAMPLE_SHARDS, SAMPLE_EPOCHS = 50_000, 8, 5
KEY = "demo_key"  # the column that holds each row's file and offset


@dataclass
class Tally:
    """Which rows were seen, in constant memory: the sum of their keys' hashes does not depend on their order."""

    rows: int = 0
    digest: int = 0

    def add(self, keys: np.ndarray) -> None:
        self.rows += len(keys)
        self.digest += sum(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) for key in keys)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.rows + other.rows, self.digest + other.digest)


@dataclass
class Report:
    pid: int
    steps: int
    epochs: list[Tally]
    began: float
    ended: float


def say(text: str) -> None:
    # One write a line, so that the lines of several processes do not run into each other.
    print(f"{text}\n", end="", flush=True)


def write_samples(folder: str) -> None:
    say(f"Writing {SAMPLE_ROWS:,} sample rows in {SAMPLE_SHARDS} shards")
    rng = np.random.default_rng(0)
    columns = {"x": rng.random((SAMPLE_ROWS, 8), np.float32), "label": rng.integers(0, 10, SAMPLE_ROWS)}
    rf.write_tfrecord(rf.from_arrays(columns), folder, shards=SAMPLE_SHARDS)


def read_in_order(rows: rf.Dataset) -> Tally:
    say("Reading the files once in order, to check the trainers' rows against")
    tally, shown = Tally(), time.monotonic()
    for batch in rows.batch(BATCH):
        if not tally.rows:
            say(f"  columns: {', '.join(name for name in batch if name != KEY)}")
        tally.add(batch[KEY])
        if time.monotonic() - shown > 2:
            shown = time.monotonic()
            say(f"  {tally.rows:,} rows so far")
    return tally


def train(loader: rf.Loader) -> Report:
    """A trainer process. A real one would run its model where this one tallies keys."""
    tallies = []
    with loader:
        for epoch in loader.epochs():
            if epoch == 0:
                began = shown = time.monotonic()
            tallies.append(tally := Tally())
            for batch in loader:
                tally.add(batch[KEY])
                if loader.epoch_complete or time.monotonic() - shown > 2:
                    shown = time.monotonic()
                    say(f"  rank {loader.rank}  epoch {epoch}  step {loader.step:,}  {tally.rows:,} rows")
        return Report(os.getpid(), loader.step, tallies, began, time.monotonic())


def feed_trainers(rows: rf.Dataset, epochs: int) -> list[Report]:
    say(f"Starting an embedded Ray cluster and {TRAINERS} trainer processes")
    data = rows.shuffle(seed=0).batch(BATCH)
    spawn = multiprocessing.get_context("spawn")  # a process that has joined Ray must not fork
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(TRAINERS)]
        feed = stack.enter_context(rf.Feed(data, mode="ray", address="local", trainers=TRAINERS, epochs=epochs))
        running = [process.submit(train, feed.loader(rank)) for rank, process in enumerate(processes)]
        reports = [trainer.result() for trainer in running]
        feed.join()
        # The trainers leave the cluster before it ends.
        for process in processes:
            process.shutdown()
    return reports


def summarise(reports: list[Report], expected: Tally, epochs: int) -> bool:
    """Prints the summary, and returns whether the feed kept its promises."""
    say(f"\nSummary of {epochs} epoch(s) of {expected.rows:,} rows")
    counts = [sum(tally.rows for tally in report.epochs) for report in reports]
    for rank, (report, count) in enumerate(zip(reports, counts, strict=True)):
        say(f"  rank {rank} (process {report.pid}): {count:,} rows in {report.steps:,} steps")
    seconds = max(report.ended for report in reports) - min(report.began for report in reports)
    say(f"  {sum(counts) / seconds:,.0f} rows/s once a trainer had connected, with a hash of every row's key in Python")
    seen = [sum(tallies, Tally()) for tallies in zip(*(report.epochs for report in reports), strict=True)]
    checks = {
        "each row once in every epoch": seen == [expected] * epochs,
        "equal steps on all ranks": len({report.steps for report in reports}) == 1,
    }
    for claim, holds in checks.items():
        say(f"  {claim}: {'yes' if holds else 'NO'}")
    return all(checks.values())


def run(paths: str, epochs: int) -> bool:
    rows = rf.read_tfrecord(paths, key_column=KEY)
    expected = read_in_order(rows)
    if not expected.rows:
        raise rf.DataError("these files hold no records", paths)
    return summarise(feed_trainers(rows, epochs), expected, epochs)


def main() -> bool:
    if paths := os.environ.get("DATA"):
        return run(paths, epochs=1)
    with tempfile.TemporaryDirectory(prefix="rf-demo-") as folder:
        write_samples(folder)
        return run(folder, SAMPLE_EPOCHS)


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except (rf.FeedError, OSError, ValueError) as error:
        sys.exit(f"demo: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
