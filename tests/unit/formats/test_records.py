"""Any cut into blocks gives each record once, or a clear account of the damage."""

import os
import pickle
import random
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest
from record_files import (
    COMPRESSORS,
    disagreements,
    epoch,
    flip,
    framed,
    listed,
    offsets_of,
    raw_source,
    rows_of,
    some_payloads,
)
from tuning import tuned

from raydata_feed import _native
from raydata_feed.columns.origin import origin
from raydata_feed.errors import DataError
from raydata_feed.formats.records.framing import Frames, Framing, State, binary_column
from raydata_feed.formats.records.source import Decoded, RecordSource
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tfrecord.framing import frame_payload
from raydata_feed.formats.tfrecord.source import TFRecordSource
from raydata_feed.storage.base import LocalStorage

GUESS = {"always_scan_bytes": -1}
SMALL_STEPS = {"batch_bytes": 1500, "scan_step": 400, "stream_step": 100, "index_marks": 4}
TUNINGS = {"scan": {}, "guess": GUESS, "guess in small steps": GUESS | SMALL_STEPS}


@pytest.fixture(params=TUNINGS)
def boundaries(request):
    """Runs a test as for small data, as for large data, and with every step size and budget within reach."""
    return TUNINGS[request.param]


@pytest.mark.parametrize("seed", range(12))
def test_any_cuts_give_each_record_once(tmp_path, boundaries, seed):
    rng, expected = random.Random(seed), []
    for shard in range(rng.randint(1, 5)):
        payloads = some_payloads(rng, rng.choice([0, 1, 3, 60]))
        compress = COMPRESSORS[rng.choice(["plain", "plain", "gzip", "zlib"])]
        (tmp_path / f"part-{shard}").write_bytes(compress(framed(payloads)))
        expected += rows_of(payloads, shard)
    source = TFRecordSource(tuned(tmp_path, **boundaries), raw=True)
    for _ in range(3):
        rows, report = epoch(source, rng)
        assert (rows, report.errors) == (expected, [])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_cut_at_every_byte(tmp_path, boundaries, compression):
    payloads = [b"", b"a", b"", b"\0" * 40, b"last"]
    source = raw_source(tmp_path, COMPRESSORS[compression](framed(payloads)), boundaries)
    assert epoch(source, random.Random(0), range(200))[0] == rows_of(payloads)


@pytest.mark.parametrize("inner", [2, 200])
def test_records_inside_a_sampled_payload_are_no_rows(tmp_path, boundaries, inner):
    rng = random.Random(inner)
    payloads = [b"x" * prefix + framed([rng.randbytes(9) for _ in range(inner)]) for prefix in (0, 3, 0, 50)]
    source = raw_source(tmp_path, framed(payloads), boundaries)
    for _ in range(5):
        assert epoch(source, rng)[0] == rows_of(payloads)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_records_inside_a_payload_past_the_sample_are_no_rows(tmp_path, boundaries, on_error):
    rng = random.Random(0)
    payloads = [b""] * 1100 + [framed([rng.randbytes(9) for _ in range(rng.randint(0, 4))]) for _ in range(60)]
    source = raw_source(tmp_path, framed(payloads), boundaries, on_error=on_error)
    for size in (130, 171, 333):
        rows, report = epoch(source, rng, range(16 * 1100, 30000, size))
        assert (rows, report.errors) == (rows_of(payloads), [])


def test_a_payload_of_records_larger_than_a_block_past_the_sample(tmp_path):
    payloads = [b""] * 1100 + [framed([b"inner"] * 500), b"after"]
    data = framed(payloads)
    blocks = [Block(0, *ends) for ends in pairwise([*range(0, len(data), 500), len(data)])]
    assert epoch(raw_source(tmp_path, data), random.Random(0), range(0, len(data), 500))[0] == rows_of(payloads)

    assert listed(raw_source(tmp_path, data, GUESS).read(blocks, Report())) == rows_of(payloads)
    # A reader that sees nothing but the inside of that payload cannot know better. Its neighbours do.
    report = Report()
    for block in blocks:
        list(raw_source(tmp_path, data, GUESS).read([block], report))
    assert disagreements(report)


