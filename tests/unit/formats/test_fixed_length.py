import gzip
import zlib

import numpy as np
import pytest
from feeding import run, sequence
from tuning import tuned

import raydata_feed as rf

CIFAR = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
RECORD = np.dtype([("id", ">i4"), ("flag", "?"), ("grid", ">f8", (2, 3)), ("half", "<f2")])


def read_all(data):
    """One epoch's columns, and the number of records skipped."""
    with rf.Feed(data.batch(1000), epochs=1) as feed:
        batches = list(feed.loader())
        skipped = feed.stats()["rows_skipped"]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}, skipped


def records(count):
    made = np.zeros(count, RECORD)
    made["id"], made["flag"], made["half"] = np.arange(count), np.arange(count) % 3 == 0, np.arange(count) / 4
    made["grid"] = np.random.default_rng(0).random((count, 2, 3))
    return made


@pytest.mark.parametrize(("header", "footer"), [(0, 0), (7, 0), (3000, 2000)])
def test_every_record_once_in_many_blocks(tmp_path, header, footer):
    expected = records(900)
    parts = np.split(expected, [300, 300, 300, 600, 899])
    for index, pack in enumerate([bytes, bytes, gzip.compress, gzip.compress, zlib.compress, bytes]):
        (tmp_path / str(index)).write_bytes(pack(b"h" * header + parts[index].tobytes() + b"f" * footer))
    (tmp_path / "empty").touch()
    data = rf.read_fixed_length(tmp_path, RECORD, header, footer)
    plain, shuffled = read_all(data)[0], read_all(data.shuffle(buffer_bytes=8000))[0]
    assert shuffled["id"].tolist() != plain["id"].tolist()
    for name in RECORD.names:
        assert plain[name].dtype == RECORD[name].base.newbyteorder("=")
        assert np.array_equal(plain[name], expected[name])
        assert np.array_equal(shuffled[name][np.argsort(shuffled["id"])], expected[name])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_resume_and_keys(tmp_path, pack):
    (tmp_path / "a").write_bytes(pack(b"hh" + records(1000).tobytes()))
    data = rf.read_fixed_length(tmp_path, RECORD, 2, key_column="key")
    assert read_all(data)[0]["key"].tolist() == [f"a:{2 + n * RECORD.itemsize}" for n in range(1000)]
    data = data.shuffle(buffer_bytes=15_000).batch(100)
    steps = run(data, epochs=1)
    assert sequence(run(data, epochs=1, resume=steps[5][2])) == sequence(steps[6:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_block_larger_than_a_batch(tmp_path, pack):
    for index, part in enumerate(np.split(records(500), [133])):
        (tmp_path / str(index)).write_bytes(pack(part.tobytes()))
    assert read_all(rf.read_fixed_length(tuned(tmp_path, batch_bytes=1000), RECORD))[0]["id"].tolist() == list(
        range(500)
    )


def test_cifar_records_that_look_compressed(tmp_path):
    expected = np.zeros(4, CIFAR)
    expected["label"], expected["image"] = 8, 0x5B  # a valid start of a zlib stream
    expected.tofile(tmp_path / "data_batch_1.bin")
    found = read_all(rf.read_fixed_length(tmp_path, CIFAR))[0]
    assert np.array_equal(found["image"], expected["image"])
    assert found["label"].tolist() == [8] * 4


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (">u2", [{"item": 0x6100}, {"item": 0x0102}]),
        ("S2", [{"item": b"a"}, {"item": b"\1\2"}]),
        ("V2", [{"item": b"a\0"}, {"item": b"\1\2"}]),
        (("u1", (2, 2)), [{"item": [[97, 0], [1, 2]]}]),
        ("?", [{"item": True}, {"item": False}, {"item": True}, {"item": True}]),
        ([("p", [("x", "u1"), ("y", "i1")], 2)], [{"p": [{"x": 97, "y": 0}, {"x": 1, "y": 2}]}]),
        ({"names": ["b"], "formats": ["<u2"], "offsets": [1], "itemsize": 4}, [{"b": 256}]),
    ],
)
def test_dtypes(tmp_path, dtype, expected):
    (tmp_path / "a").write_bytes(b"a\0\1\2")
    with rf.load(rf.read_fixed_length(tmp_path, dtype).batch(9), format="arrow") as loader:
        assert next(iter(loader)).to_pylist() == expected


