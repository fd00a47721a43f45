import numpy as np
import pytest

from raydata_feed.formats.tfrecord.example_encoding import encode_example
from raydata_feed.formats.tfrecord.example_inference import tally_of


def round_trip(payload):
    return tally_of([payload]).parser().parse(payload, np.array([0]), np.array([len(payload)]))[0].to_pylist()[0]


def test_the_bytes_are_the_usual_encoding_with_sorted_keys():
    entries = ["0a0b0a016112060a040a026869", "0a0d0a0162120812060a040000803f", "0a0c0a016312071a050a0301ac02"]
    assert encode_example({"c": [1, 300], "b": 1.0, "a": "hi", "d": None}).hex() == "0a2a" + "".join(entries)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, 1),
        (-(2**63), -(2**63)),
        (np.uint64(2**63 - 1), 2**63 - 1),
        (np.float16(0.5), 0.5),
        (float("inf"), float("inf")),
        ("é", "é".encode()),
        (np.bytes_(b"a\0"), b"a\0"),
        (bytearray(b"ab"), b"ab"),
        (np.array(7), 7),
        (np.arange(4).reshape(2, 2).T, [0, 2, 1, 3]),
        (np.array([True, False]), [1, 0]),
        (np.array(["a", "bc"]), [b"a", b"bc"]),
        (np.array([b"a", "b"], object), [b"a", b"b"]),
        (np.array([], np.float32), []),
        ([[1, 2], np.array([3, 4])], [1, 2, 3, 4]),
        ((1, np.float32(0.5)), [1.0, 0.5]),
        ([2**63 - 1, np.uint64(1), -1], [2**63 - 1, 1, -1]),
    ],
)
def test_values_come_back(value, expected):
    assert repr(round_trip(encode_example({"v": value}))) == repr({"v": expected})


def test_a_missing_value_is_an_absent_feature():
    assert encode_example({"a": None, "b": np.ma.masked}) == encode_example({})


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (2**63, ValueError, "int64"),
        ([0, -(2**63) - 1], ValueError, "int64"),
        (np.array([2**63], np.uint64), ValueError, "int64"),
        (1e39, ValueError, "float32"),
        (np.array([np.nan, -1e300]), ValueError, "float32"),
        ("\ud800", ValueError, "UTF-8"),
        ([[1], [2, 3]], ValueError, "different lengths"),
        (np.ma.array([1, 2], mask=[False, True]), ValueError, "masked"),
        ([1, "a"], TypeError, "mixes"),
        ([1, None], TypeError, "NoneType"),
        ({"a": 1}, TypeError, "dict"),
        (np.array([1j]), TypeError, "complex128"),
        (np.datetime64("2020-01-01"), TypeError, "datetime64"),
    ],
)
def test_a_value_that_cannot_be_stored_names_its_column(value, error, text):
    with pytest.raises(error, match=f"column 'v'.*{text}"):
        encode_example({"v": value})
    with pytest.raises(error, match=f"column 'v'.*{text}"):
        encode_example({}, {"v": [value]})


def test_feature_lists_come_back():
    lists = {"frames": np.eye(2), "labels": [1, None], "words": [["a", "b"], []], "none": [], "absent": None}
    assert round_trip(encode_example({"id": 3}, lists)) == {
        "id": 3,
        "frames": [[1.0, 0.0], [0.0, 1.0]],
        "labels": [1, None],
        "none": [],
        "words": [[b"a", b"b"], []],
    }
    with pytest.raises(TypeError, match=r"column 'v'.*list or array"):
        encode_example({}, {"v": "text"})