@pytest.mark.parametrize("nested", [False, True])
def test_a_flipped_byte_anywhere(tmp_path, boundaries, nested):
    rng = random.Random(0)
    payloads = [b"first", b"", framed([b"in", b"side"]) if nested else b"x" * 16, b"y" * 16, b"last"]
    data, offsets = framed(payloads), offsets_of(payloads)
    for at in range(len(data)):
        record = max(offset for offset in offsets if offset <= at)
        cuts = [record + rng.randint(-2, 2), at + 1, rng.randrange(len(data))]
        damaged = flip(data, at, 1 << rng.randrange(8))
        with pytest.raises(DataError, match="CRC") as caught:
            epoch(raw_source(tmp_path, damaged, boundaries), rng, cuts)
        assert (caught.value.path, caught.value.offset) == (str(tmp_path / "data"), record)

        if nested:  # the sample may have lost its evidence, so keep blocks out of the payload's inside
            cuts = [cut for cut in cuts if not offsets[2] < cut < offsets[3]]
        rows, report = epoch(raw_source(tmp_path, damaged, boundaries, on_error="skip"), rng, cuts)
        assert rows == [row for row in rows_of(payloads) if row[1] != record]
        assert ([error.offset for error in report.errors], report.skipped) == ([record], 1)


def test_a_file_truncated_anywhere(tmp_path, boundaries):
    rng, payloads = random.Random(0), [b"first", b"", b"x" * 30, b"last"]
    data, offsets = framed(payloads), offsets_of(payloads)
    for size in set(range(len(data))) - set(offsets):
        record = max(offset for offset in offsets if offset < size)
        with pytest.raises(DataError, match="truncated") as caught:
            epoch(raw_source(tmp_path, data[:size], boundaries), rng)
        assert caught.value.offset == record
        rows, report = epoch(raw_source(tmp_path, data[:size], boundaries, on_error="skip"), rng)
        assert rows == [row for row in rows_of(payloads) if row[1] < record]
        assert [error.offset for error in report.errors] == [record]


def test_a_truncated_payload_of_records_gives_no_rows(tmp_path):
    data = framed([b"good", framed([b"in", b"side", b"it"])])
    for size in range(21, len(data)):
        rows, report = epoch(raw_source(tmp_path, data[:size], on_error="skip"), random.Random(size))
        assert (rows, report.skipped) == (rows_of([b"good"]), 1)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_loses_only_damaged_records_whatever_the_cuts(tmp_path, boundaries, seed):
    rng, data, expected, places = random.Random(seed), b"", [], []
    for index in range(40):
        payload = rng.randbytes(rng.choice([20, 20, 100, 700]))
        record, whole = frame_payload(payload), index % 3 != seed % 3 or rng.random() < 0.3
        (expected.append((0, len(data), payload)) if whole else places.append(len(data)))
        torn = record[: rng.choice([rng.randrange(1, 12), rng.randrange(13, len(record))])]
        harms = [flip(record, rng.randrange(len(record))), bytes(len(record)), rng.randbytes(len(record)), torn]
        data += record if whole else rng.choice(harms[: 4 if index < 3 or len(payload) == 20 else 3])
    source = raw_source(tmp_path, data, boundaries, on_error="skip")
    for cuts in (None, None, [place + step for place in places for step in (-1, 0, 1, 12)]):
        rows, report = epoch(source, rng, cuts)
        assert rows == expected
        assert sorted(error.offset for error in report.errors) == places


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_record_over_the_limit_is_refused_by_its_header(tmp_path, compression):
    length = struct.pack("<Q", 2**30 + 1)
    data = framed([b"good"]) + length + struct.pack("<I", _native.masked_crc32c(length)) + bytes(100)
    with pytest.raises(DataError, match=r"offset 20: .* over the limit of 1,073,741,824"):
        epoch(raw_source(tmp_path, COMPRESSORS[compression](data)), random.Random(0))


