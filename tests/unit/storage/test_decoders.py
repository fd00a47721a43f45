"""Zstandard, bzip2 and xz: every format reads them, and their blocks are those of the format, not of a library."""

import bz2
import io
import json
import lzma
import random
import struct
import sys
import tarfile
import tracemalloc

import pyarrow as pa
import pytest
from feeding import run, sequence
from record_files import flip, framed

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.storage.compression import Compressions, InflateError, Inflater
from raydata_feed.storage.listing import list_files

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OPTION = zstd.CompressionParameter
PACK = {
    "zst": lambda data: zstd.compress(data, options={OPTION.checksum_flag: 1}),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}
each_compression = pytest.mark.parametrize("suffix", PACK)


def lines(count, first=0):
    rng = random.Random(first)
    rows = ({"id": id, "text": rng.randbytes(40).hex()} for id in range(first, first + count))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def skippable(content):
    return struct.pack("<II", 0x184D2A53, len(content)) + content


def streamed(data, window_log):
    """A frame that does not know its size, and so declares its whole window."""
    packer = zstd.ZstdCompressor(options={OPTION.window_log: window_log})
    return packer.compress(data) + packer.flush()


def opened(folder, data):
    (folder / "a").write_bytes(data)
    storage = list_files(folder / "a")
    return Inflater(storage, 0, Compressions(storage, lambda head: False)[0])


def inflated(folder, data, step=None):
    """The contents, and the error after them."""
    inflater, parts, step = opened(folder, data), [], step or len(data)
    try:
        for stop in range(step, len(data) + step, step):
            parts += inflater.inflate(stop)
    except InflateError as error:
        return b"".join(parts), str(error)
    return b"".join(parts), None


def tar(count):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    return file.getvalue()


@each_compression
def test_every_format_reads_as_its_plain_file_does(tmp_path, suffix):
    formats = [
        (rf.read_jsonl, lines(30)),
        (rf.read_text, lines(30)),
        (rf.read_csv, b"a,b\n" + b"1,2.5\n" * 30),
        (lambda path: rf.read_csv(path, encoding="utf-16"), ("a,b\n" + "1,2.5\n" * 30).encode("utf-16")),
        (lambda path: rf.read_tfrecord(path, raw=True), framed([b"record"] * 30)),
        (rf.read_webdataset, tar(30)),
        (lambda path: rf.read_fixed_length(path, "u1"), bytes(range(30))),
    ]
    for read, data in formats:
        (tmp_path / "plain").write_bytes(data)
        (tmp_path / "packed").write_bytes(b"".join(map(PACK[suffix], [b"", data[:21], b"", data[21:]])))
        rows = list(read(tmp_path / "packed"))
        assert len(rows) == 30 and rows == list(read(tmp_path / "plain"))


@each_compression
def test_the_command_tells_the_format_within(tmp_path, suffix, capsys):
    (tmp_path / "data").write_bytes(PACK[suffix](lines(3000)))
    assert [main([command, str(tmp_path)]) for command in ("inspect", "verify")] == [0, 0]
    assert "read_jsonl" in capsys.readouterr().out


@each_compression
def test_a_shuffle_has_one_order_and_resumes(tmp_path, suffix):
    for file in range(3):
        (tmp_path / f"{file}.jsonl.{suffix}").write_bytes(PACK[suffix](lines(2000, 2000 * file)))
    data = rf.read_jsonl(tmp_path).shuffle(buffer_bytes=150_000).batch(500)
    steps = run(data, epochs=1, readers=1)
    ids = [id for _, id in sequence(steps)]
    assert ids != sorted(ids) == list(range(6000))
    assert run(data, epochs=1, readers=3, resume=steps[6][2]) == steps[7:]


@each_compression
def test_what_some_bytes_give_does_not_depend_on_earlier_cuts(tmp_path, suffix):
    contents = lines(3000) + random.Random(0).randbytes(150_000) + bytes(3 << 20)
    data = PACK[suffix](contents) + PACK[suffix](b"end")
    stepwise, size = opened(tmp_path, data), 0
    storage = list_files(tmp_path)
    compression = Compressions(storage, lambda head: False)[0]
    for stop in [*sorted(random.Random(0).sample(range(len(data)), 6)), len(data)]:
        size += sum(map(len, stepwise.inflate(stop - 7))) + sum(map(len, stepwise.inflate(stop)))
        assert sum(map(len, Inflater(storage, 0, compression).inflate(stop))) == size
    assert inflated(tmp_path, data, 999) == (contents + b"end", None)


