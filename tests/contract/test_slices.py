"""take, skip, count and schema."""

import random

import numpy as np
import pyarrow as pa
import pytest
from feeding import FEATURES, order, run, seeds, sequence, write_shards

import raydata_feed as rf


def split(batch):
    return {"id": np.stack([2 * batch["id"], 2 * batch["id"] + 1], axis=1).ravel()}


@pytest.mark.parametrize(("mode", "seed"), seeds(25, quick=10, on_ray=3), indirect=["mode"])
def test_cuts_before_a_shuffle_are_in_file_order(tmp_path, mode, seed):
    draw = random.Random(seed)
    data = rf.read_tfrecord(write_shards(tmp_path, [150, 0, 90, 200], draw.choice([None, "gzip"])), FEATURES)
    ids = list(range(440))
    for stage in draw.choices(["take", "skip", "filter", "split"], [3, 3, 1, 1], k=draw.randint(1, 4)):
        count = draw.choice([0, len(ids) + 1, *draw.choices(range(len(ids) + 1), k=12)])
        if stage == "take":
            data, ids = data.take(count), ids[:count]
        elif stage == "skip":
            data, ids = data.skip(count), ids[count:]
        elif stage == "filter":
            data, ids = data.filter(lambda row: row["id"] % 3), [id for id in ids if id % 3]
        else:
            data, ids = data.map_batches(split), [2 * id + half for id in ids for half in (0, 1)]
    assert data.count() == len(ids)
    shuffled = data.shuffle(buffer_bytes=draw.choice([500, 3000, 1 << 20]))
    for dataset, arranged in ((data, list), (shuffled, sorted)):
        steps = run(dataset.batch(7), epochs=2, mode=mode if dataset is shuffled else "local")
        for epoch in range(2):
            assert arranged(id for at, id in sequence(steps) if at == epoch) == ids
        if steps:
            taken = draw.randrange(len(steps))
            assert run(dataset.batch(7), epochs=2, resume=steps[taken][2]) == steps[taken + 1 :]


def test_take_reads_only_its_prefix():
    assert sorted(order(rf.range(10**15).take(50).shuffle())) == list(range(50))
    assert order(rf.range(10**15).skip(2).take(3), epochs=2) == [2, 3, 4] * 2


def test_take_after_shuffle_gives_other_rows_each_epoch():
    data = rf.range(500).shuffle(buffer_bytes=400)
    whole = order(data, epochs=2)
    steps = run(data.take(130).map(lambda row: row).batch(9), epochs=2, trainers=2)
    assert [id for _, id in sequence(steps)] == whole[:130] + whole[500:630]
    for taken, (_, _, state) in enumerate(steps, 1):
        assert run(data.take(130).map(lambda row: row).batch(9), epochs=2, trainers=2, resume=state) == steps[taken:]


def test_after_batch_they_count_steps():
    data = rf.range(100).batch(3).map(lambda batch: {"id": -batch["id"]}).skip(1).take(2)
    assert [ranks for _, ranks, _ in run(data, epochs=1, trainers=2)] == [
        [[-6, -7, -8], [-9, -10, -11]],
        [[-12, -13, -14], [-15, -16, -17]],
    ]
    assert data.count() == 6


def test_cuts_that_would_leak_are_refused():
    with pytest.raises(ValueError, match="leaks"):
        rf.range(9).shuffle().skip(2)
    with pytest.raises(ValueError, match="before the random stage"):
        rf.range(9).random_map(lambda row, rng: row).filter(len).take(2).shuffle()
    packed = rf.from_items([{"id": [1, 2]}] * 9).pack("id", 4)
    for side in (packed.skip(2), packed.take(2)):
        with pytest.raises(ValueError, match="between pack and shuffle"):
            order(side.shuffle())


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("buffer", [None, 50_000])
def test_a_split_holds_after_a_function_that_moves_rows_within_its_call(tmp_path, compression, buffer):
    def scrambled(rows):
        return {"id": rows["id"][np.argsort(rows["id"] * 7919 % 1009, kind="stable")]}

    rf.write_tfrecord(rf.range(10_000), tmp_path / "data", shards=2, compression=compression)
    data = rf.read_tfrecord(tmp_path / "data").map_batches(scrambled)
    assert sorted(order(data.take(2000)) + order(data.skip(2000).shuffle(buffer_bytes=buffer))) == list(range(10_000))


@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_that_are_left_out_reach_no_stage(shuffled):
    def values(data):
        return sorted(order(data.shuffle() if shuffled else data, column="item"))

    texts = rf.from_items(["title", "1", "2", "300", "total"])
    assert values(texts.skip(1).take(2).cast(item="uint8")) == [1, 2]
    assert values(texts.map(lambda row: {"item": int(row["item"])}).skip(1).take(3)) == [1, 2, 300]
    late = rf.from_items(["x"] * 2000 + ["7"]).skip(2000).cast(item="int64")
    assert values(late) == [7]


def test_schema_follows_the_stages():
    data = rf.range(5000).filter(lambda row: row["id"] > 4990).map(lambda row: {"x": np.float32(row["id"])})
    assert rf.range(3).shuffle().batch(2).schema == pa.schema([("id", pa.int64())])
    assert data.schema == pa.schema([("x", pa.float32())])
    assert data.count() == 9
