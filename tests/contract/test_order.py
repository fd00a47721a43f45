"""One order, every row once, lockstep and resume: the same contract for both modes."""

import hashlib
import random
import shutil

import numpy as np
import pytest
from feeding import FEATURES, on_every_rank, order, run, seeds, sequence, write_shards

import raydata_feed as rf

FILES = [[0, 0], [57], [0, 31, 0, 44], [5, 1], [40, 3, 90, 17, 0, 26]]


GOLDEN = {
    "one window": [6, 4, 11, 0, 10, 7, 5, 2, 3, 8, 9, 1, 11, 9, 4, 0, 5, 8, 10, 6, 2, 3, 7, 1],
    "windows": "a33c831d503f4494",
    "stages": "03e71711c86d855a",
    "draws": [933, 260, 628],
}


def jitter(row, rng):
    return {"id": row["id"], "drawn": row["id"] * 1000 + int(rng.integers(1000))}


def twice(batch):
    return {name: np.repeat(column, 2) for name, column in batch.items()}


def pipeline(folder, draw, counts):
    """A random pipeline, and the ids that it must give in each epoch."""
    data = rf.read_tfrecord(write_shards(folder, counts, draw.choice([None, None, "gzip"])), FEATURES)
    ids, modulus = list(range(sum(counts))), draw.choice([2, 3, 50])
    stages = ["jitter", *draw.sample(["filter", "twice"], draw.randint(0, 2)), *["shuffle"] * (draw.random() < 0.85)]
    draw.shuffle(stages)
    for stage in stages:
        if stage == "filter":
            data, ids = data.filter(lambda row: row["id"] % modulus), [id for id in ids if id % modulus]
        elif stage == "twice":
            data, ids = data.map_batches(twice), sorted(ids * 2)
        elif stage == "shuffle":
            data = data.shuffle(seed=draw.randrange(9), buffer_bytes=draw.choice([60, 400, 1500, 1 << 20]))
        else:
            data = data.random_map(jitter)
    return data, ids


@pytest.mark.parametrize(("mode", "seed"), seeds(35, quick=12, on_ray=2), indirect=["mode"])
def test_any_feed_gives_the_one_order(tmp_path, mode, seed):
    draw = random.Random(seed)
    data, ids = pipeline(tmp_path, draw, FILES[seed % len(FILES)])
    expected = sequence(run(data.batch(1000), "drawn", epochs=2, readers=1))
    for epoch in range(2):
        assert sorted(drawn // 1000 for at, drawn in expected if at == epoch) == ids

    def feed(resume):
        size, trainers = draw.choice([1, 2, 3, 7, 64]), draw.randint(1, 5)
        options = {"readers": draw.randint(1, 4), "prefetch_bytes": draw.choice([1, 50_000, None]), "resume": resume}
        steps = run(data.batch(size, remainder="keep"), "drawn", mode=mode, epochs=2, trainers=trainers, **options)
        for (epoch, ranks, _), (later, _, _) in zip(steps, steps[2:], strict=False):
            assert later != epoch or [len(rows) for rows in ranks] == [size] * trainers
        return steps

    steps = feed(None)
    assert sequence(steps) == expected
    if steps:
        taken = draw.randrange(len(steps))
        assert sequence(steps[: taken + 1] + feed(steps[taken][2])) == expected


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("buffer_bytes", [None, 200, 1 << 20])
def test_resume_from_every_step_and_again(tmp_path, compression, buffer_bytes):
    data = rf.read_tfrecord(write_shards(tmp_path, [14, 0, 19], compression), FEATURES).filter(lambda r: r["id"] % 9)
    data = (data.shuffle(seed=3, buffer_bytes=buffer_bytes) if buffer_bytes else data).random_map(jitter)
    steps = run(data.batch(3), "drawn", epochs=2, trainers=2)
    for taken, (_, _, state) in enumerate(steps, 1):
        assert state["step"] == taken
        assert run(data.batch(3), "drawn", epochs=2, trainers=2, resume=state) == steps[taken:]
        second = run(data.batch(2), "drawn", epochs=2, trainers=3, resume=state)[:1]
        third = run(data.batch(5), "drawn", epochs=2, resume=second[0][2]) if second else []
        assert sequence(second + third) == sequence(steps[taken:])


def test_resume_at_the_end_of_an_epoch(mode):
    data = rf.range(30).shuffle(seed=1).batch(4)
    with rf.load(data) as loader:
        list(loader)
        state = loader.state_dict()
        second = [batch["id"].tolist() for batch in loader]
    with rf.load(data, mode=mode, resume=state, epochs=2, readers=1) as loader:
        assert [(epoch, [batch["id"].tolist() for batch in loader]) for epoch in loader.epochs()] == [(1, second)]
        assert loader.step == 16


def test_resume_reads_a_window_and_not_the_epoch():
    seen = []
    data = rf.range(40_000).map_batches(lambda batch: seen.extend(batch["id"]) or batch)
    data = data.shuffle(buffer_bytes=16_000).batch(1000)
    state = run(data, epochs=1)[35][2]
    seen.clear()
    assert len(sequence(run(data, epochs=1, resume=state))) == 4000
    assert len(seen) < 8000


def test_golden_order(tmp_path):
    """Checkpoints point into this order. A change to it needs a new checkpoint version and a migration."""

    def digest(values):
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    plain = rf.read_tfrecord(write_shards(tmp_path / "plain", [700, 0, 300, 1100]), FEATURES)
    found = {
        "one window": order(rf.range(12).shuffle(seed=7), epochs=2),
        "windows": digest(order(plain.shuffle(seed=7, buffer_bytes=9000), epochs=2)),
        "stages": digest(order(plain.map_batches(twice).shuffle(seed=7, buffer_bytes=9000).map_batches(twice))),
        "draws": order(
            rf.range(3).shuffle(seed=7).random_map(lambda row, rng: {"id": rng.bit_generator.random_raw() % 1000})
        ),
    }
    assert found == GOLDEN


def test_golden_order_of_a_column_that_gets_its_type_late():
    """Its missing values count towards a window's parts only once they are joined to one that is there."""

    def late(batch):
        text = ["x" * 30 * (id > 56_000) for id in batch["id"].tolist()]
        return {**batch, "text": text, "late": [None if id < 3000 or id % 1900 else 1.5 for id in batch["id"].tolist()]}

    data = rf.range(60_000).map_batches(late).shuffle(buffer_bytes=1_000_000)
    ids = order(data.map_batches(lambda table: table.select(["id"]), format="arrow"))
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:16] == "5d6189fbc86214e8"


