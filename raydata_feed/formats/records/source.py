"""The base of every format whose files are records one after another, plain or compressed.

A format supplies a `Framing`, which says where records lie, and a subclass of `RecordSource` that

- calls `super().__init__(paths, framing, ...)`, works out its columns (`heads` has the first records of a few files,
  and `scan` the records of any one), and calls `set_columns`;
- implements `decode`, which turns many records into rows and leaves out those that are no rows, such as a header;
- may override `error`, through which every error about a record passes, to count lines with `scan`, and `prepare` and
  `contents` if its files say how they are to be framed.

Blocks, streams, the sample and skipping are done here, by these rules.

1. A file's records are those that a `Scan` from its start gives. A record belongs to the block in which it starts,
   and a break to the block of the record before it, or else the first.
2. A block's first boundary is guessed, unless it is given, the data is small or guesses are known to mislead.
3. A block is in doubt if its framing breaks, a record in it is damaged or does not decode, a guess finds no record,
   or it disagrees with a neighbour in the same call. It is then read again by a scan from a boundary that
   `BoundaryIndex` vouches for. Only that scan raises or skips, so a wrong guess is never reported as damage.
4. A wrong guess may raise no doubt. So both ends of every block go to `Report.edges`, and the feed delivers no row
   until it has proved them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import ordering
from raydata_feed.checks import boolean
from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.records.arena import GUESS, frame_blocks
from raydata_feed.formats.records.framing import (
    COPY_AGAIN,
    FAR,
    REST_IS_LOST,
    Break,
    Framing,
    Records,
    binary_column,
    with_zeros,
)
from raydata_feed.formats.records.scanning import BoundaryIndex, Scan, StreamScan, boundaries_after
from raydata_feed.formats.signatures import HEAD_BYTES
from raydata_feed.formats.source import Block, Boundaries, Edge, Proof, Report, Sample, Shards, Stream, block_table
from raydata_feed.storage.base import Ints
from raydata_feed.storage.compression import Compressions, Inflater, spread
from raydata_feed.storage.listing import Paths

_ZEROS = "the text holds a long run of zero bytes, as after a broken download; " + COPY_AGAIN
_KEPT_FILE_BYTES = 64 << 10  # a smaller file is seldom cut, and so seldom scanned
_SHORT_READ_BYTES = 1 << 20  # of a stream's contents; a longer read is not worth copying to share a call
_GUESS_RECORDS = (4, 64)  # how many usual records' worth of bytes a lone guess looks into, try after try


class Decoded(NamedTuple):
    """Rows, in order, for all records but those in `errors` and `omitted`. They hold no reference to `Records.data`."""

    rows: Rows
    errors: Sequence[tuple[int, str]] = ()  # a record's index, and the cause
    omitted: Ints | None = None  # the indices of records that are no rows
    ignored: Ints | None = None  # those of them that a user might take for rows, and that are therefore counted


def decoded_without(
    errors: Sequence[tuple[int, str]], records: Records, decode: Callable[[Records], Decoded]
) -> Decoded:
    """Decodes all records but those that are already known to be at fault."""
    kept = np.delete(np.arange(len(records.starts)), [index for index, _ in errors])
    rows, more, omitted, ignored = decode(records.select(kept))
    omitted, ignored = (None if indices is None else kept[indices] for indices in (omitted, ignored))
    return Decoded(rows, [*errors, *((int(kept[index]), cause) for index, cause in more)], omitted, ignored)


class _Parsed(NamedTuple):
    rows: Rows  # finished
    kept: Ints | slice  # the records that gave them
    errors: list[tuple[int, str]]  # the index and cause of each record at fault
    ignored: Ints


class Heads(NamedTuple):
    """The first undamaged records of a few files."""

    records: Records
    stored: NDArray[np.float64]  # how much of its file each takes up
    damage: DataError | None  # the first that was passed over


class RecordSource(FileSource):
    placed = True

    def __init__(
        self,
        paths: Paths,
        framing: Framing,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
        scan: bool = True,
    ):
        boolean("scan", scan)
        self.framing = framing
        super().__init__(paths, on_error=on_error, key_column=key_column)
        self.compressions = Compressions(self.storage, framing.is_plain)
        self.shards = Shards(self.names, self.storage.sizes, self.compressions.compressed())
        self.prepare()
        self._index = BoundaryIndex(self.storage, self.framing)
        records = self.heads.records
        self._record_bytes = len(records.data) // max(len(records.starts), 1) + 1
        sizes = np.where(self.shards.streamed, 0, self.storage.sizes)
        small = sizes.sum() <= self.storage.tuning.always_scan_bytes
        if small and not self.framing.exact:  # or each reader's scans would download the files again
            self.storage.keep(np.flatnonzero(sizes >= _KEPT_FILE_BYTES))
        if self.framing.exact:
            self.proof = Proof.NOT_NEEDED
        elif small or self.framing.misleads(records):
            self.proof = Proof.SCAN
        else:
            self.proof = Proof.CONFIRM if scan else Proof.TRUST

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "heads"}

    def set_columns(self, columns: pa.Schema) -> None:
        super().set_columns(columns)
        vars(self).pop("heads", None)  # megabytes, which add up in a mixture of many sources

    def check_formats(self) -> None:
        # The framing of a binary format finds no record in another, so there such a file can be skipped as damage.
        if self.framing.is_text or self.on_error == "raise":
            super().check_formats()

    def move_cuts(self, shards: Ints, cuts: Ints) -> Ints:
        """Where the blocks that meet at these cuts are really divided. A format may move a cut to help its guess."""
        return cuts

    def prepare(self) -> None:
        """Called before anything is framed. A format whose files decide its `framing` or its streams sets them here."""

    def contents(self, shard: int) -> Inflater:
        """A stream's bytes as the framing takes them."""
        return Inflater(self.storage, shard, self.compressions[shard])

    @abstractmethod
    def decode(self, records: Records) -> Decoded:
        """The format's own columns for undamaged records, which may be none, of many files, and in any places."""

    @cached_property
    def heads(self) -> Heads:
        """For a subclass's constructor."""
        return self._heads()

    def first_records(self) -> Records:
        """Those of `heads`, to infer columns from. Raises the damage if it left none."""
        records, _, damage = self.heads
        if damage and not len(records.starts):
            raise self.error(self.storage.paths.index(damage.path), damage.offset or 0, damage.cause)
        return records

    def _heads(self) -> Heads:
        filled = np.flatnonzero(self.storage.sizes)
        chosen = spread(filled, ordering.RECORD_SAMPLE_FILES).tolist()
        heads = [self._head(shard, len(chosen)) for shard in chosen]
        # A compressed file can be empty too, and a damaged one can start with its damage.
        for shard in filled.tolist():
            if any(len(head.stored) or (head.damage and self.on_error == "raise") for head in heads[-len(chosen) :]):
                break
            heads.append(self._head(shard, 1, past_breaks=self.on_error == "skip"))
        stored = np.concatenate([np.zeros(0), *(head.stored for head in heads)])
        damage = next((head.damage for head in heads if head.damage), None)
        return Heads(_join([head.records for head in heads]), stored, damage)

    def scan(self, shard: int) -> Generator[Records | Break]:
        """All of one file, in order and in bounded steps."""
        if not self.shards.streamed[shard]:
            yield from Scan(self.storage, self.framing, shard, 0, FAR)
            return
        with closing(self._open(shard)) as scan:
            yield from scan.advance(FAR)

    def sample(self) -> Sample:
        heads = self._heads()
        parsed = self._rows(heads.records)
        return Sample(parsed.rows, float(heads.stored[parsed.kept].sum()))

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        return self.read_proved(blocks, report, {})

    def read_proved(self, blocks: Sequence[Block], report: Report, proved: Boundaries) -> Iterator[Rows]:
        table = np.column_stack([block_table(blocks), [proved.get(block[:2], GUESS) for block in blocks]])
        table[:, 1:3] = self.move_cuts(table[:, 0].repeat(2), table[:, 1:3].ravel()).reshape(-1, 2)
        table[table[:, 1] == 0, 3] = 0
        before = (-1, 0, 0)  # the shard, cut and boundary at which the last batch ended
        for batch in _batches(table[table[:, 1] < table[:, 2]], self.storage.tuning.batch_bytes):
            shards, starts, stops, firsts = batch.T.copy()
            self.compressions.check(shards[starts == 0])
            sure = (firsts != GUESS) | (self.proof in (Proof.NOT_NEEDED, Proof.SCAN))
            sides = np.where(sure, Edge.PROVED_START, Edge.GUESSED_START)
            if (shards[0], starts[0]) == before[:2] and firsts[0] == GUESS:
                firsts[0] = before[2]
            nexts = yield from self._read_batch(shards, starts, stops, firsts, sides, report)
            before = (shards[-1], stops[-1], nexts[-1])
            self._report_edges(report, shards, stops, nexts, np.full_like(shards, Edge.END))

    def guess_boundaries(self, shards: Ints, cuts: Ints) -> Ints:
        cuts, sizes = self.move_cuts(shards, cuts), self.storage.sizes[shards]
        found = np.where(cuts < sizes, GUESS, sizes)
        for count in _GUESS_RECORDS:
            if (open_ := found == GUESS).any():
                stops = np.minimum(cuts + count * (self._record_bytes + 256), sizes)
                blocks = shards[open_], cuts[open_], stops[open_], found[open_]
                found[open_] = frame_blocks(self.storage, self.framing, *blocks, self._record_bytes).first
        failed = found == GUESS
        found[failed] = self._boundaries(shards[failed], cuts[failed])
        return np.column_stack([shards, cuts, found])

    def scan_boundaries(self, shard: int, cuts: Ints, first: int) -> Ints:
        moved = np.maximum.accumulate(self.move_cuts(np.full_like(cuts, shard), cuts))
        return boundaries_after(self.storage, self.framing, shard, first, moved)

    def stream(self, segment: Block) -> Stream:
        self.compressions.check(np.array([segment.shard]))
        stream = _RecordStream(self, segment.shard, self._open(segment.shard))
        stream.skip(segment.start)
        return stream

    def read_streams(self, reads: Iterable[tuple[Stream, int]], report: Report) -> Iterator[Rows]:
        """The rows of each stream up to its stop. Short reads are decoded together, since every call has a cost."""
        parts: list[Records] = []
        size = 0
        for stream, stop in reads:
            if not isinstance(stream, _RecordStream):
                yield from stream.read(stop, report)
                continue
            for found in stream.scan.advance(stop):
                if isinstance(found, Records) and len(found.data) < _SHORT_READ_BYTES:
                    parts.append(found)
                    size += len(found.data)
                    if size < self.storage.tuning.stream_step:
                        continue
                    yield from self._together(parts, report)
                else:
                    yield from self._together(parts, report)
                    yield from self.deliver(stream.shard, [found], report)
                size = 0
        yield from self._together(parts, report)

    def _together(self, parts: list[Records], report: Report) -> Iterator[Rows]:
        """Empties `parts`. If there is damage they are decoded one by one, so that the rows before it come first."""
        parsed = self._rows(_side_by_side(parts)) if len(parts) > 1 else None
        if parsed and not parsed.errors:
            parts.clear()
            report.ignored += len(parsed.ignored)
            if parsed.rows.num_rows:
                yield parsed.rows
        while parts:
            yield from self.deliver(int(parts[0].shards[0]), [parts.pop(0)], report)

    def deliver(self, shard: int, scanned: Iterable[Records | Break], report: Report) -> Iterator[Rows]:
        """The rows of what a scan found. Damage is raised or skipped."""
        for found in scanned:
            if isinstance(found, Break):
                lost = self.on_error == "skip" and self.shards.streamed[shard]
                self.reject(shard, found.offset, found.cause + REST_IS_LOST if lost else found.cause, report)
                continue
            rows, _, errors, ignored = self._rows(found)
            report.ignored += len(ignored)
            for index, cause in errors:
                self.reject(shard, int(found.offsets[index]), cause, report)
            if rows.num_rows:
                yield rows

    def _read_batch(
        self, shards: Ints, starts: Ints, stops: Ints, firsts: Ints, sides: Ints, report: Report
    ) -> Generator[Rows, None, Ints]:
        """Reports the boundaries at the blocks' starts, yields their rows, and returns those at their stops."""
        misleading = self._index.misleading
        settle = firsts == GUESS
        if self.proof != Proof.SCAN:
            settle &= np.isin(shards, list(misleading)) if misleading else False
        firsts[settle] = self._boundaries(shards[settle], starts[settle])
        framed = frame_blocks(self.storage, self.framing, shards, starts, stops, firsts, self._record_bytes)
        rows, kept, errors, ignored = self._rows(framed.records)

        guessed, nexts, ends = firsts == GUESS, framed.next, np.cumsum(framed.counts)
        doubt = ~framed.done | (guessed & (framed.counts == 0))
        doubt[np.searchsorted(ends, [index for index, _ in errors], side="right")] = True
        doubt[1:] |= (shards[1:] == shards[:-1]) & (starts[1:] == stops[:-1]) & (framed.first[1:] != nexts[:-1])
        settled = framed.first.copy()
        if doubt.any():
            self.compressions.check(shards[doubt])
            unproved = doubt & (guessed | (sides == Edge.GUESSED_START))
            settled[unproved] = self._boundaries(shards[unproved], starts[unproved])
            wrong = guessed & (framed.first != GUESS) & (framed.first != settled)
            if wrong.any():  # so the guesses that raised no doubt in these files are worth nothing either
                misleading.update(shards[wrong].tolist())
                del rows, framed
                return (yield from self._read_batch(shards, starts, stops, firsts, sides, report))

        self._report_edges(report, shards, starts, settled, sides)
        report.ignored += int((~doubt[np.searchsorted(ends, ignored, side="right")]).sum())
        if not doubt.any():
            if rows.num_rows:
                yield rows
            return nexts

        bounds = np.searchsorted(np.arange(ends[-1])[kept], [0, *ends]).tolist()  # where each block's rows start
        given = 0
        for block in np.flatnonzero(doubt).tolist():
            if bounds[block] > given:
                yield rows.slice(given, bounds[block] - given)
            given, shard = bounds[block + 1], int(shards[block])
            scan = Scan(self.storage, self.framing, shard, int(settled[block]), int(stops[block]))
            yield from self.deliver(shard, scan, report)
            nexts[block] = scan.offset
        if rows.num_rows > given:
            yield rows.slice(given)
        return nexts

    def _report_edges(self, report: Report, shards: Ints, cuts: Ints, found: Ints, sides: Ints) -> None:
        inner = (cuts > 0) & (cuts < self.storage.sizes[shards])
        if inner.any():
            report.edges.append(np.column_stack([shards, cuts, found, sides])[inner])

    def _boundaries(self, shards: Ints, cuts: Ints) -> Ints:
        found = np.zeros_like(cuts)
        for shard in set(shards[cuts > 0].tolist()):
            which = slice(*shards.searchsorted([shard, shard + 1]))
            found[which] = self._index.boundaries(shard, cuts[which])
        return found

    def _rows(self, records: Records) -> _Parsed:
        kept: Ints | slice = slice(None)
        for index in np.flatnonzero(records.offsets == 0).tolist() if self.framing.is_text else ():
            first = records.data[records.starts[index] : records.stops[index]]
            self.check_format(int(records.shards[index]), first[:HEAD_BYTES].tobytes())
        errors = [(index, self.framing.damage) for index in np.flatnonzero(records.damaged).tolist()]
        if self.framing.is_text and len(zeroed := np.setdiff1d(with_zeros(records), np.flatnonzero(records.damaged))):
            errors += [(index, _ZEROS) for index in zeroed.tolist()]
            records = records._replace(damaged=records.damaged | np.isin(np.arange(len(records.starts)), zeroed))
        decoded = self.decode(records.select(~records.damaged) if errors else records)
        ignored = np.zeros(0, np.int64)
        if errors or decoded.errors or decoded.omitted is not None:
            sound = np.flatnonzero(~records.damaged)
            ignored = ignored if decoded.ignored is None else sound[decoded.ignored]
            errors = sorted(errors + [(int(sound[index]), cause) for index, cause in decoded.errors])
            omitted = [] if decoded.omitted is None else decoded.omitted.tolist()
            kept = np.delete(sound, [index for index, _ in decoded.errors] + omitted)
        return _Parsed(self.finish(decoded.rows, records.shards[kept], records.offsets[kept]), kept, errors, ignored)

    def _open(self, shard: int) -> StreamScan:
        return StreamScan(self.storage, self.framing, shard, self.contents(shard))

    def _head(self, shard: int, files: int, past_breaks: bool = False) -> Heads:
        """This file's share of the sample."""
        count, size = ordering.RECORD_SAMPLE_ROWS // files, ordering.RECORD_SAMPLE_BYTES // files
        stream = self._open(shard) if self.shards.streamed[shard] else None
        stop, parts, damage = 0, [], None

        def steps(stream: StreamScan) -> Iterator[Records | Break]:
            nonlocal stop
            while not stream.ended:
                stop = min(stop + ordering.SAMPLE_STREAM_STEP, int(self.storage.sizes[shard]))
                yield from stream.advance(stop)

        for found in steps(stream) if stream else self.scan(shard):
            if isinstance(found, Break):
                damage = damage or DataError(found.cause, self.storage.paths[shard], found.offset)
                if past_breaks:
                    continue
                break
            for offset in found.offsets[found.damaged][:1].tolist():
                damage = damage or DataError(self.framing.damage, self.storage.paths[shard], offset)
            found = found.select(np.flatnonzero(~found.damaged)[:count])
            lengths = found.stops - found.starts
            parts.append(_join([found.select(np.cumsum(lengths) - lengths < size)]))
            count, size = count - len(parts[-1].starts), size - len(parts[-1].data)
            if count <= 0 or size <= 0:
                break
        if stream:
            stream.close()
        records, ratio = _join(parts), stop / max(stream.inflated, 1) if stream else 1.0
        return Heads(records, (records.stops - records.starts) * ratio, damage)


