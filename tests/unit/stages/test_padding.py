import random

import numpy as np
import pytest
from feeding import on_every_rank

import raydata_feed as rf


def nested(draw, depth, leaf):
    return [nested(draw, depth - 1, leaf) for _ in range(draw.randint(0, 4))] if depth else leaf()


def reference(values, sizes, fill):
    level, shape = values, [len(values)]
    for size in sizes:
        shape.append(max(map(len, level), default=0) if size is None else size)
        level = [item for items in level for item in items]

    def grown(value, shape):
        if not shape:
            return fill if value is None else value
        value = value or []
        return [grown(value[index] if index < len(value) else None, shape[1:]) for index in range(shape[0])]

    return grown(values, shape), tuple(shape)


@pytest.mark.parametrize("seed", range(24))
def test_padding_matches_a_plain_loop(seed):
    draw = random.Random(seed)
    leaf, fill = [
        (lambda: draw.randint(1, 9), -1),
        (draw.random, 0.1),
        (lambda: "x" * draw.randint(1, 3), "<pad>"),
        (lambda: True, False),
    ][seed % 4]
    depth = 1 + seed // 4 % 3
    values, sizes = [nested(draw, depth, leaf) for _ in range(60)], [draw.choice([None, 5]) for _ in range(depth)]
    data = rf.from_arrays({"id": np.arange(60), "x": values}).shuffle(buffer_bytes=900)
    with rf.Feed(data.padded_batch(4, {"x": sizes}, {"x": fill}), trainers=2, epochs=1) as feed:
        batches = [batch for batches in on_every_rank(feed, list) for batch in batches]
    assert sorted(id for batch in batches for id in batch["id"]) == list(range(60))
    for batch in batches:
        rows = [values[id] for id in batch["id"]]
        assert (batch["x"].tolist(), batch["x"].shape) == reference(rows, sizes, fill)
        assert batch["x_length"].tolist() == [len(row) for row in rows]
        assert all(column.flags.writeable and column.flags.c_contiguous for column in batch.values())


def test_defaults_tensors_and_the_last_step(mode):
    rows = [{"t": [7] * n, "s": [b"a"] * n, "frames": np.ones((n, 2), np.float32), "y": np.ones(2)} for n in (1, 2, 1)]
    with rf.load(rf.from_items(rows).padded_batch(2, remainder="pad"), mode=mode, readers=1) as loader:
        first, last = loader
    assert sorted(first) == ["_valid", "frames", "frames_length", "s", "s_length", "t", "t_length", "y"]
    assert (first["t"].tolist(), first["s"].tolist()) == ([[7, 0], [7, 7]], [[b"a", b""], [b"a", b"a"]])
    assert (first["frames"].tolist()[0], first["frames"].dtype) == ([[1, 1], [0, 0]], np.float32)
    assert (last["t"].tolist(), last["_valid"].tolist()) == ([[7], [7]], [True, False])


def test_a_padding_value_never_changes_silently():
    data = rf.from_items([np.ones(1, np.float16), np.ones(2, np.float16)])
    with pytest.raises(rf.FeedError, match="does not fit"):
        list(data.padded_batch(2, padding_values=-1e9))
    with pytest.raises(ValueError, match="before batch"):
        data.padded_batch(2, padding_values=-1).cast(item="str")


def test_a_rank_with_no_rows():
    with rf.Feed(rf.from_items([[1, 2]]).padded_batch(2), trainers=2, epochs=1) as feed:
        assert [batches[0]["item"].shape for batches in on_every_rank(feed, list)] == [(1, 2), (0, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"padded_shapes": {"item": 2}}, "row 1 of from_items: column 'item' has 3 items"),
        ({"padded_shapes": {"item": [None, None]}}, "2 dimension"),
        ({"padding_values": {"itme": 0}}, "'itme'"),
        ({"padding_values": "-1"}, "'-1' does not fit"),
        ({"padding_values": 0.5}, "0.5 does not fit"),
        ({"padding_values": 1 << 70}, "does not fit"),
    ],
)
def test_what_cannot_be_padded(arguments, message):
    with pytest.raises(rf.FeedError, match=message):
        list(rf.from_items([[1], [1, 2, 3]]).padded_batch(2, **arguments))
