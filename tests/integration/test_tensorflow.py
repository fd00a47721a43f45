"""Gives real TensorFlow and this package the same input. docs/tensorflow.md lists the differences checked here.

The `tf_` functions run in a process of their own, so that TensorFlow's threads and libraries meet no other test.
"""

import gzip
import importlib.util
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from math import prod

import numpy as np
import pytest

import raydata_feed as rf

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")

REFUSED = "refused"
VALUES = {
    "int64": [-(2**63), 2**63 - 1, 0, -1],
    "float32": [0.5, -(2.0**127), 2.0**-149, float("inf")],
    "bytes": [b"", b"\0\xff", "é".encode(), b"a\0"],
}


def plain(value):
    """Arrays and tensors as nested lists, and text as bytes."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if hasattr(value, "to_list"):
        return value.to_list()
    value = value.numpy() if hasattr(value, "numpy") else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.encode() if isinstance(value, str) else value


def ours(make):
    try:
        return plain(list(make()))
    except rf.DataError:
        return REFUSED


def call(function, *arguments):
    import tensorflow as tf

    try:
        return plain(function(tf, *arguments))
    except tf.errors.OpError:
        return REFUSED


@pytest.fixture(scope="module")
def theirs():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *arguments: process.submit(call, function, *arguments).result(timeout=120)


def tf_dtype(tf, dtype):
    return tf.string if dtype in ("bytes", "str") else tf.as_dtype(dtype)


def tf_feature(tf, dtype, values):
    return tf.train.Feature(**{dtype.removesuffix("32") + "_list": {"value": values}} if dtype else {})


def tf_example(tf, features):
    feature = {name: tf_feature(tf, *stored) for name, stored in features.items()}
    return tf.train.Example(features={"feature": feature}).SerializeToString()


def tf_parse(tf, record, dtype, shape, default):
    dtype = tf_dtype(tf, dtype)
    feature = tf.io.VarLenFeature(dtype) if shape is None else tf.io.FixedLenFeature(shape, dtype, default)
    value = tf.io.parse_single_example(record, {"x": feature})["x"]
    return [{"x": value.values if shape is None else value}]


def parsed(record, *features):
    return ours(lambda: rf.from_items([record]).parse_example("item", *features))


@pytest.mark.parametrize("dtype", VALUES)
@pytest.mark.parametrize(("shape", "has_default"), [(None, False), *product([(), (1,), (2, 2)], [False, True])])
@pytest.mark.slow
def test_examples(theirs, dtype, shape, has_default):
    values = VALUES[dtype]
    default = np.array(values[::-1][: prod(shape)], object).reshape(shape).tolist() if has_default else None
    feature = rf.VarLen(dtype) if shape is None else rf.FixedLen(dtype, shape, default)
    stored = [(None, []), *((dtype, values[:count]) for count in (0, 1, 3, 4))]
    stored += [(other, VALUES[other][:count]) for other in VALUES if other != dtype for count in (0, 1)]
    records = [theirs(tf_example, {"other": ("int64", [1]), "x": each}) for each in stored]
    records += [b"", theirs(tf_example, {"other": ("int64", [1])}), records[0][:-1]]
    expected = [theirs(tf_parse, record, dtype, shape, default) for record in records]
    assert [parsed(record, {"x": feature}) for record in records] == expected
    assert 0 < expected.count(REFUSED) < len(expected)


def test_the_last_of_joined_examples_wins(theirs):
    record = b"".join(theirs(tf_example, {"x": ("int64", [value])}) for value in (1, 2))
    assert parsed(record, {"x": rf.FixedLen("int64")}) == theirs(tf_parse, record, "int64", (), None) == [{"x": 2}]


def tf_sequence(tf, steps):
    lists = {} if steps is None else {"x": {"feature": [tf_feature(tf, *step) for step in steps]}}
    context = {"feature": {"id": tf_feature(tf, "int64", [7])}}
    return tf.train.SequenceExample(context=context, feature_lists={"feature_list": lists}).SerializeToString()


def tf_parse_sequence(tf, record, dtype, shape, allow_missing=True):
    dtype = tf_dtype(tf, dtype)
    steps = tf.io.RaggedFeature(dtype) if shape is None else tf.io.FixedLenSequenceFeature(shape, dtype, allow_missing)
    context, lists = tf.io.parse_single_sequence_example(
        record, {"id": tf.io.FixedLenFeature((), "int64")}, {"x": steps}
    )
    return [context | lists]


@pytest.mark.parametrize("dtype", VALUES)
@pytest.mark.parametrize("shape", [None, (), (2, 2)])
def test_sequence_examples(theirs, dtype, shape):
    values, other = VALUES[dtype], next(other for other in VALUES if other != dtype)
    feature = rf.VarLen(dtype) if shape is None else rf.FixedLen(dtype, shape)
    cases = [[(dtype, values[:count]) for count in counts] for counts in ([], [1, 1], [4, 4, 4], [1, 0, 4])]
    cases += [[(dtype, values[:1]), (None, [])], [(other, VALUES[other][:1])]]
    records = [theirs(tf_sequence, steps) for steps in cases]
    expected = [theirs(tf_parse_sequence, record, dtype, shape) for record in records]
    assert [parsed(record, {"id": rf.FixedLen("int64")}, {"x": feature}) for record in records] == expected
    assert 0 < expected.count(REFUSED) < len(expected)


@pytest.mark.parametrize("default", [None, 0])
def test_a_default_allows_an_absent_feature_list(theirs, default):
    record = theirs(tf_sequence, None)
    found = parsed(record, {"id": rf.FixedLen("int64")}, {"x": rf.FixedLen("int64", default=default)})
    assert found == theirs(tf_parse_sequence, record, "int64", (), default is not None)
    assert found == (REFUSED if default is None else [{"id": 7, "x": []}])


def tf_write(tf, path, compression, records):
    with tf.io.TFRecordWriter(str(path), (compression or "").upper()) as writer:
        for record in records:
            writer.write(record)


def tf_read(tf, path, compression=None):
    return list(tf.data.TFRecordDataset(str(path), (compression or "").upper()))


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_each_reads_the_other_s_files(theirs, tmp_path, compression):
    records = [random.Random(size).randbytes(size) for size in (35_615, 0, 1, 300_000)]
    theirs(tf_write, tmp_path / "theirs", compression, records)
    assert [row["record"] for row in rf.read_tfrecord(tmp_path / "theirs", raw=True)] == records

    with rf.TFRecordWriter(tmp_path / "ours", compression=compression) as writer:
        for values in VALUES.values():
            writer.write({"x": values})
    for record, dtype in zip(theirs(tf_read, tmp_path / "ours", compression), VALUES, strict=True):
        assert theirs(tf_parse, record, dtype, (4,), None) == [{"x": VALUES[dtype]}]


@pytest.mark.parametrize(("compression", "cut"), [(None, 10), ("gzip", 8)])
def test_only_we_refuse_a_file_cut_in_a_header_or_trailer(theirs, tmp_path, compression, cut):
    path = tmp_path / "cut"
    theirs(tf_write, path, compression, [b"first", b""])
    path.write_bytes(path.read_bytes()[:-cut])
    assert theirs(tf_read, path, compression)[:1] == [b"first"]
    assert ours(lambda: rf.read_tfrecord(path, raw=True)) == REFUSED


CSV_TYPES = {"count": "int32", "ratio": "float32", "name": "str"}


def tf_decode_csv(tf, line, defaults, na_value):
    defaults = [
        tf.constant([defaults[name]] if name in defaults else [], tf_dtype(tf, dtype))
        for name, dtype in CSV_TYPES.items()
    ]
    return [dict(zip(CSV_TYPES, tf.io.decode_csv(line, defaults, na_value=na_value), strict=True))]


def read_line(folder, line, defaults, **options):
    (folder / "line.csv").write_bytes(line.encode() + b"\n")
    options |= {"names": list(CSV_TYPES), "header": False, "types": CSV_TYPES, "delimiter": ",", "skip_rows": 0}
    return ours(lambda: rf.read_csv(folder / "line.csv", defaults=defaults, na_values=["?"], **options))


@pytest.mark.parametrize(
    "line",
    [
        *(
            "1,0.1,a",
            ",2.5,a",
            "1,,a",
            "1,2.5,",
            "?,?,?",
            '"",2.5,""',
            '"?",2.5,"?"',
            " 1 , 2.5 ,a",
            "-2147483648,1e-3,007",
        ),
        *('"1","2.5","a, ""b"""', '1,2.5,"a\r\nb"', "1,-inf,NA"),
        *("x,2.5,a", "1.5,2.5,a", "2147483648,2.5,a", "1,2.5x,a", "1,2.5", "1,2.5,a,b", '1,2.5,"a'),
    ],
)
def test_decode_csv(theirs, tmp_path, line):
    defaults = {"count": -1, "ratio": 0.25, "name": "none"}
    assert read_line(tmp_path, line, defaults) == theirs(tf_decode_csv, line, defaults, "?")


