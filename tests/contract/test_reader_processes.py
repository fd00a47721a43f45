"""Local mode keeps its promises with readers in processes, and moves them there only where that is safe."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pyarrow as pa
import pytest
from feeding import FEATURES, run, with_settings, write_shards

import raydata_feed as rf
from raydata_feed.runtimes.cores import spare_cores


def hasty(data):
    """Its readers move to processes as soon as the survey is done."""
    return with_settings(data, thread_seconds=0, python_thread_seconds=0)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_processes(feed):
    wait_for(lambda: feed.stats()["readers_in"] == "processes")
    return [psutil.Process(reader["pid"]) for reader in feed.stats()["readers"]]


def shared_bytes():
    """Of the feeds' memory that this process has mapped."""
    return sum(each.rss for each in psutil.Process().memory_maps() if "raydata-feed" in each.path)


def wide(count):
    return rf.range(count).map_batches(lambda batch: {**batch, "x": np.repeat(batch["id"][:, None], 500, 1)})


def test_the_order_is_that_of_threads_through_the_move_a_kill_and_resizing(tmp_path):
    data = (
        rf.read_tfrecord(write_shards(tmp_path, [900, 1100, 700], "gzip"), FEATURES)
        .shuffle(buffer_bytes=20_000)
        .random_map(lambda row, rng: {"id": row["id"] * 1000 + int(rng.integers(1000)), "x": np.ones(300)})
        .batch(20)
    )
    expected = [values for _, [values], _ in run(data, epochs=2, readers_in="threads")]
    with rf.Feed(hasty(data), epochs=2, readers=1, prefetch_bytes=1) as feed:
        found = []
        for batch in (loader := feed.loader()).steps(len(expected)):
            found.append(batch["id"].tolist())
            if loader.step == 5:
                wait_for_processes(feed)
                feed.resize(2)
            elif loader.step == 100:
                wait_for_processes(feed)[0].kill()
        assert found == expected
        wait_for(lambda: feed.stats()["readers_lost"] == 1)


def test_batches_are_the_trainers_own_and_outlast_the_feed():
    before = shared_bytes()
    with rf.Feed(wide(20_000).shuffle(buffer_bytes=8 << 20).batch(100), readers_in="processes", epochs=2) as feed:
        readers, loader, kept = wait_for_processes(feed), feed.loader(), []
        for batch in loader.steps(400):
            assert (batch["x"] == batch["id"][:, None]).all()
            batch["x"] += 1
            kept += [batch] if loader.step % 150 == 0 else []
        del batch
    assert not any(reader.is_running() for reader in readers)
    assert [(batch["x"] == batch["id"][:, None] + 1).all() for batch in kept] == [True, True]
    assert shared_bytes() - before <= 2 * (10 << 20)  # the two chunks that those batches lie in


