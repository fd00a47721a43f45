import itertools

import numpy as np
import pytest
from feeding import order, run, sequence, with_settings

import raydata_feed as rf
from raydata_feed.stages import flat_map


def copies(row):
    made = {}  # one dict serves all, as in a careless generator
    for copy in range(row["id"] % 4):
        made["id"] = row["id"] * 4 + copy
        yield made


def expected(count):
    return [id * 4 + copy for id in range(count) for copy in range(id % 4)]


def test_rows_come_in_order_and_there_may_be_none():
    assert order(rf.range(300).flat_map(copies)) == expected(300)
    assert order(rf.range(300).flat_map(copies).skip(5).take(9)) == expected(300)[5:14]
    assert order(rf.range(300).flat_map(lambda row: [row] * 2 * (row["id"] == 298)).cast(id="int16")) == [298, 298]
    assert list(rf.range(300).flat_map(lambda row: [])) == []


def test_each_made_row_has_random_numbers_of_its_own_wherever_it_stands():
    def drawn(data, epochs=1):
        return order(data.random_map(lambda row, rng: {"id": rng.integers(1 << 62)}, seed=1), epochs)

    def triple(row):
        return [{"same": 0}] * 3

    rows = rf.range(50)
    plain = drawn(rows.flat_map(triple).flat_map(triple), epochs=2)
    assert len(set(plain)) == 2 * 50 * 9
    for data in (rows.shuffle().flat_map(triple).flat_map(triple), rows.flat_map(triple).shuffle().flat_map(triple)):
        assert sorted(drawn(data)) == sorted(plain[:450])
    repeated = drawn(rf.mix([rf.range(5).flat_map(triple), rows.flat_map(triple)], [1, 1], until="all"))
    assert len(set(repeated)) == len(repeated) > 290


def test_a_shuffle_after_it_parts_the_rows_of_one_row():
    ids = order(rf.from_source([{"id": id} for id in range(200)]).flat_map(copies).cache().shuffle(), epochs=2)
    assert sorted(ids[:300]) == sorted(ids[300:]) == expected(200)
    assert (np.diff(np.array(ids) // 4) == 0).sum() < 20


@pytest.mark.parametrize("shuffle", ["never", "before", "after"])
def test_a_resume_within_the_rows_of_one_row_is_exact(shuffle):
    data = rf.range(160).shuffle(buffer_bytes=800) if shuffle == "before" else rf.range(160)
    data = data.flat_map(copies).shuffle(buffer_bytes=1000) if shuffle == "after" else data.flat_map(copies)
    steps = run(data.batch(31), epochs=1)
    assert sorted(id for _, id in sequence(steps)) == expected(160)
    for step in (0, 4):
        assert sequence(run(data.batch(5), epochs=1, trainers=2, resume=steps[step][2])) == sequence(steps[step + 1 :])


def test_a_resume_is_refused_if_an_edit_has_moved_the_rows():
    state = run(rf.range(2000).shuffle().flat_map(copies).batch(10).take(3), epochs=1)[0][2]
    with pytest.raises(rf.FeedError, match="checkpoint"):
        run(rf.range(2000).shuffle().flat_map(lambda row: [row] * 2).batch(10).take(3), epochs=1, resume=state)


@pytest.mark.slow
def test_the_order_is_the_same_in_every_mode(mode):
    data = rf.range(500).flat_map(lambda row: [row] * (row["id"] % 3)).shuffle().hash("id", 1000).rename(id="bucket")
    assert order(data, column="bucket", mode=mode, readers=2) == order(data, column="bucket", readers=1)


def test_a_call_that_makes_too_much_is_split():
    calls = []

    def grown(row):  # the sample has only the first rows, which stay small
        return [row] * (1 if row["id"] < 1500 else 100)

    def noted(batch):
        calls.append(len(batch["id"]))
        return batch

    data = with_settings(rf.range(1600).flat_map(grown).map_batches(noted), call_limit=20_000, epoch_calls=1)
    assert order(data) == [*range(1500), *np.arange(1500, 1600).repeat(100)]
    assert max(calls) <= 20_000 // 32


def test_a_row_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr(flat_map, "ROW_LIMIT", 10_000)
    with pytest.raises(rf.FeedError, match="use from_files"):
        list(rf.range(3).flat_map(lambda row: itertools.repeat(row)))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda row: row, "must return a list of rows"),
        (lambda row: None, "returned None"),
        (lambda row: [1], "a value of type int among its rows"),
        (lambda row: ({"x": 1 // (row["id"] - 2)} for _ in "a"), "row 2 of range: raised in flat_map"),
    ],
)
def test_a_wrong_result_is_explained(fn, message):
    with pytest.raises(rf.FeedError, match=message):
        list(rf.range(3).flat_map(fn))


def test_it_cannot_follow_batch():
    with pytest.raises(ValueError, match="Put it before batch"):
        rf.range(3).batch(2).flat_map(copies)