class _RecordStream(Stream):
    def __init__(self, source: RecordSource, shard: int, scan: StreamScan):
        self._source, self.shard, self.scan = source, shard, scan

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        return self._source.deliver(self.shard, self.scan.advance(stop), report)

    def skip(self, stop: int) -> None:
        for found in self.scan.advance(stop):
            if isinstance(found, Break):  # if skipped, it was counted when this part was first read
                self._source.reject(self.shard, found.offset, found.cause, Report())

    def close(self) -> None:
        self.scan.close()


def _batches(blocks: Ints, most: int) -> Iterator[Ints]:
    """Runs of (shard, start, stop, first boundary) with at most `most` bytes in each. A larger block is cut."""
    totals, index = np.cumsum(blocks[:, 2] - blocks[:, 1]), 0
    while index < len(blocks):
        shard, start, stop, first = blocks[index].tolist()
        end = int(np.searchsorted(totals, totals[index] - (stop - start) + most, side="right"))
        if end > index:
            yield blocks[index:end]
        else:
            for cut in range(start, stop, most):
                yield np.array([[shard, cut, min(cut + most, stop), first if cut == start else GUESS]])
        index = max(end, index + 1)


def _side_by_side(parts: Sequence[Records]) -> Records:
    """The records of several buffers, in one."""
    data, starts, stops, damaged, shards, offsets = map(np.concatenate, zip(*parts, strict=True))
    shifts = running_total([len(part.data) for part in parts])[:-1].repeat([len(part.starts) for part in parts])
    return Records(data, starts + shifts, stops + shifts, damaged, shards, offsets)


def _join(parts: Sequence[Records]) -> Records:
    """Undamaged records, copied side by side into a buffer of their own."""
    none = np.zeros(0, np.int64)
    columns: list[pa.Array] = [binary_column(part.data, part.starts, part.stops) for part in parts]
    data = np.frombuffer(b"".join(column.buffers()[2] for column in columns), np.uint8)
    lengths = np.concatenate([none, *(part.stops - part.starts for part in parts)])
    shards = np.concatenate([none, *(part.shards for part in parts)])
    offsets = np.concatenate([none, *(part.offsets for part in parts)])
    stops = np.cumsum(lengths)
    return Records(data, stops - lengths, stops, np.zeros(len(stops), np.bool_), shards, offsets)
