"""The compiled parser, beside the protobuf library and on each kind of bad record."""

import gzip
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from example_reference import FEATURES, LISTS, Writer, assert_agrees, parse
from tfrecords import payloads_of

from raydata_feed.formats.tfrecord.example import ExampleParser, RecordError
from raydata_feed.formats.tfrecord.example_encoding import encode_example
from raydata_feed.formats.tfrecord.example_inference import tally_of
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen


@pytest.mark.parametrize("lists", [None, LISTS], ids=["Example", "SequenceExample"])
@pytest.mark.parametrize("quirks", [(), *((quirk,) for quirk in Writer.QUIRKS), Writer.QUIRKS], ids="+".join)
def test_agrees_with_protobuf_in_every_encoding(quirks, lists):
    writer = Writer(repr(quirks), quirks)
    assert assert_agrees(ExampleParser(FEATURES, lists), [writer.record(lists) for _ in range(60)], maps=True) == 0


def test_unknown_fields_inside_entries_are_skipped():
    writer = Writer(0, ("unknown in entries",))
    assert assert_agrees(ExampleParser(FEATURES, LISTS), [writer.record(LISTS) for _ in range(60)]) == 0


def mutate(rng, payload):
    at = rng.randrange(len(payload))
    flipped = bytes([payload[at] ^ 1 << rng.randrange(8)])
    patch = rng.choice([flipped, flipped, flipped, rng.randbytes(1), rng.randbytes(3), b"\x80" * rng.randint(1, 11)])
    return rng.choices([payload[:at] + patch + payload[at + len(patch) :], payload[: at + 1]], [20, 1])[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_record_gives_protobufs_values_or_an_error(seed):
    writer = Writer(seed, Writer.QUIRKS if seed % 3 == 0 else ("extra",))
    lists = {"labels": LISTS["labels"]} if seed % 3 == 1 else LISTS
    originals = [writer.record(lists) for _ in range(40)]
    payloads = [mutate(writer.random, payload) for payload in originals * 40]
    assert 200 < assert_agrees(ExampleParser(FEATURES, lists), payloads, mutated=True) < 1400


def test_every_bit_of_a_record_of_single_values_is_checked():
    row = {"a": 5, "b": 0.5, "c": -1, "d": 2**60, "e": 300, "f_unused": 70000, "g_unused": 1.5, "z": b"padding."}
    row |= {"h": "café", "i_unused": b"x"}
    parser = ExampleParser({key: FixedLen({"b": "float32", "h": "str"}.get(key, "int64")) for key in "abcdeh"})
    good = encode_example(row)
    payloads = [
        good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :] for at in range(len(good)) for bit in range(8)
    ]
    assert 0 < assert_agrees(parser, payloads, mutated=True) < len(payloads)


def read_records(path):
    data = path.read_bytes()
    return payloads_of(gzip.decompress(data) if path.suffix == ".gz" else data)


def test_sample_files_read_by_inference_or_are_named_as_not_examples(samples):
    paths = sorted((samples / "tfrecord").iterdir())
    assert len(paths) >= 13
    for path in paths:
        payloads = read_records(path)
        if path.name.startswith(("magenta", "nucleus", "ranking")):
            with pytest.raises(RecordError, match=r"not a tf\.train\.Example.*raw=True"):
                tally_of(payloads).parser()
            with pytest.raises(RecordError, match=r"not a tf\.train\.Example.*raw=True"):
                parse(ExampleParser({"relevance": VarLen("int64")}), payloads)
        else:
            assert assert_agrees(tally_of(payloads[:1000]).parser(), payloads, maps=True) == 0, path.name


def test_arrow_types_and_column_names():
    features = {"a": FixedLen("int64"), "b": FixedLen("float32", (2, 3)), "c": VarLen("str"), "d": FixedLen("bytes")}
    parser = ExampleParser(features, {"a": VarLen("int64"), "a_list": FixedLen("str")})
    assert parser.schema == pa.schema(
        {
            "a": pa.int64(),
            "b": pa.list_(pa.list_(pa.float32(), 3), 2),
            "c": pa.large_list(pa.large_string()),
            "d": pa.large_binary(),
            "a_list_list": pa.large_list(pa.large_list(pa.int64())),
            "a_list": pa.large_list(pa.large_string()),
        }
    )
    assert parse(parser, [])[0].num_rows == 0
    assert parse(ExampleParser({}), [b"", encode_example({"a": 1})])[0].num_rows == 2


