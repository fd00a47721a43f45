"""concat."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import order, run, seeds, sequence, with_settings
from pictures import photo, saved
from same_rows import FORMATS, counting

import raydata_feed as rf
from raydata_feed import ordering
from raydata_feed.formats import walking
from raydata_feed.testing import check_source


def staged(draw, data, ids):
    for stage in draw.choices(["take", "skip", "filter", "map"], k=draw.randint(0, 3)):
        count = draw.choice([0, len(ids) + 1, *draw.choices(range(len(ids) + 1), k=8)])
        if stage == "take":
            data, ids = data.take(count), ids[:count]
        elif stage == "skip":
            data, ids = data.skip(count // 2), ids[count // 2 :]
        elif stage == "filter":
            data, ids = data.filter(lambda row: row["id"] % 3), [id for id in ids if id % 3]
        else:
            data, ids = data.map(lambda row: {"id": -row["id"]}), [-id for id in ids]
    if draw.random() < 0.2:
        return data.map_batches(lambda batch: {"id": batch["id"].repeat(2)}), np.repeat(ids, 2).tolist()
    return data, ids


@pytest.mark.parametrize("seed", seeds(3 * len(FORMATS), quick=3))
def test_any_formats_and_stages_join_shuffle_and_resume(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(ordering, "SEGMENT_BYTES", draw.choice([100, 1 << 20]))
    for name in ("STEP_BYTES", "STREAM_STEP_BYTES"):
        monkeypatch.setattr(walking, name, 1500)
    members, whole = [], []
    for number, format in enumerate([list(FORMATS)[seed % len(FORMATS)], *draw.choices(list(FORMATS), k=2)]):
        counts, first = draw.choices(range(1, 150), k=2), 1000 * number
        data, ids = counting(tmp_path / str(number), format, counts, first), list(range(first, first + sum(counts)))
        data, ids = staged(draw, data, ids) if seed % 3 else (data, ids)
        members.append(data)
        whole += ids
    joined = rf.concat(members)
    if draw.random() < 0.5:  # files are then read in their own order, and each guess is confirmed by the block before
        joined = with_settings(joined, tracked_bytes=0, tracked_files=0)
    if draw.random() < 0.3:
        joined, whole = joined.skip(9).take(200), whole[9:209]
    assert joined.pipeline.known_rows() in (None, len(whole))
    for data, arranged in ((joined, list), (joined.shuffle(buffer_bytes=2000), sorted)):
        steps = run(data.batch(32), epochs=1)
        assert arranged(id for _, id in sequence(steps)) == arranged(whole)
        if steps:
            taken = draw.randrange(len(steps))
            assert run(data.batch(32), epochs=1, resume=steps[taken][2], readers=3) == steps[taken + 1 :]


@pytest.mark.slow
def test_it_keeps_the_promises_of_a_source(tmp_path):
    check_source(rf.concat(counting(tmp_path / "a", "csv", [90, 60]), counting(tmp_path / "b", "npz", [150], 150)))


def test_a_shuffle_spreads_each_member_over_the_epoch(tmp_path):
    pq.write_table(pa.table({"id": np.arange(20_000, 120_000)}), tmp_path / "b.parquet", row_group_size=20_000)
    data = rf.concat(counting(tmp_path / "a", "csv", [5000]), rf.read_parquet(tmp_path / "b.parquet"))
    ids = np.array(order(data.shuffle(buffer_bytes=50_000)))
    assert np.array_equal(np.sort(ids), np.r_[:5000, 20_000:120_000])
    assert all(400 < count < 600 for count in (ids < 5000).reshape(10, -1).sum(axis=1))


def test_members_need_the_same_columns_only_after_their_stages(tmp_path):
    pixels = np.arange(4 * 48, dtype=np.uint8).reshape(4, 4, 4, 3)
    decoded = rf.from_items([{"label": 9, "image": saved(photo(8, 8))}]).decode_image("image", size=4)
    data = rf.concat(rf.from_arrays({"image": pixels, "label": np.arange(4)}), decoded).cache()
    [batch] = data.shuffle().batch(5)
    assert np.array_equal(batch["image"][np.argsort(batch["label"])[:4]], pixels)
    assert (data.count(), data.schema.names) == (5, ["image", "label"])


def test_a_repeated_member_draws_other_numbers_and_errors_name_their_file(tmp_path):
    noisy = rf.range(20).random_map(lambda row, rng: {"id": rng.random()})
    assert len(set(order(rf.concat(noisy, noisy), epochs=2))) == 80
    assert len(set(order(rf.concat([rf.range(20)] * 2).random_map(lambda row, rng: {"id": rng.random()})))) == 40
    (tmp_path / "numbers.txt").write_text("1\n" * 4999 + "x\n")
    words, numbers = rf.from_items([{"text": "1"}]), rf.read_text(tmp_path / "numbers.txt")
    for data in (
        rf.concat(words, numbers).cast(text="int8"),
        rf.concat(each.cast(text="int8") for each in (words, numbers)),
    ):
        with pytest.raises(rf.DataError, match=r"numbers\.txt, line 5000"):
            list(data.batch(5000))


def test_take_and_skip_of_a_member_read_only_what_they_need(tmp_path):
    assert order(rf.concat(rf.range(10**15).skip(2).take(3), rf.range(2))) == [2, 3, 4, 0, 1]
    (tmp_path / "a").write_text("header\n1\n2\n")
    numbers = rf.read_text(tmp_path / "a").skip(1).map(lambda row: {"id": int(row["text"])})
    assert order(rf.concat(numbers, numbers)) == [1, 2, 1, 2]


def test_folds_and_mixtures():
    folds = rf.range(100).split([0.25] * 4)
    rest = rf.concat(folds[1:])
    assert (rest.pipeline.known_rows(), sorted(order(rest.shuffle()) + order(folds[0]))) == (75, list(range(100)))
    assert sorted(id for part in rest.split([0.8, 0.2]) for id in order(part)) == sorted(order(rest))
    assert set(order(rf.mix([rest.shuffle(), folds[0]], [3, 1], until="all"))) == set(range(100))


def test_skipped_records_are_counted(tmp_path):
    (tmp_path / "a").write_bytes(b"a\n\xff\nb\n")
    data = rf.read_text(tmp_path / "a", on_error="skip")
    with rf.Feed(rf.concat(data, data).batch(9), epochs=1) as feed:
        assert [list(batch["text"]) for batch in feed.loader()] == [list("abab")]
        assert feed.stats()["rows_skipped"] == 2


def test_refusals(tmp_path):
    data = rf.range(100)
    for other, cause in (
        (rf.from_items([{"id": 1, "x": 2}]), "column 'x' is in source 1 of concat, but not in source 0"),
        (data.cast(id="str"), "column 'id' is int64 in source 0 of concat, but large_string in source 1"),
        (data.shuffle(), "Put shuffle after concat"),
        (data.map_batches(lambda batch: batch).take(5), "Put take before that stage"),
        (rf.mix([data], [1], until="all"), "Put mix after concat"),
    ):
        with pytest.raises(ValueError, match=cause):
            rf.concat(data, other)
    for name in ("a/cat", "b/dog"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(saved(photo(8, 8)))
    with pytest.raises(ValueError, match="different classes"):
        rf.concat(rf.read_images(tmp_path / "a"), rf.read_images(tmp_path / "b"))
    folders = [rf.read_images(tmp_path / name, ["cat", "dog"]) for name in "ab"]
    assert order(rf.concat(folders), column="label") == [0, 1]