def test_a_forked_child_keeps_the_batch_that_its_parent_drops():
    script = """
import os, numpy as np, raydata_feed as rf
data = rf.range(4000).map_batches(lambda batch: {**batch, "x": np.repeat(batch["id"][:, None], 500, 1)})
data = data.shuffle(buffer_bytes=1 << 20).batch(100)
with rf.load(data, readers_in="processes", readers=1, prefetch_bytes=1) as loader:
    batch, (go, say_go) = next(iter(loader)), os.pipe()
    expected = batch["x"].copy()
    if not (child := os.fork()):
        os.read(go, 1)
        os._exit(int((batch["x"] != expected).any()))
    for batch in loader.steps(200):
        pass
os.write(say_go, b"!")
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_generator_stays_in_this_process_while_its_map_moves():
    moved, yielded = threading.Event(), []

    def rows():
        for id in range(300):
            assert id != 100 or moved.wait(60)
            yielded.append(id)
            yield {"id": id}

    data = rf.from_generator(rows).map(lambda row: {"id": row["id"] * 2})
    with rf.Feed(hasty(data.batch(10)), epochs=1, readers=1) as feed:
        wait_for_processes(feed)
        moved.set()
        assert [id for batch in feed.loader() for id in batch["id"]] == list(range(0, 600, 2))
    assert yielded == list(range(300))


def test_a_queue_feeds_processes():
    queue = rf.FIFOQueue(100)
    queue.enqueue_many([{"id": id} for id in range(50)])
    data = rf.from_queue(queue).map(lambda row: {**row, "pid": os.getpid()}).batch(10)
    with rf.Feed(data, readers_in="processes", epochs=1, readers=1) as feed:
        [reader] = wait_for_processes(feed)
        queue.enqueue_many([{"id": id} for id in range(50, 100)])
        queue.close()
        batches = list(feed.loader())
    assert [id for batch in batches for id in batch["id"]] == list(range(100))
    assert batches[-1]["pid"][-1] == reader.pid


def test_a_mixture_moves_though_its_generator_cannot_be_pickled():
    def rows(lock=threading.Lock()):  # noqa: B008
        yield from ({"id": id} for id in range(50))

    data = rf.mix([rf.from_generator(rows), rf.range(50)], [1, 1], until="all").map(lambda row: row).batch(10)
    with rf.Feed(hasty(data), epochs=1, readers=1) as feed:
        wait_for_processes(feed)
        assert sorted(id for batch in feed.loader() for id in batch["id"]) == sorted([*range(50)] * 2)


def locked():
    lock = threading.Lock()
    return lambda row: {**row, "locked": lock.locked()}


def holding_a_queue():
    queue = rf.FIFOQueue(1)  # pickling it would start Ray
    return lambda row: {**row, "queued": queue is not None}


def counting():
    numbers = itertools.count()
    return lambda row: {**row, "number": next(numbers)}


def reading_a_setting():
    return lambda row: {**row, "limit": sys.getrecursionlimit()}


def reading_a_setting_and_drawing():
    return lambda row: {**row, "limit": sys.getrecursionlimit(), "noise": np.random.rand()}


def holding_a_huge_array():
    array = np.broadcast_to(np.uint8(1), 1 << 50)  # pickling would write it out
    return lambda row: {**row, "x": array[row["id"]]}


@pytest.mark.parametrize(
    ("make", "readers_in", "cause"),
    [
        (locked, None, "cannot be pickled"),
        (holding_a_queue, None, "refers to a queue"),
        (locked, "processes", "cannot be pickled"),
        pytest.param(counting, None, "gives other rows in another process", marks=pytest.mark.slow),
        pytest.param(reading_a_setting, None, "gives other rows in another process", marks=pytest.mark.slow),
        (reading_a_setting_and_drawing, None, "gives other rows in another process"),
        (holding_a_huge_array, None, "would take 1073741824 MiB or more"),
    ],
)
def test_a_function_that_cannot_move_runs_on_threads_and_the_feed_says_so(caplog, request, make, readers_in, cause):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 1)
    request.addfinalizer(lambda: sys.setrecursionlimit(limit))
    before = psutil.Process().children()
    with rf.Feed(hasty(rf.range(100).map(make()).batch(10)), epochs=1, readers_in=readers_in) as feed:
        wait_for(lambda: cause in caplog.text)
        assert [id for batch in feed.loader() for id in batch["id"]] == list(range(100))
        assert feed.stats()["readers_in"] == "threads"
        assert set(psutil.Process().children()) <= set(before)


def test_a_function_that_draws_fresh_random_numbers_moves(caplog):
    with rf.Feed(hasty(rf.range(100).map(lambda row: {"x": np.random.rand()}).batch(10)), readers=1) as feed:
        assert len(wait_for_processes(feed)) == 1
    assert not caplog.text


def test_the_move_loses_and_repeats_no_row_where_a_function_makes_rows_of_random_sizes():
    def grown(batch):  # the sample's rows stay small, so each lane comes in many pieces
        sizes = np.random.randint(1, 4000 if len(batch["id"]) and batch["id"].max() > 5000 else 2, len(batch["id"]))
        return {"id": batch["id"], "text": ["x" * size for size in sizes]}

    data = with_settings(rf.range(10_000).map_batches(grown), stage_sample=1).shuffle(buffer_bytes=200_000)
    with rf.Feed(hasty(data.batch(10)), epochs=1, readers=1, prefetch_bytes=1) as feed:
        wait_for_processes(feed)
        assert sorted(id for batch in feed.loader() for id in batch["id"]) == list(range(10_000))
        wait_for(lambda: "raydata-feed-reader" not in {thread.name for thread in threading.enumerate()})


def test_readers_map_the_file_of_a_memmap_and_copy_nothing(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(200).reshape(50, 4))
    view = np.load(tmp_path / "a.npy", mmap_mode="r")[:9:-2, 1:]
    huge = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=1 << 38)
    huge[5] = 7
    data = rf.range(20).map(lambda row: {"x": view[row["id"]], "y": huge[row["id"]]}).batch(20)
    with rf.load(data, readers_in="processes", readers=1) as loader:
        batch = next(iter(loader))
        assert loader.stats()["readers_in"] == "processes"
    assert np.array_equal(batch["x"], view) and np.array_equal(batch["y"], huge[:20])


TRAINING_MODULE = """
import functools, raydata_feed as rf, settings
print("it runs")

def scaled(row):
    return {"x": settings.scaled(row["id"])}

@functools.cache
def three():
    return 3

for function in scaled, lambda row: {"x": row["id"] * three()}:
    with rf.load(rf.range(3).map(function).batch(3), readers_in="processes", readers=1) as loader:
        print(next(iter(loader))["x"].tolist(), loader.stats()["readers_in"])