@pytest.mark.parametrize("dtype", [None, "O", "U", "c8", "S", "pixels", [("a", "M8[ps]")], ("u8", 200_000_000)])
def test_dtypes_that_are_refused(tmp_path, dtype):
    with pytest.raises((TypeError, ValueError), match="must"):
        rf.read_fixed_length(tmp_path, dtype)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("size", "cause"), [(4 + 801, "offset 802.*partial.*1 left over"), (3, "fewer than its header")]
)
def test_a_file_of_the_wrong_size(tmp_path, pack, size, cause):
    (tmp_path / "a").write_bytes(pack(bytes(size)))
    (tmp_path / "b").write_bytes(bytes(4 + 800))
    with pytest.raises(rf.DataError, match=f"a, .*{cause}"):
        read_all(rf.read_fixed_length(tmp_path, "u4", 2, 2))
    found, skipped = read_all(rf.read_fixed_length(tmp_path, "u4", 2, 2, on_error="skip").shuffle(buffer_bytes=400))
    assert (len(found["item"]), skipped) == (400 if size > 3 else 200, 1)


def test_a_truncated_gzip_file(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(records(1000).tobytes())[:-5000])
    with pytest.raises(rf.DataError, match="truncated"):
        read_all(rf.read_fixed_length(tmp_path, RECORD))
    found, skipped = read_all(rf.read_fixed_length(tmp_path, RECORD, on_error="skip"))
    assert found["id"].tolist() == list(range(len(found["id"])))
    assert (len(found["id"]) > 800, skipped) == (True, 1)


def test_a_compressed_file_among_many_plain_ones(tmp_path):
    for index in range(300):
        (tmp_path / f"{index:03}").write_bytes(gzip.compress(b"ab") if index == 1 else b"ab")
    with pytest.raises(rf.DataError, match="001: the file is gzip, but the others with its suffix are plain"):
        read_all(rf.read_fixed_length(tmp_path, "u1", on_error="skip"))


def test_count(tmp_path):
    records(77).tofile(tmp_path / "a")
    assert rf.read_fixed_length(tmp_path, RECORD, footer_bytes=RECORD.itemsize).count() == 76


@pytest.mark.parametrize(
    ("name", "shape", "header"),
    [("images-idx3-ubyte.gz", (28, 28), 16), ("labels-idx1-ubyte.gz", (), 8), ("labels-idx1-ubyte", (), 8)],
)
def test_mnist(samples, name, shape, header):
    path = samples / f"mnist/t10k-{name}"
    content = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    found = read_all(rf.read_fixed_length(path, ("u1", shape), header_bytes=header))[0]["item"]
    assert np.array_equal(found, np.frombuffer(content[header:], np.uint8).reshape(10_000, *shape))


def test_wide_fields_of_any_layout(tmp_path):
    fields = {"names": ["id", "wave", "blob"], "formats": [">u2", (">f4", (3, 50)), "V600"], "offsets": [1300, 3, 700]}
    expected = np.zeros(9000, np.dtype(fields))
    expected["id"], expected["wave"] = np.arange(9000), np.random.default_rng(0).random((9000, 3, 50))
    expected["blob"] = [bytes([id % 251]) * 600 for id in range(9000)]
    (tmp_path / "a").write_bytes(expected.tobytes())
    found = read_all(rf.read_fixed_length(tmp_path, expected.dtype).shuffle())[0]
    assert sorted(found["id"]) == list(range(9000))
    assert np.array_equal(found["wave"], expected["wave"][found["id"]])
    assert found["blob"].tolist() == expected["blob"][found["id"]].tolist()
