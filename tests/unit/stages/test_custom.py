"""A user's own stage, and the traits that it declares."""

import numpy as np
import pytest
from feeding import order, run, sequence

import raydata_feed as rf


def stage(fn, **traits):
    return type("Own", (rf.Stage,), {"apply": staticmethod(fn), **traits})()


class Noise(rf.Stage):
    keeps_count = row_by_row = random = True

    def __init__(self, most):
        self.most = most

    def apply(self, batch, rngs):
        assert list(batch) == ["id"]
        return {"id": batch["id"], "noise": [int(rng.integers(self.most)) for rng in rngs]}


def test_a_random_stage_draws_like_random_map_and_resumes(mode):
    rows = rf.range(600).shuffle(seed=2)
    data = rows.apply(Noise(1 << 40))
    steps = run(data.batch(50), "noise", epochs=2)
    drawn = rows.random_map(lambda row, rng: {"noise": int(rng.integers(1 << 40))})
    assert [value for _, value in sequence(steps)] == order(drawn, 2, "noise")
    resumed = run(data.batch(9), "noise", epochs=2, mode=mode, readers=2, resume=steps[3][2])
    assert sequence(resumed) == sequence(steps[4:])


def test_a_checkpoint_is_bound_to_name_and_arguments():
    state = run(rf.range(50).apply(Noise(5)).batch(5), epochs=1)[0][2]
    for other in [Noise(6), type("Other", (Noise,), {})(5)]:
        with pytest.raises(ValueError, match="its stages are"):
            rf.Feed(rf.range(50).apply(other).batch(5), resume=state)


def test_traits_let_the_feed_do_more():
    def inverse(batch):
        assert batch["id"].max() < 10
        return {"id": -batch["id"]}

    data = rf.range(100).batch(5).apply(stage(inverse, keeps_count=True, row_by_row=True)).take(2)
    with rf.load(data, epochs=1) as loader:
        assert len(loader) == 2
        assert [id for batch in loader for id in batch["id"]] == list(range(0, -10, -1))
    with pytest.raises(ValueError, match="Put it before batch"):
        rf.range(100).batch(5).apply(stage(inverse))


@pytest.mark.parametrize("row_by_row", [False, True])
def test_rows_that_a_stage_repeats_draw_their_own_numbers(row_by_row):
    repeat = stage(lambda batch: {"id": batch["id"].repeat(batch["id"] % 3)}, row_by_row=row_by_row)
    data = rf.range(3000).apply(repeat).cache().shuffle(buffer_bytes=8000)
    assert sorted(order(data)) == np.arange(3000).repeat(np.arange(3000) % 3).tolist()
    assert len(set(order(data.apply(Noise(1 << 60)), column="noise"))) == 3000


def test_arrow_and_rounding():
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    product = stage(lambda batch: {"item": batch["item"] @ weights}, keeps_count=True, row_by_row=True)
    values = np.tile(weights, (20, 1))
    assert np.allclose(order(rf.from_arrays(values).apply(product), column="item"), values @ weights, atol=1e-3)
    renamed = stage(lambda table: table.rename_columns(["n"]), format="arrow")
    assert order(rf.range(5).apply(renamed), column="n") == list(range(5))


@pytest.mark.parametrize(
    ("fn", "traits", "message"),
    [
        (lambda ids: ids[ids != 4321], ["keeps_count"], "declares keeps_count"),
        (lambda ids: ids - ids.mean(), ["keeps_count", "row_by_row"], "declares row_by_row"),
        (lambda ids: ids[::-1] if ids[0] > 4000 else ids, ["keeps_count", "row_by_row"], "declares row_by_row"),
        (lambda ids: ids + len(ids) * (ids > 4000), ["keeps_count", "row_by_row"], "declares row_by_row"),
        (lambda ids: ids[:3], ["row_by_row"], "declares row_by_row"),
        (lambda ids: ids + np.random.default_rng().integers(1 << 40), [], "set random = True"),
    ],
)
def test_a_false_trait_is_an_error(fn, traits, message):
    own = stage(lambda batch: {"id": fn(batch["id"])}, **dict.fromkeys(traits, True))
    with pytest.raises(rf.FeedError, match=message):
        order(rf.range(5000).apply(own))


def test_wrong_stages_are_refused():
    for wrong, message in [
        (Noise, "an instance"),
        (stage(dict, random=1), "True or False"),
        (stage(dict, arguments=lambda self: {"x": object()}), "must return JSON"),
    ]:
        with pytest.raises(TypeError, match=message):
            rf.range(5).apply(wrong)
    with pytest.raises(rf.FeedError, match=r"apply\(Own\) had"):
        order(rf.range(5).apply(stage(lambda batch: None)))
