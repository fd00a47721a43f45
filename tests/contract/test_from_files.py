"""Files of any format, read by a user's function."""

import gzip
import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from feeding import order, run, sequence
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.testing import check_source


def write(folder, counts, open=open):
    first = 0
    for index, count in enumerate(counts):
        with open(folder / f"part-{index:03}", "wb") as file:
            file.write(b"".join(b"%d\n" % (id + 10**6) for id in range(first, first + count)))
        first += count
    return folder


def lines(file):
    for line in file:
        yield {"id": int(line) - 10**6}


def test_one_order_and_exact_resumes(tmp_path, mode):
    data = rf.from_files(write(tmp_path, [900, 0, 3, 250, 1]), lambda file: ({"id": int(n) - 10**6} for n in file))
    assert order(data) == list(range(1154))
    data = data.shuffle(seed=1, buffer_bytes=2000)
    steps = run(data.batch(50), epochs=2, readers=1)
    expected = sequence(steps)
    assert sorted(expected) == [(epoch, id) for epoch in (0, 1) for id in range(1154)]
    resumed = run(data.batch(7), epochs=2, mode=mode, readers=2, trainers=2, resume=steps[10][2])
    assert sequence(resumed) == expected[550:]


def test_the_file_is_seekable_and_named_in_any_file_system(tmp_path):
    content = np.random.default_rng(0).bytes(3 << 20)
    (tmp_path / "data.bin").write_bytes(content)

    def places(file):
        for start, size in [(5, 10), (65_530, 20), ((1 << 20) - 3, 70_000), (len(content) - 4, 100), (0, -1)]:
            file.seek(start)
            yield {"name": file.name, "data": file.read(size), "end": file.seek(0, io.SEEK_END)}

    for options in [
        {"paths": tmp_path},
        {"paths": "data.bin", "filesystem": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())},
    ]:
        rows = list(rf.from_files(fn=places, key_column="key", **options))
        expected = [content[5:15], content[65_530:65_550], content[(1 << 20) - 3 :][:70_000], content[-4:], content]
        assert [row["data"] for row in rows] == expected
        assert [row["key"] for row in rows] == [f"data.bin:{number}" for number in range(5)]
        assert all(row["name"].endswith("data.bin") and row["end"] == len(content) for row in rows)


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    images = np.random.default_rng(0).integers(0, 9, (300, 8, 8), np.uint8)
    for part in range(3):
        with h5py.File(tmp_path / f"{part}.h5", "w") as file:
            file.create_dataset("image", data=images[part * 100 :][:100], chunks=(10, 8, 8), compression="gzip")

    def read(file):
        with h5py.File(file) as data:
            yield from data["image"]

    data = rf.from_files(tmp_path, read)
    assert np.array_equal(next(iter(data.batch(300)))["item"], images)
    check_source(data)


@pytest.mark.parametrize("packed", [False, True])
def test_a_huge_file_is_spread_over_the_epoch_like_a_gzip_file(tmp_path, packed):
    write(tmp_path, [40_000, *[1000] * 10], gzip.open if packed else open)
    data = rf.from_files(tmp_path, (lambda file: lines(gzip.GzipFile(fileobj=file))) if packed else lines)
    ids = np.array(order(data.shuffle(buffer_bytes=40_000)))
    assert np.array_equal(np.sort(ids), np.arange(50_000))
    shares = (ids < 40_000).reshape(5, -1).mean(axis=1)
    assert np.abs(shares - 0.8).max() < 0.15, shares


