"""No row goes out from inside another record, however well that record's bytes imitate others."""

import csv
import io
import json
import logging
import tarfile

import numpy as np
import pytest
from feeding import order, run, sequence, with_settings
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.formats.source import Shards
from raydata_feed.formats.tfrecord.framing import frame_payload
from raydata_feed.ordering import RULES
from raydata_feed.plan.windows import Estimate, Layout, Plan, lay_out

FALSE = 900_000  # the ids of the imitations start here
TRACKED = {"tracked_bytes": 0, "tracked_files": 2}


def write_csv(path, ids, trap):
    with path.open("w", newline="") as file:
        inner = "".join(f"{FALSE + n},imitation\n" for n in range(6000)) + f"{FALSE},end"
        csv.writer(file, lineterminator="\n").writerows(
            [("id", "text"), *((id, f"start\n{inner}" if id == trap else "plain" * 9) for id in ids)]
        )


def write_tfrecord(path, ids, trap):
    inner = b"".join(frame_payload(b"%08d imitation" % (FALSE + n)) for n in range(4000))
    path.write_bytes(b"".join(frame_payload(b"%08d" % id + (inner if id == trap else b"plain" * 9)) for id in ids))


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write_tar(path, ids, trap):
    inner = tar_of((f"{FALSE + n}.bin", b"imitation") for n in range(1000))
    path.write_bytes(tar_of((f"{id}.bin", inner if id == trap else b"plain") for id in ids))


FORMATS = {
    "csv": (write_csv, lambda paths, **rest: rf.read_csv(paths, quote='"', **rest), lambda row: row["id"], 30_000),
    "tfrecord": (
        write_tfrecord,
        lambda paths, **options: rf.read_tfrecord(paths, raw=True, **options),
        lambda row: int(row["record"][:8]),
        6000,
    ),
    "tar": (write_tar, rf.read_webdataset, lambda row: int(row["__key__"]), 1600),
}