@pytest.mark.parametrize("sizes", [(594, 595), (1, 1200), (94_000, 95_000)])
def test_an_epoch_in_blocks_of_eight_records_reads_little_twice(tmp_path, monkeypatch, sizes):
    rng = random.Random(0)
    data = framed([rng.randbytes(rng.randrange(*sizes)) for _ in range(200)])
    source, read, fetched = raw_source(tmp_path, data, GUESS), LocalStorage.read_ranges, []

    def counting(self, shards, starts, stops, *rest):
        fetched.append((stops - starts).sum())
        read(self, shards, starts, stops, *rest)

    monkeypatch.setattr(LocalStorage, "read_ranges", counting)
    blocks = [Block(0, *ends) for ends in pairwise([*range(0, len(data), len(data) // 25 + 7), len(data)])]
    batches = [batch for half in (blocks[::2], blocks[1::2]) for batch in source.read(half, Report())]
    assert (len(batches), sum(batch.num_rows for batch in batches)) == (2, 200)
    assert len(data) < sum(fetched) < 1.2 * len(data)
    assert len(fetched) <= 4


def test_a_large_block_comes_in_bounded_batches_and_a_larger_record_whole(tmp_path):
    payloads = [bytes([index]) * (1 << 20) for index in range(40)] + [b"big" * (17 << 20), b"last"]
    source = raw_source(tmp_path, framed(payloads))
    batches = list(source.read([Block(0, 0, int(source.shards.sizes[0]))], Report()))
    assert listed(batches) == rows_of(payloads)
    assert all(batch.nbytes < 34 << 20 or batch.num_rows <= 2 for batch in batches)


def test_threads_share_a_source(tmp_path, boundaries):
    payloads = some_payloads(random.Random(0), 300)
    data = framed(payloads)
    source, blocks = (
        raw_source(tmp_path, data, boundaries),
        [Block(0, *ends) for ends in pairwise([*range(0, len(data), 999), len(data)])],
    )
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda start: list(source.read(blocks[start::8], Report())), range(8))
    assert sorted(row for part in parts for row in listed(part)) == rows_of(payloads)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("change", ["removed", "changed", "touched", "shortened"])
def test_a_file_that_changes_is_an_error_even_when_skipping(tmp_path, compression, change):
    compress, path = COMPRESSORS[compression], tmp_path / "data"
    source = raw_source(tmp_path, compress(framed([b"old"] * 9)), on_error="skip")
    if change == "removed":
        path.unlink()
    elif change == "touched":
        os.utime(path, (1, 1))
    else:
        path.write_bytes(compress(framed([b"a new one"] * 10)) if change == "changed" else b"")
    with pytest.raises(DataError, match="removed" if change == "removed" else "changed") as caught:
        epoch(source, random.Random(0))
    assert caught.value.path == str(path)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_the_sample_comes_from_spread_files_and_knows_its_stored_size(tmp_path, compression):
    rng = random.Random(0)
    for index in range(15):
        data = framed([rng.randbytes(50) * 4 for _ in range(400)])
        (tmp_path / f"{index:02}").write_bytes(COMPRESSORS[compression](data))
    source = TFRecordSource(tmp_path, raw=True)
    sample = source.sample()
    assert (sample.rows.num_rows, set(origin(sample.rows)[0])) == (1024, set(range(0, 15, 2)))
    assert sample.size / 1024 == pytest.approx(source.shards.sizes.sum() / 6000, rel=0.05)
    assert pickle.loads(pickle.dumps(source)).sample() == sample
    assert len(pickle.dumps(source)) < 10_000


class LineFraming(Framing):
    """A second format, with no lengths and a header line, to keep the base classes free of TFRecord's ways."""

    lookbehind, limit = 1, 5000

    def frame(self, data, spans):
        lines, outcomes = [], []
        for begin, stop, end, file_end, guess, _ in zip(*(column.tolist() for column in spans), strict=True):
            ends = [match.end() for match in re.compile(b"\n").finditer(data.data, begin - guess, end)]
            points = sorted({*([] if guess else [begin]), *ends, *([end] if end == file_end else [])})
            found = [line for line in pairwise(points) if line[0] < stop]
            last = points[len(found)] if points else begin
            state = State.BROKEN if not points else State.DONE if last >= min(stop, file_end) else State.SHORT
            outcomes.append((len(found), points[0] if points else -1, last, 0, state))
            lines += found
        starts, stops = np.array(lines, np.int64).reshape(-1, 2).T.copy()
        return Frames(starts, stops, np.zeros(len(starts), bool), *np.array(outcomes, np.int64).T)

    def explain(self, head, offset, remaining):
        return "the line is too long"


class LineSource(RecordSource):
    def __init__(self, paths):
        super().__init__(paths, LineFraming())
        self.set_columns(pa.schema([("line", pa.large_binary())]))

    def decode(self, records):
        body = records.select(records.offsets > 0)
        rows = pa.RecordBatch.from_arrays([binary_column(body.data, body.starts, body.stops)], ["line"])
        return Decoded(rows, omitted=np.flatnonzero(records.offsets == 0))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_another_format_needs_only_framing_and_decoding(tmp_path, boundaries, compression):
    rng = random.Random(0)
    lines = [b"x^2\n", *(b"a" * rng.choice([0, 3, 30, 1500]) + b"\n" for _ in range(80)), b"no line end"]
    (tmp_path / "data").write_bytes(COMPRESSORS[compression](b"".join(lines)))
    expected = [(0, offset, line) for offset, line in zip(accumulate(map(len, lines)), lines[1:], strict=False)]
    for _ in range(6):
        assert epoch(LineSource(tuned(tmp_path, **boundaries)), rng)[0] == expected
