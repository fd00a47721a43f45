"""What all targets share: a case's randomness, its file, damage to bytes, and reading at any cuts."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np

from raydata_feed import DataError
from raydata_feed.formats.records.framing import FAR, Records, Spans, State
from raydata_feed.formats.source import Block, Report


class Case(random.Random):
    def __init__(self, target, seed, folder):
        super().__init__(f"{target} {seed}")
        self.path, self.counts = folder / "input", Counter()

    def save(self, data):
        self.path.write_bytes(data)

    def one_in(self, count):
        return not self.randrange(count)

    def mutate(self, data, words=(b"\0", b"\x7f", b"\x80", b"\xff")):
        """One change to the bytes, which may bring in one of the format's `words`."""
        at = self.randint(0, len(data))
        before, after, size = data[:at], data[at:], self.choice([1, 1, 2, 4, 8, 40])
        match self.randrange(10):
            case 0 | 1 if after:
                return before + bytes([after[0] ^ 1 << self.randrange(8)]) + after[1:]
            case 2 if after:
                return before + bytes([(after[0] + self.choice([1, -1])) % 256]) + after[1:]
            case 3:
                return before + self.randbytes(size) + after[size:]
            case 4:
                return before + after[size:]
            case 5:
                return before + data[self.randint(0, len(data)) :][:size] + after
            case 6:
                return before
        word = self.choice(words)
        return before + word + after[self.choice([0, len(word)]) :]

    def frame(self, framing, data):
        """The records of a whole file, and whether they reach its end. Framing any part of it stays within the part."""
        for _ in range(4 * (len(data) > 1)):
            end = self.randint(1, len(data))
            begin, file_end = self.randint(1, end), self.choice([len(data), FAR])
            span = [begin, self.randint(begin, end), end, file_end, self.randrange(2), begin]
            part = framing.frame(exact(data[:end]), Spans(*np.array(span, np.int64)[:, None]))
            assert ((begin <= part.starts) & (part.starts < part.stops) & (part.stops <= end)).all()
        array = exact(data)
        frames = framing.frame(array, Spans.one(len(data), 0, file_end=len(data)))
        assert frames.state[0] != State.SHORT
        return Records.of_span(array, frames, 0, 0), frames.state[0] == State.DONE

    def read(self, reader, **options):
        """The saved file's rows and skips, or None if it is refused. They must not depend on how it is cut."""
        self.counts["files read"] += 1
        try:
            source = reader(self.path, **options).pipeline.source
        except DataError:
            return None
        size = int(source.shards.sizes[0])
        whole, report = _read_blocks(source, [0, size], Report()), Report()
        parts = _read_blocks(source, sorted({0, size, *(self.randint(0, size) for _ in range(3))}), report)
        # A feed scans the file unless each boundary is reported by both blocks that meet there.
        edges = Counter((cut, found) for _, cut, found, _ in report.all_edges().tolist())
        assert repr(parts) == repr(whole) or any(count % 2 for count in edges.values())
        return whole


def exact(data):
    """A copy with no spare byte after it, so that a sanitizer sees any overrun."""
    return np.frombuffer(data, np.uint8).copy()


def pieces(records):
    return [records.data[start:stop].tobytes() for start, stop in zip(records.starts, records.stops, strict=True)]


def _read_blocks(source, cuts, report):
    try:
        if source.shards.streamed[0]:
            stream = source.stream(Block(0, 0, cuts[-1]))
            batches = [rows for stop in cuts[1:] for rows in stream.read(stop, report)]
        else:
            batches = [rows for ends in pairwise(cuts) for rows in source.read([Block(0, *ends)], report)]
    except DataError:
        return None
    for rows in batches:
        rows.validate(full=True)
    return [row for rows in batches for row in rows.select(source.schema.names).to_pylist()], report.skipped
