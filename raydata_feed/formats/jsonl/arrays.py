"""Files that are one JSON array of objects."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from raydata_feed import _native
from raydata_feed.formats.jsonl.parser import BOM_OR_SPACE
from raydata_feed.formats.records.framing import Frames, Records, Spans
from raydata_feed.formats.records.lines import LineFraming
from raydata_feed.storage.base import Bytes
from raydata_feed.storage.tuning import Tuning

MORE_FOLLOWS = "more follows the end of the JSON array. A file is one array, or has one object on each line; rewrite it"
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*(?:"|\\?$)', re.DOTALL)


def opens_array(head: bytes) -> bool:
    """Whether a file starts as an array of objects, and not with an array on a line that others follow."""
    head = head.lstrip(BOM_OR_SPACE)
    return bool(re.match(rb"\[\s*(\{|\]|$)", head)) and not _ends_early(head)


def _ends_early(head: bytes) -> bool:
    """Whether the array ends within these bytes of a record, and more follows."""
    marks, depth = _STRING.sub(b'"', head)[1:], 1
    for mark in re.finditer(rb"[][{}]", marks):
        if not (depth := depth + (1 if mark[0] in b"[{" else -1)):
            return mark[0] == b"]" and bool(marks[mark.end() :].strip())
    return False


class ArrayFraming(LineFraming):
    """A record is an element with the `[` or comma before it, and the last has the `]` too.

    Any other record is a line, so that files of JSON Lines may lie among the arrays.
    """

    exact = False

    def __init__(self, tuning: Tuning):
        super().__init__(split_on_cr=True, tuning=tuning)

    def frame(self, data: Bytes, spans: Spans) -> Frames:
        table, outcomes = spans.tables()
        starts, stops = _native.frame_lines(data, table, outcomes, True, self.limit, True)
        damaged = np.zeros(len(starts) // 8, np.bool_)
        return Frames(np.frombuffer(starts, np.int64), np.frombuffer(stops, np.int64), damaged, *outcomes.T)

    def misleads(self, records: Records) -> bool:
        """From the middle of a file, an element looks like any object in a list within one."""
        return True

    def awaited(self, start: bytes) -> bytes:
        return b""

    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        head = head.lstrip(BOM_OR_SPACE)
        if (offset and head.startswith(b"[")) or _ends_early(head):
            return MORE_FOLLOWS
        return (
            f"the JSON array breaks off in or after the element that starts with {b' '.join(head[1:].split())[:40]!r}: "
            f"the file is cut short, a quote or a bracket is unmatched, more follows the array, or the element is over "
            f"the limit of {self.limit:,} bytes. The rest of the file cannot be read; copy it again or mend it"
        )

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        return size
