"""The tasks that find record boundaries without decoding, and what a read reports of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_feed import hashing
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.source import Edge
from raydata_feed.plan.windows import Ints, Layout
from raydata_feed.reader.reader import Reader, Task


class Boundary(NamedTuple):
    shard: int
    cut: int
    offset: int  # of the first record after the cut
    side: int  # an Edge


def loose_edges(edges: Ints) -> list[Boundary]:
    """A read's boundaries, without those where one of its blocks ends just where another starts."""
    found = list(map(Boundary._make, edges.tolist()))
    ends = {edge[:3] for edge in found if edge.side == Edge.END}
    matched = {edge[:3] for edge in found if edge.side != Edge.END} & ends
    return [edge for edge in found if edge[:3] not in matched]


def hash_edges(edges: Ints, layout: Layout) -> dict[int, int]:
    """By shard, the XOR of its boundaries' hashes."""
    for mark in layout.marks:  # the block beyond a mark is never read, so its edge is found only once
        edges = edges[(edges[:, 0] != mark.shard) | (edges[:, 1] != mark.start + mark.ends * layout.block)]
    hashes: dict[int, int] = {}
    values = hashing.scramble(0, layout.added.numbers(edges[:, 0]), *edges.T[1:3])
    for shard, value in zip(edges[:, 0].tolist(), values.tolist(), strict=True):
        hashes[shard] = hashes.get(shard, 0) ^ (value >> 32)
    return hashes


class ScanSpan(NamedTuple):
    """The cuts of a shard from number `first` to `last`, both included."""

    shard: int
    first: int
    last: int
    offset: int | None  # of the first one's boundary; None to guess it


@dataclass(frozen=True)
class ScanSpans(Task[list[Ints]]):
    """Finds the boundary at each cut of each span."""

    outputs = 0
    source: int
    spans: list[ScanSpan]
    block: int

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], list[Ints]]:
        source, block = reader.work.sources[self.source], self.block
        found = []
        with reader.timing("scan"):
            for shard, first, last, offset in self.spans:
                cuts = np.arange(first, last + 1) * block
                if offset is None:
                    offset = int(source.guess_boundaries(np.array([shard]), cuts[:1])[0, 2])
                found.append(source.scan_boundaries(shard, cuts, offset))
        return [], found


@dataclass(frozen=True)
class GuessCuts(Task[Ints]):
    outputs = 0
    source: int
    cuts: Ints  # rows of (shard, cut)

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Ints]:
        source = reader.work.sources[self.source]
        edges = source.guess_boundaries(*self.cuts.T.copy())
        return [], edges[edges[:, 1] < source.shards.sizes[edges[:, 0]]]
