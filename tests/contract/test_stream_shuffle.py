"""Compressed files and Parquet row groups are mixed well, and what waits for later windows changes no promise."""

import math
import os
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from feeding import FEATURES, order, run, sequence, with_settings, write_shards
from pyarrow import fs, parquet

import raydata_feed as rf
from benchmarks.measures.shuffle_quality import share_of_uniform
from raydata_feed.formats.source import Shards
from raydata_feed.ordering import RULES
from raydata_feed.plan.windows import Estimate, Plan, lay_out
from raydata_feed.reader.backlog import Backlog

ROWS, CLASS_ROWS = 64_000, 64
SIDE_BY_SIDE = {"open_file_bytes": 1, "lanes": 4}  # so that a small buffer has several files open in each lane


def sorted_files(folder, kind, files):
    """1,000 classes of rows of 8 bytes."""
    for number, ids in enumerate(np.array_split(np.arange(ROWS), files)):
        if kind == "gzip":
            with pa.output_stream(folder / f"{number:04}.gz") as file:
                file.write(b"".join(b"%d\n" % id for id in ids))
        else:
            parquet.write_table(pa.table({"id": ids}), folder / f"{number:04}.parquet", row_group_size=kind)
    return rf.read_csv(folder, names=["id"]) if kind == "gzip" else rf.read_parquet(folder)


@pytest.mark.parametrize(
    ("kind", "files", "windows", "rules"),
    [("gzip", 8, 8, {}), (None, 4, 8, {}), (200, 2, 8, {}), ("gzip", 700, 8, SIDE_BY_SIDE | {"block_records": 1})],
)
def test_sorted_rows_come_out_well_mixed(tmp_path, kind, files, windows, rules):
    data = with_settings(sorted_files(tmp_path, kind, files).shuffle(buffer_bytes=8 * ROWS // windows), **rules)
    ids = np.array(order(data, readers=1))
    assert (np.sort(ids) == np.arange(ROWS)).all()
    assert share_of_uniform(ids // CLASS_ROWS) > 0.85


@pytest.mark.parametrize(("files", "group"), [(512, 0), (20_000, 0), (64, 10**6), (64, 300_000)])
def test_a_window_of_10_gb_draws_from_enough_places(files, group):
    shards = Shards([""] * files, np.full(files, 10**10 // files), np.full(files, not group))
    layout = lay_out(shards, Estimate(1000, 1000, group, 0, held=math.inf if group else 1000), 128 << 20, RULES)
    lanes = Plan(shards.sizes, shards.streamed, layout, RULES.lanes).shuffled(1, 40)
    places = {(shard, start // (group or 10**10)) for lane in lanes for shard, start, _ in lane.blocks.tolist()}
    assert len(lanes) == RULES.lanes and len(places) >= 512
    assert sum(lane.size for lane in lanes) == pytest.approx(128 << 20, rel=0.1)


def twice(batch):
    return {"id": np.repeat(batch["id"], 2)}


def small(folder, **options):
    return rf.read_tfrecord(write_shards(folder, [40, 0, 3, 25, 60, 9, 31], "gzip"), FEATURES, **options)


PIPELINES = {
    "bare": lambda data: data,
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "map_batches": lambda data: data.map_batches(twice),
    "cache": lambda data: data.map(lambda row: row).cache(),
    "skip": lambda data: data.skip(45).take(100),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_readers_and_resumes_do_not_change_the_order(tmp_path, name):
    rows = PIPELINES[name](small(tmp_path))
    data = with_settings(rows.shuffle(buffer_bytes=400), lanes=2).batch(40)
    steps = run(data, epochs=2, readers=1)
    assert steps[0][2]["cuts"][0][0][-1] == RULES.most_spread
    assert sorted(id for epoch, id in sequence(steps) if epoch) == order(rows)
    for taken in range(1, len(steps), 3):
        assert run(data, epochs=2, readers=3, resume=steps[taken - 1][2]) == steps[taken:]


def test_a_lost_backlog_is_read_again_and_its_damage_is_counted_once(tmp_path, monkeypatch):
    def forgetful(backlog, epoch, lane, window):
        if not window % 3:
            backlog.forget(math.inf)
        return turn(backlog, epoch, lane, window)

    def epoch():
        with rf.load(data, epochs=1, max_skipped_share=1) as loader:
            return [batch["id"].tolist() for batch in loader], loader.stats()["rows_skipped"]

    for number, ids in enumerate(np.array_split(np.arange(180), 5)):
        with pa.output_stream(tmp_path / f"{number}.gz") as file:
            file.write(b"".join(b'{"id": %d}\n' % id if id % 20 else b"{damaged\n" for id in ids))
    data = with_settings(rf.read_jsonl(tmp_path, on_error="skip").shuffle(buffer_bytes=160), lanes=2).batch(40)
    expected, turn = epoch(), Backlog.turn
    monkeypatch.setattr(Backlog, "turn", forgetful)
    assert epoch() == expected and expected[1] == 9


def test_plain_files_among_compressed_ones_are_read_once(tmp_path):
    paths = [*write_shards(tmp_path / "a", [90, 70], "gzip").iterdir(), *write_shards(tmp_path / "b", [9]).iterdir()]
    data = rf.read_tfrecord(paths, FEATURES).shuffle(buffer_bytes=500).batch(40)
    steps = run(data, epochs=1)
    assert steps[0][2]["cuts"][0][0][-1] == RULES.most_spread
    assert sorted(id for _, id in sequence(steps)) == sorted([*range(160), *range(9)])
    assert run(data, epochs=1, resume=steps[2][2]) == steps[3:]


def test_rows_wait_in_memory_where_no_file_can_be_made(tmp_path, monkeypatch):
    data = with_settings(small(tmp_path).shuffle(buffer_bytes=400), lanes=2)
    expected = order(data)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert order(data) == expected


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it lists open files through /proc")
def test_a_feed_that_stops_early_leaves_no_file_open(tmp_path):
    def open_files():
        with os.scandir("/proc/self/fd") as entries:
            return [entry for entry in entries if os.path.realpath(entry).startswith(str(tmp_path / "scratch"))]

    data = sorted_files(tmp_path, None, 4).shuffle(buffer_bytes=8000).batch(100)
    (tmp_path / "scratch").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
        with rf.load(data, readers=2, prefetch_bytes=1) as loader:
            next(iter(loader))
            assert open_files()
    assert not open_files()


def test_files_side_by_side_in_a_store_give_the_same_order(tmp_path):
    folder = write_shards(tmp_path, [150] * 12, "gzip")
    local, remote = (
        with_settings(source.shuffle(buffer_bytes=5000), **SIDE_BY_SIDE).batch(400)
        for source in (
            rf.read_tfrecord(folder, FEATURES),
            rf.read_tfrecord(
                folder.name, FEATURES, filesystem=fs.SubTreeFileSystem(str(folder.parent), fs.LocalFileSystem())
            ),
        )
    )
    steps = run(local, epochs=1)
    assert steps[0][2]["cuts"][0][0][7] >= 12
    assert run(remote, epochs=1) == steps
    assert run(remote, epochs=1, resume=steps[1][2]) == steps[2:]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ray"], indirect=True)
def test_ray_gives_the_same_order(tmp_path, mode):
    data = with_settings(small(tmp_path).shuffle(buffer_bytes=400), **SIDE_BY_SIDE).batch(40)
    assert run(data, epochs=2, mode=mode, readers=2) == run(data, epochs=2)
