"""zip."""

import gzip
import random

import numpy as np
import pytest
from feeding import order, run, seeds, sequence
from pictures import photo, saved
from record_files import flip
from same_rows import FORMATS, counting

import raydata_feed as rf
from raydata_feed import ordering
from raydata_feed.formats import walking
from raydata_feed.formats.combined import row_index
from raydata_feed.testing import check_source


def checked(pairs):
    """The pairs, with a stage that fails on a wrong partner."""

    def check(batch):
        assert np.array_equal(batch["id"] + 1000, batch["other"])
        return batch

    return pairs.map_batches(check)


def cut(draw, total):
    return np.diff([0, *sorted(draw.sample(range(1, total), draw.randint(0, 3))), total]).tolist()


@pytest.mark.parametrize("seed", seeds(3 * len(FORMATS), quick=3))
def test_any_two_formats_pair_shuffle_and_resume(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(row_index, "MARK_BYTES", 200)
    monkeypatch.setattr(ordering, "ZIP_HELD_BYTES", 0 if seed % 3 else 1 << 20)
    monkeypatch.setattr(ordering, "SEGMENT_BYTES", draw.choice([100, 1 << 20]))
    for name in ("STEP_BYTES", "STREAM_STEP_BYTES"):
        monkeypatch.setattr(walking, name, 1500)
    formats = list(FORMATS)[seed % len(FORMATS)], draw.choice(list(FORMATS))
    ids = counting(tmp_path / "a", formats[0], cut(draw, 300))
    others = counting(tmp_path / "b", formats[1], cut(draw, 320), first=980, name="other")
    pairs = rf.zip(ids, others.skip(20))
    assert pairs.pipeline.known_rows() == 300
    for data, arranged in ((pairs, list), (pairs.shuffle(buffer_bytes=2000), sorted)):
        steps = run(checked(data).batch(32), epochs=1)
        assert arranged(id for _, id in sequence(steps)) == list(range(300))
    assert [id for _, id in sequence(steps)] != list(range(300))
    taken = draw.randrange(len(steps))
    assert run(checked(data).batch(32), epochs=1, resume=steps[taken][2], readers=3) == steps[taken + 1 :]


def test_zip_concat_and_split_together_in_each_mode(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(ordering, "ZIP_HELD_BYTES", 2500)  # the numbers are held, and the text is a stream
    ids = rf.concat(counting(tmp_path / "a", "parquet", [100]), counting(tmp_path / "b", "csv", [100], first=100))
    pairs = rf.zip(ids, counting(tmp_path / "c", "gzip text", [50, 150], first=1000, name="other"))
    more = rf.range(50).map(lambda row: {"id": row["id"] + 200, "other": row["id"] + 1200})
    train, test = rf.concat(pairs, more).split([0.8, 0.2])
    data = checked(train.shuffle(buffer_bytes=2000)).batch(10)
    steps = run(data, epochs=1, trainers=2)
    assert sorted([id for _, id in sequence(steps)] + order(test)) == list(range(250))
    assert run(data, epochs=1, trainers=2, mode=mode, resume=steps[2][2]) == steps[3:]


@pytest.mark.parametrize(("labels", "held"), [("t10k-labels-idx1-ubyte", 0), ("t10k-labels-idx1-ubyte.gz", 64 << 20)])
def test_mnist(samples, monkeypatch, labels, held):
    monkeypatch.setattr(ordering, "ZIP_HELD_BYTES", held)
    path = samples / "mnist" / "t10k-images-idx3-ubyte.gz"
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    digits = np.fromfile(samples / "mnist" / "t10k-labels-idx1-ubyte", np.uint8, offset=8)
    data = rf.zip(
        image=rf.read_fixed_length(path, ("u1", (28, 28)), header_bytes=16),
        label=rf.read_fixed_length(samples / "mnist" / labels, "u1", header_bytes=8),
        id=rf.range(10_000),
    )
    [batch] = data.shuffle(buffer_bytes=2 << 20).batch(10_000)
    assert sorted(batch["id"]) == list(range(10_000)) != list(batch["id"])
    assert np.array_equal(batch["image"], pixels[batch["id"]])
    assert np.array_equal(batch["label"], digits[batch["id"]])


@pytest.mark.slow
def test_it_keeps_the_promises_of_a_source(tmp_path):
    check_source(rf.zip(counting(tmp_path / "a", "csv", [90, 60]), counting(tmp_path / "b", "npz", [150], name="b")))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_plain_files_and_small_streams_are_shuffled_from_everywhere(tmp_path, pack):
    (tmp_path / "en").write_bytes(pack(b"".join(b"%d\n" % line if line % 9 else b"\n" for line in range(20_000))))
    first = order(rf.zip(rf.read_text(tmp_path / "en"), rf.range(20_000)).shuffle(buffer_bytes=40_000).take(1000))
    assert np.bincount(np.array(first) // 2000).min() > 50


@pytest.mark.parametrize(("pack", "held"), [(bytes, 0), (gzip.compress, 0), (gzip.compress, 1 << 20)])
@pytest.mark.parametrize("buffer_bytes", [None, 1500])
def test_a_skipped_record_takes_its_pair_and_shifts_no_other(tmp_path, monkeypatch, caplog, pack, held, buffer_bytes):
    monkeypatch.setattr(ordering, "ZIP_HELD_BYTES", held)
    monkeypatch.setattr(row_index, "MARK_BYTES", 50)
    bad = {"a": {0, 7, 8, 150}, "b": {8, 99, 299}}
    for name, first in (("a", 0), ("b", 1000)):
        lines = (b"\xff\n" if line in bad[name] else b"%d\n" % (first + line) for line in range(300))
        (tmp_path / name).write_bytes(pack(b"".join(lines)))
    with pytest.raises(rf.DataError, match="line 1"):
        rf.zip(rf.read_text(tmp_path / "a"), rf.range(300))
    pairs = rf.zip(
        id=rf.read_text(tmp_path / "a", on_error="skip"), other=rf.read_text(tmp_path / "b", on_error="skip")
    )
    pairs = pairs.shuffle(buffer_bytes=buffer_bytes) if buffer_bytes else pairs
    with rf.Feed(checked(pairs.cast(id="int64", other="int64")).batch(300), epochs=1) as feed:
        [batch] = feed.loader()
        assert sorted(batch["id"]) == sorted(set(range(300)) - bad["a"] - bad["b"])
        assert feed.stats()["rows_skipped"] == 6
    assert all(f"{name}, line {line + 1}," in caplog.text for name in bad for line in bad[name])


def test_a_row_that_a_stage_skips_takes_its_pair():
    images = rf.from_items([{"image": b"bad" if id in (1, 4) else saved(photo(8, 8 + id))} for id in range(12)])
    pairs = rf.zip(rf.range(12).cast(id="int32"), images.decode_image("image", on_error="skip"), other=rf.range(12))
    found = [(row["id"], row["image"].shape[1] - 8, row["other"]) for row in pairs]
    assert found == [(id, id, id) for id in range(12) if id not in (1, 4)]


def test_damage_that_hides_its_rows_is_never_skipped(tmp_path):
    counting(tmp_path / "a", "tfrecord", [100])
    counting(tmp_path / "b", "parquet", [50, 50])
    records, table = tmp_path / "a" / "000.tfrecord", tmp_path / "b" / "001.parquet"
    data = records.read_bytes()
    records.write_bytes(flip(data, len(data) // 2))
    table.write_bytes(table.read_bytes()[:-20])
    (tmp_path / "c.csv").write_text("id,text\n" + "1,a\n" * 50 + '2,"b\n3,c\n4,d",e\n' + "1,a\n" * 49)
    for damaged in (
        rf.read_tfrecord(records, on_error="skip"),
        rf.read_parquet(table.parent, on_error="skip"),
        rf.read_csv(tmp_path / "c.csv", on_error="skip"),
    ):
        with pytest.raises(rf.DataError, match="zip cannot skip"):
            rf.zip(damaged, other=rf.range(100))


def test_a_file_that_changes_after_it_was_counted_is_an_error(tmp_path):
    (tmp_path / "a").write_text("aa\n" * 3000)
    pairs = rf.zip(rf.read_text(tmp_path / "a"), rf.range(3000))
    (tmp_path / "a").write_text("aaaaa\n" * 1500)
    with pytest.raises(rf.DataError):
        list(pairs)


def test_random_stages_of_a_member_change_with_the_epoch_and_errors_name_its_file(tmp_path):
    noisy = rf.range(20).random_map(lambda row, rng: {"x": rng.random()})
    first, second = np.split(np.array(order(rf.zip(noisy, y=noisy), epochs=2, column="x")), 2)
    assert len({*first, *second, *order(rf.zip(noisy, y=noisy), column="y")}) == 60
    (tmp_path / "numbers.txt").write_text("1\n" * 4999 + "x\n")
    with pytest.raises(rf.DataError, match=r"numbers\.txt, line 5000"):
        list(rf.zip(rf.range(5000), rf.read_text(tmp_path / "numbers.txt").cast(text="int8")).batch(5000))


def test_names():
    one, two = rf.range(2), rf.from_arrays({"x": [5, 6], "y": [7, 8]})
    assert list(rf.zip(one, two)) == list(rf.zip([one, two])) == [{"id": 0, "x": 5, "y": 7}, {"id": 1, "x": 6, "y": 8}]
    assert rf.zip(a=one, b=two).schema.names == rf.zip({"a": one, "b": two}).schema.names == ["a", "b_x", "b_y"]
    assert list(rf.zip(now=one.take(1), next=one.skip(1))) == [{"now": 0, "next": 1}]
    assert list(rf.zip(a=one.take(0), b=rf.range(0))) == []
    with pytest.raises(ValueError, match=r"both have the column 'id'.*zip\(source=a, target=b\)"):
        rf.zip(one, one)


def test_a_checkpoint_is_bound_to_every_member(tmp_path):
    def pairs(suffix):
        (tmp_path / "b").write_text(f"x{suffix}\n" * 10)
        return rf.zip(rf.range(10), rf.read_text(tmp_path / "b")).batch(2)

    state = run(pairs(""), epochs=1)[0][2]
    with pytest.raises(ValueError, match="another dataset"):
        rf.load(pairs("longer"), resume=state)


def test_refusals():
    data = rf.range(100)
    for other, cause in (
        (rf.range(99), "100 and 99 rows"),
        (data.shuffle(), "Put shuffle after zip"),
        (data.filter(lambda row: True), "Put filter after zip"),
        (data.split([0.5, 0.5])[0], "Put split after zip"),
        (data.batch(2), "Put batch after zip"),
        (rf.from_generator(lambda: range(5)), "generator"),
    ):
        with pytest.raises(ValueError, match=cause):
            rf.zip(data, other=other)
    with pytest.raises(TypeError, match="dataset 1 of zip is a list"):
        rf.zip(data, [1, 2])
    with pytest.raises(ValueError, match="no datasets"):
        rf.zip()
    for move in (lambda ids: ids[1:], lambda ids: ids[::-1]):
        with pytest.raises(rf.FeedError, match="wrong partners"):
            list(rf.zip(data, other=data.map_batches(lambda batch, move=move: {"id": move(batch["id"])})))
