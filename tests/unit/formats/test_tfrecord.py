import gzip
import importlib.util
import json
import os
import random
import subprocess
import sys
import zlib
from itertools import pairwise

import pytest
from tfrecords import payloads_of
from tuning import tuned

from raydata_feed import _native
from raydata_feed.columns.origin import origin, visible
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen
from raydata_feed.formats.tfrecord.source import TFRecordSource
from raydata_feed.formats.tfrecord.writer import TFRecordWriter


def write(path, rows, **options):
    with TFRecordWriter(path, **options) as writer:
        for row in rows:
            writer.write(row)
    return path


def read(source, report=None, block_bytes=700):
    report, batches = report or Report(), []
    for shard, size in enumerate(source.shards.sizes.tolist()):
        blocks = [Block(shard, *ends) for ends in pairwise([*range(0, size, block_bytes), size])]
        if source.shards.streamed[shard]:
            stream = source.stream(Block(shard, 0, size))
            batches += [batch for block in blocks for batch in stream.read(block.stop, report)]
        else:
            batches += source.read(blocks, report)
    assert all(visible(batch).schema == source.schema for batch in batches)
    return [row for batch in batches for row in visible(batch).to_pylist()]


def masked(crc):
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@pytest.mark.parametrize("by_table", [False, True])
def test_crc32c_of_every_length_and_alignment(by_table):
    assert _native.masked_crc32c(b"123456789", by_table) == masked(0xE3069283)
    data = memoryview(random.Random(0).randbytes(26_000))
    for start in (0, 3):
        state = 0xFFFFFFFF
        for stop in range(start, len(data)):
            assert _native.masked_crc32c(data[start:stop], by_table) == masked(state ^ 0xFFFFFFFF)
            state ^= data[stop]
            for _ in range(8):
                state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_rows_come_back_with_given_or_inferred_features(tmp_path, compression):
    rows = [{"id": index, "name": b"n%d" % index, "tags": list(range(1 + index % 3))} for index in range(100)]
    write(tmp_path / "a", rows[:60], compression=compression)
    write(tmp_path / "b", [], compression=compression)
    write(tmp_path / "c", rows[60:], compression=compression)
    features = {"id": FixedLen("int64"), "name": FixedLen("bytes"), "tags": VarLen("int64")}
    assert read(TFRecordSource(tmp_path, features)) == rows
    assert read(TFRecordSource(tmp_path)) == rows


def test_sequence_examples_come_back(tmp_path):
    with TFRecordWriter(tmp_path / "a") as writer:
        writer.write_sequence({"id": 7}, {"steps": [[1, 2], [3]]})
    source = TFRecordSource(tmp_path, {"id": FixedLen("int64")}, {"steps": VarLen("int64")})
    assert read(source) == read(TFRecordSource(tmp_path)) == [{"id": 7, "steps": [[1, 2], [3]]}]


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"features": {"id": FixedLen("int64")}}, {"key_column": "key"}])
def test_empty_files_are_valid(tmp_path, options):
    write(tmp_path / "a", [])
    write(tmp_path / "b.gz", [])
    source = TFRecordSource(tmp_path, **options)
    assert (read(source), source.sample().rows.num_rows, source.sample().size) == ([], 0, 0)


def test_inference_looks_past_empty_compressed_files(tmp_path):
    for index in range(30):
        write(tmp_path / f"{index:02}.gz", [{"id": 1}] if index == 27 else [])
    assert read(TFRecordSource(tmp_path)) == [{"id": 1}]


def test_inference_on_a_file_that_starts_with_damage(tmp_path):
    path = write(tmp_path / "a", [{"id": 1}, {"id": 2}])
    path.write_bytes(b"junk" + path.read_bytes())
    with pytest.raises(DataError, match=r"offset 0: .* not a plain or compressed TFRecord file"):
        TFRecordSource(path)
    assert read(TFRecordSource(path, on_error="skip")) == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("always_scan", [-1, 1 << 20])
@pytest.mark.parametrize("name", ["a", "a.gz"])
@pytest.mark.parametrize(("bad", "cause"), [({"other": 1}, "missing"), ({"id": 0.5}, "float32"), (b"\xff", "raw=True")])
def test_a_record_that_does_not_parse(tmp_path, always_scan, name, bad, cause):
    good, features = [{"id": index} for index in range(100)], {"id": FixedLen("int64")}
    offset = write(tmp_path / "before", good[:50]).stat().st_size
    path = write(tmp_path / name, [*good[:50], bad, *good[50:]])
    paths = tuned(path, always_scan_bytes=always_scan)
    with pytest.raises(DataError, match=cause) as caught:
        read(TFRecordSource(paths, features))
    assert (caught.value.path, caught.value.offset) == (str(path), offset)
    assert TFRecordSource(paths, features).sample().rows.num_rows == 100

    report = Report()
    assert read(TFRecordSource(paths, features, on_error="skip"), report) == good
    assert [str(error) for error in report.errors] == [str(caught.value)]


def test_a_feature_that_first_appears_past_the_sample_is_never_dropped(tmp_path):
    path = write(tmp_path / "a", [{"id": 1}] * 2000 + [{"id": 1, "late": 2}])
    assert read(TFRecordSource(path))[-2:] == [{"id": 1, "late": None}, {"id": 1, "late": 2}]
    with pytest.raises(DataError, match="'late'"):
        read(TFRecordSource(tuned(path, always_scan_bytes=-1)))


