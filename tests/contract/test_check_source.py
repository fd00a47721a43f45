"""`check_source` passes every built-in format, and names what is wrong with a broken one."""

import gzip
import io
import itertools
import json
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pytest
from arrays import write_arrow
from feeding import write_shards
from places import SUPPORT

import raydata_feed as rf
from raydata_feed.columns.from_python import from_rows
from raydata_feed.columns.row_hashes import row_hashes
from raydata_feed.testing import check_source

ROWS = [
    {"id": id, "text": "x" * (id % 7), "list": [id] * (id % 3), "some": id if id % 2 else None} for id in range(200)
]


def written(folder, data):
    (folder / "plain").write_bytes(data)
    (folder / "packed.gz").write_bytes(gzip.compress(data))
    return folder


def saved(path):
    np.save(path, np.arange(200, dtype=np.uint16))
    return path


def stream(path):
    write_arrow(path, pa.Table.from_pylist(ROWS), 30)
    return path


def archive():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for id in range(60):
            member = tarfile.TarInfo(f"{id}.txt")
            member.size = id
            tar.addfile(member, io.BytesIO(b"x" * id))
    return out.getvalue()


FORMATS = {
    "read_tfrecord": lambda folder: rf.read_tfrecord(write_shards(folder, [90, 0, 110])),
    "read_parquet": lambda folder: rf.read_parquet(rf.write_parquet(rf.from_items(ROWS), folder, 3)),
    "read_csv": lambda folder: rf.read_csv(written(folder, b"a,b\n" + b"".join(b"%d,x\n" % n for n in range(200)))),
    "read_jsonl": lambda folder: rf.read_jsonl(written(folder, "\n".join(map(json.dumps, ROWS)).encode())),
    "read_text": lambda folder: rf.read_text(written(folder, "\n".join(map(str, ROWS)).encode())),
    "read_fixed_length": lambda folder: rf.read_fixed_length(written(folder, np.arange(200).tobytes()), np.int64),
    "read_tokens": lambda folder: rf.read_tokens(saved(folder / "a.npy"), length=2),
    "read_numpy": lambda folder: rf.read_numpy(saved(folder / "a.npy")),
    "read_arrow": lambda folder: rf.read_arrow(stream(folder / "a.arrow")),
    "read_webdataset": lambda folder: rf.read_webdataset(written(folder, archive())),
    "read_images": lambda folder: rf.read_images(SUPPORT / "released" / "files" / "images"),
    "from_files": lambda folder: rf.from_files(written(folder, b"a\nb\n" * 99), lambda file: file),
    "from_source": lambda folder: rf.from_source(ROWS),
    "from_arrays": lambda folder: rf.from_arrays(np.arange(600.0).reshape(-1, 3)),
    "from_items": lambda folder: rf.from_items(ROWS),
    "range": lambda folder: rf.range(200),
    "mix": lambda folder: rf.mix([rf.range(90).shuffle(), rf.range(40)], [2, 1], until="all").batch(4),
}


def test_no_format_is_left_out():
    sources = {name for name in rf.__all__ if name.startswith(("read_", "from_"))}
    assert sources - set(FORMATS) == {"from_generator", "from_queue"}
    with pytest.raises(ValueError, match="cannot be read twice"):
        check_source(rf.from_generator(lambda: [1]))


@pytest.mark.parametrize("name", FORMATS)
def test_built_in_formats_pass(name, tmp_path):
    data = FORMATS[name](tmp_path)
    assert data.count() > 40
    check_source(data)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_tiny_sources_pass(count):
    check_source(list(range(count)))


class Sound:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return {"id": index}


class Augments(Sound):
    def __getitem__(self, index):
        return np.random.default_rng().random()


class ChangesType(Sound):
    def __getitem__(self, index):
        return index if index < 200 else 0.5


class HoldsLock(Sound):
    def __init__(self):
        self.lock = threading.Lock()


class ForgetsOption(Sound):
    first = 0

    def __init__(self):
        self.first = 5

    def __getstate__(self):
        return {}

    def __getitem__(self, index):
        return self.first + index


class CountsTooMany(Sound):
    def __getitem__(self, index):
        return range(299)[index]


class IgnoresStart(rf.Source):
    def shards(self):
        return {"all": 300}

    def read(self, shard, start, stop):
        return {"id": np.arange(stop - start)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Augments, "read twice.*other values"),
        (ChangesType, "one dtype.*item 200"),
        (HoldsLock, "after pickling.*lock"),
        (ForgetsOption, "after pickling.*other values"),
        (CountsTooMany, "can be read.*item 299.*IndexError"),
        (IgnoresStart, "every row once"),
    ],
)
def test_broken_sources_are_caught(source, message):
    with pytest.raises(AssertionError, match=message):
        check_source(source())


def test_a_function_that_keeps_state_is_caught(tmp_path):
    counter = itertools.count()
    with pytest.raises(AssertionError, match="read twice"):
        check_source(rf.from_files(written(tmp_path, b"a\n" * 50), lambda file: (next(counter) for _ in file)))


def test_a_rows_hash_is_its_own():
    values = [row | {"map": {"a": row["some"], "b": [[row["text"]]]}, "grid": np.eye(2) * row["id"]} for row in ROWS]
    rows = from_rows(values)
    hashes = row_hashes(rows).tolist()
    assert hashes == [row_hashes(rows.slice(row, 1))[0] for row in range(200)]
    assert hashes[3:9] == row_hashes(pa.concat_batches([rows.slice(3, 6)])).tolist()
    for name in ["id", "map", "grid"]:
        assert len(set(row_hashes(rows.select([name]).take(list(range(1, 200, 2)))).tolist())) == 100