"""


def test_a_module_may_train_or_parse_arguments_as_it_is_imported(tmp_path):
    (tmp_path / "training.py").write_text(TRAINING_MODULE)
    (tmp_path / "settings.py").write_text("import sys\nscale = int(sys.argv[1])\ndef scaled(x): return x * scale")
    (tmp_path / "main.py").write_text("import training")
    output = subprocess.check_output([sys.executable, tmp_path / "main.py", "3"], text=True, timeout=60)
    assert output.splitlines() == ["it runs", "[0, 3, 6] processes", "[0, 3, 6] threads"]


def test_a_replacement_starts_as_the_first_reader_did_even_if_the_system_refuses_at_first(tmp_path, monkeypatch):
    def where(row):
        return {"where": f"{os.getcwd()} {os.environ.get('FEED_TEST')}", "pid": os.getpid()}

    with rf.Feed(rf.range(100).map(where).batch(100), readers_in="processes", readers=1, prefetch_bytes=1) as feed:
        [reader], steps = wait_for_processes(feed), feed.loader().steps(10**6)
        expected = set(next(steps)["where"])
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("FEED_TEST", "changed")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(tmp_path / "missing"))
            reader.kill()
            wait_for(lambda: feed.stats()["readers_lost"] > 1)
        assert set(next(batch for batch in steps if reader.pid not in batch["pid"])["where"]) == expected


def test_a_small_job_and_one_that_asks_for_threads_start_no_process():
    data = rf.range(1000).map(lambda row: {"pid": os.getpid()})
    assert {row["pid"] for row in data} == {os.getpid()}
    with rf.load(hasty(data.batch(10)), readers_in="threads") as loader:
        assert {pid for batch in loader.steps(500) for pid in batch["pid"]} == {os.getpid()}


def test_a_reader_process_has_one_thread_a_library_and_logs_through_the_feed(caplog, capfd):
    def look(row):
        logging.getLogger("raydata_feed").warning("from a reader")
        warnings.warn("unwanted", stacklevel=1)
        return {"threads": pa.cpu_count()}

    warnings.filterwarnings("ignore", "unwanted")
    with rf.load(rf.range(4).map(look).batch(4), readers_in="processes", readers=1) as loader:
        assert next(iter(loader))["threads"].tolist() == [1] * 4
    assert "from a reader" in caplog.text and "unwanted" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_record_that_kills_its_reader_is_named():
    data = rf.range(200).map(lambda row: os._exit(1) if row["id"] == 150 else row).batch(10)
    with (
        pytest.raises(rf.DataError, match="3 readers in turn died here, while row 150 of range"),
        rf.load(with_settings(data, stage_sample=4), readers_in="processes") as loader,
    ):
        list(loader)


SCRIPT = """
import sys, time, raydata_feed as rf
print("the script runs", flush=True)
data = rf.range(10**6).map(lambda row: sum(range(10**12)) if row["id"] == 50_001 else row).batch(10)
loader = rf.load(data, readers_in="processes", readers=1)
next(iter(loader))
try:
    print(loader.stats()["readers"][0]["pid"], flush=True)
    sys.stdin.read()
except KeyboardInterrupt:
    assert len(list(loader.steps(100))) == 99 and not loader.stats()["readers_lost"]
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, *(pytest.param(each, marks=pytest.mark.slow) for each in (2, 0))])
def test_a_script_needs_no_main_guard_and_leaves_nothing_however_it_ends(tmp_path, ending):
    (tmp_path / "train.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py"], text=True, start_new_session=True, **pipes
    ) as script:
        assert script.stdout.readline() == "the script runs\n"
        reader = psutil.Process(int(script.stdout.readline()))
        assert not [each.path for each in reader.memory_maps() if each.path.startswith("/dev/shm")]
        time.sleep(0.2)
        os.killpg(script.pid, ending)
        assert script.communicate(timeout=60) == ("", "")  # the reader holds these pipes too, until it has ended
    assert script.returncode == (-ending if ending == signal.SIGKILL else 0)


@pytest.mark.parametrize(("cores", "trainers", "readers"), [(1, 1, 1), (2, 1, 2), (4, 1, 3), (32, 8, 24), (8, 8, 4)])
def test_default_readers_leave_the_trainers_their_cores(cores, trainers, readers):
    assert spare_cores(cores, trainers) == readers


def test_default_readers_follow_the_affinity():
    script = (
        "import os, raydata_feed as rf; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "assert len(rf.Feed(rf.range(9)).stats()['readers']) == 1"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_readers_in_is_checked():
    with pytest.raises(ValueError, match="'threads' or 'processes'"):
        rf.Feed(rf.range(9), readers_in="process")
    with pytest.raises(ValueError, match="needs mode='local'"):
        rf.Feed(rf.range(9), mode="ray", readers_in="threads")