def test_key_column(tmp_path):
    paths = [write(tmp_path / name, [b"one", b"two"]) for name in ("a", "b.gz")]
    source = TFRecordSource(paths, raw=True, key_column="key")
    assert [row["key"] for row in read(source)] == ["a:0", "a:19", "b.gz:0", "b.gz:19"]
    sample = source.sample().rows
    assert sample["key"].to_pylist() == ["a:0", "a:19", "b.gz:0", "b.gz:19"]
    assert origin(sample)[1].tolist() == [0, 19, 0, 19]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on_error": "ignore"}, ValueError, "'raise' or 'skip'"),
        ({"key_column": True}, TypeError, "key_column"),
        ({"key_column": "id"}, ValueError, "another name"),
        ({"key_column": "__offset__"}, ValueError, "reserved"),
        ({"raw": True, "features": {"id": FixedLen("int64")}}, ValueError, "one or the other"),
        ({"raw": "no"}, TypeError, "True or False"),
        ({"features": {}}, ValueError, "at least one"),
    ],
)
def test_wrong_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        TFRecordSource(write(tmp_path / "a", [{"id": 1}]), **options)


@pytest.mark.parametrize("always_scan", [-1, 1 << 30])
def test_sample_files(samples, always_scan):
    paths = list((samples / "tfrecord").iterdir())
    assert paths
    for path in paths:
        payloads = payloads_of(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        file = tuned(path, always_scan_bytes=always_scan)
        assert [row["record"] for row in read(TFRecordSource(file, raw=True))] == payloads
        if path.name.startswith(("ranking", "nucleus", "magenta")):
            with pytest.raises(DataError, match="raw=True"):
                read(TFRecordSource(file))
        else:
            assert len(read(TFRecordSource(file), block_bytes=5000)) == len(payloads)


def test_a_shard_has_its_name_only_when_whole(tmp_path):
    path = tmp_path / "new" / "a"
    with TFRecordWriter(path) as writer:
        writer.write(b"one")
        assert [name[0] for name in os.listdir(path.parent)] == ["."]
        with pytest.raises(TypeError, match="dict of features"):
            writer.write("text")
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    with pytest.raises(KeyboardInterrupt), TFRecordWriter(path) as writer:
        writer.write(b"two")
        raise KeyboardInterrupt
    with pytest.warns(UserWarning, match="never closed"):
        TFRecordWriter(path).write(b"three")
    assert (os.listdir(path.parent), payloads_of(path.read_bytes())) == (["a"], [b"one"])


def test_a_failed_write_cannot_be_closed_into_a_shard(tmp_path):
    script = """
import resource, sys, pytest
from raydata_feed.formats.tfrecord.writer import TFRecordWriter
writer = TFRecordWriter(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
pytest.raises(OSError, writer.write, bytes(2 << 20))
pytest.raises(OSError, writer.close).match("discarded")
"""
    subprocess.run([sys.executable, "-B", "-c", script, tmp_path / "a"], check=True, capture_output=True)
    assert os.listdir(tmp_path) == []


def test_the_writers_compression(tmp_path):
    plain = write(tmp_path / "a", [b"one"]).read_bytes()
    assert gzip.decompress(write(tmp_path / "a.gz", [b"one"]).read_bytes()) == plain
    assert zlib.decompress(write(tmp_path / "b", [b"one"], compression="ZLIB").read_bytes()) == plain
    with pytest.raises(ValueError, match="'gzip', 'zlib' or None"):
        TFRecordWriter(tmp_path / "c", compression="zstd")


TENSORFLOW_COPIES = """
import json, sys
import tensorflow as tf
features = {"id": tf.io.FixedLenFeature([], tf.int64), "blob": tf.io.FixedLenFeature([], tf.string)}
ids = {}
for kind in ("", "GZIP", "ZLIB"):
    with tf.io.TFRecordWriter(f"{sys.argv[1]}/theirs{kind}", kind) as writer:
        for record in tf.data.TFRecordDataset(f"{sys.argv[1]}/ours{kind}", kind):
            ids.setdefault(kind, []).append(int(tf.io.parse_single_example(record, features)["id"]))
            writer.write(record.numpy())
print(json.dumps(ids))
"""


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
@pytest.mark.slow
def test_tensorflow_reads_our_files_and_we_read_its(tmp_path):
    rng, kinds = random.Random(0), ("", "GZIP", "ZLIB")
    rows = [{"blob": rng.randbytes(size), "id": -size} for size in (0, 1, 200, 600, 94_000, 300_000)]
    for kind in kinds:
        write(tmp_path / f"ours{kind}", rows, compression=kind.lower() or None)
    output = subprocess.run([sys.executable, "-c", TENSORFLOW_COPIES, tmp_path], check=True, stdout=subprocess.PIPE)
    assert json.loads(output.stdout) == {kind: [row["id"] for row in rows] for kind in kinds}
    assert (tmp_path / "theirs").read_bytes() == (tmp_path / "ours").read_bytes()
    assert read(TFRecordSource(tmp_path / "theirs*"), block_bytes=50_000) == rows * 3
