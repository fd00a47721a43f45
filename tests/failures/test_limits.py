"""Input past a limit is refused, and input that inflates a thousandfold streams, in a process with capped memory.

The files are sparse or compressed, so they take little of the disk.
"""

import gzip
import json
import os
import struct
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_skipping import member

from raydata_feed import _native
from raydata_feed.formats.tfrecord.framing import frame_payload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap and the peak are Linux's")

MB, GB = 1 << 20, 1 << 30
SCRIPT = """
import json, pathlib, resource, sys, threading
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import raydata_feed as rf

path = sys.argv[2]
try:
    with rf.Feed(eval(sys.argv[1]).batch(100), epochs=1, readers=2) as feed:
        outcome = [sum(batch.num_rows for batch in feed.loader(format="arrow")), feed.stats()["rows_skipped"]]
except rf.DataError as error:
    outcome = str(error)
assert not any(thread.name == "raydata-feed-reader" for thread in threading.enumerate())
print(json.dumps([outcome, int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10]))
"""


def capped(dataset, path, most_megabytes):
    """The text of the DataError, or the rows read and skipped."""
    # Thread pools and Arrow's allocator reserve memory that they never use, which the cap would count.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    outcome, peak = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, dataset, path], env=environment))
    assert peak < most_megabytes
    return outcome


def sparse(path, head, size, tail=b""):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(file.seek(size, os.SEEK_CUR))
        file.write(tail)


def inflating(head, unit, count, tail=b""):
    """Gzip members, which may simply be joined."""
    return gzip.compress(head) + gzip.compress(unit) * count + gzip.compress(tail)


def packed(path, head, size, tail=b""):
    path.write_bytes(inflating(head, bytes(MB), size // MB, tail))


def claim(length):
    """A TFRecord header with a true checksum."""
    return struct.pack("<QI", length, _native.masked_crc32c(struct.pack("<Q", length)))


def large_member(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf()


def png(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(bytes(MB)), b"IEND"]))


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


RAW, RECORD, SAMPLE = "rf.read_tfrecord(path, raw=True)", frame_payload(b"good"), member("0.a", b"x")
TABLE, GIB = b"a,b\n" + b"1,x\n" * 20, "the limit of 1,073,741,824"


@pytest.mark.parametrize(
    ("dataset", "write", "head", "size", "most_megabytes", "cause"),
    [
        pytest.param(RAW, sparse, RECORD + claim(GB + 1), 100 * GB, 250, GIB, id="record"),
        pytest.param(RAW, packed, RECORD + claim(2**63), 4 * GB, 250, GIB, id="record.gz"),
        slow(RAW, packed, RECORD + claim(GB), MB, 250, "truncated", id="record that is not there"),
        pytest.param("rf.read_text(path)", sparse, b"a\n", 4 * GB, 1300, "line 2, offset 2: ", id="line"),
        slow("rf.read_text(path)", packed, b"a\n", 4 * GB, 1000, "limit of 268,435,456", id="line.gz"),
        slow("rf.read_jsonl(path)", sparse, b'{"a": 1}\n', 4 * GB, 1300, "limit of 268,435,456", id="JSON line"),
        pytest.param("rf.read_csv(path)", sparse, TABLE + b'2,"', 4 * GB, 600, "limit of 64 MiB", id="open quote"),
        slow("rf.read_csv(path)", packed, TABLE + b'2,"\n', 4 * GB, 600, "never closed", id="open quote.gz"),
        pytest.param("rf.read_csv(path)", packed, b"a," * 300_000, 0, 300, "250,000 columns", id="columns"),
        slow("rf.read_csv(path)", packed, b"\n" * 5 * MB + TABLE, 0, 400, "more empty lines", id="empty lines"),
        pytest.param("rf.read_jsonl(path)", packed, b'{"a":' + b"[" * MB, 0, 250, "256 levels", id="nesting"),
        pytest.param("rf.read_webdataset(path)", sparse, SAMPLE + large_member("1.a", GB), 2 * GB, 250, GIB, id="tar"),
        slow("rf.read_webdataset(path)", packed, SAMPLE + large_member("1.a", GB), 2 * GB, 250, GIB, id="tar.gz"),
    ],
)
def test_input_past_a_limit_is_refused(tmp_path, dataset, write, head, size, most_megabytes, cause):
    write(path := tmp_path / "data", head, size)
    outcome = capped(dataset, path, most_megabytes)
    assert outcome.startswith(str(path)) and cause in outcome


@pytest.mark.slow
def test_skipping_goes_on_after_a_record_over_the_limit(tmp_path):
    sparse(path := tmp_path / "data", RECORD * 3 + claim(GB + 1), GB + 5, RECORD * 4)
    assert capped("rf.read_tfrecord(path, raw=True, on_error='skip')", path, 250) == [7, 1]


@pytest.mark.parametrize("image", [png(20_000, 20_000), b"\xff\xd8\xff\xc0\0\x11\x08" + b"\xea\x60" * 2], ids=len)
def test_an_image_of_too_many_pixels_is_refused_from_its_header(tmp_path, image):
    rest = b"\3\1\x11\0\2\x11\0\3\x11\0\xff\xda\0\x0c\3\1\0\2\0\3\0\0\x3f\0\0\xff\xd9" * image.startswith(b"\xff")
    (tmp_path / "class").mkdir()
    (tmp_path / "class" / "a.png").write_bytes(image + rest)
    assert "limit is 268,435,456" in capped("rf.read_images(path).decode_image('image', size=8)", tmp_path, 300)


@pytest.mark.slow
def test_a_zipped_member_is_measured_before_it_is_kept(tmp_path):
    members = [member("0.a.gz", inflating(b"", bytes(MB), 70)), member("1.a.gz", inflating(b"", bytes(MB), 4096))]
    (path := tmp_path / "data").write_bytes(b"".join(members) + bytes(1024))
    assert f"offset {len(members[0])}: member 'a.gz'" in (outcome := capped("rf.read_webdataset(path)", path, 800))
    assert GIB in outcome


@pytest.mark.slow
def test_a_parquet_row_over_the_limit_is_refused_from_the_footer(tmp_path):
    table = pa.table({"a": [bytes(GB + 1)]})
    pq.write_table(table, path := tmp_path / "data", compression="zstd", use_dictionary=False, write_statistics=False)
    assert GIB in capped("rf.read_parquet(path)", path, 250)


@pytest.mark.slow
def test_a_parquet_dictionary_that_stands_for_a_gigabyte_streams(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), [bytes(100_000)])
    pq.write_table(pa.table({"a": column}), path := tmp_path / "data", compression="zstd", store_schema=False)
    assert path.stat().st_size < 10_000
    assert capped("rf.read_parquet(path)", path, 400) == [10_000, 0]


