import datetime
import importlib.util
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.formats.tfrecord.example_encoding import encode_example

CLIPS = [
    {"id": 1, "labels": [4, 5], "words": [[7, 8], [9]], "frames": [[0.5, 1.5], [2.5, 3.5]]},
    {"id": 2, "labels": [], "words": [], "frames": []},
    {"id": 3, "labels": [6], "words": [[1], []], "frames": [[4.5, 5.5]]},
]
NOON = datetime.datetime(2024, 5, 6, 12, 0, 0, 123)


def table(dataset):
    with rf.load(dataset.batch(1000), format="arrow") as loader:
        return pa.concat_tables(loader)


def records(paths):
    return [row["record"] for row in rf.read_tfrecord(paths, raw=True)]


def write_clips(folder):
    clips = pa.Table.from_pylist(CLIPS)
    clips = clips.set_column(3, "frames", clips["frames"].cast(pa.list_(pa.list_(pa.float64(), 2))))
    return rf.write_tfrecord(rf.from_arrays(clips), folder, sequence_columns=["labels"])[0]


def test_whole_columns_give_the_bytes_that_single_rows_give(tmp_path):
    columns = {
        "z": [-(2**63), None, 0],
        "flag": [True, False, None],
        "x": [0.1, float("inf"), None],
        "text": ["é", None, ""],
        "tags": [[1, 2], None, []],
        "grid": pa.array([[[1, 2]], [[3, 4]], None], pa.list_(pa.list_(pa.uint8(), 2), 1)),
        "nothing": [None] * 3,
    }
    data = rf.from_arrays(pa.concat_tables([pa.table(columns)] * 200))
    assert records(rf.write_tfrecord(data, tmp_path, 7)) == [encode_example(row) for row in data]


def test_sequence_examples_come_back(tmp_path):
    with rf.TFRecordWriter(tmp_path / "single", sequence_columns=["labels"]) as writer:
        for clip in CLIPS:
            writer.write(clip)
    path = write_clips(tmp_path / "whole")
    assert table(rf.read_tfrecord(path)).to_pylist() == CLIPS
    assert records(tmp_path / "single") == records(path)


def test_a_writer_stores_a_column_in_one_way(tmp_path):
    with rf.TFRecordWriter(tmp_path / "a") as writer:
        for value in ([], [[1], [2, 3]], np.eye(2, dtype=int)):
            writer.write({"v": value, "w": np.eye(2)})
        with pytest.raises(ValueError, match=r"sequence_columns=\['w'\]"):
            writer.write({"w": [[1.0], []]})
        with pytest.raises(TypeError, match="'v' mixes"):
            writer.write({"v": [[1], ["a"]]})
    assert table(rf.read_tfrecord(tmp_path))["v"].to_pylist() == [[], [[1], [2, 3]], [[1, 0], [0, 1]]]


TENSORFLOW = """
import json, sys, tensorflow as tf
lists = {
    "labels": tf.io.FixedLenSequenceFeature([], tf.int64),
    "words": tf.io.RaggedFeature(tf.int64),
    "frames": tf.io.FixedLenSequenceFeature([2], tf.float32),
}
for record in tf.data.TFRecordDataset(sys.argv[1]):
    context, found = tf.io.parse_single_sequence_example(record, {"id": tf.io.FixedLenFeature([], tf.int64)}, lists)
    words = found.pop("words").to_list()
    print(json.dumps({name: value.numpy().tolist() for name, value in (context | found).items()} | {"words": words}))
"""