@pytest.mark.parametrize("suffix", ["zst", "xz"])
def test_a_stored_block_gives_nothing_until_it_is_whole(tmp_path, suffix):
    """The libraries would pass its bytes on as they come, or not, by their version."""
    inflater = opened(tmp_path, PACK[suffix](random.Random(0).randbytes(200_000)))
    assert not list(inflater.inflate(40_000))


@each_compression
@pytest.mark.parametrize("harm", ["no trailer", "half", "flip", "garbage after", "zeroed end", "hole"])
def test_damage_is_an_error_and_loses_the_same_whatever_the_cuts(tmp_path, suffix, harm):
    contents = lines(3000)
    data = PACK[suffix](contents)
    half = len(data) // 2
    data = {
        "no trailer": data[:-3],
        "half": data[:half],
        "flip": flip(data, half, 0x55),
        "garbage after": data + b"garbage",
        "zeroed end": data[:half] + bytes(half),
        "hole": data[:half] + bytes(3000) + data[half + 3000 :],
    }[harm]
    given, error = inflated(tmp_path, data)
    assert "truncated" in error or "damaged" in error
    assert harm in ("flip", "hole") or (given and contents.startswith(given))
    assert inflated(tmp_path, data, 777) == (given, error)


@each_compression
def test_padding_is_passed_over_but_zeros_in_place_of_frames_are_not(tmp_path, suffix):
    frame = PACK[suffix](b"row\n")
    assert inflated(tmp_path, frame + bytes(8) + frame + bytes(512), 5) == (b"row\n" * 2, None)
    assert "zeros" in inflated(tmp_path, frame + bytes(50_001 - len(frame)))[1]


def test_zstandard_as_other_writers_make_it(tmp_path):
    text, stored = lines(100), random.Random(0).randbytes(100_000) + bytes(100)
    files = [
        (pa.compress(text, "zstd", asbytes=True), text),
        (skippable(b"abcd") + PACK["zst"](text) + skippable(b"") + PACK["zst"](text), text * 2),
        (skippable(b"x" * 200_000) + PACK["zst"](text) + skippable(bytes(200_001)), text),
        (streamed(text, 28), text),
        (zstd.compress(stored), stored),  # with no checksum, the file ends in its contents' zeros
    ]
    for data, contents in files:
        assert inflated(tmp_path, data) == inflated(tmp_path, data, 1001) == (contents, None)


@pytest.mark.parametrize("check", [lzma.CHECK_NONE, lzma.CHECK_CRC32, lzma.CHECK_SHA256])
def test_xz_with_other_checks_and_filters(tmp_path, check):
    filters = [{"id": lzma.FILTER_DELTA, "dist": 2}, {"id": lzma.FILTER_LZMA2, "preset": 0}]
    for count in range(1, 5):
        data = lzma.compress(lines(count), check=check, filters=filters)
        assert inflated(tmp_path, data * 2, 7) == (lines(count) * 2, None)


@each_compression
def test_a_tiny_file_that_inflates_hugely_streams(tmp_path, suffix):
    inflater = opened(tmp_path, PACK[suffix](b"a" * (12 << 20)) * 3)
    tracemalloc.start()
    sizes = list(map(len, inflater.inflate(1 << 30)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sum(sizes), max(sizes) <= 1 << 20, peak < 8 << 20) == (36 << 20, True, True)


@pytest.mark.parametrize(
    ("pack", "most"),
    [
        (lambda data: streamed(data, 30), 1),
        (lambda data: skippable(b"abcd") + streamed(data, 26), 3),
        (lambda data: lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 24}]), 16),
    ],
    ids=["1 GiB", "64 MiB", "16 MiB"],
)
def test_files_with_long_windows_are_read_a_few_at_a_time(tmp_path, pack, most):
    data = pack(lines(50))
    for file in range(40):
        (tmp_path / f"{file:02}").write_bytes(data)
    steps = run(rf.read_jsonl(tmp_path).shuffle(buffer_bytes=50_000).batch(2000), epochs=1)
    [[layout], _, _] = steps[0][2]["cuts"]
    assert (layout[5], layout[7], len(sequence(steps))) == (most, 0, 2000)