def test_seeds_and_epochs_do_not_collide():
    both = order(rf.range(100).shuffle(seed=0), epochs=2)
    assert len({tuple(both[:100]), tuple(both[100:]), tuple(order(rf.range(100).shuffle(seed=1)))}) == 3


def test_one_window_is_shuffled_uniformly():
    orders = np.reshape(order(rf.range(4).shuffle(), epochs=480), (-1, 4))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 20) ** 2 / 20).sum() < 49.7  # chi-squared, at one in a thousand


@pytest.mark.parametrize(
    ("rows", "size", "trainers", "remainder", "shape"),
    [
        (21, 5, 2, None, [[5, 5], [5, 4], [1, 1]]),
        (5, 2, 2, None, [[2, 1], [1, 1]]),
        (11, 4, 2, None, [[4, 4], [2, 1]]),
        (2, 4, 3, None, [[1, 1, 0]]),
        (3, 1, 2, "keep", [[1, 1], [1, 0]]),
        (11, 4, 2, "drop", [[4, 4]]),
    ],
)
def test_the_last_step(rows, size, trainers, remainder, shape):
    steps = run(rf.range(rows).batch(size, remainder=remainder), epochs=1, trainers=trainers)
    assert [[len(batch) for batch in ranks] for _, ranks, _ in steps] == shape
    assert [id for _, id in sequence(steps)] == list(range(np.sum(shape)))


def test_21_rows_on_2_ranks(mode):
    with rf.Feed(rf.range(21).shuffle().batch(4), mode=mode, trainers=2, epochs=1, readers=1) as feed:
        ranks = on_every_rank(feed, list)
        assert feed.stats()["rows_delivered"] == 21
    assert sorted(id for batches in ranks for batch in batches for id in batch["id"]) == list(range(21))


def test_dropped_rows_are_counted():
    with rf.Feed(rf.range(11).batch(4, remainder="drop"), trainers=2, epochs=2) as feed:
        on_every_rank(feed, lambda loader: [list(loader) for _ in loader.epochs()])
        assert (feed.stats()["rows_delivered"], feed.stats()["rows_dropped"]) == (16, 6)


def test_dropped_rows_are_counted_before_a_move():
    with rf.Feed(rf.range(105).batch(10, remainder="drop")) as feed:
        loader = feed.loader()
        start = loader.state_dict()
        list(loader)
        loader.load_state_dict(start)
        assert feed.stats()["rows_dropped"] == 5


def test_padding_marks_its_rows():
    with rf.Feed(rf.range(14).batch(4, remainder="pad"), trainers=3, epochs=1) as feed:
        ranks = on_every_rank(feed, list)
    assert [[batch["_valid"].sum() for batch in batches] for batches in ranks] == [[4, 2], [4, 0], [4, 0]]
    assert {len(batch["id"]) for batches in ranks for batch in batches} == {4}
    assert sorted(id for batches in ranks for batch in batches for id in batch["id"][batch["_valid"]]) == [*range(14)]


def test_a_checkpoint_follows_moved_files_and_a_mended_function(tmp_path):
    def data(folder, fn):
        return rf.read_tfrecord(folder, FEATURES, key_column="key").map(fn).shuffle(buffer_bytes=900).batch(8)

    steps = run(data(write_shards(tmp_path / "a", [60, 70]), lambda row: row), epochs=1)
    moved = shutil.move(tmp_path / "a", tmp_path / "a much longer name")
    resumed = run(data(moved, lambda row: {**row, "blob": row["blob"][::-1]}), epochs=1, resume=steps[4][2])
    assert resumed == steps[5:]


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    def read(name, counts):
        return rf.read_tfrecord(write_shards(tmp_path / name, counts), FEATURES)

    data = read("a", [9, 9]).shuffle(seed=1)
    state = run(data.batch(4), epochs=1)[0][2]
    for other, checkpoint, message in [
        (read("b", [9, 9, 9]).shuffle(seed=1), state, "2 files.*3 files"),
        (read("c", [8, 10]).shuffle(seed=1), state, "other names or sizes"),
        (read("d", [9, 9]).shuffle(seed=2), state, "seed=1.*seed=2"),
        (data.filter(len), state, r"filter\(\)"),
        (rf.range(18).shuffle(seed=1), state, "read_tfrecord.*range"),
        (data, {**state, "version": 99}, "version 99"),
        (data, {**state, "position": "x"}, "damaged"),
        (data, {"epoch": 1}, "not a checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            rf.Feed(other.batch(4), resume=checkpoint)
