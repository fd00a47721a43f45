"""Where a CSV file's records lie, and the fields in one. The rules are in native/csv/csv.h."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raydata_feed import _native
from raydata_feed.errors import Option
from raydata_feed.formats.records.framing import FAR, Frames, Framing, Spans
from raydata_feed.storage.base import Bytes, Ints
from raydata_feed.storage.tuning import DEFAULT, Tuning

_SEARCH_STEP = 1 << 20
QUOTES_OR_TEXT = "pass " + Option("quote", '"') + " if they do, or " + Option("quote", None) + " if they are plain text"


class Dialect(NamedTuple):
    delimiter: int
    quote: int  # -1 if there is none

    def split(self, record: bytes) -> list[bytes]:
        """A record's fields, without their quotes. A field whose quotes are broken runs to the end, as it stands."""
        return _native.split_csv(self, record)


class Head(NamedTuple):
    """The first bytes of a file."""

    data: bytes
    whole: bool

    def frame(self, dialect: Dialect) -> tuple[Ints, Ints]:
        """Where its complete records start and stop."""
        span = Spans.one(len(self.data), 0, file_end=len(self.data) if self.whole else FAR)
        frames = CsvFraming(dialect).frame(np.frombuffer(self.data, np.uint8), span)
        return frames.starts, frames.stops

    def filled(self, dialect: Dialect) -> int:
        """The number of its complete records that are more than a line end."""
        starts, _ = self.frame(dialect)
        return int((~np.isin(np.frombuffer(self.data, np.uint8)[starts], list(b"\r\n"))).sum())


class CsvFraming(Framing):
    """`multiline` says that quoted line ends were seen."""

    lookbehind = 1
    is_text = True

    def __init__(self, dialect: Dialect, multiline: bool = False, tuning: Tuning = DEFAULT):
        self.dialect, self._multiline, self.limit = dialect, multiline, tuning.csv_record_limit

    def frame(self, data: Bytes, spans: Spans) -> Frames:
        table, outcomes = spans.tables()
        room, count = int((spans.end - spans.begin).sum()) // 32 + 64, -1
        while count < 0:
            starts, stops = np.empty((2, room), np.int64)
            count = _native.frame_csv(self.dialect, self._multiline, self.limit, data, table, outcomes, starts, stops)
            room *= 6
        return Frames(starts[:count], stops[:count], np.zeros(count, np.bool_), *outcomes.T)

    def awaited(self, start: bytes) -> bytes:
        if b"\n" not in start and b"\r" not in start:
            return b"\r\n"
        if start.rstrip(b" \t")[-1] in (self.dialect.quote, ord("\r")):  # the very next byte may settle it
            return b""
        ends, _ = Head(start + b"\n", False).frame(self.dialect)
        return b"\r\n" if len(ends) else bytes([self.dialect.quote])

    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        return (
            f"the line that starts with {head[:40]!r} is longer than the limit of {self.limit >> 20} MiB; "
            "check that the file is CSV, and keep larger values in files of their own"
        )

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        for start in range(offset + self.limit - 1, size, _SEARCH_STEP):
            data = read(start, start + _SEARCH_STEP + 1).tobytes()
            ends = [at for end in (b"\r", b"\n") if (at := data.find(end, 0, _SEARCH_STEP)) >= 0]
            if ends:
                return start + min(ends) + 1 + data.startswith(b"\r\n", min(ends))
        return size
