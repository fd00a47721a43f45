"""The cache that lasts: it is found again, is never stale or half-written, and stays within its bounds."""

import fcntl
import json
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from feeding import FEATURES, order, run, seeds, with_settings, write_shards
from PIL import Image

import raydata_feed as rf
from raydata_feed.reader.named_cache import store


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "raydata-feed"


def epoch(data, column="id", **options):
    """One epoch's values, and the feed's stats."""
    with rf.Feed(data.batch(1000), epochs=1, **options) as feed:
        return [value for batch in feed.loader() for value in batch[column].tolist()], feed.stats()


def is_hit(stats):
    return stats["cache_hits"] > 0 and stats["cache_misses"] == 0


def rows_size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.rows"))


@pytest.mark.parametrize("seed", seeds(5, quick=1))
def test_a_later_run_finds_it_and_has_the_same_order(tmp_path, seed):
    draw = random.Random(seed)
    plain = rf.read_tfrecord(write_shards(tmp_path / "data", [130, 0, 90, 200], draw.choice([None, "gzip"])), FEATURES)
    plain = plain.map(lambda row: {"id": row["id"]})
    choices = [
        lambda data: data.filter(lambda row: row["id"] % 3),
        lambda data: data.map_batches(lambda batch: {"id": batch["id"] * 1000 + len(batch["id"]) % 1000}),
        lambda data: data.skip(25),
        lambda data: data.take(220),
    ]
    for stage in draw.sample(choices, draw.randint(0, 2)):
        plain = stage(plain)
    cached = plain.cache(name="rows")
    # Other pipelines under the same name, which cut the same rows elsewhere.
    for later, size in [(draw.sample(choices, draw.randint(0, 1)), size) for size in (300, None, 1 << 20)]:

        def finished(data, seed, later=later, size=size):
            for stage in later:
                data = stage(data)
            return data.shuffle(seed=seed, buffer_bytes=size) if size else data

        assert epoch(finished(cached, 0), readers=1)[0] == order(finished(plain, 0))
        ids, stats = epoch(finished(cached, 1), readers=3)
        assert ids == order(finished(plain, 1)) and is_hit(stats)
    steps = run(finished(plain, 2).batch(16), epochs=2)
    assert run(finished(cached, 2).batch(16), epochs=2, resume=steps[1][2]) == steps[2:]


@pytest.mark.slow
def test_another_mode_and_place_in_a_mixture_find_it(tmp_path, mode):
    def tokens(row):
        return {"t": [row["id"]] * (row["id"] % 11)}

    plain = rf.read_tfrecord(write_shards(tmp_path / "data", [500, 700], "gzip"), FEATURES).map(tokens)
    plain = plain.pack("t", 8, too_long="drop")
    cached, other = plain.cache(name="packed", folder=tmp_path / "cache"), rf.from_items([{"t": [1]}] * 9).pack("t", 8)
    first = epoch(cached, "t")[1]
    found, stats = epoch(rf.mix([other, cached], [1, 1000], until="all"), "t", mode=mode, readers=2)
    assert found == order(rf.mix([other, plain], [1, 1000], until="all"), column="t") and is_hit(stats)
    stats = epoch(cached, "t", mode=mode, readers=2, readers_in="processes")[1]
    assert is_hit(stats) and stats["tokens_dropped"] == first["tokens_dropped"] > 0