def test_csv_differences(theirs, tmp_path):
    assert theirs(tf_decode_csv, ",2.5,a", {}, "?") == REFUSED
    assert read_line(tmp_path, ",2.5,a", {}) == [{"count": None, "ratio": 2.5, "name": b"a"}]

    spaced, defaults = "1, 2.5, ?", {"name": "none"}
    assert theirs(tf_decode_csv, spaced, defaults, "?")[0]["name"] == b" ?"
    assert read_line(tmp_path, spaced, defaults)[0]["name"] == b"none"
    assert read_line(tmp_path, "1, 2.5, a", {}, trim=False) == theirs(tf_decode_csv, "1, 2.5, a", {}, "?")


def tf_decode_raw(tf, data, dtype):
    return [{"item": tf.io.decode_raw(data, np.dtype(dtype).name, little_endian=dtype[0] != ">")}]


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">i2", "<i4", ">i4", ">i8", "<f2", "<f4", ">f4", ">f8"])
@pytest.mark.parametrize("data", [b"", bytes(range(120, 123)), bytes(range(128, 152))], ids=len)
def test_decode_raw(theirs, dtype, data):
    assert ours(lambda: rf.from_items([data]).decode_raw("item", dtype)) == theirs(tf_decode_raw, data, dtype)


def tf_fixed_length(tf, path, compression):
    return [{"item": each} for each in tf.data.FixedLengthRecordDataset(str(path), 5, 3, 2, None, compression)]