@pytest.mark.parametrize(
    ("feature", "row", "cause"),
    [
        (FixedLen("int64"), {"V": 1}, r"'v' is missing \(the record has 'V'\).*default= or nullable=True"),
        (FixedLen("int64"), {"v": []}, r"'v' is missing \(its key has no value\)"),
        (FixedLen("int64"), {}, r"'v' is missing.*raw=True"),
        (
            FixedLen("int64", default=0),
            {"v": 1.5},
            r"'v' has type float32.*FixedLen\(\"int64\".*use the dtype \"float32",
        ),
        (VarLen("int64"), {"v": np.array([], "S")}, r"'v' has type bytes"),
        (FixedLen("int64", default=0), {"v": np.array([], int)}, r"'v' has 0 values.*VarLen"),
        (FixedLen("float32", 3), {"v": [1.0, 2.0]}, r"'v' has 2 values.*shape=\(3,\)"),
        *(
            (VarLen("str"), {"v": [b"fine", text]}, r"'v' is not valid UTF-8.*\"bytes\"")
            for text in (b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"12345678\xe2\x82")
        ),
    ],
)
def test_a_bad_feature_is_named_with_what_was_found_and_the_fix(feature, row, cause):
    with pytest.raises(RecordError, match=cause):
        parse(ExampleParser({"v": feature}), [encode_example(row)])


@pytest.mark.parametrize(
    ("features", "lists", "cause"),
    [
        ({}, {"v": FixedLen("int64")}, r"element 1 of feature list 'v' has 2 values"),
        ({}, {"w": FixedLen("int64")}, r"feature list 'w' is missing"),
        ({"v": FixedLen("int64")}, {}, r"feature 'v' is missing.*sequence_features="),
    ],
)
def test_a_bad_feature_list_is_named(features, lists, cause):
    with pytest.raises(RecordError, match=cause):
        parse(ExampleParser(features, lists), [encode_example({}, {"v": [1, [2, 3], [4, 5, 6]]})])


@pytest.mark.parametrize("payload", [b"hello world", encode_example({"v": 1})[:-1], b"\x18\x01", b"\x1b" * 100_000])
def test_a_record_that_is_not_an_example_points_to_raw(payload):
    with pytest.raises(RecordError, match=r"not a tf\.train\.Example.*raw=True"):
        parse(ExampleParser({"v": VarLen("int64")}), [payload])


def test_the_first_bad_record_raises_and_skip_leaves_each_out_whole():
    parser = ExampleParser({"a": FixedLen("int64", nullable=True), "b": VarLen("str"), "c": FixedLen("int64")})
    good = [{"a": index, "b": ["x" * index], "c": index} for index in range(3)]
    rows = [good[0], {"b": ["lost", "too"]}, good[1], {"a": 9, "b": "lost", "c": 0.5}, good[2], {}]
    payloads = [encode_example(row) for row in rows]
    with pytest.raises(RecordError) as caught:
        parse(parser, payloads)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.index, copy.cause) == (1, caught.value.cause)
    batch, errors = parse(parser, payloads, skip=True)
    assert batch.to_pylist() == good
    assert [error.index for error in errors] == [1, 3, 5]


@pytest.mark.parametrize(("starts", "stops"), [([-1], [0]), ([2], [1]), ([0], [3]), ([0, 0], [2])])
def test_ranges_outside_the_data_are_refused(starts, stops):
    with pytest.raises(ValueError, match=r"outside the data|one length"):
        ExampleParser({}).parse(b"\n\0", np.array(starts), np.array(stops))


def test_a_pickled_parser_serves_many_threads():
    writer = Writer(0, ("shuffled",))
    features = {key: feature for key, feature in FEATURES.items() if feature.dtype != "float32"}
    groups = [[writer.record() for _ in range(20)] * 50 for _ in range(4)]
    expected = [parse(ExampleParser(features), group)[0] for group in groups]
    parser = pickle.loads(pickle.dumps(ExampleParser(features)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda group: parse(parser, group)[0], groups * 5)) == expected * 5
