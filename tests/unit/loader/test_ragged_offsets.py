import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from feeding import on_every_rank

import raydata_feed as rf

ROWS = [list(range(id, id + id % 4)) for id in range(103)]
DATA = rf.from_arrays({"id": np.arange(103), "x": ROWS})


def lists(column):
    if not isinstance(column, rf.Ragged):
        return column.tolist()
    values, offsets = lists(column.values), np.asarray(column.offsets).tolist()
    assert offsets[0] == 0 and offsets[-1] == len(values)
    return [values[start:stop] for start, stop in pairwise(offsets)]


def batches(data, **options):
    with rf.load(data, ragged="offsets", **options) as loader:
        return list(loader)


@pytest.mark.parametrize("data", [DATA, DATA.shuffle(), DATA.cache(), DATA.shuffle().cast(id="str")])
def test_batches_hold_their_rows_and_are_the_trainers_own(data):
    def train(loader):
        seen = []
        for batch in (batch for _ in loader.epochs() for batch in loader):
            seen += map(int, batch["id"])
            assert list(batch) == ["id", "x"] and lists(batch["x"]) == [ROWS[int(id)] for id in batch["id"]]
            for array in batch["x"]:
                assert array.flags.c_contiguous and array.dtype == np.int64
                array[:] = -1
        return seen

    with rf.Feed(data.batch(5), trainers=2, epochs=2) as feed:
        one, other = on_every_rank(feed, train, ragged="offsets")
    assert sorted(one + other) == sorted([*range(103)] * 2)


@pytest.mark.slow
def test_a_loader_that_is_sent_away_keeps_the_option(mode):
    with rf.Feed(DATA.batch(50, remainder="pad").select("x"), mode=mode, epochs=1) as feed:
        loader = feed.loader(ragged="offsets")
        with pickle.loads(pickle.dumps(loader)) if mode == "ray" else loader as loader:
            found = [batch["x"] for batch in loader]
    assert [row for column in found for row in lists(column)][:103] == ROWS
    assert all(array.flags.writeable for column in found for array in column)


def test_every_kind_of_list():
    columns = {
        "nested": pa.array([[[1], []], [], [[2, 3]]]),
        "points": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int8(), 2))),
        "words": pa.array([["a"], ["b", "c"], []]),
        "gaps": pa.array([[1], [2], [None]]),
        "flags": pa.array([[True], [], [False, True]]),
    }
    first, last = batches(rf.from_arrays(columns).batch(2))
    for name, column in columns.items():
        assert lists(first[name]) + lists(last[name]) == column.to_pylist()
    assert first["points"].values.shape == (1, 2) and type(first["gaps"].values) is np.ndarray


def test_a_missing_list_is_masked_and_an_empty_batch_has_one_offset():
    first, last = batches(rf.from_arrays({"x": [[1], [2], None, [3]]}).batch(2))
    assert type(first["x"].offsets) is np.ndarray
    assert last["x"].offsets.tolist() == [None, 0, 1] and lists(last["x"]) == [[], [3]]
    with rf.Feed(DATA.skip(102).batch(2), trainers=2, epochs=1) as feed:
        (_,), (empty,) = on_every_rank(feed, list, ragged="offsets")
    assert empty["x"].offsets.tolist() == [0] and empty["x"].values.shape == (0,)


def test_functions_after_batch_get_offsets_too():
    def doubled(batch):
        return {**batch, "x": batch["x"]._replace(values=batch["x"].values * 2)}

    [batch] = batches(DATA.batch(200).map(doubled).map_batches(lambda table: table, format="arrow").rename(x="y"))
    assert lists(batch["y"]) == [[2 * value for value in row] for row in ROWS]


def test_it_feeds_an_embedding_bag():
    torch = pytest.importorskip("torch")
    bag = torch.nn.EmbeddingBag(200, 3, mode="sum", include_last_offset=True)
    [batch] = batches(DATA.cast(x="int32").batch(200), format="torch", device="cpu")
    torch.testing.assert_close(bag(*batch["x"]), torch.stack([bag.weight[row].sum(0) for row in ROWS]))
    with pytest.raises(rf.FeedError, match=r"default for a missing list is \[\]"):
        batches(rf.from_arrays({"x": [[1], None]}).batch(2), format="torch")


@pytest.mark.slow
def test_jax_gets_two_arrays():
    pytest.importorskip("jax")
    script = """
import jax, raydata_feed as rf
data = rf.from_arrays({"x": [[1], [], [2, 3]]}).batch(3)
with rf.load(data, format="jax", ragged="offsets") as loader:
    [batch] = loader
assert all(isinstance(array, jax.Array) for array in batch["x"])
print([array.tolist() for array in batch["x"]], jax.jit(lambda batch: batch["x"].values.sum())(batch))
try:
    rf.load(data, format="jax", ragged="offsets", sharding=jax.NamedSharding(jax.make_mesh((1,), ("d",)), jax.P("d")))
except ValueError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "[[1, 2, 3], [0, 1, 1, 3]] 6" in output and "Use padded_batch" in output


@pytest.mark.parametrize("options", [{"ragged": True}, {"ragged": "offsets", "format": "arrow"}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match="ragged"):
        rf.load(DATA.batch(2), **options)
