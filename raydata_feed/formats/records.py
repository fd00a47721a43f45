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
2. A block's first boundary is guessed, unless the data is small or guesses are known to mislead.
3. A block is in doubt if its framing breaks, a record in it is damaged or does not decode, a guess finds no record,
   or it disagrees with a neighbour in the same call. It is then read again by a scan from a boundary that
   `BoundaryIndex` vouches for. Only that scan raises or skips, so a wrong guess is never reported as damage.
4. Both ends of every block go to `Report.edge`, which catches a wrong guess that raised no doubt.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.arena import GUESS, frame_blocks
from raydata_feed.formats.compression import Compressions, Inflater, spread
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.files import Paths
from raydata_feed.formats.framing import FAR, Break, Framing, Records, binary_column
from raydata_feed.formats.scanning import BoundaryIndex, Scan, StreamScan
from raydata_feed.formats.source import BATCH_BYTES, Block, Report, Sample, Shards, Stream, block_table
from raydata_feed.formats.storage import Ints

ALWAYS_SCAN_BYTES = 64 << 20
_KEPT_FILE_BYTES = 64 << 10  # a smaller file is seldom cut, and so seldom scanned
# The sample shapes the order, so a change to any of these four breaks checkpoints.
_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES, _SAMPLE_STREAM_STEP = 8, 1024, 4 << 20, 4096


class Decoded(NamedTuple):
    """Rows, in order, for all records but those in `errors` and `omitted`. They hold no reference to `Records.data`."""

    rows: Rows
    errors: Sequence[tuple[int, str]] = ()  # a record's index, and the cause
    omitted: Ints | None = None  # the indices of records that are no rows


class Heads(NamedTuple):
    """The first undamaged records of a few files."""

    records: Records
    stored: NDArray[np.float64]  # how much of its file each takes up
    damage: DataError | None  # the first that was passed over


