import json
import random
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
from feeding import FEATURES, order, run, seeds, sequence, write_shards

import raydata_feed as rf
from raydata_feed.ordering import WEIGHT_SUM
from raydata_feed.plan.shares import schedule


def source(number, size, **shuffle):
    """Ids from 1000 times `number`."""
    data = rf.from_arrays({"id": np.arange(size) + 1000 * number})
    return data.shuffle(**shuffle) if shuffle else data


def assert_shares(picks, weights):
    counts = np.cumsum(np.asarray(picks)[:, None] == np.arange(len(weights)), axis=0)
    shares = np.arange(1, len(picks) + 1)[:, None] * np.array(weights) / sum(weights)
    assert np.abs(counts - shares).max(initial=0) < 1


@pytest.mark.parametrize("seed", range(20))
def test_every_prefix_is_within_one_row_of_its_share(seed):
    draw = random.Random(seed)
    weights = [draw.choice([1, 2, 50, 1000, draw.randint(1, 999)]) for _ in range(draw.randint(1, 30))]
    scaled = [int(Fraction(weight, sum(weights)) * WEIGHT_SUM) for weight in weights]
    scaled[0] += WEIGHT_SUM - sum(scaled)
    picks = schedule(scaled, [0] * len(weights), 20_000)
    assert_shares(picks, weights)
    assert (schedule(scaled, np.bincount(picks[:777], minlength=len(weights)), 99) == picks[777:876]).all()


