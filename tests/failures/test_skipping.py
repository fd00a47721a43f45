"""`on_error="skip"` and files that change, alike in every reader."""

import gzip
import io
import os
import re
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import on_every_rank
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.formats.tfrecord.example_encoding import encode_example
from raydata_feed.formats.tfrecord.framing import frame_payload

COUNT = 600
BAD = [0, 7, 8, 200, 333, 334, 335, 480, COUNT - 1]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def member(name, content):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    return info.tobuf() + content + bytes(-len(content) % 512)


def tfrecord(id, bad):
    record = frame_payload(encode_example({"id": id}))
    if bad and id in (200, 480):
        return flip(record, 1 if id == 200 else 9)  # its length, or that length's checksum
    return [flip(record, 15), frame_payload(b"no Example")][id % 2] if bad else record


def csv(id, bad):
    return ([b"%d\n", b'%d,"x\n', b"%dx,x\n", b"%d,\xff\n"][id % 4] if bad else b"%d,x\n") % id


def jsonl(id, bad):
    return ([b'{"id": %d\n', b'{"id": "%d"}\n', b"\0\xff%d\n"][id % 3] if bad else b'{"id": %d}\n') % id


def webdataset(id, bad):
    label = member(f"{id}.cls", b"cat" if bad and id % 2 else b"%d" % id)
    return member(f"{id}.bin", b"x") + (flip(label, 140) if bad and not id % 2 else label)


# What comes before the records, one record, what comes after them, the reader, and the column with the id.
FORMATS = {
    "tfrecord": (b"", tfrecord, b"", rf.read_tfrecord, "id"),
    "csv": (b"id,text\n", csv, b"", lambda path, **rest: rf.read_csv(path, types={"id": "int64"}, **rest), "id"),
    "jsonl": (b"", jsonl, b"", lambda path, **rest: rf.read_jsonl(path, types={"id": "int64"}, **rest), "id"),
    "text": (b"", lambda id, bad: b"\xff" * bad + b"%d\n" % id, b"", rf.read_text, "text"),
    "webdataset": (b"", webdataset, bytes(1024), rf.read_webdataset, "cls"),
    "fixed": (
        b"",
        lambda id, bad: id.to_bytes(8, "little"),
        b"",
        lambda path, **rest: rf.read_fixed_length(path, "<i8", **rest),
        "item",
    ),
}


def content(format, bad=()):
    """A file's bytes, and each record's offset."""
    head, record, tail, _, _ = FORMATS[format]
    parts = [record(id, id in bad) for id in range(COUNT)]
    return b"".join([head, *parts, tail]), np.cumsum([len(head), *map(len, parts)]).tolist()


def read(data, column, caplog, trainers=1, **options):
    """The ids in their order, `rows_skipped`, and the log."""
    caplog.clear()
    with rf.Feed(data.batch(30 // trainers), epochs=1, trainers=trainers, **options) as feed:
        ranks = on_every_rank(feed, list)
        skipped = feed.stats()["rows_skipped"]
    ids = [int(id) for step in zip(*ranks, strict=True) for batch in step for id in batch[column]]
    return ids, skipped, caplog.messages


@pytest.mark.parametrize("guessed", [False, True], ids=["scanned", "guessed"])
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "fixed"])
def test_only_damaged_records_are_lost_and_each_is_logged_and_counted(tmp_path, caplog, format, guessed):
    (head, *_, reader, column), (stored, offsets) = FORMATS[format], content(format, BAD)
    (path := tmp_path / "data").write_bytes(stored)
    paths = as_if_large(path) if guessed else path
    data, good = reader(paths, on_error="skip"), [id for id in range(COUNT) if id not in BAD]
    lines = [f"line {id + 1 + len(head.splitlines())}, " * (format in ("csv", "jsonl", "text")) for id in BAD]
    places = [f"skipped {path}, {line}offset {offsets[id]}" for id, line in zip(BAD, lines, strict=True)]

    shuffled = data.shuffle(buffer_bytes=2000)
    runs = [read(data, column, caplog), read(shuffled, column, caplog, readers=1)]
    runs.append(read(shuffled, column, caplog, readers=3, trainers=3))
    assert runs[0][0] == good == sorted(runs[1][0])
    assert runs[1][0] == runs[2][0] != good
    for _, skipped, log in runs:
        assert skipped == len(BAD)
        assert sorted(message.partition(": ")[0] for message in log) == sorted(places)


@pytest.mark.parametrize("harm", ["cut", "overwritten"])
@pytest.mark.parametrize("format", FORMATS)
def test_damage_in_a_compressed_file_loses_its_rest_and_says_so(tmp_path, caplog, format, harm):
    (*_, reader, column), (stored, offsets) = FORMATS[format], content(format)
    packer = zlib.compressobj(wbits=31)
    sound = packer.compress(stored[: offsets[400] + 1]) + packer.flush(zlib.Z_FULL_FLUSH)
    rest = packer.compress(stored[offsets[400] + 1 :]) + packer.flush()
    (tmp_path / "a.gz").write_bytes(sound if harm == "cut" else sound + b"\xff" + rest[1:])
    (tmp_path / "b.gz").write_bytes(gzip.compress(stored))
    with pytest.raises(rf.DataError, match=r"a\.gz.*gzip data is (truncated|damaged)"):
        read(reader(tmp_path), column, caplog)

    kept = 400 - (format == "webdataset")  # only the next header shows that a sample is whole
    data = reader(tmp_path, on_error="skip")
    for variant, arrange in ((data, list), (data.shuffle(buffer_bytes=2000), sorted)):
        ids, skipped, (message,) = read(variant, column, caplog)
        assert (arrange(ids), skipped) == (arrange([*range(kept), *range(COUNT)]), 1)
        assert re.search(rf"a\.gz, .*offset {offsets[kept]}: .*the rest of this compressed file is lost", message)


