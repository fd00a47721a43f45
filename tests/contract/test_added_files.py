"""Files that are added on resume, under the calls that tell one file from another: split, concat, zip and len."""

import pytest
from feeding import order, run, sequence, with_settings
from test_steering import QUICK, drawn, ids, read, write

import raydata_feed as rf
from raydata_feed import ordering


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def large(monkeypatch):
    """Has `split` take all files for large ones."""
    monkeypatch.setattr(ordering, "SPLIT_COUNTED_BYTES", 0)


def grown(folder, build, kind="tfrecord", name="2"):
    """Checks a resume after a file is added to a/, and returns the next epoch's values."""
    for number in (1, 3, 5):
        write(folder / "a", kind, number, number * 100, 40)
        write(folder / "b", kind, number, 1000 + number * 100, 40)

    def data():
        made = build(read(folder / "a", kind), read(folder / "b", kind))
        return with_settings(made, **QUICK).batch(10)

    before = run(data(), epochs=1)
    write((folder / "a" / name).parent, kind, name.rpartition("/")[2], 200, 40)
    after = run(data(), epochs=2, resume=before[1][2], allow_changes=True)
    assert ids(after) == ids(before[2:])
    assert sequence(run(data(), epochs=2, resume=after[0][2])) == sequence(after[1:])
    assert {int(id) for id in ids(after, 1)} == {int(id) for id in ids(run(data(), epochs=1))}
    return ids(before), ids(after, 1)


def twice(row):
    return [row, {"id": row["id"] + 5000}]


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("parquet", lambda a, b: rf.concat(a, b.skip(50))),
        slow("tfrecord", lambda a, b: rf.concat(a.random_map(drawn), b.split([0.5, 0.5])[0].random_map(drawn))),
        slow("tfrecord", lambda a, b: rf.concat(b.flat_map(twice), a.flat_map(twice)).random_map(drawn)),
        slow(
            "tfrecord", lambda a, b: rf.concat(rf.concat(b.take(9), a).random_map(drawn), b.skip(9).random_map(drawn))
        ),
    ],
)
def test_each_member_of_concat_goes_on_as_it_would_have(tmp_path, kind, build):
    _, later = grown(tmp_path, lambda a, b: build(a, b).shuffle(buffer_bytes=900), kind)
    assert set(range(200, 240)) <= {int(id) for id in later}


def test_an_error_in_a_member_of_concat_names_its_file(tmp_path):
    def build(bad):
        return rf.concat(read(tmp_path, "tfrecord").map(lambda row: {"id": 1 // int(row["id"] != bad)}), rf.range(5))

    for name in "bd":
        write(tmp_path, "tfrecord", name, ord(name) * 1000, 2000)
    with rf.load(build(-1).batch(1)) as loader:
        loader.skip_steps(1)
        state = loader.state_dict()
    write(tmp_path, "tfrecord", "a", 0, 5)
    with pytest.raises(rf.FeedError, match=r"d\.tfrecord"):
        order(build(101_999), resume=state, allow_changes=True)


@pytest.mark.parametrize("mixed", [False, slow(True)])
def test_a_split_of_large_files_keeps_its_parts(tmp_path, large, mixed):
    def parts(a, b):
        data = a.shuffle(buffer_bytes=900)
        return (rf.mix({"b": b, "a": data}, {"a": 1, "b": 1}, until="all") if mixed else data).split([0.7, 0.3])

    earlier, later = grown(tmp_path, lambda a, b: parts(a, b)[0])
    held_out = set(order(parts(read(tmp_path / "a", "tfrecord"), read(tmp_path / "b", "tfrecord"))[1]))
    assert set(earlier) < set(later) and not held_out & set(later)
    assert len(held_out | set(later)) == 160 + 120 * mixed


@pytest.mark.parametrize(
    ("kind", "name", "build", "message"),
    [
        ("parquet", "9", lambda a, b: a.split([0.7, 0.3])[0], "between the parts of its split"),
        ("tfrecord", "2", lambda a, b: rf.concat(a.split([0.7, 0.3])[0], b), "between the parts of its split"),
        slow(
            "parquet", "2", lambda a, b: rf.mix([a, b], [1, 1], until="all").split([0.7, 0.3])[0], "between the parts"
        ),
        ("parquet", "2", lambda a, b: rf.zip(a.take(99), b=b.take(99)), "zip takes no added files"),
        slow("parquet", "0", lambda a, b: rf.concat(a.skip(50), b), "concat only those|other stages"),
    ],
)
def test_files_that_would_move_records_are_refused(tmp_path, kind, name, build, message):
    with pytest.raises(ValueError, match=message):
        grown(tmp_path, build, kind, name)


def test_a_split_is_refused_where_its_files_get_other_relative_names(tmp_path, large):
    def build():
        return read(tmp_path, "tfrecord").split([0.7, 0.3])[0].batch(5)

    write(tmp_path / "2024", "tfrecord", "a", 0, 50)
    state = run(build(), epochs=1)[1][2]
    write(tmp_path / "2025", "tfrecord", "b", 50, 20)
    with pytest.raises(ValueError, match="between the parts of its split"):
        rf.load(build(), resume=state, allow_changes=True)


def test_len_counts_added_files_from_the_epoch_that_reads_them(tmp_path):
    def build():
        return read(tmp_path, "parquet").skip(10).shuffle().batch(10)

    write(tmp_path, "parquet", "b", 0, 50)
    state = run(build(), epochs=1)[0][2]
    for count, name in enumerate("ac"):
        write(tmp_path, "parquet", name, 100 + 100 * count, 30)
        with rf.load(build(), resume=state, allow_changes=True) as loader:
            loader.skip_steps(1)
            assert len(loader) == 4
            state = loader.state_dict()
    with rf.load(build()) as loader:
        assert len(loader) == 10
        loader.load_state_dict(state)
        assert [(len(loader), sum(1 for _ in loader)) for _ in range(2)] == [(4, 1), (10, 10)]
