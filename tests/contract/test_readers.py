"""What several file readers share: compressions that they refuse, and the spellings of their options."""

import datetime
import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", data)
    return file.getvalue()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_zip_file_is_named_and_never_read_as_records(tmp_path, on_error):
    (tmp_path / "a").write_bytes(zipped(b'{"a": 1}\n' * 3))
    for read in (rf.read_csv, rf.read_jsonl, rf.read_text, rf.read_tfrecord, rf.read_webdataset):
        with pytest.raises(rf.DataError, match=r"zip archive|compressed with zip"):
            read(tmp_path, on_error=on_error)
    with pytest.raises(rf.DataError, match=r"zip archive|compressed with zip"):
        rf.read_fixed_length(tmp_path, "u1", on_error=on_error)


def test_text_may_start_with_the_letters_of_bzip2(tmp_path):
    (tmp_path / "a").write_text("BZh9 is a code\n")
    assert list(rf.read_text(tmp_path)) == [{"text": "BZh9 is a code"}]


@pytest.mark.parametrize(
    ("given", "type"),
    [
        *((given, pa.large_string()) for given in (str, object, "object", np.dtype("O"), "category", pa.string())),
        *((given, pa.int32()) for given in (np.int32, np.dtype("i4"), "int32", "Int32", pa.int32())),
        *((given, pa.float64()) for given in (float, "float", "Float64")),
    ],
)
def test_spellings_of_types(tmp_path, given, type):
    (tmp_path / "a.csv").write_text("a\n1\n")
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n')
    assert rf.read_csv(tmp_path / "a.csv", types={"a": given}).schema.types == [type]
    assert rf.read_jsonl(tmp_path / "a.jsonl", types={"a": given}).schema.types == [type]


def test_python_dates_as_types_and_arrays_as_names(tmp_path):
    (tmp_path / "a.csv").write_text("2024-01-31,2024-01-31 10:00:00,7\n")
    names = np.array(["day", "time", "n"])
    (row,) = rf.read_csv(tmp_path, names=names, columns=names[:2], types=[datetime.date, datetime.datetime])
    assert row == {"day": np.datetime64("2024-01-31"), "time": np.datetime64("2024-01-31T10:00")}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_defaults_as_a_list_follow_columns(tmp_path, suffix):
    (tmp_path / "a.csv").write_text("a,b\n1,\n,2\n")
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"b": 2}\n')
    pq.write_table(pa.table({"a": [1, None], "b": [None, 2]}), tmp_path / "a.parquet")
    read, path = getattr(rf, f"read_{suffix}"), tmp_path / f"a.{suffix}"
    assert list(read(path, columns=["b", "a"], defaults=[8, 9])) == [{"b": 8, "a": 1}, {"b": 2, "a": 9}]
    with pytest.raises(ValueError, match="one for each of the columns"):
        read(path, columns=["b", "a"], defaults=[8])