def test_a_partial_fixed_length_record(tmp_path, caplog):
    (tmp_path / "a").write_bytes(content("fixed")[0][:-3])
    ids, skipped, (message,) = read(rf.read_fixed_length(tmp_path, "<i8", on_error="skip"), "item", caplog)
    assert (ids, skipped) == (list(range(COUNT - 1)), 1)
    assert f"a, offset {8 * (COUNT - 1)}: " in message


def write_parquet(path):
    table = pa.table({"id": np.arange(COUNT)})
    pq.write_table(table, path, row_group_size=30, use_dictionary=False, write_page_checksum=True)


def test_a_damaged_parquet_row_group(tmp_path, caplog):
    write_parquet(path := tmp_path / "data")
    chunk = pq.read_metadata(path).row_group(3).column(0)
    path.write_bytes(flip(path.read_bytes(), chunk.data_page_offset + chunk.total_compressed_size - 5))
    data = rf.read_parquet(path, on_error="skip").shuffle(buffer_bytes=2000)
    ids, skipped, (message,) = first = read(data, "id", caplog, readers=1)
    assert (sorted(ids), skipped) == ([*range(90), *range(120, COUNT)], 30)
    assert f"{path}: row 90: " in message
    assert read(data, "id", caplog, readers=3, trainers=3) == first


def write_images(root, bad=()):
    """60 classes of one image each, so that a label is an id."""
    from PIL import Image

    for id in range(60):
        Image.new("RGB", (16, 16), (id, 0, 0)).save(file := io.BytesIO(), "PNG" if id % 2 else "JPEG")
        image = file.getvalue()
        (root / f"{id:02}").mkdir()
        (root / f"{id:02}" / "a.png").write_bytes([image[:-20], flip(image, 45), b""][id % 3] if id in bad else image)


def test_damaged_images(tmp_path, caplog):
    write_images(tmp_path, bad := [0, 1, 2, 27, 31, 59])
    data = rf.read_images(tmp_path).shuffle(buffer_bytes=4000).decode_image("image", size=4, on_error="skip")
    ids, skipped, log = read(data, "label", caplog, readers=1)
    assert (sorted(ids), skipped) == ([id for id in range(60) if id not in bad], len(bad))
    assert sorted(int(re.search(r"/(\d\d)/a\.png", message)[1]) for message in log) == bad
    assert read(data, "label", caplog, readers=3, trainers=3)[:2] == (ids, skipped)


def rewrite(path):
    """The same size, and a second later, since a file system's clock may be coarse."""
    before = path.stat().st_mtime_ns
    path.write_bytes(flip(path.read_bytes(), 20))
    os.utime(path, ns=(before, before + 10**9))


CHANGES = {"removed": os.remove, "cut": lambda path: os.truncate(path, 30), "rewritten": rewrite}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("format", [*FORMATS, "csv.gz", "tfrecord.gz", "parquet", "images"])
def test_a_file_that_changes_is_named_and_never_skipped(tmp_path, format, change):
    path = tmp_path / "b"
    if format == "images":
        write_images(tmp_path)
        path, data = tmp_path / "31" / "a.png", rf.read_images(tmp_path).decode_image("image", size=4, on_error="skip")
    elif format == "parquet":
        write_parquet(path)
        data = rf.read_parquet(path, on_error="skip")
    else:
        name = format.removesuffix(".gz")
        path.write_bytes(content(name)[0] if name == format else gzip.compress(content(name)[0]))
        data = FORMATS[name][3](path, on_error="skip")
    # Small reads ahead, so that later epochs have yet to read the file.
    with rf.load(data.batch(1000), epochs=500, prefetch_bytes=1000) as loader:
        list(loader)
        CHANGES[change](path)
        with pytest.raises(rf.DataError, match=rf"{re.escape(str(path))}.*(changed|removed)"):
            for _ in loader.epochs():
                list(loader)


def test_a_tar_whose_members_are_tars_is_shuffled_whole(tmp_path, caplog):
    inner = b"".join(member(f"{id}.cls", b"-1") for id in range(60)) + bytes(1024)
    samples = (member(f"{id}.cls", b"%d" % id) + member(f"{id}.tar", inner) * (not id % 7) for id in range(200))
    (tmp_path / "a").write_bytes(b"".join(samples) + bytes(1024))
    ids, _, _ = read(rf.read_webdataset(tmp_path).shuffle(buffer_bytes=100_000), "cls", caplog)
    assert sorted(ids) == list(range(200))