def test_a_file_in_place_of_the_folder_is_named_and_kept(tmp_path):
    (tmp_path / "out.parquet").write_text("kept")
    with pytest.raises(FileExistsError, match="which is a file; give the folder"):
        rf.write_parquet(rf.range(3), tmp_path / "out.parquet", overwrite=True)
    assert (tmp_path / "out.parquet").read_text() == "kept"


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
@pytest.mark.slow
def test_tensorflow_parses_our_sequence_examples(tmp_path):
    done = subprocess.run([sys.executable, "-c", TENSORFLOW, write_clips(tmp_path)], capture_output=True, text=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == CLIPS, done.stderr


def test_times_decimals_and_structs_are_mapped(tmp_path):
    columns = {
        "at": [NOON],
        "zoned": pa.array([NOON], pa.timestamp("us", "Asia/Tokyo")),
        "day": [NOON.date()],
        "price": [Decimal("12345678901234567890.10")],
        "user": [{"name": "a", "boxes": [{"x": 1}, {"x": 2}]}],
        "map": pa.array([[("k", 1), ("l", 2)]], pa.map_(pa.string(), pa.int8())),
    }
    (row,) = table(rf.read_tfrecord(rf.write_tfrecord(rf.from_arrays(pa.table(columns)), tmp_path))).to_pylist()
    assert row == {
        "at": b"2024-05-06 12:00:00.000123",
        "zoned": b"2024-05-06 12:00:00.000123Z",
        "day": b"2024-05-06",
        "price": b"12345678901234567890.10",
        "user/name": b"a",
        "user/boxes/x": [1, 2],
        "map/key": [b"k", b"l"],
        "map/value": [1, 2],
    }


@pytest.mark.parametrize(
    ("columns", "options", "text"),
    [
        ({"v": pa.array([1, 2**63], pa.uint64())}, {}, "'v'.*int64"),
        ({"v": [[float("nan"), -1e39]]}, {}, "'v'.*float32"),
        ({"v": [0.0, 1e-60, 1.0]}, {}, "'v'.*store as 0"),
        ({"v": [[1, None]]}, {}, "'v'.*missing value"),
        ({"v": [[[[1]]]]}, {}, "'v'.*ragged dimensions"),
        ({"v": [datetime.timedelta(1)]}, {}, "'v' is duration"),
        ({"v": [{"a": 1}], "v/a": [2]}, {}, "'v/a'"),
        ({"v": [1]}, {"sequence_columns": ["v"]}, "a feature list is a list"),
        ({"v": [1]}, {"sequence_columns": ["w"]}, r"'w'.*\['v'\]"),
        ({"v": [1]}, {"sequence_columns": "v"}, "list of column names"),
        ({"v": [b""], "w": [1]}, {"raw": True}, "one column"),
        ({"v": [b"", None]}, {"raw": True}, "missing value"),
    ],
)
def test_what_an_example_cannot_hold_is_refused_and_leaves_nothing(tmp_path, columns, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        rf.write_tfrecord(rf.from_arrays(pa.table(columns)), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_records_are_copied_only_on_request(tmp_path):
    path = write_clips(tmp_path / "a")
    raw = rf.read_tfrecord(path, raw=True)
    assert Path(rf.write_tfrecord(raw, tmp_path / "b", raw=True)[0]).read_bytes() == Path(path).read_bytes()
    assert list(rf.read_tfrecord(rf.write_tfrecord(raw, tmp_path / "c"))) == list(raw)


def test_parquet_keeps_types_and_values(tmp_path):
    columns = {
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "at": [NOON, None],
        "user": [{"tags": [["a"], []]}, None],
        "grid": pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8(), 2)),
        "holes": pa.array([[1, 2], None], pa.list_(pa.uint8(), 2)),
        "nothing": [None, None],
    }
    data = rf.from_arrays(pa.concat_tables([pa.table(columns)] * 500))
    paths = rf.write_parquet(data, tmp_path, 3, compression="zstd")
    assert [pq.read_metadata(path).num_rows for path in paths] == [334, 333, 333]
    assert pa.concat_tables(map(pq.read_table, paths)) == table(data)


def test_cast_names_a_type_that_shows_late_for_all_shards(tmp_path):
    data = rf.range(20_000).map(lambda row: {"v": "late" if row["id"] == 19_999 else None})
    tables = [pq.read_table(path) for path in rf.write_parquet(data.cast(v="str"), tmp_path, 2)]
    assert pa.concat_tables(tables)["v"].to_pylist() == [None] * 19_999 + ["late"]


def test_row_groups_are_cut_by_bytes(tmp_path):
    values = [bytes([index]) * 100_000 for index in range(100)]
    (path,) = rf.write_parquet(rf.from_arrays(pa.table({"v": values})), tmp_path)
    metadata = pq.read_metadata(path)
    assert [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)] == [42, 42, 16]
    assert pq.read_table(path)["v"].to_pylist() == values


def test_an_empty_parquet_shard_has_its_columns(tmp_path):
    (path,) = rf.write_parquet(rf.range(0), tmp_path)
    assert pq.read_table(path) == pa.table({"id": pa.array([], pa.int64())})


@pytest.mark.parametrize(("write", "suffix"), [(rf.write_tfrecord, "tfrecord"), (rf.write_parquet, "parquet")])
def test_shards_are_replaced_only_on_request_and_when_complete(tmp_path, write, suffix):
    def interrupt(rows):
        raise KeyboardInterrupt

    counts = []
    paths = write(rf.range(1000), tmp_path, 2, progress=counts.append)
    assert len(counts) > 1 and counts == sorted(set(counts)) and counts[-1] == 1000
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(rf.range(3), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write(rf.range(3), tmp_path, overwrite=True, progress=interrupt)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    write(rf.range(3), tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [f"part-00000-of-00001.{suffix}"]
