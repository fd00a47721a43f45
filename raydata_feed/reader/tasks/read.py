"""The tasks that read a window's lanes, in pieces of bounded size, and gather the pieces into chunks."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, counts_from, origin_hashes
from raydata_feed.columns.sizes import row_sizes, total_size
from raydata_feed.errors import portable
from raydata_feed.formats.jsonl.source import JsonlSource
from raydata_feed.formats.jsonl.structs import Structs
from raydata_feed.formats.source import Boundaries
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Lane
from raydata_feed.reader.blocks import Blocks
from raydata_feed.reader.reader import Reader, Runs, Task
from raydata_feed.reader.tasks.scan import Boundary, hash_edges, loose_edges

TOGETHER_BYTES = 16 << 20  # of lanes that are decoded in one go; more would not stay in the processor's cache
RUN_BYTES = 256 << 10  # smaller batches are joined
COLUMN_RUN_BYTES = 2 << 10  # of each column in a run, which costs about 500 bytes however few rows it has


class Piece(NamedTuple):
    rows: int
    size: int
    more: bool  # whether the lane may have another piece
    digest: int = 0  # of which rows it has, where stages decide that


class Share(NamedTuple):
    """Piece number `piece` of a lane, where a piece is the longest run of rows within `limit` bytes."""

    lane: Lane
    limit: int
    piece: int = 0


class Pieces(NamedTuple):
    pieces: list[Piece]  # one for each share, unless the first ones came out too large
    edges: dict[int, int]  # by shard, a hash of the boundaries found; each is found twice an epoch, and so cancels
    loose: Sequence[Boundary] = ()  # the boundaries that did not meet their match within the read
    cpu_seconds: float = 0  # for which a read for a gather had a core, or was waiting for one


@dataclass(frozen=True)
class Read(Task[Pieces]):
    """Gives the shares' rows, one after another: as runs if they are to be gathered, and otherwise joined."""

    source: int
    chain: int
    epoch: Epoch
    window: int
    shares: list[Share]
    gathered: bool
    proved: Boundaries = field(default_factory=dict)
    chained: bool = False  # whether the coordinator is to match its boundaries with those of other reads
    attempt: int = 0  # rises when the window is read again, since a guess could not be confirmed

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows | Runs], Pieces]:
        runs, pieces = self.read(reader)
        return [runs if self.gathered else join(runs)], pieces

    def read(self, reader: Reader) -> tuple[Runs, Pieces]:
        reader.forget(before=self.epoch.number - 1)
        began = _cpu_seconds() if self.gathered else 0
        try:
            runs, pieces = self._shares(reader)
        except Exception as failure:
            error = portable(failure, "A reader")
            error._guesses = self._loose(reader)  # a stage may have failed on a row that a wrong guess made up
            raise error from None
        edges = hash_edges(reader.report.all_edges(), reader.layout(self.source, self.epoch))
        return runs, Pieces(pieces, edges, self._loose(reader), _cpu_seconds() - began if self.gathered else 0)

    def _loose(self, reader: Reader) -> list[Boundary]:
        return loose_edges(reader.report.all_edges()) if self.chained else []

    def _shares(self, reader: Reader) -> tuple[Runs, list[Piece]]:
        runs, pieces = [], []
        # Only a row that is larger than its lane's share can pass this. Stages may make one for every lane.
        room = sum(share.limit for share in self.shares) + reader.survey.plan_sizes.rules.call_bytes
        for shares in self._neighbours(reader):
            together = self._together(reader, shares) if len(shares) > 1 else None
            for rows, found in [together] if together else (self._alone(reader, share) for share in shares):
                runs += [reader.finish(self.chain, run) for run in rows]
                pieces += found
            if reader.work.chains[self.chain].stages and sum(piece.size for piece in pieces) > room:
                break
        return runs, pieces

    def _alone(self, reader: Reader, share: Share) -> tuple[Runs, list[Piece]]:
        name = (self.source, self.window, self.attempt, share.lane.number, share.lane.streamed)
        staged = bool(reader.work.chains[self.chain].stages)
        sized = self._sized(reader)
        pieces = reader.unfinished.pop((self.epoch, (name, share.piece)), None)
        if pieces is None:
            blocks = Blocks(reader, self.source, self.chain, self.epoch, share.lane.streamed, self.proved)
            # Joining gives a type, and so a size, to a column that a stage left empty. There it shapes the order.
            least = max(RUN_BYTES, COLUMN_RUN_BYTES * len(reader.work.sources[self.source].schema))
            run_bytes = reader.survey.plan_sizes.rules.call_bytes if staged else least
            pieces = _pieces(blocks.lane(share.lane, afresh=self.attempt > 0), share.limit, run_bytes, sized)
            for _ in range(share.piece):  # such a share has its call to itself
                next(pieces)
                reader.report.clear()
        runs, more = next(pieces)
        if more:
            reader.unfinished[self.epoch, (name, share.piece + 1)] = pieces
        runs = [rows for rows in runs if rows.num_rows]
        code = reader.work.sources[self.source].code
        hashed = (reader.as_hashed(self.chain, self.epoch, rows) for rows in runs)
        digest = sum(int(origin_hashes(rows).sum()) for rows in hashed) if staged or code else 0
        if self.gathered:  # a window may hold no row of a file that is under way
            digest += code
        size = sum(total_size(sized(rows)) for rows in runs)
        return runs, [Piece(sum(rows.num_rows for rows in runs), size, more, digest)]

    def _sized(self, reader: Reader) -> Callable[[Rows], Rows]:
        """Gives rows the form in which their size shapes the order."""
        if reader.survey.plan_sizes.rules.json_as_text:
            return lambda rows: rows
        source = reader.work.sources[self.source]
        return (source.structs if isinstance(source, JsonlSource) else Structs({}, {})).of

    def _neighbours(self, reader: Reader) -> Iterator[list[Share]]:
        """Groups the lanes that are worth decoding in one go. A call to a source costs as much as a megabyte does."""
        plain = reader.work.sources[self.source].placed and not reader.work.chains[self.chain].stages
        group: list[Share] = []
        room = 0
        for share in self.shares:
            joins = plain and not (share.lane.streamed or reader.tracing or self.source in reader.uneven)
            if group and not (joins and share.lane.size <= room):
                yield group
                group = []
            room = (room if group else TOGETHER_BYTES * joins) - share.lane.size
            group.append(share)
        yield group

    def _together(self, reader: Reader, shares: list[Share]) -> tuple[Runs, list[Piece]] | None:
        """What `_alone` gives for each share, or None if some lane has more than one piece."""
        lane = Lane.of(0, False, np.concatenate([share.lane.blocks for share in shares]))
        starts = [(int(share.lane.blocks[0, 0]), int(share.lane.blocks[0, 1])) for share in shares]
        limits, runs = [share.limit for share in shares], []
        counts, sizes = np.zeros((2, len(shares)), np.int64)
        before = reader.report.copy()
        for rows in Blocks(reader, self.source, self.chain, self.epoch, False, self.proved).lane(
            lane, self.attempt > 0
        ):
            runs.append(rows)
            counts += (found := counts_from(rows, starts))
            sizes += np.diff(running_total(row_sizes(self._sized(reader)(rows)))[running_total(found)])
            if (sizes > limits).any():
                reader.report.restore(before)
                reader.uneven.add(self.source)
                return None
        return runs, [Piece(count, size, False) for count, size in zip(counts.tolist(), sizes.tolist(), strict=True)]