class RecordSource(FileSource):
    placed = True

    def __init__(self, paths: Paths, framing: Framing, *, on_error: OnError = "raise", key_column: str | None = None):
        super().__init__(paths, on_error=on_error, key_column=key_column)
        self.framing = framing
        self.compressions = Compressions(self.storage, framing.is_plain)
        self.shards = Shards(self.names, self.storage.sizes, self.compressions.compressed())
        self.prepare()
        self._index = BoundaryIndex(self.storage, self.framing)
        records = self.heads.records
        self._record_bytes = len(records.data) // max(len(records.starts), 1) + 1
        sizes = np.where(self.shards.streamed, 0, self.storage.sizes)
        small = sizes.sum() <= ALWAYS_SCAN_BYTES
        if small and not self.framing.exact:  # or each reader's scans would download the files again
            self.storage.keep(np.flatnonzero(sizes >= _KEPT_FILE_BYTES))
        self._always_scan = not self.framing.exact and (bool(small) or self.framing.misleads(records))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "heads"}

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
        filled = np.flatnonzero(self.storage.sizes)
        chosen = spread(filled, _SAMPLE_FILES).tolist()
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
        rows, kept, _ = self._rows(self.heads.records)
        return Sample(rows, float(self.heads.stored[kept].sum()))

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        table = block_table(blocks)
        before = (-1, 0, 0)  # the shard, cut and boundary at which the last batch ended
        for batch in _batches(table[table[:, 1] < table[:, 2]]):
            shards, starts, stops = batch.T.copy()
            self.compressions.check(shards[starts == 0])
            firsts = np.where(starts == 0, 0, GUESS)
            if (shards[0], starts[0]) == before[:2]:
                firsts[0] = before[2]
            firsts, nexts = yield from self._read_batch(shards, starts, stops, firsts, report)
            before = (shards[-1], stops[-1], nexts[-1])
            shards, cuts = np.concatenate([shards, shards]), np.concatenate([starts, stops])
            inner = (cuts > 0) & (cuts < self.storage.sizes[shards])
            if inner.any():
                report.edge(shards[inner], cuts[inner], np.concatenate([firsts, nexts])[inner])

    def stream(self, segment: Block) -> Stream:
        self.compressions.check(np.array([segment.shard]))
        stream = _RecordStream(self, segment.shard, self._open(segment.shard))
        stream.skip(segment.start)
        return stream

    def deliver(self, shard: int, scanned: Iterable[Records | Break], report: Report) -> Iterator[Rows]:
        """The rows of what a scan found. Damage is raised or skipped."""
        for found in scanned:
            if isinstance(found, Break):
                cause = found.cause
                if self.on_error == "skip" and self.shards.streamed[shard]:
                    cause += "; the rest of this compressed file is lost"
                self.reject(shard, found.offset, cause, report)
                continue
            rows, _, errors = self._rows(found)
            for index, cause in errors:
                self.reject(shard, int(found.offsets[index]), cause, report)
            if rows.num_rows:
                yield rows

    def _read_batch(
        self, shards: Ints, starts: Ints, stops: Ints, firsts: Ints, report: Report
    ) -> Generator[Rows, None, tuple[Ints, Ints]]:
        """Yields the blocks' rows, and returns the boundaries at their starts and stops."""
        misleading = self._index.misleading
        settle = firsts == GUESS
        if not self._always_scan:
            settle &= np.isin(shards, list(misleading)) if misleading else False
        firsts[settle] = self._boundaries(shards[settle], starts[settle])
        framed = frame_blocks(self.storage, self.framing, shards, starts, stops, firsts, self._record_bytes)
        rows, kept, errors = self._rows(framed.records)

        guessed, nexts, ends = firsts == GUESS, framed.next, np.cumsum(framed.counts)
        doubt = ~framed.done | (guessed & (framed.counts == 0))
        doubt[np.searchsorted(ends, [index for index, _ in errors], side="right")] = True
        doubt[1:] |= (shards[1:] == shards[:-1]) & (starts[1:] == stops[:-1]) & (framed.first[1:] != nexts[:-1])
        if not doubt.any():
            if rows.num_rows:
                yield rows
            return framed.first, nexts

        self.compressions.check(shards[doubt])
        settled = framed.first.copy()
        settled[doubt] = self._boundaries(shards[doubt], starts[doubt])
        wrong = guessed & (framed.first != GUESS) & (framed.first != settled)
        if wrong.any():  # so the guesses that raised no doubt in these files are worth nothing either
            misleading.update(shards[wrong].tolist())
            del rows, framed
            return (yield from self._read_batch(shards, starts, stops, firsts, report))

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
        return settled, nexts

    def _boundaries(self, shards: Ints, cuts: Ints) -> Ints:
        found = np.zeros_like(cuts)
        for shard in set(shards[cuts > 0].tolist()):
            which = slice(*shards.searchsorted([shard, shard + 1]))
            found[which] = self._index.boundaries(shard, cuts[which])
        return found

    def _rows(self, records: Records) -> tuple[Rows, Ints | slice, list[tuple[int, str]]]:
        """Finished rows, the records that gave them, and the index and cause of each record at fault."""
        kept: Ints | slice = slice(None)
        errors = [(index, self.framing.damage) for index in np.flatnonzero(records.damaged).tolist()]
        decoded = self.decode(records.select(~records.damaged) if errors else records)
        if errors or decoded.errors or decoded.omitted is not None:
            sound = np.flatnonzero(~records.damaged)
            errors = sorted(errors + [(int(sound[index]), cause) for index, cause in decoded.errors])
            omitted = [] if decoded.omitted is None else decoded.omitted.tolist()
            kept = np.delete(sound, [index for index, _ in decoded.errors] + omitted)
        return self.finish(decoded.rows, records.shards[kept], records.offsets[kept]), kept, errors

    def _open(self, shard: int) -> StreamScan:
        return StreamScan(self.contents(shard), int(self.storage.sizes[shard]), self.framing, shard)

    def _head(self, shard: int, files: int, past_breaks: bool = False) -> Heads:
        """This file's share of the sample."""
        count, size = _SAMPLE_RECORDS // files, _SAMPLE_BYTES // files
        stream = self._open(shard) if self.shards.streamed[shard] else None
        stop, parts, damage = 0, [], None

        def steps(stream: StreamScan) -> Iterator[Records | Break]:
            nonlocal stop
            while not stream.ended:
                stop = min(stop + _SAMPLE_STREAM_STEP, int(self.storage.sizes[shard]))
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
        self._source, self._shard, self._scan = source, shard, scan

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        return self._source.deliver(self._shard, self._scan.advance(stop), report)

    def skip(self, stop: int) -> None:
        for found in self._scan.advance(stop):
            if isinstance(found, Break):  # if skipped, it was counted when this part was first read
                self._source.reject(self._shard, found.offset, found.cause, Report())

    def close(self) -> None:
        self._scan.close()


def _batches(blocks: Ints) -> Iterator[Ints]:
    """Runs of (shard, start, stop) with at most BATCH_BYTES in each. A larger block is cut."""
    totals, index = np.cumsum(blocks[:, 2] - blocks[:, 1]), 0
    while index < len(blocks):
        shard, start, stop = blocks[index].tolist()
        end = int(np.searchsorted(totals, totals[index] - (stop - start) + BATCH_BYTES, side="right"))
        if end > index:
            yield blocks[index:end]
        else:
            for cut in range(start, stop, BATCH_BYTES):
                yield np.array([[shard, cut, min(cut + BATCH_BYTES, stop)]])
        index = max(end, index + 1)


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
