"""Files of lines: where the lines lie, and what number each has."""

from __future__ import annotations

import codecs
import threading
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from raydata_feed import _native
from raydata_feed.errors import DataError
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import FAR, Break, Frames, Framing, Records, Spans
from raydata_feed.formats.records.scanning import Scan
from raydata_feed.formats.records.source import RecordSource
from raydata_feed.storage.base import Bytes, Ints
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.tuning import DEFAULT, Tuning

_SEARCH_STEP = 1 << 20
_MARK_LINES = 1024  # between the places from which lines are counted
_OPEN_STREAMS = 32


class LineFraming(Framing):
    """A record is a line with its end: LF, CRLF or, with `split_on_cr`, a lone CR too."""

    lookbehind = 1
    is_text = True
    exact = True

    def __init__(self, split_on_cr: bool, tuning: Tuning = DEFAULT):
        self.split_on_cr, self.limit = split_on_cr, tuning.line_limit

    def frame(self, data: Bytes, spans: Spans) -> Frames:
        table, outcomes = spans.tables()
        starts, stops = _native.frame_lines(data, table, outcomes, self.split_on_cr, self.limit)
        damaged = np.zeros(len(starts) // 8, np.bool_)
        return Frames(np.frombuffer(starts, np.int64), np.frombuffer(stops, np.int64), damaged, *outcomes.T)

    def awaited(self, start: bytes) -> bytes:
        return b"" if start.endswith(b"\r") else b"\r\n"

    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        return f"the line that starts with {head[:24]!r} is over the limit of {self.limit:,} bytes; write shorter lines"

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        for start in range(offset, size, _SEARCH_STEP):
            data = read(start, start + _SEARCH_STEP + 1)
            spans = Spans(*np.array([[1], [0], [len(data)], [size - start], [1], [start + 1]], np.int64))
            if (first := int(self.frame(data, spans).first[0])) >= 0:
                return start + first
        return size


class LineSource(RecordSource):
    """Its errors have line numbers, which are counted only then."""

    framing: LineFraming

    def __init__(self, paths: Paths, framing: LineFraming, *, on_error: OnError, key_column: str | None):
        self._counter = _LineCounter()
        super().__init__(paths, framing, on_error=on_error, key_column=key_column)
        self.refuse_utf16(self.heads.records)

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(cause, self.storage.paths[shard], offset, self._counter.line(self, shard, offset))

    def refuse_utf16(self, records: Records) -> None:
        """It is an error even where damage is skipped: past its first line, such a file can pass for UTF-8."""
        firsts = np.flatnonzero(records.offsets == 0)
        for index in firsts[records.data[records.starts[firsts]] >= 0xFE].tolist():
            if records.data[records.starts[index] :][:2].tobytes() in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                cause = "the file starts with the byte order mark of UTF-16, which cannot be read; save it as UTF-8"
                raise self.error(int(records.shards[index]), 0, cause)


def offsets_in(found: Records | Break) -> Ints:
    """Where the lines of one step of a scan start. A break is a line over the limit."""
    return found.offsets if isinstance(found, Records) else np.array([found.offset])


def _reach(found: Records | Break) -> int:
    """The last start of a line that one step of a scan shows."""
    return int(found.offsets[-1] + found.stops[-1] - found.starts[-1]) if isinstance(found, Records) else found.offset


class _LineCounter:
    """Keeps its place in files, so that many skipped lines cost one pass and not one each. A copy starts empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks: dict[int, Ints] = {}  # of a plain file, the offset of every `_MARK_LINES`-th line so far
        # Of a stream: its scan, the number of lines before the scan's last step, and that step's offsets and reach.
        self._streams: dict[int, tuple[Generator[Records | Break], int, Ints, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def line(self, source: LineSource, shard: int, offset: int) -> int:
        """The number, from 1, of the line that starts at `offset`."""
        if not offset:
            return 1
        with self._lock:
            count = self._in_stream if source.shards.streamed[shard] else self._in_plain
            return count(source, shard, offset) + 1

    def _in_plain(self, source: LineSource, shard: int, offset: int) -> int:
        marks = self._marks.get(shard, np.zeros(1, np.int64))
        nearest = int(np.searchsorted(marks, offset, "right")) - 1
        before, passed = nearest * _MARK_LINES, [marks[:nearest]]
        scan = Scan(source.storage, source.framing, shard, int(marks[nearest]), offset)
        for found in scan:
            offsets = offsets_in(found)
            offsets = offsets[offsets < offset]
            passed.append(offsets[-before % _MARK_LINES :: _MARK_LINES])
            before += len(offsets)
            if _reach(found) >= offset:  # the line that starts there may be over the limit, and slow to pass
                break
        self._marks[shard] = max(marks, np.concatenate(passed), key=len)
        return before

    def _in_stream(self, source: LineSource, shard: int, offset: int) -> int:
        held = self._streams.pop(shard, None)
        if held is None or offset < held[2][0]:
            held = source.scan(shard), 0, np.zeros(0, np.int64), 0
        scan, before, offsets, reach = held
        while reach < offset:
            found = next(scan, Break(FAR, ""))
            before, offsets, reach = before + len(offsets), offsets_in(found), _reach(found)
        if source.on_error == "skip":
            self._streams[shard] = scan, before, offsets, reach
            if len(self._streams) > _OPEN_STREAMS:
                del self._streams[next(iter(self._streams))]
        return before + int(np.searchsorted(offsets, offset))