@pytest.mark.slow
def test_a_source_is_the_same_once_it_has_been_read(tmp_path):
    rows = rf.from_items([{"id": id, "text": f"row {id}"} for id in range(50)])
    rf.write_parquet(rows, tmp_path / "parquet")
    (tmp_path / "a.csv").write_text("id,text\n1,a\nid,text\n2,b\n")
    (tmp_path / "a.jsonl").write_text('{"id": 1, "more": {"a": [1]}}\n{"id": 2}\n')
    np.save(tmp_path / "a.npy", np.arange(64, dtype=np.uint16))
    (tmp_path / "images" / "cat").mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(tmp_path / "images" / "cat" / "a.png")
    with pa.ipc.new_file(tmp_path / "a.arrow", pa.schema([("id", pa.int64())])) as writer:
        writer.write_table(pa.table({"id": [1, 2]}))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.csv", "0.txt")
    for make in [
        lambda: rf.read_arrow(tmp_path / "a.arrow"),
        lambda: rf.read_webdataset(tmp_path / "a.tar"),
        lambda: rf.read_fixed_length(tmp_path / "a.csv", [("x", "u1", (4,))]),
        lambda: rows,
        lambda: rf.read_parquet(tmp_path / "parquet"),
        lambda: rf.read_csv(tmp_path / "a.csv"),
        lambda: rf.read_jsonl(tmp_path / "a.jsonl"),
        lambda: rf.read_text(tmp_path / "a.csv"),
        lambda: rf.read_numpy(tmp_path / "a.npy"),
        lambda: rf.read_tokens(tmp_path / "a.npy", length=10),
        lambda: rf.read_images(tmp_path / "images").decode_image("image", size=2),
        lambda: rf.from_files(tmp_path / "a.csv", lambda file: ({"line": line} for line in file)),
        lambda: rf.from_source([{"id": 1}, {"id": 2}]),
    ]:
        data, tables = make().cache(name="rows"), []
        for number, each in enumerate([data, data, make().cache(name="rows")]):
            with rf.Feed(each.batch(100), epochs=1, readers=1) as feed:
                tables.append((pa.concat_tables(feed.loader(format="arrow")), feed.stats()["rows_ignored"]))
                assert is_hit(feed.stats()) == (number > 0), data
        assert tables[0] == tables[1] == tables[2]


def test_changed_files_are_read_again(tmp_path):
    path = tmp_path / "data" / "a.jsonl"
    path.parent.mkdir()
    for last in (1, 2):
        path.write_text('{"id": 0}\n' * 5000 + f'{{"id": {last}}}\n')
        os.utime(path, ns=(10**18, 10**18))  # the same size and time
        data = rf.read_jsonl(path.parent).cache(name="rows", folder=path.parent, version=1)
        assert epoch(data)[0][-1] == last and is_hit(epoch(data)[1])
    path.write_text('{"id": 3}\n')
    with pytest.raises(rf.DataError, match="the file changed"):
        epoch(data)


def test_files_that_a_function_reads_count_and_those_that_it_writes_do_not(tmp_path):
    table, log = tmp_path / "tables" / "offset", tmp_path / "log"
    table.parent.mkdir()
    folder = str(table.parent)

    def add(row):
        with log.open("a") as file:
            file.write(".")
        with open(os.path.join(folder, "offset")) as file:
            return {"id": row["id"] + int(file.read()) * (row["id"] == 1)}  # the sample does not have this row

    data = rf.range(200).map(add).cache(name="rows")
    for offset in (10, 200):
        table.write_text(str(offset))
        assert epoch(data)[0][1] == 1 + offset and is_hit(epoch(data)[1])


def test_what_cannot_be_looked_into_needs_a_version(tmp_path):
    (tmp_path / "a").write_text("a")
    with open(tmp_path / "a") as file:
        unpicklable = rf.range(3).map(lambda row: {"id": row["id"] + file.closed})
        loading = rf.from_items([{"id": "a"}]).load_files("id", root=tmp_path)
        for data in (unpicklable, loading):
            with pytest.raises(ValueError, match=r"could go stale.* Give it a version="):
                epoch(data.cache(name="rows"))
            assert [is_hit(epoch(data.cache(name="rows", version=each))[1]) for each in "aab"] == [False, True, False]
    for options in [{"name": "../up"}, {"name": ""}, {"name": 1}, {"version": 1}]:
        with pytest.raises(ValueError, match="name"):
            rf.range(3).cache(**options)


