import gzip
import io
import zipfile
from functools import partial

import numpy as np
import pytest
from folders import AS_STORE, fill, parquet_bytes, rows_of, tar_bytes

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.formats.tfrecord.framing import frame_payload

READERS = {
    "txt": (rf.read_text, b"one\n"),
    "csv": (rf.read_csv, b"x,y\n1,2\n"),
    "jsonl": (rf.read_jsonl, b'{"x": 1}\n'),
    "parquet": (rf.read_parquet, parquet_bytes({"x": [1]})),
    "tfrecord": (partial(rf.read_tfrecord, raw=True), frame_payload(b"one")),
    "tar": (rf.read_webdataset, tar_bytes([("0.txt", b"one")])),
    "bin": (partial(rf.read_fixed_length, dtype="u1"), b"\1"),
}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(30)
SIDE = dict.fromkeys(["README.md", "sub/readme.txt", "LICENSE", "LICENSE-APACHE", "CITATION.cff"], b"About\nthis\n")
SIDE |= dict.fromkeys(["SHA256SUMS", "md5sums.txt", "a.sha256", "download.sh", "part-0.idx"], b"0 1\n")
SIDE |= dict.fromkeys(["dataset_info.json", "index.json", "00000_stats.json", "state.json"], b'{"rows": 2}\n')
SIDE |= {"preview.png": PNG, "@eaDir/part-0/thumb.jpg": PNG, "#recycle/old": b"old"}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def saved(write):
    write(out := io.BytesIO())
    return out.getvalue()