@pytest.mark.parametrize(("mode", "seed"), seeds(11, quick=4, on_ray=1), indirect=["mode"])
def test_a_mixture_keeps_the_promises(mode, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([3, 17, 60, 150]) for _ in range(draw.randint(1, 4))]
    weights, until = [draw.choice([1, 2, 3.5]) for _ in sizes], ("first", "all")[seed % 2]
    parts = [source(n, size, seed=n, buffer_bytes=draw.choice([200, 1 << 20])) for n, size in enumerate(sizes)]
    data = rf.mix([part.filter(len) if draw.random() < 0.5 else part for part in parts], weights, until=until)
    expected = sequence(run(data.batch(1000), epochs=2))
    for epoch in range(2):
        ids = [id for at, id in expected if at == epoch]
        assert_shares([id // 1000 for id in ids], weights)
        given = [[id % 1000 for id in ids if id // 1000 == number] for number in range(len(sizes))]
        for rows, size in zip(given, sizes, strict=True):
            turns = [rows[start : start + size] for start in range(0, len(rows), size)]
            assert all(len(set(turn)) == len(turn) for turn in turns)
            assert len(rows) <= size if until == "first" else len(rows) >= size
            assert size < 17 or len(turns) < 3 or turns[0] != turns[1]
        last = ids[-1] // 1000
        assert len(given[last]) == sizes[last] if until == "all" else any(map(int.__eq__, map(len, given), sizes))

    with rf.Feed(data.batch(5), epochs=2) as feed:
        loader = feed.loader()
        delivered = sum(len(batch["id"]) for batch in loader.steps(10**6))
        assert feed.stats()["rows_dropped"] == (2 * sum(sizes) - delivered if until == "first" else 0)

    steps = run(data.batch(3), epochs=2, mode=mode, trainers=draw.randint(1, 3), readers=draw.randint(1, 3))
    assert sequence(steps) == expected
    for taken in draw.sample(range(len(steps)), min(4, len(steps))):
        rest = run(data.batch(4), epochs=2, trainers=2, resume=steps[taken][2], prefetch_bytes=1)
        assert sequence(steps[: taken + 1] + rest) == expected


def test_golden_order():
    """Checkpoints point into these orders."""
    mixed = rf.mix([source(0, 4, seed=1), source(1, 2, seed=1), source(2, 9)], [0.3, 0.3, 0.4], until="all")
    assert order(mixed)[:16] == [2000, 2, 1000, 2001, 1, 1001, 2002, 3, 1001, 2003, 2004, 0, 1000, 2005, 3, 1001]
    rows = rf.from_items([[n] * (n * 5 % 7 + 1) for n in range(12)]).shuffle(seed=1)
    assert [row[0] for row in order(rows.pack("item", 8), column="item")] == [2, 1, 6, 3, 0, 4]
    bucketed = sequence(run(rows.bucket_by_length("item", 3), "item", epochs=1))
    assert [row[0] for _, row in bucketed] == [1, 5, 9, 2, 6, 3, 8, 11, 4, 0, 10, 7]


def test_formats_mix_and_rows_know_their_source_and_place(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"id": 500 + n}) + "\n" for n in range(10)))
    records = rf.read_tfrecord(write_shards(tmp_path / "shards", [5, 5]), {"id": FEATURES["id"]})
    live = rf.from_generator(lambda: ({"id": 900 + n} for n in range(3)))
    inner = rf.mix([live, rf.read_jsonl(tmp_path / "rows.jsonl")], [1, 1], until="all")
    data = rf.mix([records, inner], [1, 2], until="first", source_column="from")
    assert [(row["from"], row["id"]) for row in data.take(6)] == [
        (1, 900),
        (0, 0),
        (1, 500),
        (1, 901),
        (0, 1),
        (1, 501),
    ]
    with pytest.raises(rf.FeedError, match=r"rows\.jsonl, line 4"):
        list(data.map(lambda row: {"x": 1 / (row["id"] - 503)}))
    draws = order(rf.mix([rf.range(9)] * 2, [1, 1], until="all").random_map(lambda row, rng: {"id": rng.random()}))
    assert len(set(draws)) == 18


def test_what_is_left_of_a_huge_source_is_not_read():
    for huge, counted in ((rf.range(10**12), True), (rf.range(10**12).map_batches(lambda batch: batch), False)):
        with rf.Feed(rf.mix([rf.range(5), huge], [1, 1], until="first").batch(99), epochs=1) as feed:
            assert len(list(feed.loader())) == 1
            stats = feed.stats()
        assert (stats["rows_dropped"] == 10**12 - 5, stats["epochs_not_counted"]) == (counted, int(not counted))


def test_the_checkpoint_grows_only_with_the_sources():
    parts = [rf.range(10**13 + n).shuffle(seed=n, buffer_bytes=10**5).cast(id="int64").take(10**12) for n in range(40)]
    data = rf.mix(parts, range(1, 41), until="all").batch(1000)
    with rf.load(data) as loader:
        list(loader.steps(200))
        state = loader.state_dict()
    assert len(json.dumps(state)) < 500 + 150 * 40
    for other, weights, message in [
        (parts, range(2, 42), "other weights"),
        (
            [*parts[:-1], rf.range(10**13 + 39).shuffle(seed=1)],
            range(1, 41),
            "source 39 of its mixture had other stages",
        ),
        (parts[:2], [1, 2], "mixes 40 sources"),
    ]:
        with pytest.raises(ValueError, match=message):
            rf.load(rf.mix(other, weights, until="all").batch(9), resume=state)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: rf.mix([a, a], [1, 1], until="all").shuffle(), "before the mix"),
        (lambda a: rf.mix([a, a.cast(id="float32")], [1, 1], until="all"), "'id' is int64 in source 0.*float"),
        (lambda a: rf.mix([a, a.map(lambda row: {**row, "more": 1})], [1, 1], until="all"), "'more' is in source 1"),
        (lambda a: rf.mix([a, a], [1, -1], until="all"), "positive"),
        (lambda a: rf.mix([a, a], [0, 0], until="all"), "not all may be 0"),
        (lambda a: rf.mix([a, a], [True, True], until="all"), "positive"),
        (lambda a: rf.mix([a, a.shuffle()], [1, 1], until="all").batch(2).skip(1), "leaks"),
        (lambda a: rf.mix([a, a], [1], until="all"), "one weight for each"),
        (lambda a: rf.mix([a], [1], until="some"), "'first' or 'all'"),
        (lambda a: rf.mix([a.batch(2)], [1], until="all"), "batch after mix"),
        (lambda a: rf.mix([a], [1], until="all", source_column="id"), "new column"),
        (lambda a: rf.mix([a], [1], until="all", source_column="__offset__"), "new column"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build(rf.range(5))


@pytest.mark.parametrize("weights", [{3, 1}, 1])
def test_weights_without_an_order_are_refused(weights):
    with pytest.raises(TypeError, match="a list of as many weights"):
        rf.mix([rf.range(5), rf.range(5)], weights, until="all")


def test_the_source_column_does_not_replace_a_generators():
    with pytest.raises(rf.FeedError, match="new column"):
        order(rf.mix([rf.from_generator(lambda: [{"id": 7}])], [1], until="all", source_column="id"))


def test_an_empty_source():
    assert order(rf.mix([rf.range(9), rf.range(0)], [3, 1], until="first")) == [0, 1]
    assert order(rf.mix([rf.range(9).filter(lambda row: False)], [1], until="first").cast(id="int8")) == []
    with pytest.raises(rf.FeedError, match=r"source 1 .* no rows"):
        order(rf.mix([rf.range(9), rf.range(0)], [3, 1], until="all"))


@pytest.mark.parametrize("inner", ["plain", "packed", "mixed"])
def test_a_repeated_row_is_augmented_afresh_in_each_turn(inner):
    small = rf.from_items([{"tokens": [n, n]} for n in range(3)])
    small = {"plain": small, "packed": small.pack("tokens", 2), "mixed": rf.mix([small] * 2, [9, 1], until="all")}[
        inner
    ]
    data = rf.mix([small, small], [20, 1], until="all").random_map(lambda row, rng: {"id": rng.random()})
    draws = order(data)
    assert len(set(draws)) == len(draws) > 40
    steps = run(data.batch(7), epochs=1)
    assert [draw for _, draw in sequence(run(data.batch(9), epochs=1, resume=steps[3][2]))] == draws[28:]


def test_an_error_in_a_repeated_row_names_its_file(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": 0}\n{"id": 1}\n')
    data = rf.mix([rf.range(500), rf.read_jsonl(tmp_path)], [1, 1], until="all", source_column="from")
    late = data.random_map(lambda row, rng: {"x": 1 / (not row["from"] or not row["id"] or rng.random() > 0.02)})
    with pytest.raises(rf.FeedError, match=r"rows\.jsonl, line 2"):
        order(late, column="x", epochs=9)


def test_an_epoch_ends_without_waiting_for_its_count():
    """The count is stuck in rows that the mixture will never use, and the trainer goes on all the same."""
    may_go_on = threading.Event()
    large = rf.range(20_000).filter(lambda row: row["id"] != 19_999 or may_go_on.wait())
    with rf.Feed(rf.mix([rf.range(50), large], [1, 1], until="first").batch(10), epochs=3, readers=4) as feed:
        try:
            loader = feed.loader(timeout=60)
            assert [sum(len(batch["id"]) for batch in loader) for _ in loader.epochs()] == [100] * 3
        finally:
            may_go_on.set()


def test_no_slow_function_is_run_just_to_count():
    seen = []

    def slow(row):
        seen.append(time.sleep(0.3 if row["id"] == 70 else 0))
        return True

    large = rf.range(10**6).filter(slow)
    with rf.Feed(rf.mix([rf.range(50), large], [1, 1], until="first").batch(10), epochs=1, readers=2) as feed:
        assert len(list(feed.loader())) == 10
        assert feed.stats()["epochs_not_counted"] == 1
    assert len(seen) < 50_000


def test_sources_share_the_default_buffer_and_keep_one_that_is_given():
    parts = [rf.range(10**9).shuffle(seed=n) for n in range(9)] + [rf.range(10**9).shuffle(buffer_bytes=8 << 20)]
    with rf.load(rf.mix(parts, [11] + [1] * 9, until="all").batch(1)) as loader:
        next(iter(loader))
        windows = [8 * layout[1] / (1 << 20) for layout in loader.state_dict()["cuts"][0][1:]]
    assert windows == pytest.approx([83.2, *[19.2] * 8, 8], rel=0.01)
