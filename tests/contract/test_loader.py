"""The loader's epochs, steps, stops and errors: the same contract for both modes."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest
from feeding import FEATURES, on_every_rank, order, write_shards
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.runtimes.ray.cluster import attach


def ids(batches):
    return [id for batch in batches for id in batch["id"].tolist()]


def test_passes_breaks_steps_and_the_limit(mode):
    data = rf.range(40).shuffle(seed=2)
    expected = order(data, epochs=4)
    with rf.Feed(data.batch(10), mode=mode, epochs=4, readers=2) as feed:
        loader = feed.loader()
        assert ids(loader) == expected[:40]
        assert (loader.epoch, loader.step, loader.epoch_complete) == (0, 4, True)
        assert ids([next(iter(loader))]) == expected[40:50]
        assert not loader.epoch_complete
        assert ids(loader) == expected[80:120]
        assert ids(loader.steps(11)) == expected[120:140]
        assert ids(loader.steps(99)) == expected[140:]
        assert loader.should_stop()
        with pytest.raises(rf.EpochLimitReached):
            iter(loader)
        feed.join(10)
        stats = json.loads(json.dumps(feed.stats()))
    assert (stats["rows_delivered"], stats["rows_dropped"], stats["rows_skipped"]) == (130, 30, 0)
    assert [(reader["pid"] == os.getpid(), bool(reader["node"])) for reader in stats["readers"]] == [
        (mode == "local", True)
    ] * 2


def test_each_pass_over_a_dataset_is_the_next_epoch():
    data = rf.range(25).shuffle()
    assert [row["id"] for _ in range(2) for row in data] == order(data, epochs=2)


def test_batches_are_the_trainers_own(mode):
    arrays = {"id": np.arange(12), "grid": np.ones((12, 2, 3), np.float32), "ragged": [[1] * n for n in range(12)]}
    with rf.load(rf.from_arrays(arrays).shuffle().batch(5), mode=mode, epochs=2, readers=1) as loader:
        for batch in loader.steps(6):
            assert all(column.flags.writeable and column.flags.c_contiguous for column in batch.values())
            assert (batch["grid"] == 1).all()
            assert [row.sum() for row in batch["ragged"]] == batch["id"].tolist()
            for column in (batch["id"], batch["grid"], *batch["ragged"]):
                column[...] = -1
        assert loader.step == 6


def test_arrow_batches_and_stages_after_batch():
    with rf.load(rf.range(5).batch(3), format="arrow") as loader:
        assert list(loader) == [pa.table({"id": [0, 1, 2]}), pa.table({"id": [3, 4]})]
    assert list(rf.range(5).batch(3).map(lambda batch: batch["id"].sum())) == [3, 7]


def test_a_map_that_pads_gives_a_tensor_and_one_that_cuts_does_not():
    data = rf.from_arrays({"x": [np.arange(n) for n in (3, 5, 9)]})
    padded = data.map(lambda row: {"x": np.pad(row["x"][:6], (0, max(0, 6 - len(row["x"]))))})
    assert next(iter(padded.batch(3)))["x"].shape == (3, 6)
    assert next(iter(data.map(lambda row: {"x": row["x"][:2]}).batch(3)))["x"].dtype == object


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.batch(2).shuffle(), "shuffle cannot follow batch"),
        (lambda data: data.batch(2).filter(len), "filter cannot follow batch"),
        (lambda data: data.batch(2).batch(2), "batches already"),
        (lambda data: data.shuffle().shuffle(), "shuffled already"),
        (lambda data: data.batch(0), "at least 1"),
        (lambda data: data.batch(2, remainder="skip"), "'keep', 'drop' or 'pad'"),
        (lambda data: rf.Feed(data.batch(1), trainers=2), "remainder="),
        (lambda data: rf.Feed(data, trainers=2), r"\.batch\(size\)"),
    ],
)
def test_what_cannot_work_is_refused_where_it_is_written(build, message):
    with pytest.raises(ValueError, match=message):
        build(rf.range(5))


def test_a_stop_ends_all_ranks_at_one_step(mode):
    def train(loader):
        for _ in loader.steps(10**9):
            if loader.rank == 1 and loader.step == 25:
                loader.request_stop()
            time.sleep(0.001 * loader.rank)
        return loader.step, loader.should_stop(), json.dumps(loader.state_dict())

    with rf.Feed(rf.range(1000).shuffle().batch(2), mode=mode, trainers=3, readers=1) as feed:
        (ending,) = set(on_every_rank(feed, train))
        feed.join(10)
    assert ending[0] >= 25
    assert ending[1]


def test_a_lone_trainer_stops_at_once():
    with rf.load(rf.range(1000).batch(2)) as loader:
        for _ in loader:
            loader.request_stop()
        assert (loader.step, loader.epoch_complete, list(loader.epochs())) == (1, False, [])


def test_closing_cuts_no_slower_rank_short():
    with rf.Feed(rf.range(1000).batch(2), trainers=2) as feed:
        slow = feed.loader(1)
        with feed.loader(0) as fast:
            list(fast.steps(7))
        assert len(list(slow)) == 7


def test_an_exception_in_a_trainer_reaches_the_others_and_join(mode):
    def train(loader):
        with pytest.raises((rf.FeedError, ZeroDivisionError)) as caught, loader:
            for _ in loader.steps(10**9):
                assert loader.rank or 1 / (3 - loader.step)
        return caught.value

    with rf.Feed(rf.range(100).batch(2), mode=mode, trainers=2, readers=1) as feed:
        own, other = on_every_rank(feed, train)
        with pytest.raises(rf.FeedError, match="rank 0 raised ZeroDivisionError"):
            feed.join(10)
    assert isinstance(own, ZeroDivisionError)
    assert "1 / (3 - loader.step)" in str(other)


def fussy(row):
    if row["id"] == 1501:
        raise KeyError("no such token")
    return row


def test_an_exception_in_a_function_reaches_every_rank_at_one_step(tmp_path, mode):
    def train(loader):
        with pytest.raises(rf.FeedError, match=r"(?s)KeyError.*in fussy.*shard-001, offset \d+"):
            list(loader)
        return loader.step

    data = rf.read_tfrecord(write_shards(tmp_path, [1000, 1000]), FEATURES).map(fussy).batch(10)
    with rf.Feed(data, mode=mode, trainers=2, readers=2) as feed:
        (step,) = set(on_every_rank(feed, train))
    assert 0 < step <= 75


def test_a_data_error_keeps_its_class_and_place(tmp_path, mode):
    path = write_shards(tmp_path, [3000]) / "shard-000"
    whole = path.read_bytes()
    path.write_bytes(whole[:-6] + b"?" + whole[-5:])
    data = rf.read_tfrecord(path, FEATURES).shuffle().batch(8)
    with pytest.raises(rf.DataError, match=r"checksum|CRC") as caught, rf.load(data, mode=mode, readers=1) as loader:
        list(loader)
    assert caught.value.path == str(path)
    assert caught.value.offset + 16 + int.from_bytes(whole[caught.value.offset :][:8], "little") == len(whole)


def test_a_feature_after_the_sample_is_reported(tmp_path):
    with rf.TFRecordWriter(tmp_path / "late") as writer:
        for id in range(3000):
            writer.write({"id": id, "late": 1} if id == 2900 else {"id": id})
    with pytest.raises(rf.DataError, match=r"offset \d+.*'late'"):
        list(rf.read_tfrecord(as_if_large(tmp_path)).batch(100))


def test_prefetch_crosses_epochs_and_stops_at_its_budget():
    def settled(data, **options):
        counts = []
        with rf.load(data.map_batches(lambda b: counts.append(len(b["id"])) or b).batch(50), **options) as loader:
            next(iter(loader))
            before = None
            while before != (before := sum(counts)) or before <= 200:
                time.sleep(0.3)
        return before

    assert 200 < settled(rf.range(100)) < 500  # the sample, this epoch and the next
    assert settled(rf.range(10**10), readers=2, prefetch_bytes=1 << 20) < 5_000_000


def test_nothing_outlives_a_feed(mode):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("raydata-feed")]

    with rf.Feed(rf.range(10**6).shuffle().batch(4), mode=mode, readers=1) as feed:
        loader = feed.loader()
        next(iter(loader))
        readers = [psutil.Process(reader["pid"]) for reader in feed.stats()["readers"] if mode == "ray"]
    assert not threads()
    assert not psutil.wait_procs(readers, 10)[1]
    with pytest.raises(rf.FeedError, match="closed"):
        iter(loader)

    next(iter(rf.load(rf.range(100).batch(4))))
    gc.collect()
    for thread in threads():
        thread.join(10)
    assert not threads()


def test_local_mode_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, raydata_feed as rf; list(rf.read_tfrecord(sys.argv[1]).shuffle().batch(4));"
        "assert not {'ray', 'tensorflow', 'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write_shards(tmp_path, [9])], check=True)


def records(loader):
    with loader:
        return [row for table in loader for row in table.to_pylist()]


@pytest.mark.slow
def test_sample_files_reach_two_trainer_processes(ray_cluster, samples):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), attach, [ray_cluster]) as trainers:
        for path in sorted((samples / "tfrecord").iterdir()):
            if path.name.startswith(("ranking", "nucleus", "magenta")):
                continue  # not Examples
            data = rf.read_tfrecord(path, key_column="key")
            with rf.load(data.batch(16), format="arrow") as loader:
                expected = {row["key"]: repr(row) for row in records(loader)}
            with rf.Feed(data.batch(16), mode="ray", trainers=2, readers=1, epochs=1) as feed:
                first, second = trainers.map(records, [feed.loader(rank, "arrow") for rank in range(2)])
                feed.join(10)
            assert len(first + second) == len(expected) > 0
            assert {row["key"]: repr(row) for row in first + second} == expected


def test_written_shards_give_the_rows_back(tmp_path):
    paths = rf.write_tfrecord(rf.range(10).map(lambda row: {**row, "x": [0.5] * row["id"]}), tmp_path, shards=3)
    assert [len(order(rf.read_tfrecord(path))) for path in paths] == [4, 3, 3]
    assert [row["x"].tolist() for row in rf.read_tfrecord(tmp_path)] == [[0.5] * id for id in range(10)]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rf.write_tfrecord(rf.range(3), tmp_path, shards=2)
    with pytest.raises(rf.FeedError, match="no such token"):
        rf.write_tfrecord(rf.range(3000).map(fussy), tmp_path, shards=3, overwrite=True)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert order(rf.read_tfrecord(tmp_path)) == list(range(10))


def test_a_stage_after_batch_runs_at_its_step_and_fails_at_its_own_step():
    calls, reused = [], np.zeros(2)

    def fill(batch):
        calls.append(batch["id"][0])
        reused[:] = batch["id"] + 0 // int(100 - batch["id"][0])
        return {"id": reused, "back": batch["id"][::-1]}

    with rf.load(rf.range(10_000).batch(2).map(fill)) as loader:
        batches = list(loader.steps(20))
        assert len(calls) == 20
        assert ids(batches) == list(range(40))
        assert batches[0]["back"].flags.c_contiguous
        with pytest.raises(rf.FeedError, match="ZeroDivisionError"):
            list(loader.steps(99))
        assert loader.step == 50


def test_missing_values_do_not_change_a_columns_dtype():
    batches = list(rf.range(30).map(lambda row: {"id": None if row["id"] == 12 else row["id"]}).batch(10))
    assert [(np.ma.isMaskedArray(batch["id"]), batch["id"].dtype) for batch in batches] == [
        (masked, np.int64) for masked in (False, True, False)
    ]
    with pytest.raises(rf.FeedError, match=r"\.cast\(late="):
        list(rf.range(3000).map(lambda row: {"late": 1.5 if row["id"] > 2000 else None}).batch(10))


def test_rows_passed_over_are_counted_without_reading_them():
    with rf.Feed(rf.range(10**12).batch(10)) as feed:
        loader = feed.loader()
        for _ in range(3):
            next(iter(loader))
        assert feed.stats()["rows_dropped"] == 2 * (10**12 - 10)


def test_a_position_outside_the_data_is_refused():
    data = rf.range(10).batch(2)
    with rf.load(data) as loader:
        next(iter(loader))
        state = loader.state_dict()
    for position in ([[99, 0, 0], 0], [[0, 0, 0], 999], [1, 2]):
        with pytest.raises(rf.FeedError, match="damaged"), rf.load(data, resume={**state, "position": position}) as far:
            list(far)


def test_a_feed_that_failed_and_was_dropped_ends():
    before = set(threading.enumerate())
    with pytest.raises(rf.FeedError):
        list(rf.Feed(rf.range(3000).map(fussy).batch(5)).loader())
    while started := set(threading.enumerate()) - before:
        gc.collect()
        started.pop().join(0.1)
