import numpy as np
import pyarrow as pa
import pytest
from fuzz.categories import bucket

import raydata_feed as rf


def one_batch(data):
    [batch] = data.batch(100_000)
    return batch


def test_buckets_never_change():
    text = ["", "a", "68fd1e64", "hello", "héllo wörld ☃", "-7", None]
    numbers = pa.array([0, 7, -7, 2**63 - 1, -(2**63), 10**6, None])
    data = rf.from_arrays({"text": text, "number": numbers}).hash(["text", "number"], [1_000_000, 2**32])
    assert {name: column.tolist() for name, column in one_batch(data).items()} == {
        "text": [0, 85860, 447054, 153965, 696261, 782483, 0],
        "number": [3530670208, 602572329, 1918780565, 177519189, 868142274, 2211409278, 0],
    }


def test_a_category_has_one_bucket_whatever_its_type():
    columns = {name: pa.array([17, 99, None], name) for name in ("int8", "uint16", "int64", "uint64")}
    columns |= {"text": ["17", "99", None], "bytes": [b"17", b"99", None]}
    columns["fixed"] = pa.array(columns["bytes"], pa.binary(2))
    batch = one_batch(rf.from_arrays(columns | {"none": [None] * 3}).hash([*columns, "none"], 1000))
    assert batch.pop("none").tolist() == [0, 0, 0]
    for column in batch.values():
        assert type(column) is np.ndarray and column.dtype == np.int64
        assert column.tolist() == [bucket(17, 1000), bucket(99, 1000), 0]


def test_hash_works_within_lists_and_tensors():
    table = {
        "tags": pa.array([["x"], ["a", None], None, [], ["b"]]),
        "pair": pa.array([[0, 0], [1, 2], None, [3, None], [1, 1]], pa.list_(pa.int32(), 2)),
    }
    batch = one_batch(rf.from_arrays(table).filter(lambda row: True).skip(1).hash(list(table), 50))
    a, b, one, two, three = (bucket(value, 50) for value in ("a", "b", 1, 2, 3))
    assert [tags.tolist() for tags in batch["tags"]] == [[a, 0], [], [], [b]]
    assert batch["pair"].tolist() == [[one, two], [0, 0], [three, 0], [one, one]]


@pytest.mark.parametrize("place", ["before", "after shuffle", "after batch"])
def test_a_click_model_gets_two_arrays(place):
    ids = np.arange(5000)
    table = {"id": ids, "i0": np.ma.masked_where(ids % 7 == 0, ids), "i1": ids / 2}
    table |= {"c0": [f"{id % 13:x}" if id % 5 else None for id in ids], "c1": ids % 3}

    def joined(data):
        return (
            data.stack(["i0", "i1"], "dense", dtype="float32", fill=-1).hash(["c0", "c1"], 99).stack(["c0", "c1"], "c")
        )

    data = rf.from_arrays(table)
    data = {
        "before": joined(data).shuffle().batch(5000),
        "after shuffle": joined(data.shuffle()).batch(5000),
        "after batch": joined(data.shuffle().batch(5000)),
    }[place]
    [batch] = data
    assert {name: column.dtype.name for name, column in batch.items()} == dict(id="int64", dense="float32", c="int64")
    assert sorted(found := batch["id"].tolist()) == ids.tolist() != found
    assert batch["dense"].tolist() == [[id if id % 7 else -1, id / 2] for id in found]
    assert batch["c"].tolist() == [[bucket(table["c0"][id], 99), bucket(id % 3, 99)] for id in found]


def test_stack_agrees_with_numpy_on_tensors_and_many_rows():
    rng = np.random.default_rng(0)
    a, b = rng.integers(99, size=(2, 20_000, 2, 3))
    stacked = one_batch(rf.from_arrays({"a": a.astype("u1"), "b": b.astype("i1")}).stack(["b", "a"], "a"))["a"]
    assert stacked.dtype == np.int16 and np.array_equal(stacked, np.stack([b, a], 1))


def test_missing_values_stay_missing_unless_they_are_filled():
    data = rf.from_arrays({"a": pa.array([1, None]), "b": [np.nan, 2.0], "c": [3, 4], "none": [None, None]})
    assert one_batch(data.stack(["a", "c", "none"], "x"))["x"].tolist() == [[1, 3, None], [None, 4, None]]
    np.testing.assert_array_equal(one_batch(data.stack(["a", "b"], "x"))["x"], [[1, np.nan], [np.nan, 2]])
    filled = one_batch(data.stack(["a", "b", "none"], "x", dtype="int8", fill=9))["x"]
    assert filled.dtype == np.int8 and filled.tolist() == [[1, 9, 9], [9, 2, 9]]


@pytest.mark.parametrize(("value", "dtype"), [(300, "int8"), (0.5, "int64"), (1e300, "float32"), (70_000, "float16")])
def test_stack_changes_no_value(value, dtype):
    data = rf.from_arrays({"a": [0, 1, 2], "b": [0, value, 0]}).stack(["a", "b"], "x", dtype=dtype)
    with pytest.raises(rf.DataError, match=f"row 1 of from_arrays: cannot cast column 'b' to {dtype}"):
        list(data)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda data: data.stack(["n", "text"], "x"), "stack takes numbers"),
        (lambda data: data.stack(["n", "list"], "x"), "'list' is ragged"),
        (lambda data: data.stack(["n", "pair"], "x"), r"shape \(\) and 'pair' has \(2,\)"),
        (lambda data: data.stack(["n", "wide"], "x"), "Pass dtype="),
        (lambda data: data.stack(["n"], "text"), "have already"),
        (lambda data: data.stack(["n"], "x", fill=0.5), "int64 cannot hold"),
        (lambda data: data.stack(["n"], "x", dtype="str"), "must be a number's"),
        (lambda data: data.hash("text", 9).stack(["text", "m"], "x"), "names the column 'm'"),
        (lambda data: data.hash("pair", 9), "takes text, bytes or integers"),
        (lambda data: data.hash("n", 1), "at least 2"),
        (lambda data: data.hash("n", 2**32 + 1), "at most"),
        (lambda data: data.hash("n", [5, 5]), "2 numbers for 1 columns"),
    ],
)
def test_wrong_arguments_are_refused_where_they_are_written(stage, message):
    data = rf.from_arrays({"n": [1], "text": ["a"], "list": [[1]], "pair": np.ones((1, 2)), "wide": np.ones(1, "u8")})
    with pytest.raises(ValueError, match=message):
        stage(data)
