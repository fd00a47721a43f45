"""How a source is cut into blocks, and which blocks form each window.

Everything here is a pure function of shard sizes, the sample and the pipeline, and all of it shapes the order. There is
no table of blocks: a window's blocks are computed when it is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.columns.added_shards import AddedShards
from raydata_feed.formats.source import Block, Shards
from raydata_feed.ordering import DECODER_BUFFERS, RULES_OF_VERSION_1, Rules

Ints: TypeAlias = NDArray[np.int64]


class SliceMark(NamedTuple):
    """Where a `take` or `skip` before the shuffle cuts: in a block, after this many of its rows have reached it."""

    ends: int  # 1 for take, 0 for skip
    shard: int
    start: int
    rows: int


class Layout(NamedTuple):
    """The numbers that fix a source's blocks and windows, in the source's own unit. A checkpoint carries them."""

    block: int
    window: int  # 0 without a shuffle
    segment: int  # if not 0, every shard is read as streams of this size
    marks: tuple[SliceMark, ...] = ()
    # A checkpoint leaves out the last of these that are at their defaults, which are the values of its version 1.
    buffer: int = 0  # the decoded bytes that a window aims for; 0 for the shuffle's own
    streams: int = RULES_OF_VERSION_1.lanes  # the lanes that read streams
    tracks: int = 0  # if not 0, this many files are under way, and each is read from its start to its end
    open_files: int = 0  # the streams that are open side by side, if that is more than one a lane
    spread: int = 1  # the rows that a window reads from streams go to this many windows: itself and the next ones
    # The start and stop of each run of shards that were added in this epoch. They are not read, and wherever a shard's
    # number shapes the order, the others keep the numbers that they had.
    absent: tuple[int, ...] = ()

    def present(self, count: int) -> NDArray[np.bool_]:
        """Which of `count` shards are read."""
        return ~(np.searchsorted(self.absent, np.arange(count), "right") % 2).astype(np.bool_)

    @property
    def added(self) -> AddedShards:
        return AddedShards(self.absent)


class Estimate(NamedTuple):
    """What the sample says of a source."""

    record: float  # the size of a record in its shard
    decoded: float  # the bytes that a record becomes, after the stages that run with the read
    grain: int
    stage_rows: int  # the rows in one call of those stages; 0 if there are none
    grouped: bool = False  # whether such a call should be full, which takes a block of its size
    guessed: bool = False  # whether a block's first boundary needs proof
    share: float = 1  # of the usual memory
    held: float = math.inf  # the bytes that an open stream holds of an unfinished record; unknown unless it inflates
    decoder: int = 0  # the bytes that it takes to inflate, where those count
    wide: bool = False  # whether its rows have too many columns to be spread


def lay_out(shards: Shards, estimate: Estimate, buffer_bytes: int | None, rules: Rules) -> Layout:
    total = int(shards.sizes.sum())
    record = estimate.record
    # However little of a record is kept, a window reads at most 64 times its buffer before its first row is delivered.
    density = max(estimate.decoded / record, 1 / 64)
    window = 0 if buffer_bytes is None else max(1, math.ceil(buffer_bytes / density))
    if window and total > window:
        call = window / rules.lanes
        block = max(window / rules.window_blocks, min(rules.block_records * record, call), record)
    else:
        call = rules.call_bytes * rules.call_share(estimate.share) / density
        least = min(rules.block_records, estimate.stage_rows) * record or rules.small_call_bytes / density
        most = min(call, estimate.stage_rows * record or call)
        block = max(min(max(total / rules.epoch_calls, least), most), record)
    if estimate.grouped:
        block = max(block, 0.9 * estimate.stage_rows * record)
    size = max(1, math.ceil(block))
    segment = size * math.ceil(max(estimate.grain, total / rules.most_streams) / size)
    # Grains that give a window too few places are read as streams, which can be spread; but not many to a stream.
    coarse = not estimate.wide and 0 < 2 * window < total and estimate.grain * rules.least_places > window
    if estimate.grain > call or (
        coarse and size < estimate.grain and 2 * segment <= estimate.grain * rules.most_spread
    ):
        layout = Layout(size, window, segment)
    else:
        layout = Layout(max(size, estimate.grain), window, 0)
    if buffer_bytes and (layout.segment or shards.streamed.any()):
        layout = _with_streams(layout, shards, estimate, buffer_bytes, rules)
    plain = shards.sizes[~shards.streamed]
    least_tracked = max(window, rules.tracked_bytes, rules.tracked_files * plain.max(initial=0))
    if window and estimate.guessed and plain.sum() > least_tracked:
        layout = layout._replace(tracks=rules.window_blocks)
    return layout


def _with_streams(layout: Layout, shards: Shards, estimate: Estimate, buffer_bytes: int, rules: Rules) -> Layout:
    """Has each window draw from enough places of the streams."""
    total, streams = int(shards.sizes.sum()), max(1, min(round(2 * rules.lanes * estimate.share), rules.lanes))
    memory = DECODER_BUFFERS * max(buffer_bytes, int(rules.buffer_bytes * estimate.share))
    decoders = max(1, memory // max(estimate.decoder, 1))
    streams = min(streams, decoders)
    layout = layout._replace(streams=streams)
    if total <= 2 * layout.window:  # a window holds half of the data
        return layout
    fitting = int(buffer_bytes / max(rules.open_file_bytes, 4 * estimate.held))
    if (files := min(rules.open_files, fitting, decoders, layout.window // layout.block)) > streams:
        layout, streams = layout._replace(open_files=files), files
    sizes = shards.sizes if layout.segment else shards.sizes[shards.streamed]
    count = int(np.ceil(sizes / layout.segment).sum()) if layout.segment else len(sizes)
    places = min(count, streams) + count * layout.window / total  # those that are open, and those that a window opens
    if estimate.wide or places >= rules.least_places or 2 * sizes.sum() < total:
        return layout
    return layout._replace(spread=min(math.ceil(rules.window_blocks / places), rules.most_spread))


class Spread(NamedTuple):
    """Says that a lane's blocks are those of its latest reads, and that only a share of their rows is this window's."""

    key: int  # that picks each row's window
    window: int
    width: int  # the windows that share a read's rows
    reads: Ints  # for each of the lane's rows of blocks, the window that reads it; ascending


class Lane(NamedTuple):
    """A share of a window's blocks, which one reader reads in order."""

    number: int
    streamed: bool
    blocks: Ints  # rows of (shard, start, stop); one row stands for a run of blocks of a stream
    size: int
    spread: Spread | None = None

    @staticmethod
    def of(number: int, streamed: bool, blocks: Ints) -> Lane:
        return Lane(number, streamed, blocks, int((blocks[:, 2] - blocks[:, 1]).sum()))

    def continues(self, layout: Layout) -> bool:
        """Whether it needs what the lane's previous call left: an open stream, or rows for this window."""
        starts = self.blocks[:, 1]
        inner = (starts % layout.segment if layout.segment else starts).any()
        return self.streamed and bool(inner or (self.spread and self.spread.reads[0] < self.spread.window))