def test_skips_are_counted_and_logged_again(tmp_path, caplog):
    path = write_shards(tmp_path / "data", [3000]) / "shard-000"
    path.write_bytes(path.read_bytes()[:-6] + b"?" * 6)
    data = rf.read_tfrecord(path, FEATURES, on_error="skip").cache(name="rows").shuffle(buffer_bytes=100_000)
    first, stats = epoch(data)
    messages = list(caplog.messages)
    caplog.clear()
    second, again = epoch(data)
    assert first == second and stats["rows_skipped"] == again["rows_skipped"] == 1 and is_hit(again)
    assert caplog.messages == messages and "shard-000" in messages[0]


@pytest.mark.parametrize("held", [0, store.HELD_BYTES])
def test_damage_to_its_files_costs_only_time(home, monkeypatch, held):
    monkeypatch.setattr(store, "HELD_BYTES", held)
    data, draw = rf.range(100_000).cache(name="rows"), random.Random(held)
    for suffix, cut in [("rows", False), ("rows", True), ("index", False), ("index", True)]:
        rf.clear_cache("rows")
        epoch(data, readers=1)
        [file] = home.rglob(f"*.{suffix}")
        content, place = file.read_bytes(), draw.randrange(file.stat().st_size - 40)
        file.write_bytes(content[:place] + (b"" if cut else b"?" * 40 + content[place + 40 :]))
        ids, stats = epoch(data)
        assert ids == list(range(100_000)) and stats["cache_misses"]
        assert is_hit(epoch(data)[1])


def test_it_is_private_bounded_and_can_be_cleared(home):
    def data(count):
        return rf.range(count).cache(name="rows", max_bytes=2_500_000)  # a row takes 20 bytes

    for count in (50_000, 50_001, 50_000, 50_002):
        epoch(data(count))
        assert rows_size(home) <= 2_500_000
    assert is_hit(epoch(data(50_000))[1]) and not is_hit(epoch(data(50_001))[1])  # the longest unused made way
    assert epoch(data(300_000))[0] == list(range(300_000)) and 1_000_000 < rows_size(home) <= 2_500_000
    stats = epoch(data(300_000))[1]
    assert stats["cache_hits"] and stats["cache_misses"]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in home.rglob("*"))
    (home / "rows" / "mine.txt").write_text("kept")
    assert rf.clear_cache("other") == 0 and rf.clear_cache() > 1_000_000
    assert [path.name for path in home.rglob("*")] == ["rows", "mine.txt"]


def test_readers_that_make_room_at_once_remove_no_more_than_one_would(home):
    def data(count):
        return rf.range(count).cache(name="rows", max_bytes=2_500_000)

    epoch(data(50_000))
    [oldest] = home.rglob("lock")
    os.utime(oldest, (0, 0))
    epoch(data(50_001))
    with oldest.open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a reader holds it that is about to remove those rows
        epoch(data(50_002))
    assert rows_size(oldest.parent) == 0
    assert is_hit(epoch(data(50_001))[1]) and is_hit(epoch(data(50_002))[1])


def test_two_jobs_at_once_and_a_clearing_in_mid_run(home):
    plain = with_settings(rf.range(200_000), window_blocks=50)
    data, both = plain.cache(name="rows", max_bytes=6_000_000), threading.Barrier(2)

    def job(seed):
        both.wait()
        return epoch(data.shuffle(seed=seed, buffer_bytes=200_000), readers=2)[0]

    expected = [order(plain.shuffle(seed=seed, buffer_bytes=200_000)) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(job, (0, 1))) == expected
    assert 0 < rows_size(home) <= 6_000_000
    ids = []
    with rf.load(data.shuffle(buffer_bytes=200_000).batch(1000), epochs=1, prefetch_bytes=1) as loader:
        for batch in loader:
            ids += batch["id"].tolist()
            assert loader.step != 3 or rf.clear_cache("rows")
    assert ids == expected[0]


