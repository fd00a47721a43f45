"""The drivers and trainers that test_network.py runs on its hosts. Times are those of the machine's one clock."""

import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import numpy as np
from failing_job import say

import raydata_feed as rf


def dataset(rows, row_bytes, batch):
    def widen(batch):
        return {"id": batch["id"], "x": batch["id"].repeat(row_bytes // 8).reshape(len(batch["id"]), -1)}

    return rf.range(rows).map_batches(widen).shuffle(seed=1).batch(batch)


def drive(path, shape, options):
    """Leaves a pickled loader for each rank at `path`, and requests a stop when it is told to."""
    with rf.Feed(dataset(*shape), mode="ray", **options) as feed:

        def stop_when_told():
            if os.read(0, 1):  # input() would hold a lock that Python needs when it exits
                feed.request_stop()

        def report_lost_readers():
            while not feed.stats()["readers_lost"]:
                time.sleep(0.5)
            say({"lost a reader": time.monotonic()})

        Path(path).write_bytes(pickle.dumps([pickle.dumps(feed.loader(rank)) for rank in range(feed.trainers)]))
        say({"readers": len(feed.stats()["readers"])})
        for work in (stop_when_told, report_lost_readers):
            threading.Thread(target=work, daemon=True).start()
        try:
            feed.join()
            say({"error": None, "readers_lost": feed.stats()["readers_lost"]})
        except rf.FeedError as error:
            say({"error": f"{type(error).__name__}: {error}", "at": time.monotonic()})


def train(path, rank, shape, pause):
    """Checks every batch. It tells of the first, of one that ends a long wait, of the loop's end and of the close."""
    ids, error, last = [], None, None
    with pickle.loads(pickle.loads(Path(path).read_bytes())[rank]) as loader:
        try:
            for batch in loader.steps(1 << 60):
                assert (batch["x"] == batch["id"][:, None]).all() and batch["x"][0].nbytes == shape[1]
                if last is None or time.monotonic() - last > 15:
                    say("resumed" if ids else "training")
                ids += batch["id"].tolist()
                last = time.monotonic()
                time.sleep(pause)
        except rf.FeedError as caught:
            error = str(caught)
        epochs = np.split(np.array(ids), range(shape[0], len(ids), shape[0]))
        repeats = sum(len(epoch) - len(set(epoch)) for epoch in epochs)
        say({"error": error, "rows": len(ids), "repeats": repeats, "at": time.monotonic()})
    say({"closed": time.monotonic()})


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