def segment_of(layout: Layout, shard_size: int, offset: int) -> tuple[int, int]:
    """The stream that holds `offset` of a shard."""
    if not layout.segment:
        return 0, shard_size
    start = offset - offset % layout.segment
    return start, min(start + layout.segment, shard_size)


class _Blocks:
    """Numbers the blocks of a list of runs, each a (shard, start, stop)."""

    def __init__(self, runs: Ints, block: int):
        self.runs, self._block = runs, block
        self.counts: Ints = -((runs[:, 1] - runs[:, 2]) // block)
        self._ends = np.cumsum(self.counts)
        self.count = int(self.counts.sum())

    def at(self, numbers: Ints) -> Ints:
        run = np.searchsorted(self._ends, numbers, "right")
        start = self.runs[run, 1] + (numbers - self._ends[run] + self.counts[run]) * self._block
        return np.stack([self.runs[run, 0], start, np.minimum(start + self._block, self.runs[run, 2])], axis=1)

    def between(self, firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """The blocks of these ranges of numbers, with neighbours in a run joined, and the range that each is from."""
        low, high = self._ends.searchsorted(firsts, "right"), self._ends.searchsorted(stops - 1, "right") + 1
        range_, run = _counted(low, np.where(firsts < stops, high, low))
        joined = self.at(np.maximum(firsts[range_], (self._ends[run] - self.counts[run])))
        joined[:, 2] = self.at(np.minimum(stops[range_], self._ends[run]) - 1)[:, 2]
        return joined, range_


def _counted(firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """For every number in these ranges, which range it is in, and the number."""
    counts = stops - firsts
    range_ = np.arange(len(counts)).repeat(counts)
    return range_, np.arange(len(range_)) + (stops - np.cumsum(counts))[range_]


def _clipped(runs: Ints, mark: SliceMark, block: int) -> Ints:
    """Leaves out the blocks that lie wholly on the far side of a mark."""
    runs = runs[runs[:, 0] <= mark.shard if mark.ends else runs[:, 0] >= mark.shard]
    within = runs[:, 0] == mark.shard
    runs[within, 1:] = runs[within, 1:].clip(*((0, mark.start + block) if mark.ends else (mark.start, None)))
    return runs[runs[:, 1] < runs[:, 2]]


class Plan:
    """A source's windows."""

    def __init__(self, sizes: Ints, streamed: NDArray[np.bool_], layout: Layout, lanes: int):
        self.layout, self._lanes = layout, lanes
        runs = np.stack([np.arange(len(sizes)), np.zeros_like(sizes), sizes], axis=1)
        runs = runs[(sizes > 0) & layout.present(len(sizes))]
        if layout.segment:
            segments = _Blocks(runs, layout.segment)
            runs = segments.at(np.arange(segments.count))
        for mark in layout.marks:
            runs = _clipped(runs, mark, layout.block)
        self._streamed = streamed | bool(layout.segment)
        is_stream = self._streamed[runs[:, 0]]
        self._all = _Blocks(runs, layout.block)
        self._plain = _Blocks(runs[~is_stream], layout.block)
        total = int((runs[:, 2] - runs[:, 1]).sum())
        self._tracked: tuple[int, _Blocks, Ints] | None = None  # the latest epoch's
        self._lined: tuple[int, _Blocks, Ints] | None = None  # the same
        if layout.window:
            self._reads = -(-total // layout.window)  # the windows that read from streams
            self._spread = min(layout.spread, self._reads) if is_stream.any() else 1
            self.windows = self._reads + self._spread - 1
            streams = runs[is_stream]
            edges = np.flatnonzero(np.diff(_dealt(streams, layout.open_files or layout.streams))) + 1
            self._lines = np.split(streams, edges) if len(streams) else []
        else:
            # In file order, a window is one block, or several where the shards are smaller than a block.
            self._stride = 1 if is_stream.any() else max(1, layout.block * self._all.count // max(total, 1))
            self.windows = -(-self._all.count // self._stride)

    @property
    def scattered(self) -> bool:
        """Whether a block may be read in an earlier window than the block before it."""
        return bool(self.layout.window and self.windows > 1 and not self.layout.tracks)

    def stop_of(self, shard: int) -> int:
        """Where the last block of a shard ends."""
        runs = self._all.runs
        return int(runs[np.searchsorted(runs[:, 0], shard, "right") - 1, 2])

    def every_block(self) -> Iterator[tuple[bool, Block]]:
        """The blocks in file order, each with whether it is streamed."""
        for shard, start, stop in self._all.runs.tolist():
            for cut in range(start, stop, self.layout.block):
                yield bool(self._streamed[shard]), Block(shard, cut, min(cut + self.layout.block, stop))

    def in_order(self, window: int) -> list[Lane]:
        """A window of a source that is not shuffled."""
        first = window * self._stride
        blocks = self._all.at(np.arange(first, min(first + self._stride, self._all.count)))
        shard, start = int(blocks[0, 0]), int(blocks[0, 1])
        if not self._streamed[shard]:
            return [Lane.of(window, False, blocks)]
        return [Lane.of(shard + (start // self.layout.segment if self.layout.segment else 0), True, blocks)]

    def shuffled(self, key: int, window: int) -> list[Lane]:
        """A window of the epoch that `key` stands for."""
        return (self._follow if self.layout.tracks else self._draw)(key, window) + self._advance(key, window)

    def open_cuts(self, key: int, window: int) -> Ints:
        """Rows of (shard, cut) where the windows before this one stopped within a plain file. Not if `scattered`."""
        if self.layout.tracks:
            line, numbers = self._reached(key, window)
            cuts = line.at(numbers[numbers < line.count])[:, :2]
        else:
            cuts = self._all.at(np.array([window * self._stride if window else 0]))[:, :2]
        runs = self._all.runs
        inner = cuts[:, 1] > runs[np.searchsorted(runs[:, 0], cuts[:, 0]), 1]
        return np.unique(cuts[inner & ~self._streamed[cuts[:, 0]]], axis=0)

    def _follow(self, key: int, window: int) -> list[Lane]:
        """Takes the next blocks of each track. A track is a few neighbouring files, one after the other."""
        (line, firsts), (_, stops) = self._reached(key, window), self._reached(key, window + 1)
        track, numbers = _counted(firsts, stops)
        blocks = line.at(numbers)
        order = np.lexsort((blocks[:, 1], blocks[:, 0]))
        parts = np.split(blocks[order], np.searchsorted(track * self._lanes // len(stops), np.arange(1, self._lanes)))
        return [Lane.of(number, False, blocks) for number, blocks in enumerate(parts) if len(blocks)]

    def _reached(self, key: int, window: int) -> tuple[_Blocks, Ints]:
        """The epoch's blocks, track after track, and the number of each track's first block in this window."""
        if self._tracked is None or self._tracked[0] != key:
            runs = self._plain.runs
            track = _dealt(runs, self.layout.tracks)
            places = hashing.scramble(key, self.layout.added.numbers(runs[:, 0]))
            line = _Blocks(runs[np.lexsort((places, track))], self.layout.block)
            starts = np.flatnonzero(np.diff(track, prepend=-1))
            self._tracked = key, line, np.append((np.cumsum(line.counts) - line.counts)[starts], line.count)
        _, line, edges = self._tracked
        # Each track rounds its pace at other windows, so that all windows are of about one size.
        shares = self._shares_before(self.windows)
        phases = (hashing.scramble(key, np.arange(len(edges) - 1)) % np.uint64(shares)).astype(np.int64)
        return line, edges[:-1] + (np.diff(edges) * self._shares_before(window) + phases) // shares

    def _shares_before(self, window: int) -> int:
        """A window has one share of the plain files, or, where streams are spread, one for each read that it draws on.

        The first and last windows draw on fewer reads, and would otherwise have too much of the plain files.
        """
        return sum(min(max(window - delay, 0), self._reads) for delay in range(self._spread))

    def _draw(self, key: int, window: int) -> list[Lane]:
        """Cuts the blocks into strata of one block a share, and takes this window's from each."""
        first, stop, shares = map(self._shares_before, (window, window + 1, self.windows))
        strata = -(-self._plain.count // shares)
        stratum = np.arange(strata)
        picks = [hashing.permuted(hashing.scramble(key, stratum), share, shares) for share in range(first, stop)]
        numbers = np.sort(stratum * shares + np.stack(picks), axis=None)
        lanes = min(self._lanes, strata)
        # A block's lane is the same in every epoch, which is what lets a reader own it.
        edges = np.arange(1, lanes) * strata // lanes * len(picks)
        parts = np.split(self._plain.at(numbers[numbers < self._plain.count]), edges)
        return [Lane.of(number, False, blocks) for number, blocks in enumerate(parts) if len(blocks)]

    def _advance(self, key: int, window: int) -> list[Lane]:
        """Each line of streams is read at the pace that ends it with the last read. Neighbouring lines share a lane."""
        if not self._lines:
            return []
        (blocks, edges), lines = self._lined_up(key), np.arange(len(self._lines))
        lanes = min(len(lines), self.layout.streams)
        # Many lines have few blocks in a window, so each rounds its pace at other windows.
        phases = (hashing.scramble(key, lines) % np.uint64(self._reads)).astype(np.int64) * (len(lines) > lanes)
        reads = np.arange(max(0, window + 1 - self._spread), min(window + 1, self._reads) + 1)
        reached = edges[:-1] + (np.diff(edges) * reads[:, None] + phases) // self._reads
        runs, range_ = blocks.between(reached[:-1].ravel(), reached[1:].ravel())
        read, lane_of = reads[range_ // len(lines)], range_ % len(lines) * lanes // len(lines)
        found = []
        for number in np.unique(lane_of).tolist():
            lane = Lane.of(number, True, runs[own := lane_of == number])
            if self._spread > 1:
                spread = Spread(hashing.key(key, "spread"), window, self._spread, read[own])
                lane = lane._replace(size=-(-lane.size // self._spread), spread=spread)
            found.append(lane)
        return found

    def _lined_up(self, key: int) -> tuple[_Blocks, Ints]:
        """The streams' blocks, line after line and each in the epoch's order, and where the lines start and end."""
        if self._lined is None or self._lined[0] != key:
            lines = [
                streams[hashing.permutation(hashing.key(key, number), len(streams))] if self._reads > 1 else streams
                for number, streams in enumerate(self._lines)
            ]
            blocks = _Blocks(np.concatenate(lines), self.layout.block)
            self._lined = key, blocks, np.append(0, np.cumsum(blocks.counts)[np.cumsum(list(map(len, lines))) - 1])
        return self._lined[1:]


def _dealt(runs: Ints, count: int) -> Ints:
    """Which of `count` lanes or tracks each run goes to: neighbours together, and balanced by size."""
    if len(runs) <= count:
        return np.arange(len(runs))
    sizes = runs[:, 2] - runs[:, 1]
    lanes: Ints = (np.cumsum(sizes) - sizes // 2 - 1) * count // sizes.sum()
    return lanes
