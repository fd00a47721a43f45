"""Files that are added on resume leave the epoch as it was, also under split, concat, zip and len."""

import json
import os
import random

import numpy as np
import pytest
from feeding import order, run, seeds, sequence, with_settings
from steering import IDS, QUICK, assert_resumes, documents, drawn, ids, read, same, source, take, write

import raydata_feed as rf
from raydata_feed import ordering

STAGES = [
    lambda data: data.shuffle(buffer_bytes=600).random_map(drawn),
    lambda data: data.random_map(drawn).filter(lambda row: row["id"] >= 0).shuffle(buffer_bytes=600),
    lambda data: data.filter(lambda row: row["id"] >= 0),
    lambda data: data.map_batches(same).shuffle(buffer_bytes=600).filter(lambda row: row["id"] >= 0),
    lambda data: data.skip(45).cache().shuffle(buffer_bytes=600),
]


@pytest.mark.parametrize("seed", seeds(15, quick=3))
def test_added_files_leave_the_epoch_as_it_was_and_are_in_the_next(tmp_path, seed):
    draw = random.Random(seed)
    kind = ["tfrecord", "gzip", "tracks", "parquet", "npy"][(seed + seed // 5) % 5]
    names = draw.sample(range(100), 14)

    def build():
        data = STAGES[seed % 5](read(tmp_path, kind))
        if seed % 2:
            data = rf.mix([source(1, 50).cast(id=data.schema.field("id").type), data], [1, 4], until="all")
        data = with_settings(data, **QUICK)
        return with_settings(data, tracked_bytes=0, tracked_files=2) if kind == "tracks" else data

    for name in names[:9]:
        write(tmp_path, kind, f"part-{name:02}", name * 100, draw.randint(20, 40))
    expected = run(build().batch(10), epochs=1)
    taken = draw.randrange(len(expected) - 4)
    given, state = ids(expected[: taken + 1]), expected[taken][2]
    for added in (names[9:12], names[12:]):
        for name in added:
            write(tmp_path, kind, f"part-{name:02}", name * 100, 20)
        with pytest.raises(ValueError, match=r"files.*allow_changes=True"):
            rf.load(build().batch(1), resume=state)
        steps = run(build().batch(10), epochs=2, resume=state, allow_changes=True)
        assert given + ids(steps) == ids(expected)
        given, state = given + ids(steps[:2]), steps[1][2]
    new, fresh = (sorted({int(id) for id in values}) for values in (ids(steps, 1), order(build())))
    assert new == fresh and (seed % 2 or len(ids(steps, 1)) == len(fresh))
    assert_resumes(build(), steps, draw, times=1, epochs=2)


def test_rows_under_way_in_a_pack_after_the_mixture_survive_added_files(tmp_path):
    def build():
        rows = read(tmp_path, "tfrecord").shuffle().map(lambda row: {"id": row["id"], "tokens": [row["id"]] * 3})
        mixed = rf.mix({"files": rows, "other": documents(1, 400)}, {"files": 1, "other": 1}, until="first")
        return with_settings(mixed.pack("tokens", 8), least_pack_tokens=1, pack_rows=16)

    given, state = [], None
    for name, count in ((5, 100), (7, 100), (3, 9), (6, 9)):
        write(tmp_path, "tfrecord", name, name * 1000, count)
        if name != 5:
            values, state = take(
                build(), 999 if name == 6 else 9, 1, "tokens", resume=state, allow_changes=True, epochs=1
            )
            given += [id for row in values for id in set(row) if 0 < id < IDS]
    assert sorted(given) == [*range(5000, 5100), *range(7000, 7100)]


def test_an_error_names_its_file_after_files_were_added(tmp_path):
    def build(mixed, bad):
        data = read(tmp_path, "tfrecord").shuffle(buffer_bytes=200)
        data = rf.mix([rf.range(50), data], [1, 1], until="all") if mixed else data
        return data.map(lambda row: {"id": row["id"] // (row["id"] != bad or 1 // 0)})

    for name in "bd":
        write(tmp_path, "tfrecord", name, ord(name) * 1000, 200)
    last = [id for id in order(build(False, -1)) if id >= 100_000][-1]
    states = [take(build(mixed, -1), 3)[1] for mixed in (False, True)]
    write(tmp_path, "tfrecord", "a", 0, 5)
    for mixed, state in enumerate(states):
        with pytest.raises(rf.FeedError, match=r"d\.tfrecord"):
            order(build(mixed, last), resume=state, allow_changes=True)


def test_scattered_files_are_told_by_their_times_and_keep_the_checkpoint_small(tmp_path):
    def build():
        return read(tmp_path, "tfrecord").skip(5).shuffle(buffer_bytes=100)

    for name in range(0, 80, 2):
        write(tmp_path, "tfrecord", f"{name:02}", name * 10, 3)
        os.utime(tmp_path / f"{name:02}.tfrecord", (1000, 1000))
    expected, (first, state) = order(build()), take(build(), 10)
    for name in range(1, 80, 2):
        write(tmp_path, "tfrecord", f"{name:02}", name * 10, 3)
    second, later = take(build(), 10, resume=state, allow_changes=True)
    assert len(json.dumps(later)) < len(json.dumps(state)) + 200
    assert first + second + order(build(), resume=later) == expected
    os.utime(tmp_path / "00.tfrecord", (2**32, 2**32))
    with pytest.raises(ValueError, match="their times no longer"):
        order(build(), resume=later)


def test_a_new_folder_beside_the_old_one_with_files_of_the_same_names_and_sizes(tmp_path):
    write(tmp_path / "2024", "tfrecord", "a", 0, 5)
    first, state = take(read(tmp_path, "tfrecord"), 2)
    write(tmp_path / "2023", "tfrecord", "a", 5, 5)
    for file in tmp_path.glob("*/*"):
        os.utime(file, (1000, 1000))
    with pytest.raises(ValueError, match="must be later than the old ones"):
        take(read(tmp_path, "tfrecord"), 1, resume=state, allow_changes=True)
    os.utime(tmp_path / "2023" / "a.tfrecord", (2000, 2000))
    with rf.load(read(tmp_path, "tfrecord").batch(99), allow_changes=True) as loader:
        loader.load_state_dict(state)
        epochs = [next(iter(loader))["id"].tolist() for _ in range(2)]
    assert [first, *epochs] == [[0, 1], [2, 3, 4], [5, 6, 7, 8, 9, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "tokens", "images"])
def test_more_formats_take_added_files(tmp_path, kind):
    def add(number):
        values = range(10 * number, 10 * number + 5)
        if kind == "tokens":
            np.array(values, np.uint16).tofile(tmp_path / f"{number}.bin")
        elif kind == "images":
            (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / "ab"[number % 2] / f"{number}.png"), np.full((2, 2), number, np.uint8))
        else:
            lines = [json.dumps({"id": id}) for id in values] if kind == "jsonl" else ["id", *map(str, values)]
            (tmp_path / f"{number}.{kind}").write_text("\n".join(lines))

    def build():
        options = {"dtype": "uint16", "length": 1} if kind == "tokens" else {}
        return getattr(rf, f"read_{kind}")(tmp_path, **options).shuffle()

    cv2 = pytest.importorskip("cv2") if kind == "images" else None
    column = {"tokens": "tokens", "images": "path"}.get(kind, "id")
    for number in (1, 2, 5, 6):
        add(number)
    expected, (first, state) = order(build(), column=column), take(build(), 2, column=column)
    add(3), add(4)
    steps = run(build().batch(9), column, epochs=2, resume=state, allow_changes=True)
    assert first + ids(steps) == expected
    assert ids(steps, 1) == ids(run(build().batch(9), column, epochs=2), 1)


@pytest.mark.parametrize("harm", ["changed", "removed", "replaced"])
@pytest.mark.parametrize("shape", ["plain", "named", "unnamed"])
def test_changed_or_removed_files_stay_refused(tmp_path, harm, shape):
    def build():
        data = read(tmp_path, "tfrecord")
        if shape == "named":
            return rf.mix({"a": data, "b": rf.range(9)}, {"a": 1, "b": 1}, until="all")
        return data if shape == "plain" else rf.mix([data, rf.range(9)], [1, 1], until="all")

    for name in "abc":
        write(tmp_path, "tfrecord", name, 0, 5)
    _, state = take(build(), 2)
    (tmp_path / "b.tfrecord").unlink()
    for name in {"changed": "b", "removed": "", "replaced": "de"}[harm]:
        write(tmp_path, "tfrecord", name, 0, 5 + (harm == "changed"))
    with pytest.raises(ValueError, match="not changed, renamed or removed"):
        rf.load(build().batch(1), resume=state, allow_changes=True)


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
