"""split."""

import shutil

import fsspec
import numpy as np
import pytest
from feeding import order, run
from same_rows import FORMATS, counting

import raydata_feed as rf
from raydata_feed import ordering
from raydata_feed.stages.split import permuted


def ids(data):
    return order(data)


def assert_divides(parts, whole, sizes=None):
    found = [ids(part) for part in parts]
    assert sorted(id for part in found for id in part) == sorted(whole)
    assert sizes is None or [len(part) for part in found] == [part.pipeline.known_rows() for part in parts] == sizes
    return found


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("csv", "parquet"))) for name in FORMATS]
)
def test_parts_are_exact_disjoint_and_from_everywhere(tmp_path, format):
    parts = counting(tmp_path, format, [130, 70, 200]).split([0.75, 0.25])
    _, test = assert_divides(parts, range(400), [300, 100])
    assert np.bincount(np.array(test) // 100).min() > 12
    shuffled = order(parts[1].shuffle(seed=3, buffer_bytes=2000), epochs=2)
    assert sorted(shuffled[:100]) == sorted(shuffled[100:]) == test != shuffled[:100]


@pytest.mark.slow
def test_a_part_resumes_in_reader_processes(tmp_path):
    part = counting(tmp_path, "tfrecord", [150, 250]).split([0.5, 0.5], seed=1)[1]
    data = part.shuffle(buffer_bytes=3000).batch(16)
    steps = run(data, epochs=1)
    assert run(data, epochs=1, readers_in="processes", resume=steps[4][2]) == steps[5:]


@pytest.mark.parametrize(
    ("count", "shares", "sizes"),
    [
        (10, [0.7, 0.2, 0.1], [7, 2, 1]),
        (3, [0.9, 0.1], [2, 1]),
        (3, [0.98, 0.01, 0.01], [1, 1, 1]),
        (1, [0.1, 0.9], [0, 1]),
        (0, [0.5, 0.5], [0, 0]),
        (100, [1 / 3] * 3, [34, 33, 33]),
    ],
)
def test_sizes_of_small_data(count, shares, sizes):
    assert_divides(rf.range(count).split(shares), range(count), sizes)


def test_the_length_is_known_without_reading():
    train, test = rf.range(10**15).map(lambda row: row).split([0.999, 0.001])
    assert (train.count(), test.take(10**13).count()) == (999 * 10**12, 10**12)
    with rf.load(rf.range(1000).split([0.9, 0.1])[1].shuffle().batch(10)) as loader:
        assert len(loader) == 10


@pytest.mark.parametrize("count", [1, 65_535, 65_536, 65_537, 200_001])
def test_ranks_are_a_permutation_with_no_pattern(count):
    ranks = permuted(7, np.arange(count), count)
    assert np.array_equal(np.sort(ranks), np.arange(count))
    if count > 1:
        kept = np.flatnonzero(ranks < count // 10)
        for groups in (kept % 10, kept * 10 // count):
            assert np.ptp(np.bincount(groups)) < 0.25 * count / 100


def test_parts_do_not_change_between_releases(tmp_path):
    assert ids(rf.range(20).split([0.8, 0.2])[1]) == [8, 12, 15, 19]
    assert ids(rf.range(10**5).split([0.99997, 0.00003])[1]) == [15613, 52228, 86583]
    assert ids(counting(tmp_path, "jsonl", [20]).split([0.8, 0.2])[1]) == [0, 5, 15, 18]


def test_the_seed_decides_and_a_checkpoint_is_bound_to_the_part():
    parts, other = rf.range(100).split([0.5, 0.5]), rf.range(100).split([0.5, 0.5], seed=1)[0]
    assert ids(parts[0]) != ids(other)
    state = run(parts[0].batch(5), epochs=1)[0][2]
    for data in (parts[1], other):
        with pytest.raises(ValueError, match="another dataset"):
            rf.load(data.batch(5), resume=state)


def twice(batch):
    return {"id": batch["id"].repeat(2)}


EARLIER = {
    "shuffle": (lambda data: data.shuffle(buffer_bytes=500), range(200), [160, 40]),
    "cache": (lambda data: data.map(lambda row: row).cache(), range(200), [160, 40]),
    "take": (lambda data: data.map(lambda row: row).take(50), range(50), [40, 10]),
    "skip": (lambda data: data.skip(30).take(120).shuffle(), range(30, 150), [96, 24]),
    "filter": (lambda data: data.filter(lambda row: row["id"] % 2), range(1, 200, 2), None),
    "filter and take": (lambda data: data.filter(lambda row: row["id"] % 2).take(50), range(1, 100, 2), None),
    "map_batches": (lambda data: data.map_batches(twice), [*range(200)] * 2, None),
}


@pytest.mark.parametrize("format", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stage", EARLIER)
def test_no_leak_after_an_earlier_stage(tmp_path, format, stage):
    make, whole, sizes = EARLIER[stage]
    parts = make(counting(tmp_path, format, [120, 80])).split([0.8, 0.2])
    train, test = assert_divides(parts, whole, sizes)
    assert not set(train) & set(test)
    later = parts[1] if stage in ("shuffle", "skip") else parts[1].shuffle(buffer_bytes=300)
    assert sorted(order(later, epochs=2)) == sorted(test * 2)


def test_documents_are_split_before_they_are_packed():
    data = rf.from_items([{"tokens": [id] * (1 + id % 7)} for id in range(1, 101)]).pack("tokens", 16, mode="concat")
    train, test = (set(np.ravel(order(part.shuffle(), column="tokens"))) - {0} for part in data.split([0.9, 0.1]))
    assert (len(train), len(test), train | test) == (90, 10, set(range(1, 101)))


def test_take_after_shuffle_gives_each_part_only_its_own_rows():
    train, test = (order(part, epochs=4) for part in rf.range(300).shuffle().take(100).split([0.7, 0.3]))
    assert len(train) + len(test) == 400
    assert not set(train) & set(test)


@pytest.mark.parametrize("format", ["fixed", "csv"])
def test_a_part_can_be_split_again(tmp_path, format):
    train, rest = counting(tmp_path, format, [200]).split([0.8, 0.2])
    assert_divides([train, *rest.split([0.5, 0.5])], range(200), [160, 20, 20])
    assert_divides(train.take(10).split([0.5, 0.5]), ids(train)[:10], [5, 5])


def test_each_source_of_a_mixture_is_split(tmp_path):
    small, large = rf.range(20), counting(tmp_path, "jsonl", [200], first=100)
    mixed = rf.mix([small.shuffle(), large.shuffle(), small], [1, 1, 1], until="all")
    train, test = (set(order(part, epochs=2)) for part in mixed.split([0.9, 0.1]))
    assert (len(train), len(test), len(test & set(range(20))), len(train | test)) == (198, 22, 2, 220)


def test_large_data_is_not_read_and_keeps_its_parts_when_files_are_added(tmp_path, monkeypatch):
    monkeypatch.setattr(ordering, "SPLIT_COUNTED_BYTES", 0)
    parts = counting(tmp_path, "jsonl", [1000, 1000]).split([0.9, 0.1])
    _, test = assert_divides(parts, range(2000))
    assert parts[1].pipeline.known_rows() is None
    assert 160 < len(test) < 240
    (tmp_path / "00.jsonl").write_text('{"id": -1}\n' * 50)
    assert [id for id in ids(rf.read_jsonl(tmp_path).split([0.9, 0.1])[1]) if id >= 0] == test


def test_parts_do_not_follow_the_storage_or_on_error(tmp_path):
    test = ids(counting(tmp_path / "here", "parquet", [5] * 20).split([0.8, 0.2])[1])
    store = fsspec.filesystem("memory")
    store.put(str(tmp_path / "here"), f"/{tmp_path.name}", recursive=True)
    for data in (
        rf.read_parquet(f"/{tmp_path.name}", filesystem=store),
        rf.read_parquet(shutil.copytree(tmp_path / "here", tmp_path / "there"), on_error="skip"),
    ):
        assert ids(data.split([0.8, 0.2])[1]) == test
    store.rm(f"/{tmp_path.name}", recursive=True)

    path = tmp_path / "bad.jsonl"
    path.write_text("".join(f'{{"id": {id}}}\n' for id in range(2000)) + '{"id":\n')
    raising, skipping = (rf.read_jsonl(path, on_error=way).split([0.5, 0.5])[0] for way in ("raise", "skip"))
    assert ids(raising.take(100)) == ids(skipping)[:100]


def test_a_file_that_was_cut_short_loses_only_its_tail(tmp_path):
    counting(tmp_path, "fixed", [30, 30, 40])
    with open(tmp_path / "001.bin", "ab") as file:
        file.write(b"abc")
    data = rf.read_fixed_length(tmp_path, [("id", "<i8")], header_bytes=5, on_error="skip")
    assert_divides(data.split([0.9, 0.1]), range(100), [90, 10])


def test_token_files_and_sequences(tmp_path):
    np.stack([np.arange(1, 101), np.zeros(100)], axis=1).astype("<u2").tofile(tmp_path / "a.bin")
    items = rf.from_source([{"tokens": np.array([id, 0])} for id in range(1, 101)])
    for data in (*(rf.read_tokens(tmp_path, dtype="<u2", **way) for way in ({"length": 2}, {"eos": 0})), items):
        parts = [part.map(lambda row: {"id": row["tokens"][0]}).shuffle() for part in data.split([0.9, 0.1])]
        assert_divides(parts, range(1, 101), [90, 10])
        pairs = rf.zip(data, rf.range(101).skip(1)).shuffle(buffer_bytes=500)
        assert sorted(row["id"] for row in pairs if row["tokens"][0] == row["id"]) == list(range(1, 101))


def test_all_parts_have_the_same_columns():
    data = rf.range(10_000).map(lambda row: {"x": None if row["id"] % 50 else 1.5})
    assert [part.schema for part in data.split([0.9999, 0.0001])] == [data.schema] * 2


def test_refusals():
    data = rf.range(100)
    for shares in ([0.9], [0.8, 0.1], [90, 10], [1.5, -0.5], [1, 0], [], ["a", "b"], [float("nan"), 0.5]):
        with pytest.raises(ValueError, match="sum to 1"):
            data.split(shares)
    with pytest.raises(TypeError, match="list"):
        data.split(0.1)
    for leaky, cause in (
        (rf.from_generator(lambda: range(5)), "generator"),
        (data.map_batches(twice).take(9), "after map_batches"),
        (rf.mix([data, data], [1, 1], until="all").take(9), "after mix"),
        (rf.mix([data, data.take(10)], [1, 1], until="all"), "same rows"),
        (rf.concat(data, data.skip(10)), "same rows"),
        (rf.concat(data, data).take(150), "same rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            leaky.split([0.5, 0.5])
    assert_divides(rf.concat(data.take(30), data.skip(30)).split([0.9, 0.1]), range(100), [90, 10])
