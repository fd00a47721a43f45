"""Where formats, compressions and side files meet: no shard is lost, and nothing else becomes a row."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import run
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.cli import main

COMPRESS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 12345\n"


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        return tmp_path

    return write


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def npy(values):
    return written(lambda file: np.save(file, values))


def arrow():
    table, file = pa.table({"id": [1]}), io.BytesIO()
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    return file.getvalue()


def parquet():
    return written(lambda file: pq.write_table(pa.table({"id": [1]}), file))


def tar(names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"1"))
    return file.getvalue()


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_npy_files_are_read_beside_plain_ones_and_resume(folder, suffix, capsys):
    values = np.arange(900, dtype=">i4").reshape(300, 3)
    parts = [npy(values[:100]), npy(np.asfortranarray(values[100:200])), npy(values[200:])]
    path = folder({"0.npy": parts[0], **{f"{n}.npy.{suffix}": COMPRESS[suffix](parts[n]) for n in (1, 2)}})
    assert [row["item"].tolist() for row in rf.read_numpy(path)] == values.tolist()
    data = rf.read_numpy(path).shuffle(buffer_bytes=2000).batch(50)
    steps = run(data, "item", epochs=1)
    assert sorted(row for _, [rows], _ in steps for row in rows) == values.tolist()
    assert run(data, "item", epochs=1, resume=steps[2][2]) == steps[3:]
    assert main(["head", str(path / f"2.npy.{suffix}")]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == {"item": [600, 601, 602]}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: gzip.compress(data[:-8]), "ends too soon"),
        (lambda data: gzip.compress(data * 2), "more follows"),
        (lambda data: gzip.compress(data)[:-4], "truncated"),
        (lambda data: gzip.compress(data)[:-8] + b"\1" * 8, "damaged"),
    ],
)
def test_a_damaged_compressed_npy_file_is_an_error(folder, damage, cause):
    with pytest.raises(rf.DataError, match=cause):
        list(rf.read_numpy(folder({"a.npy.gz": damage(npy(np.arange(5000)))})))


@pytest.mark.parametrize(
    ("read", "files", "cause"),
    [
        (rf.read_arrow, {"part-0": arrow(), "part-1": POINTER}, "Git LFS pointer"),
        (rf.read_arrow, {"a.arrow": arrow(), "b.arrow.gz": gzip.compress(arrow())}, "unpack it"),
        (rf.read_arrow, {"part-0.arrow": arrow(), "part-1.parquet": parquet()}, "read_parquet"),
        (rf.read_numpy, {"x_0.npy": npy([1]), "x_1.csv": b"1\n"}, "numbered as the data files are"),
        (lambda path: rf.read_tokens(path, 2, dtype="u1"), {"0.bin": b"ab", "1.tok": b"cd"}, "numbered as"),
    ],
)
def test_a_shard_in_another_form_is_never_passed_over(folder, read, files, cause):
    with pytest.raises(rf.DataError, match=cause):
        read(folder(files))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_tensors_of_ray_data_keep_their_shape_in_arrow_files(tmp_path, compression):
    marks = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}
    schema = pa.schema([pa.field("x", pa.large_list(pa.int64()), metadata=marks)])
    with pa.ipc.new_file(tmp_path / "a", schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(pa.table({"x": np.arange(12).reshape(2, 6).tolist()}, schema))
    (batch,) = rf.read_arrow(tmp_path).batch(2)
    assert batch["x"].tolist() == np.arange(12).reshape(2, 2, 3).tolist()


def test_side_files_are_no_tokens(folder, caplog):
    sides = dict.fromkeys(["SHA256SUMS", "LICENSE-MIT", "plot.png", "0.ds.index", "0.ds.metadata"], b"text")
    rows = rf.read_tokens(folder({"0.ds": bytes([1, 2]), **sides}), 2, dtype="uint8")
    assert [row["tokens"].tolist() for row in rows] == [[1, 2]] and "plot.png" in caplog.text


def test_the_files_of_a_project_are_no_text(folder):
    names = ["Makefile", "NOTES.md", "get.sh", "a.py", "b.py", "meta.yaml", "vocab.json", "requirements.txt"]
    path = folder({"train.txt": b"line\n" * 20, **dict.fromkeys(names, b"x")})
    assert list(rf.read_text(path)) == [{"text": "line"}] * 20


def test_an_unknown_marker_does_not_break_a_parquet_folder(folder):
    assert len(list(rf.read_parquet(folder({"a.parquet": parquet(), "_b": parquet(), "_DONE": b"yes"})))) == 2


@pytest.mark.parametrize(
    "header", [npy(np.zeros(0)), *(np.array(each, "<i4").tobytes() for each in ([20240520, 1], [20240801, 7]))]
)
def test_a_header_in_any_compressed_file_is_no_record(folder, header):
    files = {f"{n}.gz": gzip.compress((header if n == 2 else b"") + bytes(8)) for n in range(5)}
    with pytest.raises(rf.DataError, match=r"2\.gz: this is a"):
        list(rf.read_fixed_length(folder(files), "u8"))


def test_an_array_is_found_in_any_file_of_small_data(folder):
    files = {f"{n:02}.gz": gzip.compress(json.dumps([{"id": n}] if n == 1 else {"id": n}).encode()) for n in range(30)}
    assert [row["id"] for row in rf.read_jsonl(folder(files))] == list(range(30))


def test_an_extension_may_come_late_in_a_small_tar_and_an_info_file_is_no_sample(folder):
    path = folder({"a.tar": tar(["./metadata.json", *(f"{n}.cls" for n in range(1100)), "1099.txt"])})
    rows = list(rf.read_webdataset(path))
    assert len(rows) == 1100 and rows[-1] == {"__key__": "1099", "cls": 1, "txt": "1"} and rows[0]["txt"] is None


@pytest.mark.parametrize("size", [str, as_if_large])
def test_a_sample_that_goes_on_in_the_next_tar_is_refused(folder, size):
    names = [f"{n}.{extension}" for n in range(6) for extension in ("jpg", "txt")]
    with pytest.raises(rf.DataError, match=r"'2' has other members in '0\.tar'"):
        rf.read_webdataset(size(folder({"0.tar": tar(names[:5]), "1.tar": tar(names[5:])})))
    whole = folder({"0.tar": tar(names[:4]), "1.tar": tar(names[5:])})
    assert len(list(rf.read_webdataset(size(whole)))) == 6


def test_text_that_a_function_takes_from_json_may_be_a_list_later(folder):
    values = ["text"] * 1500 + [[{"type": "text"}, 1]]
    data = rf.read_jsonl(folder({"a": "\n".join(json.dumps({"content": value}) for value in values).encode()}))
    for renamed in (data.map(lambda row: {"x": row["content"]}), data.map_batches(lambda rows: {"x": rows["content"]})):
        assert [row["x"] for row in renamed] == values
    cut = data.map(lambda row: {"x": row["content"][:2]})
    assert [row["x"] for row in cut] == [value[:2] for value in values]
    assert [x for batch in cut.batch(7) for x in batch["x"]] == [value[:2] for value in values]
    with pytest.raises(rf.FeedError, match="return each in a dict"), rf.load(cut, format="arrow", epochs=1) as loader:
        list(loader)
    assert [row["x"]["value"] for row in data.map(lambda row: {"x": {"value": row["content"]}})] == values
