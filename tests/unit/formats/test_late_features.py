"""Features, lengths and types of Examples that the first records do not show."""

import pyarrow as pa
import pytest
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.cli.messages import _as_flag

USUAL = {"id": 1, "score": 0.5, "pair": [1, 2], "unset": []}


def written(folder, late, suffix=""):
    """The odd record is the last of a file that the sample leaves out."""
    for index in range(20):
        with rf.TFRecordWriter(folder / f"{index:02}{suffix}", sequence_columns=["steps"]) as writer:
            for row in [USUAL] * 4 + [late if index == 11 else USUAL]:
                writer.write(row)
    return folder


def rows(data):
    with rf.load(data.batch(1000), epochs=1, format="arrow") as loader:
        return pa.concat_tables(list(loader)).to_pylist()[58:60]


LATE = [
    ("extra", 7, None),
    ("extra", [7, 8], []),
    ("steps", [[1], [2, 3]], []),
    ("unset", 2.5, None),
    ("pair", [1, 2, 3], [1, 2]),
    ("pair", [1.5, 2.0], [1.0, 2.0]),
    ("id", 1.5, 1.0),
]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(("name", "late", "usual"), LATE)
def test_small_data_is_looked_at_whole(tmp_path, name, late, usual, suffix):
    assert [row[name] for row in rows(rf.read_tfrecord(written(tmp_path, USUAL | {name: late}, suffix)))] == [
        usual,
        late,
    ]


@pytest.mark.parametrize(("name", "late", "usual"), LATE)
def test_for_large_data_the_error_has_the_features_to_pass(tmp_path, name, late, usual):
    paths = as_if_large(written(tmp_path, USUAL | {name: late}))
    with pytest.raises(rf.DataError, match=rf"11, offset.*'{name}'") as caught:
        rows(rf.read_tfrecord(paths))
    fixes = {fix.name: fix.value for fix in caught.value.fixes}
    assert [row[name] for row in rows(rf.read_tfrecord(paths, **fixes))] == [usual, late]
    assert _as_flag(caught.value.fixes[0]).count("--features") == len(fixes["features"])


def test_large_data_is_read_where_a_column_keeps_its_dtype(tmp_path):
    paths = as_if_large(written(tmp_path, {"score": -3, "pair": [1, 2]}))
    assert [(row["id"], row["score"]) for row in rows(rf.read_tfrecord(paths))] == [(1, 0.5), (None, -3.0)]


@pytest.mark.parametrize("late", [{"score": 2**24 + 1}, {"score": 2**63 - 1}, {"id": b"one"}])
def test_no_value_is_changed_to_fit(tmp_path, late):
    with pytest.raises(rf.DataError, match=r"11, offset.*no one dtype"):
        rows(rf.read_tfrecord(written(tmp_path, USUAL | late)))