def zipped(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.csv", "x\n1\n")


NPY = saved(lambda out: np.save(out, np.arange(4, dtype="u1")))
OTHERS = {
    "Git LFS pointer": POINTER,
    "HTML": b"\n<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>\n",
    "XML page": b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    "read_numpy": NPY,
    "npz": saved(lambda out: np.savez(out, x=np.arange(4))),
    "zip": saved(zipped),
    "read_arrow": b"ARROW1\0\0" + bytes(40),
    "read_parquet": READERS["parquet"][1],
    "read_webdataset": READERS["tar"][1],
}


@pytest.mark.parametrize("suffix", READERS)
def test_side_files_are_no_rows(tmp_path, suffix, capsys):
    read, content = READERS[suffix]
    fill(tmp_path, SIDE | {f"part-{number}.{suffix}": content for number in range(2)})
    expected = rows_of(read(tmp_path / f"part-0.{suffix}")) * 2
    for paths in (tmp_path, tmp_path / "*", tmp_path / f"**/*.{suffix}"):
        assert rows_of(read(paths)) == rows_of(read(paths, filesystem=AS_STORE)) == expected
    assert main(["head", str(tmp_path), *(["--dtype", "u1"] if suffix == "bin" else [])]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_a_side_file_is_read_when_it_is_named(tmp_path):
    fill(tmp_path, {"a/README.md": b"a\n", "b/README.md": b"b\n"})
    for paths in (tmp_path / "*/README.md", tmp_path / "*/README*", list(tmp_path.glob("*/*"))):
        assert rows_of(rf.read_text(paths)) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(FileNotFoundError, match=r"but side files, such as .*README"):
        rf.read_text(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "names"),
    [
        ("txt", ["a.txt", "b.md", "license_plates.txt", "authors.txt", "notes.txt", "c"]),
        ("txt", ["a.py", "b.py", "requirements.txt"]),
        ("csv", ["city.csv", "state.csv", "more.txt", "adult.data"]),
        ("jsonl", ["a.jsonl", "b.json", "c.txt", "metadata.jsonl"]),
        ("parquet", ["a.parquet", "000000_0", "misnamed.csv", "metadata.parquet"]),
        ("tfrecord", ["a.tfrecord-00000-of-00002", "b.txt"]),
    ],
)
def test_data_with_an_odd_name_is_read(tmp_path, suffix, names):
    read, content = READERS[suffix]
    assert len(rows_of(read(fill(tmp_path, dict.fromkeys(names, content))))) == len(names)


def test_what_might_be_data_is_logged(tmp_path, caplog):
    fill(tmp_path, {"0.csv": b"x\n1\n", "README.md": b"a", "metadata.csv": b"x\n2\n"})
    assert rows_of(rf.read_csv(tmp_path)) == [{"x": 1}]
    assert "metadata.csv" in caplog.text and "README" not in caplog.text


@pytest.mark.parametrize("name", ["part-1.csv", "more.zip", "part-1.parquet", "part-1"])
def test_what_may_be_a_shard_is_an_error(tmp_path, name):
    fill(tmp_path, {"part-0.parquet": READERS["parquet"][1], name: READERS["csv"][1]})
    with pytest.raises(rf.DataError, match=f"{name}: this is not a Parquet file"):
        rf.read_parquet(tmp_path)


def test_tables_of_metadata_beside_shards(tmp_path, capsys):
    fill(tmp_path, {f"00000.{suffix}": READERS[suffix][1] for suffix in ("tar", "parquet")} | {"labels.csv": b"a,b\n"})
    assert rows_of(rf.read_webdataset(tmp_path)) == [{"__key__": "0", "txt": "one"}]
    assert main(["head", str(tmp_path)]) == 0 and "one" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", READERS)
def test_another_format_is_named(tmp_path, suffix):
    read, own = READERS[suffix]
    for name, content in OTHERS.items():
        if content != own:
            with pytest.raises(rf.DataError, match=rf"1\.{suffix}: this is .*{name}"):
                read(fill(tmp_path, {f"0.{suffix}": own, f"1.{suffix}": content}))


def test_another_format_is_named_inside_gzip_and_among_many_files(tmp_path):
    archive = gzip.compress(READERS["tar"][1])
    with pytest.raises(rf.DataError, match="this is a tar archive"):
        rf.read_csv(fill(tmp_path / "one", {"a.tar.gz": archive}), on_error="skip")
    files = {f"{number:03}.txt": POINTER if number == 101 else b"a\n" for number in range(300)}
    with pytest.raises(rf.DataError, match=r"101\.txt: this is a Git LFS pointer"):
        rows_of(rf.read_text(fill(tmp_path / "many", files), filesystem=AS_STORE, on_error="skip"))


def test_another_format_is_read_where_that_is_meant(tmp_path):
    fill(tmp_path, {"a.npy": NPY, "a.html": b"<html>\n", "pixels": b"\xff\xd8\xff\xe0"})
    assert [row["item"] for row in rows_of(rf.read_fixed_length(tmp_path / "a.npy", "u1", 128))] == [0, 1, 2, 3]
    with pytest.raises(rf.DataError, match="read_numpy"):
        rf.read_fixed_length(tmp_path / "a.npy", "u1", 80)
    assert rows_of(rf.read_text(tmp_path / "a.html")) == [{"text": "<html>"}]
    assert len(rows_of(rf.read_fixed_length(tmp_path / "pixels", "u1"))) == 4


def test_a_function_gets_no_readme_and_no_pointer(tmp_path):
    def whole(file):
        yield {"bytes": file.read()}

    assert list(rf.from_files(fill(tmp_path, {"a.npy": NPY, "README.md": b"a"}), whole)) == [{"bytes": NPY}]
    with pytest.raises(rf.DataError, match="git lfs pull"):
        rf.from_files(fill(tmp_path, {"b.npy": POINTER}), whole)


@pytest.mark.parametrize("system", [None, AS_STORE])
def test_thumbnails_are_no_images(tmp_path, system):
    images = ["cat/a.png", "cat/b.webp", "cat/c.gif", "cat/d.bmp", "cat/e.tif", "thumbs/a.png"]
    fill(tmp_path, dict.fromkeys([*images, "cat/@eaDir/a.png/s.jpg", "cat/Thumbnails/a.png", "@eaDir/a.png"], PNG))
    assert [row["path"] for row in rows_of(rf.read_images(tmp_path, filesystem=system))] == images
    with pytest.raises(rf.DataError, match="Git LFS pointer"):
        rf.read_images(fill(tmp_path, {"cat/f.jpg": POINTER}), filesystem=system)
