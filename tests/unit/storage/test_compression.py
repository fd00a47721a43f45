"""Compressed files of records: how they are told, where their blocks end, and what damage loses."""

import gzip
import random
import tracemalloc
import zlib

import pytest
from record_files import (
    COMPRESSORS,
    epoch,
    flip,
    framed,
    listed,
    raw_source,
    rows_of,
    some_payloads,
)

from raydata_feed.errors import DataError
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tfrecord.source import TFRecordSource


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_streams_block_holds_what_its_compressed_bytes_complete(tmp_path, compression):
    rng = random.Random(0)
    payloads = [rng.randbytes(20) * rng.randrange(30) for _ in range(200)]
    data = COMPRESSORS[compression](framed(payloads))
    source = raw_source(tmp_path, data)
    for _ in range(20):
        start, stop = sorted(rng.sample(range(len(data) + 1), 2))
        low, high = (len(zlib.decompressobj(47).decompress(data[:cut])) for cut in (start, stop))
        stream = source.stream(Block(0, 0, len(data)))
        stream.skip(start // 2)
        stream.skip(start)
        expected = [row for row in rows_of(payloads) if low < row[1] + len(row[2]) + 16 <= high]
        assert listed(stream.read(stop, Report())) == expected


def test_gzip_members_are_joined_even_inside_a_record(tmp_path):
    payloads = some_payloads(random.Random(0), 20)
    data = framed(payloads)
    source = raw_source(tmp_path, b"".join(map(gzip.compress, [data[:50], b"", data[50:]])) + bytes(30))
    assert epoch(source, random.Random(0), range(0, 20000, 7))[0] == rows_of(payloads)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("harm", ["no trailer", "half", "checksum", "flip", "garbage after", "short record"])
def test_damage_in_a_stream_loses_the_rest_whatever_the_cuts(tmp_path, compression, harm):
    rng = random.Random(0)
    payloads = [rng.randbytes(10) * 5 for _ in range(100)]
    data = COMPRESSORS[compression](framed(payloads)[: -1 if harm == "short record" else None])
    data = {
        "no trailer": data[:-4],
        "half": data[: len(data) // 2],
        "checksum": flip(data, len(data) - 1),
        "flip": flip(data, len(data) // 2, 0x55),
        "garbage after": data + b"garbage",
    }.get(harm, data)
    with pytest.raises(DataError, match=r"offset \d+: .*(truncated|damaged)"):
        epoch(raw_source(tmp_path, data), rng)

    source = raw_source(tmp_path, data, on_error="skip")
    rows, report = epoch(source, rng, [])
    assert set(rows) <= set(rows_of(payloads))
    assert len(rows) >= {"half": 40, "flip": 40, "short record": 99}.get(harm, 100)
    assert "the rest of this compressed file is lost" in report.errors[-1].cause
    for cuts in (None, None, range(0, len(data), 3)):
        again, other = epoch(source, rng, cuts)
        assert (again, list(map(str, other.errors))) == (rows, list(map(str, report.errors)))


def test_a_thousandfold_gzip_streams(tmp_path):
    data = gzip.compress(framed([bytes(1 << 20)] * 10)) * 20
    source = raw_source(tmp_path, data)
    tracemalloc.start()
    sizes = [
        (batch.num_rows, batch.nbytes) for batch in source.stream(Block(0, 0, len(data))).read(len(data), Report())
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(rows for rows, _ in sizes) == 200
    assert max(size for _, size in sizes) < 16 << 20
    assert peak < 48 << 20


@pytest.mark.parametrize("length", [35_615, 559_903, 40_056])
def test_a_plain_file_that_starts_like_a_compressed_one(tmp_path, length):
    source = raw_source(tmp_path, framed([bytes(length)]))
    assert epoch(source, random.Random(0))[0] == rows_of([bytes(length)])


@pytest.mark.parametrize(("usual", "odd"), [("plain", "gzip"), ("gzip", "plain"), ("gzip", "zlib")])
def test_among_many_files_compression_is_presumed_and_then_checked(tmp_path, usual, odd):
    for index in range(300):
        (tmp_path / f"{index:03}").write_bytes(COMPRESSORS[usual](framed([b"row"])))
    (tmp_path / "001.gz").write_bytes(gzip.compress(framed([b"row"])))
    assert len(epoch(TFRecordSource(tmp_path, raw=True), random.Random(0), [])[0]) == 301
    (tmp_path / "003").write_bytes(COMPRESSORS[odd](framed([b"row"])))
    with pytest.raises(DataError, match=f"003: the file is {odd}, but the others with its suffix are {usual}"):
        epoch(TFRecordSource(tmp_path, raw=True, on_error="skip"), random.Random(0), [])