JOB = """
import json, os, signal, sys
import raydata_feed as rf

WORDS = {"a", "b", "c", "d"}
def size(row):
    return {"id": row["id"] + len(WORDS), "blob": b"x" * 100}

data = rf.from_items([{"id": id, "text": str(id)} for id in range(20_000)]).map(size).cache(name="rows")
with rf.Feed(data.batch(100), epochs=1, readers=2, readers_in="threads", prefetch_bytes=1) as feed:
    ids = []
    for batch in feed.loader():
        ids += batch["id"].tolist()
        if len(ids) == 5000 and sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    assert ids == list(range(4, 20_004))
    print(json.dumps(feed.stats()))
"""


@pytest.mark.slow
def test_other_processes_go_on_from_a_kill_and_a_full_disk():
    def job(what, limit=resource.RLIM_INFINITY):
        def limited():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        done = subprocess.run([sys.executable, "-B", "-c", JOB, what], preexec_fn=limited, stdout=subprocess.PIPE)
        assert done.returncode == -signal.SIGKILL * (what == "kill")
        return json.loads(done.stdout or "{}")

    job("kill")
    first, second, third = job("run", 300_001), job("run"), job("run")
    assert 0 < first["cache_hits"] <= second["cache_hits"] and second["cache_misses"] and is_hit(third)


@pytest.mark.parametrize("join", [rf.concat, rf.zip, lambda data: rf.zip(rf.concat(data))])
def test_the_files_that_a_members_stages_read_count(tmp_path, join):
    last = tmp_path / "last.txt"
    data = rf.range(1000).map(lambda row: {"id": int(last.read_text()) if row["id"] == 993 else 0})
    for value in (1, 22):  # in a row that the sample does not have
        last.write_text(str(value))
        assert sum(epoch(join(data).cache(name="rows"))[0]) == value
    files = join(rf.from_items([{"file": str(last)}]).load_files("file"))
    with pytest.raises(ValueError, match=r"load_files .* version="):
        epoch(files.cache(name="rows"), "file")
    assert epoch(files.cache(name="rows", version=1), "file")[0] == [b"22"]


def test_only_images_that_rows_give_by_path_need_a_version(tmp_path):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(str(path := tmp_path / "a.png"), np.full((1, 1, 3), 7, np.uint8))

    def images(image, **options):
        decoded = rf.from_items([{"id": image}]).decode_image("id", size=1, on_error="skip")
        return epoch(decoded.cache(name="rows", **options))

    assert [is_hit(images({"bytes": path.read_bytes(), "path": "a.png"})[1]) for _ in range(2)] == [False, True]
    with pytest.raises(rf.FeedError, match=r"by its path alone.* version="):
        images({"bytes": None, "path": str(path)})
    assert images({"bytes": None, "path": str(path)}, version=1)[0] == [[[[7, 7, 7]]]]


def test_a_folder_with_a_columns_name_does_not_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("id")
    for run_number in range(2):
        (tmp_path / "id" / str(run_number)).touch()
        assert is_hit(epoch(rf.range(100).hash("id", 7).cache(name="rows"))[1]) == bool(run_number)


def test_runs_that_gained_other_files_do_not_share_the_rows_of_that_epoch(tmp_path):
    def add(name, first):
        (tmp_path / "data").mkdir(exist_ok=True)
        lines = (json.dumps({"ids": [id]}) + "\n" for id in range(first, first + 40))
        (tmp_path / "data" / name).write_text("".join(lines))

    def data(cached=True):
        rows = rf.read_jsonl(tmp_path / "data").take(40).pack("ids", 4)
        return (rows.cache(name="rows") if cached else rows).batch(1)

    def after_a_step():
        with rf.load(data()) as loader:
            list(loader.steps(1))
            return loader.state_dict()

    states = []
    for name, first in [("c.jsonl", 300), ("b.jsonl", 200)]:
        add(name, first)
        states.append(after_a_step())
    add("a.jsonl", 100)
    for state in states:
        found, expected = (
            run(data(cached), "ids", resume=state, allow_changes=True, epochs=2) for cached in (True, False)
        )
        assert found == expected
