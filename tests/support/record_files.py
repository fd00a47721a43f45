"""TFRecord files of given payloads, and an epoch that reads them in blocks cut at random."""

import gzip
import pickle
import zlib
from collections import defaultdict
from itertools import accumulate, pairwise

from tuning import tuned

from raydata_feed.columns.origin import origin
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tfrecord.framing import frame_payload
from raydata_feed.formats.tfrecord.source import TFRecordSource

COMPRESSORS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def framed(payloads):
    return b"".join(map(frame_payload, payloads))


def offsets_of(payloads):
    return [0, *accumulate(len(payload) + 16 for payload in payloads)]


def rows_of(payloads, shard=0):
    return [(shard, offset, payload) for offset, payload in zip(offsets_of(payloads), payloads, strict=False)]


def some_payloads(rng, count):
    return [rng.randbytes(rng.choice([0, 1, 5, 40, 40, 300, 2000])) for _ in range(count)]


def raw_source(tmp_path, data, tuning=None, **options):
    (tmp_path / "data").write_bytes(data)
    return TFRecordSource(tuned(tmp_path / "data", **tuning or {}), raw=True, **options)


def flip(data, at, bits=1):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


def listed(batches):
    rows = []
    for batch in batches:
        shards, offsets = origin(batch)
        rows += zip(shards.tolist(), offsets.tolist(), batch.column(0).to_pylist(), strict=True)
    return rows


def disagreements(report):
    found = defaultdict(list)
    for shard, cut, boundary, _ in report.all_edges().tolist():
        found[shard, cut].append(boundary)
    assert all(len(both) == 2 for both in found.values())
    return [cut for cut, both in found.items() if both[0] != both[1]]


def epoch(source, rng, cuts=None):
    """Reads every block once, dealt at random to the calls of readers that share nothing. Gives rows in file order."""
    report, rows, calls = Report(), [], [[] for _ in range(rng.choice([1, 2, 4]))]
    for shard, size in enumerate(source.shards.sizes.tolist()):
        inner = rng.sample(range(size), min(size, rng.choice([0, 2, 10, 60]))) if cuts is None else cuts
        points = sorted({0, size, *(cut for cut in inner if 0 < cut < size)})
        if source.shards.streamed[shard]:
            stream = source.stream(Block(shard, 0, size))
            rows += [row for stop in points[1:] for row in listed(stream.read(stop, report))]
            stream.close()
        else:
            for start, stop in pairwise(points):
                rng.choice(calls).append(Block(shard, start, stop))
    for blocks in calls:
        given = listed(pickle.loads(pickle.dumps(source)).read(blocks, report))
        assert given == sorted(given)
        assert all(any(b.shard == s and b.start <= o < b.stop for b in blocks) for s, o, _ in given)
        rows += given
    assert not disagreements(report)
    return sorted(rows), report