@dataclass(frozen=True)
class Hold(Task[Pieces]):
    """Reads, and keeps the rows for a gather on the same reader. That saves storing them."""

    outputs = 0
    read: Read

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Pieces]:
        read = self.read
        reader.held.pop(read.source, None)
        runs, pieces = read.read(reader)
        reader.held[read.source] = (read.epoch, read.window), runs
        return [], pieces


@dataclass(frozen=True)
class Release(Task[None]):
    """Lets go of a held window that will not be gathered."""

    outputs = 0
    source: int
    epoch: Epoch
    window: int

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        reader.give_up(self.source, self.epoch, self.window)
        return [], None


def _cpu_seconds() -> float:
    """This thread's time on a core and, on Linux, in the queue for one."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return time.thread_time() + int(file.read(100).split()[1]) / 1e9
    except (OSError, IndexError):
        return time.thread_time()


def _pieces(
    batches: Iterable[Rows], limit: int, run_bytes: int, sized: Callable[[Rows], Rows]
) -> Generator[tuple[Runs, bool], None, None]:
    """Cuts rows by their decoded size alone, and says with each piece whether another may follow.

    Batches are joined into runs of `run_bytes` or more, since each has a cost in all that follows.
    """
    runs: Runs = []
    small: Runs = []

    def piece() -> Runs:
        """Hands the rows over, so that a lane that waits for its next turn does not hold them."""
        made = [*runs, join(small)]
        del runs[:], small[:]
        return made

    room = joined_at = limit
    for rows in batches:
        if not rows.num_rows:
            continue
        size, start, used = total_size(sized(rows)), 0, 0
        if size > room:
            ends = running_total(row_sizes(sized(rows)))
            while True:
                # A piece holds at least one row, however large.
                stop = max(int(np.searchsorted(ends, used + room, "right")) - 1, start + (not small and not runs))
                if stop >= rows.num_rows:
                    break
                small.append(rows.slice(start, stop - start))
                yield piece(), True
                start, used = stop, int(ends[stop])
                room = joined_at = limit
        small.append(rows.slice(start))
        room -= size - used
        del rows
        if room < -RUN_BYTES:  # the next row may be as large, so it is not made just to see if there is one
            yield piece(), True
            room = joined_at = limit
        elif joined_at - room >= run_bytes:
            runs.append(join(small))
            small, joined_at = [], room
    yield piece(), False