def trapped(folder, format, files=1, **options):
    """A dataset with one record, past the sample, that spans whole blocks and holds imitations. And its ids."""
    write, read, id_of, count = FORMATS[format]
    for number, ids in enumerate(np.array_split(np.arange(count), files)):
        write(folder / f"{number:03}.{format}", ids.tolist(), count * 9 // 10)

    def real(row):
        if id_of(row) >= FALSE:
            raise ValueError("an imitation reached a function")
        return {"id": id_of(row)}

    data = with_settings(read(as_if_large(folder), **options), scan_bytes=50_000)
    return data, lambda row: {"id": id_of(row)}, real, list(range(count))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("buffer", [None, 100_000, 1 << 27])
def test_every_way_of_reading_gives_the_real_rows(tmp_path, format, buffer):
    source, to_id, real, ids = trapped(tmp_path, format)

    def shuffled(data):
        return data.shuffle(buffer_bytes=buffer) if buffer else data

    assert sorted(order(shuffled(source).map(to_id), readers=3)) == ids
    assert sorted(order(shuffled(source.map(real)))) == ids  # a function's error on an imitation is no error
    assert sorted(order(shuffled(source.map(to_id).cache()), epochs=2)) == sorted(ids * 2)
    for _ in range(2 if format == "tar" else 0):  # the second run meets what the first one kept of its wrong guesses
        named = source.map(to_id).cache(name="rows", folder=tmp_path / ".cache")
        assert sorted(order(shuffled(named))) == sorted(ids)
    assert sorted(order(shuffled(source.map(to_id).skip(len(ids) - 20)))) == ids[-20:]


@pytest.mark.slow
def test_readers_on_ray_share_the_scan(tmp_path, ray_cluster):
    source, to_id, _, ids = trapped(tmp_path, "tfrecord")
    for data in (source.map(to_id), source.shuffle(buffer_bytes=100_000).map(to_id)):
        found = order(data, mode="ray")
        assert found == order(data) and sorted(found) == ids


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_files_that_are_read_in_their_own_order_resume_anywhere(tmp_path, format, shuffle):
    source, to_id, _, ids = trapped(tmp_path, format, files=12)
    source = with_settings(source, **TRACKED)
    data = (source.shuffle(buffer_bytes=len(ids) * 3) if shuffle else source).map(to_id)
    steps = run(data.batch(len(ids) // 40), epochs=1)
    assert sorted(id for _, id in sequence(steps)) == ids
    assert not shuffle or steps[0][2]["cuts"][0][0][-1] == RULES.window_blocks
    for step in (3, 20, 35, 36, 38):
        assert sequence(run(data.batch(1000), epochs=1, resume=steps[step][2])) == sequence(steps[step + 1 :])


@pytest.mark.parametrize("buffer", [None, 400_000, 1 << 27])
def test_files_that_are_read_in_their_own_order_need_no_scan(tmp_path, buffer):
    for number in range(10):
        write_tfrecord(tmp_path / str(number), range(number * 5000, number * 5000 + 5000), None)
    data = with_settings(rf.read_tfrecord(as_if_large(tmp_path), raw=True), **TRACKED)
    data = (data.shuffle(buffer_bytes=buffer) if buffer else data).batch(1000)
    state = None
    for stop in (33, 50):
        with rf.load(data, resume=state, epochs=1) as loader:
            assert all(len(batch["record"]) == 1000 for batch in loader.steps(stop)) and loader.step == stop
            assert "scan" not in loader.stats()["stage_seconds"]
            state = loader.state_dict()


def test_a_long_scan_shows_its_progress_and_can_be_turned_off(tmp_path, caplog):
    write_tfrecord(tmp_path / "data", range(6000), None)
    found = {}
    for scan in (True, False):
        caplog.clear()
        data = rf.read_tfrecord(as_if_large(tmp_path), raw=True, scan=scan).shuffle(buffer_bytes=50_000).batch(1000)
        data = with_settings(data, scan_bytes=50_000, progress_seconds=0)
        with caplog.at_level(logging.WARNING, "raydata_feed"), rf.load(data, epochs=1) as loader:
            found[scan] = [record for batch in loader for record in batch["record"]]
            assert ("scan" in loader.stats()["stage_seconds"]) == scan
        assert ("scan=False starts at once" in caplog.text) == scan
    assert found[True] == found[False]


def test_without_the_scan_a_wrong_guess_ends_the_epoch_in_an_error(tmp_path):
    source, to_id, _, _ = trapped(tmp_path, "csv", scan=False)
    with pytest.raises(rf.DataError, match="leave out scan=False"):
        order(source.shuffle(buffer_bytes=100_000).map(to_id))


def test_only_much_data_in_many_files_is_read_in_each_files_order():
    def tracks(files, size, guessed=True):
        shards = Shards([], np.full(files, size), np.zeros(files, np.bool_))
        return lay_out(shards, Estimate(1000, 1000, 0, 0, guessed=guessed), 128 << 20, RULES).tracks

    assert tracks(1024, 100 << 20) == 1000
    assert tracks(1024, 100 << 20, guessed=False) == tracks(1024, 1 << 20) == tracks(8, 100 << 30) == 0


@pytest.mark.parametrize("files", [3, 40, 400])
def test_tracks_give_each_block_once_in_its_files_order_in_even_windows(files):
    sizes = np.random.default_rng(files).integers(0, 400_000 // files, files)
    windows = Plan(sizes, np.zeros(files, np.bool_), Layout(50, 10_000, 0, tracks=60), RULES.lanes)
    orders = []
    for key in (1, 2):
        reached, seen = dict.fromkeys(range(files), 0), []
        for window in range(windows.windows):
            open_ = [[shard, cut] for shard, cut in reached.items() if 0 < cut < sizes[shard]]
            assert windows.open_cuts(key, window).tolist() == open_
            blocks = [block for lane in windows.shuffled(key, window) for block in lane.blocks.tolist()]
            assert blocks == sorted(blocks) and 8000 < sum(stop - start for _, start, stop in blocks) < 12_000
            for shard, start, stop in blocks:
                assert reached[shard] == start
                reached[shard] = stop
            seen.append(blocks)
        assert list(reached.values()) == sizes.tolist()
        orders.append(json.dumps(seen))
    assert orders[0] != orders[1]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_quoted_value_of_a_thousand_lines_in_300_megabytes(tmp_path, monkeypatch, shuffle):
    monkeypatch.undo()
    count, text = 300_000, "x" * 990
    inner = "\n".join(f"{FALSE + n},{text}" for n in range(1000))
    with (tmp_path / "data.csv").open("w") as file:
        file.write("id,text\n")
        file.writelines(f'{id},"start\n{inner}"\n' if id == 200_000 else f"{id},{text}\n" for id in range(count))
    data = rf.read_csv(as_if_large(tmp_path), quote='"')
    assert sorted(order(data.shuffle() if shuffle else data)) == list(range(count))
