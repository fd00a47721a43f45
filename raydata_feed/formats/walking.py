"""Reads any source in file order, with no feed."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from raydata_feed import ordering
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size
from raydata_feed.formats.source import Block, Edge, Report, Sample, Source

STEP_BYTES, STREAM_STEP_BYTES = 2 << 20, 512 << 10  # that are decoded at a time


class Walker:
    """Divides a source into segments, each of which can be read from its start.

    A segment is a shard or, where shards have large grains such as Parquet's row groups, about one of those.
    """

    def __init__(self, source: Source, sample: Sample):
        self.source = source
        count = sample.rows.num_rows
        self.row_bytes = total_size(sample.rows) / count if count else 1024.0
        self.density = total_size(sample.rows) / sample.size if count and sample.size else 1.0  # bytes for each unit
        self.grain = sample.grain
        sizes, streamed = source.shards.sizes, source.shards.streamed
        coarse = sample.grain * max(self.density, 1) > ordering.SEGMENT_BYTES
        length = max(sample.grain, int(sizes.sum()) // ordering.MOST_SEGMENTS)
        counts = np.where(streamed, 1, np.maximum(-(-sizes // length), 1)) if coarse else np.ones_like(sizes)
        self.firsts = np.cumsum(counts) - counts  # by shard, its first segment
        shards = np.arange(len(sizes)).repeat(counts)
        starts = (np.arange(len(shards)) - self.firsts[shards]) * length
        stops = np.where(counts[shards] > 1, np.minimum(starts + length, sizes[shards]), sizes[shards])
        self.segments = np.column_stack([shards, starts, stops])
        self.streamed = streamed[shards] | coarse  # by segment

    def segment(self, number: int) -> Block:
        return Block(*self.segments[number].tolist())

    def rows(self, number: int, report: Report) -> Generator[tuple[Rows, int]]:
        """A segment's rows, each run with a place in the shard that it lies before. No run is empty."""
        segment = self.segment(number)
        if segment.start == segment.stop:
            return
        if self.streamed[number]:
            with closing(self.source.stream(segment)) as stream:
                for block in self._steps(segment, STREAM_STEP_BYTES):
                    yield from ((rows, block.stop) for rows in stream.read(block.stop, report) if rows.num_rows)
            return
        boundary = 0  # each block starts where the one before it ended, so none is guessed
        for block in self._steps(segment, STEP_BYTES):
            said = Report()
            for rows in self.source.read_proved([block], said, {block[:2]: boundary}):
                if rows.num_rows:
                    yield rows, block.stop
            edges, said.edges = said.all_edges(), []
            boundary = int(edges[edges[:, 3] == Edge.END, 2].max(initial=boundary))
            report.add(said)

    def _steps(self, segment: Block, size: int) -> Iterator[Block]:
        step = max(1, int(size / max(self.density, 1)))
        return (Block(segment.shard, cut, min(cut + step, segment.stop)) for cut in range(*segment[1:], step))

    def all_rows(self) -> Generator[tuple[Rows, int, int]]:
        """Every segment's rows, with its number before the place. Skipped records are not reported."""
        for number in range(len(self.segments)):
            report = Report()
            with closing(self.rows(number, report)) as runs:
                for rows, stop in runs:
                    report.clear()
                    yield rows, number, stop
