"""The cache, and changes to the readers in mid-epoch."""

import os
import random
import resource
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from feeding import FEATURES, order, run, seeds, sequence, write_shards

import raydata_feed as rf


def cut_dependent(batch):
    return {"id": batch["id"] * 1000 + len(batch["id"]) % 1000}


@pytest.mark.parametrize("seed", seeds(12, quick=2))
def test_the_order_is_the_same_with_and_without(tmp_path, seed):
    draw, seen = random.Random(seed), []
    folder = write_shards(tmp_path / "data", [130, 0, 90, 200], draw.choice([None, "gzip"]))
    plain = rf.read_tfrecord(folder, FEATURES).map(lambda row: seen.append(1) or {"id": row["id"]})
    choices = [
        lambda data: data.filter(lambda row: row["id"] % 3),
        lambda data: data.map_batches(cut_dependent),
        lambda data: data.skip(25),
        lambda data: data.take(220),
    ]
    for stage in draw.sample(choices, draw.randint(0, 2)):
        plain = stage(plain)
    limit = draw.choice([3000, 1 << 30, 1 << 30])
    cached = plain.cache(max_bytes=limit, folder=tmp_path / "cache")
    later = draw.sample(choices, draw.randint(0, 2))
    size = draw.choice([300, 1 << 20])
    for stage in later + [lambda data: data.shuffle(buffer_bytes=size)] * (seed % 3 > 0):
        plain, cached = stage(plain), stage(cached)
    steps = run(plain.batch(16), epochs=4)
    seen.clear()
    assert run(cached.batch(16), epochs=4, readers=3) == steps
    assert limit < 4000 or len(seen) <= 2 * 420 + 3 * 64  # once, and at most once more for samples and marks
    assert run(cached.batch(16), epochs=4, resume=steps[2][2]) == steps[3:]
    assert not list((tmp_path / "cache").iterdir())


def test_later_epochs_need_no_files_and_count_the_same_skips(tmp_path):
    path = write_shards(tmp_path, [2000]) / "shard-000"
    path.write_bytes(path.read_bytes()[:-6] + b"?" * 6)
    data = rf.read_tfrecord(path, FEATURES, on_error="skip").cache().shuffle(buffer_bytes=20_000)
    expected, ids, files = order(data, epochs=5), [], psutil.Process().num_fds()
    with rf.Feed(data.batch(100), epochs=5, readers=2) as feed:
        loader = feed.loader()
        for epoch in loader.epochs():
            ids += [id for batch in loader for id in batch["id"]]
            if epoch == 1:
                path.unlink()
        assert feed.stats()["rows_skipped"] == 5
    assert ids == expected
    assert psutil.Process().num_fds() <= files


def test_a_disk_that_takes_no_more():
    script = """
import raydata_feed as rf
data = rf.range(300_000).shuffle(buffer_bytes=1 << 20), rf.range(300_000).cache().shuffle(buffer_bytes=1 << 20)
plain, cached = ([batch["id"].tolist() for batch in rf.load(each.batch(999), epochs=3).steps(9999)] for each in data)
assert plain == cached
"""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_001, 500_001))

    subprocess.run([sys.executable, "-B", "-c", script], preexec_fn=limit, check=True)


@pytest.mark.parametrize(
    "data", [rf.range(5).shuffle(), rf.range(5).random_map(lambda row, rng: row), rf.from_generator(list)]
)
def test_what_differs_between_epochs_is_not_cached(data):
    with pytest.raises(ValueError, match=r"which is random|cannot be cached"):
        data.cache()


@pytest.mark.slow
def test_all_of_it_together_through_resizing_and_killed_readers(tmp_path, mode):
    def tokens(batch):
        return {"t": [np.full(id % 300 + 1, id) for id in batch["id"]]}

    parts = [
        rf.read_tfrecord(write_shards(tmp_path / str(compression), [1500, 2500], compression), FEATURES)
        .map_batches(tokens)
        .cache(folder=tmp_path / "cache")
        .shuffle(buffer_bytes=1 << 20)
        .pack("t", 256)
        for compression in (None, "gzip")
    ]
    data = rf.mix(parts, [2, 1], until="all").map_batches(lambda batch: {"id": batch["t"].sum(axis=1)}).batch(200)
    expected, found, pids = [id for _, id in sequence(run(data, epochs=2))], [], set()
    with rf.Feed(data, mode=mode, epochs=2, readers=2, prefetch_bytes=1) as feed:
        loader = feed.loader()
        for batch in loader.steps(10**6):
            found += batch["id"].tolist()
            if readers := {2: 4, 12: 1, 40: 2}.get(loader.step):
                feed.resize(readers=readers)
                pids |= {reader["pid"] for reader in feed.stats()["readers"]}
                assert len(feed.stats()["readers"]) == readers or loader.step == 40
            if loader.step == 20 and mode == "ray":
                os.kill(feed.stats()["readers"][0]["pid"], signal.SIGKILL)
        assert feed.stats()["readers_lost"] == (mode == "ray")
    assert found == expected
    assert not psutil.wait_procs([psutil.Process(pid) for pid in pids - {os.getpid()} if psutil.pid_exists(pid)], 10)[1]
    assert not list((tmp_path / "cache").iterdir())
