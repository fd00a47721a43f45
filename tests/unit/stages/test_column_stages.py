"""parse_example, decode_raw and cast."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.formats.tfrecord.example_encoding import encode_example

ID = {"id": rf.FixedLen("int64")}


def table(dataset):
    with rf.load(dataset.batch(7), format="arrow") as loader:
        return pa.concat_tables(loader)


def column(values, type=None):
    return rf.from_arrays(pa.table({"v": pa.array(values, type)}))


def shard(path, rows):
    with rf.TFRecordWriter(path) as writer:
        for row in rows:
            writer.write(row)
    return path


def test_parse_example_gives_what_the_reader_gives(tmp_path, mode):
    rows = [{"id": i, "raw": bytes([i, 1]), "steps": [[i], [1, 2]]} for i in range(200)]
    path, features, lists = (
        shard(tmp_path / "a", rows),
        ID | {"raw": rf.FixedLen("bytes")},
        {"steps": rf.VarLen("int64")},
    )
    late = rf.read_tfrecord(path, raw=True, key_column="key").parse_example("record", features, lists)
    assert table(late) == table(rf.read_tfrecord(path, features, lists, key_column="key"))
    with rf.Feed(late.shuffle().decode_raw("raw", ">u2", ()).cast(id="uint8").batch(200), mode=mode, epochs=1) as feed:
        (batch,) = feed.loader()
    assert batch["id"].dtype == np.uint8
    assert sorted(zip(batch["id"], batch["raw"], strict=True)) == [(i, 256 * i + 1) for i in range(200)]


def test_parse_example_places_or_skips_bad_records(tmp_path):
    records = [encode_example({"id": 0}), b"\xff", None, encode_example({"id": "x"}), encode_example({"id": 4})]
    data = rf.from_arrays(pa.table({"n": range(5), "id": records}))
    with rf.Feed(data.parse_example("id", ID, on_error="skip"), epochs=1) as feed:
        assert list(feed.loader()) == [{"n": 0, "id": 0}, {"n": 4, "id": 4}]
        assert feed.stats()["rows_skipped"] == 3
    with pytest.raises(rf.DataError, match="2 of the 2 records"):
        list(column([None, None]).parse_example("v", ID, on_error="skip"))
    path = shard(tmp_path / "a", records[:2])
    with pytest.raises(rf.DataError, match=r"'record'.*not a tf.train.Example") as caught:
        list(rf.read_tfrecord(path, raw=True).parse_example("record", ID))
    assert (caught.value.path, caught.value.offset) == (str(path), len(records[0]) + 16)


@pytest.mark.parametrize(
    ("values", "dtype", "shape", "expected"),
    [
        ([b"\1\2", b"\3\4"], "uint8", None, pa.array([[1, 2], [3, 4]], pa.large_list(pa.uint8()))),
        ([b"\1\2", None, b""], "<i2", None, pa.array([[513], None, []], pa.large_list(pa.int16()))),
        ([b"\1\2", None], ">i2", (), pa.array([258, None], pa.int16())),
        ([None, b"\0\2"], "bool", 2, pa.array([None, [False, True]], pa.list_(pa.bool_(), 2))),
        ([b"\1\2"], "i1", (2, 1), pa.array([[[1], [2]]], pa.list_(pa.list_(pa.int8(), 1), 2))),
        ([b"\1\2\3\4", b""], "i1", (-1, 2), pa.array([[[1, 2], [3, 4]], []], pa.large_list(pa.list_(pa.int8(), 2)))),
        ([None, None], "f4", 3, pa.nulls(2, pa.list_(pa.float32(), 3))),
    ],
)
def test_decode_raw(values, dtype, shape, expected):
    assert table(column(values * 40).decode_raw("v", dtype, shape))["v"] == pa.chunked_array([expected] * 40)


@pytest.mark.parametrize(("shape", "text"), [(None, "a multiple of 2"), (2, "takes 4")])
def test_decode_raw_places_a_wrong_length(tmp_path, shape, text):
    rows = [{"v": b"abcd"}, {"v": None}, {"v": b"abc"}]
    with pytest.raises(rf.DataError, match=f"'v' has 3 bytes.*{text}") as caught:
        list(rf.read_tfrecord(shard(tmp_path / "a", rows)).decode_raw("v", "int16", shape))
    assert caught.value.offset == sum(len(encode_example(row)) + 16 for row in rows[:2])


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([127, None, -128], "int8", pa.array([127, None, -128], pa.int8())),
        ([-(2.0**63), 3.0], int, pa.array([-(2**63), 3])),
        ([0.1, float("inf"), 1e-60], np.float32, pa.array([0.1, float("inf"), 0], pa.float32())),
        ([0, 1], "bool", pa.array([False, True])),
        ([True, None], "float32", pa.array([1, None], pa.float32())),
        ([" +7 ", "-3.0", "007", None, "100"], "int8", pa.array([7, -3, 7, None, 100], pa.int8())),
        ([b"18446744073709551615"], "uint64", pa.array([2**64 - 1], pa.uint64())),
        (["2e3", "-Inf", "+.5", None], "float16", pa.array([2000, float("-inf"), 0.5, None]).cast(pa.float16())),
        (["TRUE", "0"], bool, pa.array([True, False])),
        ([1.5, None], str, pa.array(["1.5", None], pa.large_string())),
        ([12], "bytes", pa.array([b"12"], pa.large_binary())),
        (["é".encode()], "str", pa.array(["é"], pa.large_string())),
        ([Decimal("12.00")], "int16", pa.array([12], pa.int16())),
        ([Decimal("0.10")], "float64", pa.array([0.1])),
        ([datetime.date(1970, 1, 3)], "int8", pa.array([2], pa.int8())),
        ([None], "int16", pa.nulls(1, pa.int16())),
        ([[["1"], None, []], None], "int8", pa.array([[[1], None, []], None], pa.large_list(pa.large_list(pa.int8())))),
        (pa.array([[1, 2], None], pa.list_(pa.int64(), 2)), "u1", pa.array([[1, 2], None], pa.list_(pa.uint8(), 2))),
    ],
)
def test_cast(values, dtype, expected):
    data = column(pa.concat_arrays([pa.array(values)] * 40))
    assert table(data.cast(v=dtype))["v"] == pa.chunked_array([expected] * 40)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (128, "int8"),
        (-1, "uint64"),
        (2, "bool"),
        (70000, "float16"),
        (2.0**63, "int64"),
        (1.5, "int32"),
        (float("nan"), "int64"),
        (1e300, "float32"),
        ("0xff", "int8"),
        ("300", "uint8"),
        ("1.5", "int64"),
        ("", "float32"),
        ("1,5", "float64"),
        ("1e999", "float64"),
        ("maybe", "bool"),
        (b"\xff", "str"),
        (Decimal("1.5"), "int64"),
    ],
)
def test_a_cast_that_would_change_a_value_names_it_and_its_row(value, dtype):
    good = b"1" if isinstance(value, bytes) else type(value)(1)
    with pytest.raises(rf.DataError) as caught:
        list(column([[good, good], None, [], [good, value], [value]]).cast(v=dtype))
    shown = repr(value) if isinstance(value, str | bytes) else value
    assert f"column 'v' to {dtype}: {shown} is" in str(caught.value)
    assert "row 3" in str(caught.value)


@pytest.mark.parametrize(
    ("add", "text"),
    [
        (lambda data: data.cast(label="int8"), r"'label'.*\['id', 'b'\]"),
        (lambda data: data.decode_raw("label", "int8"), r"'label'.*\['id', 'b'\]"),
        (lambda data: data.parse_example("label", ID), r"'label'.*\['id', 'b'\]"),
        (lambda data: data.decode_raw("id", "int8"), "'id' is int64"),
        (lambda data: data.parse_example("b", ID), "'id' has the name of a column"),
    ],
)
def test_a_wrong_column_is_refused_as_soon_as_it_is_known(add, text):
    data = rf.from_arrays(pa.table({"id": [1], "b": [b""]}))
    with pytest.raises(ValueError, match=text):
        add(data)
    with pytest.raises(rf.FeedError, match=text):
        list(add(data.map(lambda row: row)))


@pytest.mark.parametrize(
    ("add", "text"),
    [
        (lambda data: data.cast(), "no column"),
        (lambda data: data.cast(v=None), "None"),
        (lambda data: data.cast(v="complex64"), "complex64"),
        (lambda data: data.decode_raw("v", "str"), "'str'"),
        (lambda data: data.decode_raw("v", "int8", (2, -1)), "shape"),
        (lambda data: data.parse_example("v", {}), "no feature"),
        (lambda data: data.parse_example("v", ID, on_error="ignore"), "ignore"),
    ],
)
def test_wrong_arguments(add, text):
    with pytest.raises(ValueError, match=text):
        add(column([b""]))