WIDE = b"a" * 60_000
STREAMS = {
    "text": ("rf.read_text(path)", b"", WIDE + b"\n", b""),
    "tfrecord": (RAW, b"", frame_payload(WIDE), b""),
    "csv": ("rf.read_csv(path)", b"a,b\n", b"1," + WIDE + b"\n", b""),
    "jsonl": ("rf.read_jsonl(path)", b"", b'{"a": "' + WIDE + b'"}\n', b""),
    "fixed": ("rf.read_fixed_length(path, 'V60000')", b"", WIDE, b""),
    "tar": ("rf.read_webdataset(path)", b"", None, bytes(1024)),
}


@pytest.mark.parametrize("shuffle", ["", ".shuffle(buffer_bytes=16 << 20)"], ids=["in order", "shuffled"])
@pytest.mark.parametrize("format", ["text", *(slow(name, id=name) for name in STREAMS if name != "text")])
@pytest.mark.slow
def test_a_gzip_file_that_inflates_a_thousandfold_streams(tmp_path, format, shuffle):
    dataset, head, record, tail = STREAMS[format]
    unit = b"".join(record or member(f"{id}.a", WIDE) for id in range(100))
    (path := tmp_path / "data").write_bytes(inflating(head, unit, 100, tail))
    assert 100 * len(unit) > 600 * path.stat().st_size
    assert capped(dataset + shuffle, path, 350) == [10_000, 0]


@pytest.mark.parametrize(
    ("dataset", "head", "end", "outcome"),
    [
        ("rf.read_text(path)", b"", b"", [1, 0]),
        ("rf.read_csv(path, types=['str'] * 2, on_error='skip')", TABLE + b'2,"', b",x\n", [20 + 14, 1]),
    ],
    ids=["line", "open quote"],
)
@pytest.mark.slow
def test_a_long_record_in_a_gzip_file_is_not_framed_again_at_every_step(tmp_path, dataset, head, end, outcome):
    (path := tmp_path / "data").write_bytes(
        inflating(head, np.random.default_rng(0).bytes(2 * MB).hex().encode() + end, 15)
    )
    assert capped(dataset, path, 600) == outcome


def test_a_long_run_of_zeros_between_tars_streams_and_is_refused(tmp_path):
    packed(path := tmp_path / "data", SAMPLE, 256 * MB, member("1.a", b"x") + bytes(1024))
    assert "as after a broken download" in capped("rf.read_webdataset(path)", path, 250)
