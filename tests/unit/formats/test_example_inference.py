import numpy as np
import pytest

from raydata_feed.formats.tfrecord.example import RecordError
from raydata_feed.formats.tfrecord.example_encoding import encode_example
from raydata_feed.formats.tfrecord.example_inference import RECORDS_FOR_A_SHAPE, tally_of
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen


def parse_one(parser, payload):
    return parser.parse(payload, np.array([0]), np.array([len(payload)]))[0].to_pylist()[0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], FixedLen("int64")),
        (["text"], FixedLen("bytes")),
        ([0.5, None], FixedLen("float32", nullable=True)),
        ([[], 1], FixedLen("int64", nullable=True)),
        ([[], []], FixedLen("bytes", nullable=True)),
        ([1, np.array([], int)], VarLen("int64")),
        ([1, [1, 2]], VarLen("int64")),
        ([[1, 2]] * (RECORDS_FOR_A_SHAPE - 1), VarLen("int64")),
        ([[1, 2]] * RECORDS_FOR_A_SHAPE, FixedLen("int64", 2)),
        ([[1, 2]] * RECORDS_FOR_A_SHAPE + [None], VarLen("int64")),
        ([np.array([], float)] * RECORDS_FOR_A_SHAPE, VarLen("float32")),
        ([[0.5, 0.5], 1, 2], VarLen("number")),
        ([[b"a", b"b"], 1, 2], FixedLen("int64")),
    ],
)
def test_what_a_feature_becomes(values, expected):
    assert tally_of([encode_example({"v": value}) for value in values]).parser().features == {"v": expected}


def test_a_sequence_example_with_a_name_in_both_parts():
    payloads = [
        encode_example({"z": 1}, {}),
        encode_example({"z": 2, "a": 0.5}, {"z": [[1], [2, 3]]}),
    ]
    parser = tally_of(payloads).parser()
    assert parser.schema.names == ["a", "z", "z_list"]
    assert [parse_one(parser, payload) for payload in payloads] == [
        {"a": None, "z": 1, "z_list": []},
        {"a": 0.5, "z": 2, "z_list": [[1], [2, 3]]},
    ]


@pytest.mark.parametrize(
    ("context", "lists", "cause"),
    [
        ({"v": 1, "late": 1, "more": b"padding."}, {}, r"feature 'late' is not among.*inferred"),
        ({"v": 1}, {"late": [1]}, r"feature list 'late' is not among.*inferred"),
        ({"unset": []}, {}, r"'v' is missing.*inferred"),
        ({"v": 0.5}, {}, r"'v' has type float32.*inferred"),
        ({"v": [1, 2]}, {}, r"'v' has 2 values.*inferred"),
        ({"v": 1, "unset": 1}, {}, r"'unset' has type int64.*inferred"),
    ],
)
def test_a_record_unlike_the_sample_is_reported(context, lists, cause):
    parser = tally_of([encode_example({"v": 1, "unset": []})]).parser()
    with pytest.raises(RecordError, match=cause):
        parse_one(parser, encode_example(context, lists))


@pytest.mark.parametrize("payload", [b"hello world", b"\x18\x01", b"\n\x02hi", b"\n\x05\n\x03\n\x01\xff"])
def test_records_that_are_not_examples(payload):
    good = encode_example({"v": 1})
    with pytest.raises(RecordError, match="raw=True") as caught:
        tally_of([good, payload]).parser()
    assert caught.value.index == 1
    parser = tally_of([good, payload, good]).parser()
    with pytest.raises(RecordError, match="raw=True"):
        parse_one(parser, payload)


def test_an_empty_sample_has_no_features():
    assert tally_of([]).parser().schema.names == tally_of([b"", encode_example({})]).parser().schema.names == []