@pytest.mark.parametrize(("compression", "extra"), [("", 0), ("GZIP", 0), ("", 1)])
def test_fixed_length_records(theirs, tmp_path, compression, extra):
    path, data = tmp_path / "records", bytes(range(3 + 5 * 7 + 2 + extra))
    path.write_bytes(gzip.compress(data) if compression else data)
    expected = theirs(tf_fixed_length, path, compression)
    assert ours(lambda: rf.read_fixed_length(path, "V5", header_bytes=3, footer_bytes=2)) == expected
    assert (expected == REFUSED) == bool(extra)


def tf_lines(tf, path, compression=""):
    return [{"text": line} for line in tf.data.TextLineDataset(str(path), compression)]


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("text", ["", "\n", "a\nb", "a\r\n\r\nb\r\n", " é\t\n\n\n", "a\x0bb\u2028c\n"])
def test_text_lines(theirs, tmp_path, text, compression):
    path = tmp_path / "lines"
    path.write_bytes(gzip.compress(text.encode()) if compression else text.encode())
    assert ours(lambda: rf.read_text(path)) == theirs(tf_lines, path, compression) != REFUSED


def test_we_drop_the_bom_and_keep_a_cr_inside_a_line(theirs, tmp_path):
    path = tmp_path / "lines"
    path.write_bytes("\ufeffa\rb\nc\n".encode())
    assert theirs(tf_lines, path) == [{"text": "\ufeffab".encode()}, {"text": b"c"}]
    assert ours(lambda: rf.read_text(path)) == [{"text": b"a\rb"}, {"text": b"c"}]


def tf_padded(tf, arrays, dtype, shape, value):
    signature = tf.TensorSpec([None] * arrays[0].ndim, tf_dtype(tf, dtype))
    data = tf.data.Dataset.from_generator(lambda: arrays, output_signature=signature)
    value = None if value is None else tf.constant(value, signature.dtype)
    return [{"x": batch} for batch in data.padded_batch(3, shape, value)]


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", None), ("int32", -1), ("float32", 0.5), ("str", None), ("str", "-")]
)
@pytest.mark.parametrize("shape", [[None], [6], [2], [None, None], [None, 5], [5, None, 4], [None, 1]])
def test_padded_batch(theirs, dtype, value, shape):
    rng = np.random.default_rng(len(shape))
    arrays = [rng.integers(1, 99, rng.integers(1, 5, len(shape))).astype(dtype) for _ in range(7)]
    expected = theirs(tf_padded, arrays, dtype, shape, value)
    assert (expected == REFUSED) == (shape in ([2], [None, 1]))
    batches = ours(lambda: rf.from_items([{"x": each} for each in arrays]).padded_batch(3, {"x": shape}, value))
    if batches != REFUSED:
        assert [length for batch in batches for length in batch.pop("x_length")] == list(map(len, arrays))
    assert batches == expected


def chained(data, calls, drop):
    for name, count in calls:
        data = data.batch(count, **drop) if name == "drop" else getattr(data, name)(count)
    return data


def tf_chain(tf, calls):
    return [{"id": each} for each in chained(tf.data.Dataset.range(23), calls, {"drop_remainder": True})]


@pytest.mark.parametrize("seed", range(24))
def test_take_skip_and_batch(theirs, seed):
    rng = random.Random(seed)
    calls = [(rng.choice(["take", "skip"]), rng.choice([0, 1, 2, 4, 9, 30])) for _ in range(rng.randint(1, 3))]
    calls.insert(rng.randint(0, len(calls)), (rng.choice(["batch", "drop"]), rng.choice([1, 3, 5])))
    assert ours(lambda: chained(rf.range(23), calls, {"remainder": "drop"})) == theirs(tf_chain, calls), calls


def tf_cast(tf, value, dtype):
    return tf.cast(value, dtype)


@pytest.mark.parametrize(("value", "dtype", "result"), [(300, "uint8", 44), (1.5, "int32", 1), (2, "bool", True)])
def test_only_we_refuse_a_cast_that_changes_the_value(theirs, value, dtype, result):
    assert theirs(tf_cast, value, dtype) == result
    assert ours(lambda: rf.from_items([value]).cast(item=dtype)) == REFUSED
