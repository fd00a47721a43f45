"""Packing and bucketing."""

import os
import random
import signal

import numpy as np
import pytest
from feeding import order, run, seeds, sequence, with_settings

import raydata_feed as rf


def sequences(lengths):
    """Every token is different, and none is 0."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def segments(batches):
    for batch in batches:
        for tokens, ids, positions in zip(batch["t"], batch["segment_ids"], batch["positions"], strict=True):
            assert ids[0] == 1 and set(np.diff(ids[ids > 0])) <= {0, 1}
            assert not (tokens[ids == 0].any() or positions[ids == 0].any() or ids[(ids > 0).sum() :].any())
            for id in range(1, ids.max() + 1):
                assert positions[ids == id].tolist() == list(range((ids == id).sum()))
                yield tokens[ids == id].tolist()


@pytest.mark.parametrize("seed", seeds(16, quick=6))
def test_no_token_is_lost_or_repeated(seed):
    draw = random.Random(seed)
    length, eos, mode = draw.choice([1, 8, 30]), draw.choice([None, -1]), ("whole", "concat")[seed % 2]
    rows = sequences([draw.choice([0, 1, length, 2 * length, draw.randint(0, 40)]) for _ in range(150)])
    data = with_settings(rf.from_arrays({"t": rows, "id": np.arange(150)}), most_pack_tokens=1)
    shuffled = data.shuffle(buffer_bytes=3000).pack("t", length, mode=mode, eos=eos)
    packed = data.pack("t", length, mode=mode, eos=eos)
    rows = [row.tolist() + [eos] * bool(eos) for row in rows]
    for each in (shuffled, packed, packed.shuffle(buffer_bytes=3000)):
        found = list(segments(each.batch(7)))
        assert sorted(token for segment in found for token in segment) == sorted(token for row in rows for token in row)
        if mode == "whole":
            assert sorted(found) == sorted(row[at : at + length] for row in rows for at in range(0, len(row), length))
        elif each is packed:
            assert [token for segment in found for token in segment] == [token for row in rows for token in row]
    steps = run(shuffled.batch(5), "t", epochs=2, trainers=2)
    taken = draw.randrange(len(steps))
    assert sequence(run(shuffled.batch(3), "t", epochs=2, resume=steps[taken][2])) == sequence(steps[taken + 1 :])


@pytest.mark.parametrize("too_long", ["truncate", "drop"])
@pytest.mark.parametrize("seed", seeds(8, quick=2))
def test_what_is_too_long_is_lost_and_counted(too_long, seed):
    draw = random.Random(seed)
    eos, mode = (None, -1)[seed % 2], ("whole", "concat")[seed % 4 in (1, 2)]
    rows = sequences([draw.choice([0, 7, 8, 9, draw.randint(0, 30)]) for _ in range(300)])
    data = with_settings(rf.from_arrays({"t": rows}), most_pack_tokens=1)
    rows = [row.tolist() + [eos] * bool(eos) for row in rows]
    kept = [row[:8] for row in rows if row and (len(row) <= 8 or too_long == "truncate")]
    over, lost = sum(len(row) > 8 for row in rows), sum(map(len, rows)) - sum(map(len, kept))
    options = {"mode": mode, "eos": eos, "too_long": too_long}
    shuffled, packed = data.shuffle(buffer_bytes=3000).pack("t", 8, **options), data.pack("t", 8, **options)
    for each in (shuffled, packed.cache(), packed.shuffle(buffer_bytes=3000)):
        with rf.Feed(each.batch(7), epochs=2) as feed:
            found = list(segments(feed.loader().steps(10**6)))
            stats = feed.stats()
        assert sorted(token for row in found for token in row) == sorted(token for row in kept * 2 for token in row)
        assert mode == "concat" or sorted(found) == sorted(kept * 2)
        counts = stats["sequences_truncated"], stats["sequences_dropped"], stats["tokens_dropped"]
        assert counts == (2 * over * (too_long == "truncate"), 2 * over * (too_long == "drop"), 2 * lost)
    steps = run(shuffled.batch(5), "t", epochs=1)
    assert run(shuffled.batch(5), "t", epochs=1, resume=steps[3][2]) == steps[4:]
    with pytest.raises(ValueError, match=f"too_long={too_long}"):
        run(data.shuffle(buffer_bytes=3000).pack("t", 8, mode=mode, eos=eos).batch(5), "t", resume=steps[3][2])


def test_too_long_can_raise_with_the_place():
    data = rf.from_items([[1, 2], [1, 2, 3]])
    assert len(list(data.pack("item", 3, too_long="raise"))) == 2
    with pytest.raises(rf.DataError, match=r"row 1 of from_items: .* has 4 tokens with its eos, but a row holds 3"):
        list(data.pack("item", 3, eos=0, too_long="raise"))
    with pytest.raises(ValueError, match="too_long is 'cut'"):
        data.pack("item", 3, too_long="cut")
    assert not list(data.pack("item", 1, too_long="drop"))


@pytest.mark.slow
def test_losses_are_counted_once_when_a_reader_dies(tmp_path):
    def tokens(row):
        if row["id"] == 15_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"t": [1] * (row["id"] % 10 + 1)}

    data = with_settings(rf.range(20_000), most_pack_tokens=1000).map(tokens).pack("t", 8, too_long="truncate")
    with rf.Feed(data.shuffle(buffer_bytes=100_000).batch(100), epochs=1, readers=2, readers_in="processes") as feed:
        assert sum(batch["t"].sum() for batch in feed.loader()) == 104_000
        stats = feed.stats()
    assert (stats["readers_lost"], stats["sequences_truncated"], stats["tokens_dropped"]) == (1, 4000, 6000)


def test_columns_pack_in_parallel():
    data = rf.from_items([{"t": [1, 2], "y": [0.5, 1.5]}, {"t": [3], "y": [2.5]}])
    (row,) = data.pack(["t", "y"], 6, eos=9, pad={"t": 0, "y": -100})
    assert (row["t"].tolist(), row["y"].tolist()) == ([1, 2, 9, 3, 9, 0], [0.5, 1.5, 9, 2.5, 9, -100])


def test_a_split_of_buckets_would_leak():
    with pytest.raises(ValueError, match="leaks"):
        rf.from_items([[1]]).bucket_by_length("item", 8).skip(5)


def test_what_cannot_be_packed():
    with pytest.raises(ValueError, match="list of numbers"):
        rf.range(3).pack("id", 8)
    with pytest.raises(rf.DataError, match=r"row 1 .* missing value"):
        list(rf.from_items([[1], None]).pack("item", 8))
    with pytest.raises(rf.DataError, match=r"row 1 .* differs in length"):
        list(rf.from_items([{"a": [1], "b": [1]}, {"a": [1], "b": []}]).pack(["a", "b"], 8))
    small = rf.from_items([np.ones(2, np.uint8)])
    with pytest.raises(ValueError, match="pad is -100, which does not fit"):
        small.pack("item", 8, pad=-100)
    with pytest.raises(rf.FeedError, match="eos is 300, which does not fit"):
        list(small.filter(len).pack("item", 8, eos=300))
    with pytest.raises(TypeError, match="eos is False"):
        small.pack("item", 8, eos=False)


@pytest.fixture(scope="module")
def tokens():
    lengths = np.random.default_rng(0).integers(16, 512, 20_000)
    return rf.from_arrays({"t": sequences(lengths), "id": np.arange(len(lengths))})


def test_packing_wastes_under_one_percent(tokens):
    for data in (tokens.shuffle().pack("t", 2048), tokens.pack("t", 2048).shuffle(buffer_bytes=8 << 20)):
        assert np.concatenate([batch["segment_ids"] == 0 for batch in data.batch(64)]).mean() < 0.01


def test_buckets_waste_little_and_come_in_random_order(tokens):
    steps = run(tokens.shuffle().bucket_by_length("t", 32), "t_length", epochs=1, trainers=3)
    longest = np.array([[max(lengths) for lengths in ranks] for _, ranks, _ in steps])
    assert sum(length for _, length in sequence(steps)) > 0.95 * 32 * longest[:-1].sum()
    assert np.ptp(longest[:-1], axis=1).mean() < 2
    assert abs(np.corrcoef(longest[1:, 0], longest[:-1, 0])[0, 1]) < 0.25


@pytest.mark.slow
def test_buckets_depend_on_the_global_batch_size_alone(tokens, mode):
    data = tokens.take(9001).shuffle(buffer_bytes=1 << 20)
    steps = run(data.bucket_by_length("t", 30), epochs=2, trainers=2)
    assert sorted(id for epoch, id in sequence(steps) if epoch) == list(range(9001))
    state = steps[90][2]
    assert sequence(run(data.bucket_by_length("t", 20), epochs=2, trainers=3, resume=state, mode=mode)) == sequence(
        steps[91:]
    )
    with pytest.raises(ValueError, match=r"global_batch_size=60.*global_batch_size=30"):
        rf.load(data.bucket_by_length("t", 30), resume=state)
    assert order(data) != [id for epoch, id in sequence(steps) if not epoch]