@pytest.mark.slow
def test_memory_does_not_follow_a_file_that_is_far_larger_than_it_looks(tmp_path):
    (tmp_path / "seed").write_bytes(b"x")
    data = rf.from_files(tmp_path, lambda file: (np.full(1 << 14, id) for id in range(1600)))  # 200 MiB
    tracemalloc.start()
    try:
        with rf.load(data.shuffle(buffer_bytes=4 << 20).batch(8), epochs=1, prefetch_bytes=4 << 20) as loader:
            seen = [
                (id, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
                for batch in loader
                for id in batch["item"][:, 0].tolist()
            ]
    finally:
        tracemalloc.stop()
    ids, sizes = zip(*seen, strict=True)
    assert sorted(ids) == list(range(1600))
    assert max(sizes) - min(sizes) < 80 << 20


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("staged", [False, True])
def test_an_edited_function_resumes_exactly_or_is_refused(tmp_path, shuffled, staged):
    write(tmp_path, [3000, 3000])

    def pipeline(fn):
        data = rf.from_files(tmp_path, fn)
        data = data.shuffle(buffer_bytes=8000) if shuffled else data
        return (data.map(lambda row: row) if staged else data).batch(100)

    def swapped(file):  # as many rows, of the same size, and the same sample
        rows = list(lines(file))
        return rows[:1200] + rows[:1199:-1]

    def moved(file):
        for row in lines(file):
            if row["id"] % 3000 == 1500:
                last = row
            else:
                yield row
        yield last

    steps = run(pipeline(lines), epochs=1)
    state = steps[49][2]
    rewritten = pipeline(lambda file: ({"id": int(line[1:])} for line in file))
    assert sequence(run(rewritten, epochs=2, resume=steps[-1][2])) == sequence(run(pipeline(lines), epochs=2)[60:])
    if not shuffled:
        assert sequence(run(rewritten, epochs=1, resume=state)) == sequence(steps[50:])
    with pytest.raises(rf.FeedError, match="checkpoint"):
        run(pipeline(moved), epochs=1, resume=state)
    with pytest.raises((ValueError, rf.FeedError), match="checkpoint"):
        run(pipeline(swapped), epochs=1, resume=state)


def test_an_edit_outside_the_code_is_seen_in_the_rows(tmp_path):
    def pipeline(lost):
        data = rf.from_files(tmp_path, lambda file: (row for row in lines(file) if row["id"] != lost))
        return data.shuffle(buffer_bytes=8000).batch(100)

    write(tmp_path, [6000])
    steps = run(pipeline(None), epochs=1)
    assert sequence(run(pipeline(None), epochs=1, resume=steps[49][2])) == sequence(steps[50:])
    with pytest.raises(rf.FeedError, match="checkpoint"):
        run(pipeline(3000), epochs=1, resume=steps[49][2])


def test_an_edit_is_refused_while_its_file_has_no_row_in_the_window(tmp_path):
    def pipeline(rows):
        return rf.from_files(tmp_path, lambda file: rows(file)).shuffle(buffer_bytes=1600).batch(400)

    write(tmp_path, [3000, 12, 12, 500])
    state = run(pipeline(lines), epochs=1)[5][2]
    edited = pipeline(lambda file: list(lines(file))[::-1] if file.name.endswith("2") else lines(file))
    with pytest.raises(rf.FeedError, match="checkpoint"):
        run(edited, epochs=1, resume=state)


def test_an_error_names_the_file_and_row_and_can_be_skipped(tmp_path, mode):
    write(tmp_path, [400, 400])
    (tmp_path / "part-001").write_bytes((tmp_path / "part-001").read_bytes().replace(b"1000700", b"garbage"))

    def parse(file):
        for line in file:
            yield {"id": "text" if line == b"1000300\n" and misfit else int(line) - 10**6}

    misfit = False
    with pytest.raises(rf.DataError, match="row 300: parse raised ValueError") as caught:
        order(rf.from_files(tmp_path, parse), mode=mode, readers=1)
    assert caught.value.path == str(tmp_path / "part-001")
    assert "int(line)" in "".join(caught.value.__notes__)
    misfit = True
    with pytest.raises(rf.DataError, match="part-000: row 300: column 'id'"):
        order(rf.from_files(tmp_path, parse))
    with rf.load(rf.from_files(tmp_path, parse, on_error="skip").shuffle(buffer_bytes=900), epochs=1) as loader:
        assert sorted(row["id"] for row in loader) == [*range(300), *range(301, 700)]
        assert loader.stats()["rows_skipped"] == 2


def test_a_failure_of_the_storage_is_neither_skipped_nor_hidden(tmp_path):
    def careless(file):
        try:
            yield from lines(file)
        except Exception:
            return

    data = rf.from_files(write(tmp_path, [50, 50]), careless, on_error="skip")
    (tmp_path / "part-001").unlink()
    with pytest.raises(rf.DataError, match=r"part-001.*removed"):
        order(data)


def test_a_reused_array_a_file_for_each_row_and_no_rows(tmp_path):
    def reusing(file):
        array = np.zeros(1, np.int64)
        for row in lines(file):
            array[0] = row["id"]
            yield array, row["id"]

    rows = list(rf.from_files(write(tmp_path, [1] * 40 + [5]), reusing).shuffle())
    assert sorted((row["item_0"][0], row["item_1"]) for row in rows) == [(id, id) for id in range(45)]
    assert list(rf.from_files(tmp_path, lambda file: [])) == []


def test_wrong_functions_are_refused_where_they_are_written(tmp_path):
    write(tmp_path, [5])
    with pytest.raises(TypeError, match="must be a function"):
        rf.from_files(tmp_path, "hdf5")
    with pytest.raises(rf.DataError, match="Yield each row"):
        rf.from_files(tmp_path, lambda file: {"id": [1, 2]})
    with pytest.raises(rf.DataError, match="part-000: row 0: column 'item'"):
        rf.from_files(tmp_path, lambda file: [object()])
