"""What the tests of failures share: data large enough for the object store, and ways to find and kill actors."""

import contextlib
import hashlib
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from feeding import FEATURES

import raydata_feed as rf

ROWS = 4000


def write_data(folder, compression=None):
    """16 MB that do not compress. Ray keeps anything under 100 KiB with its owner, where no kill would reach it."""
    noise = random.Random(0)
    for shard in range(8):
        with rf.TFRecordWriter(os.path.join(folder, f"shard-{shard}"), compression=compression) as writer:
            for id in range(shard * ROWS // 8, (shard + 1) * ROWS // 8):
                writer.write({"id": id, "blob": noise.randbytes(3000 + id * 37 % 2000)})
    return folder


def before(row, rng):
    return row | {"before": int(rng.integers(1 << 60))}


def after(row, rng):
    return row | {"after": int(rng.integers(1 << 60))}


def pipeline(folder):
    """Several windows an epoch, and a seeded stage on each side of the shuffle."""
    rows = rf.read_tfrecord(folder, FEATURES).random_map(before)
    return rows.shuffle(seed=3, buffer_bytes=5 << 20).random_map(after).batch(50)


def steps(loader, until=1 << 60):
    """For each step, its epoch, its ids, a digest of all its values, and the checkpoint after it."""
    for batch in loader.steps(until):
        values = b"".join([batch["before"].tobytes(), batch["after"].tobytes(), *batch["blob"]])
        yield [loader.epoch, batch["id"].tolist(), hashlib.sha256(values).hexdigest(), json.dumps(loader.state_dict())]


def undisturbed(folder, count, trainers=1, **options):
    """Each rank's steps up to step `count`, in local mode."""
    with rf.Feed(pipeline(folder), trainers=trainers, **options) as feed, ThreadPoolExecutor(trainers) as threads:
        return list(threads.map(lambda rank: list(steps(feed.loader(rank), count)), range(trainers)))


class Training:
    """Every rank of a feed, each on a thread, for the length of a `with`."""

    def __init__(self, feed, pause=0.0):
        self.feed, self._pause = feed, pause
        self.taken = [[] for _ in range(feed.trainers)]
        self._threads = ThreadPoolExecutor(feed.trainers)
        self._ranks = [self._threads.submit(self._train, rank) for rank in range(feed.trainers)]

    def _train(self, rank):
        for step in steps(self.feed.loader(rank, timeout=120)):
            self.taken[rank].append(step)
            time.sleep(self._pause)

    def advance(self, count):
        goal = len(self.taken[0]) + count
        wait_for(lambda: len(self.taken[0]) >= goal or any(rank.done() for rank in self._ranks), 150)
        for rank in self._ranks:
            assert not rank.done(), rank.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.feed.request_stop()
        self._threads.shutdown()
        for rank in self._ranks:
            rank.result()


def wait_for(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"it did not happen within {seconds} s"
        time.sleep(0.05)
    return found


def actors(kind="Feed"):
    """Ray's records of the actors that are not dead, and whose class starts with `kind`."""
    from ray._private import state

    found = state.actors().values()
    return [actor for actor in found if actor["ActorClassName"].startswith(kind) and actor["State"] != "DEAD"]


def pids(kind, but=()):
    return sorted({actor["Pid"] for actor in actors(kind) if actor["State"] == "ALIVE"} - set(but))


def kill(pid):
    """Returns whether the process was there."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        return True
    return False
