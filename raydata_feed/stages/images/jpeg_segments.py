"""The markers that divide a JPEG into segments."""

from __future__ import annotations

import re
from collections.abc import Iterator

SCAN, HUFFMAN_TABLES, RESTART_INTERVAL, PROGRESSIVE = 0xDA, 0xC4, 0xDD, 0xC2
FRAMES = frozenset(range(0xC0, 0xD0)) - {HUFFMAN_TABLES, 0xC8, 0xCC}

# Restart markers lie within a scan's data. Like libjpeg, the search passes over stray bytes between segments.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_END = 0xD9


def segments(data: memoryview) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, and where its body starts and stops. It ends with the first image of the file."""
    stop = 2
    while (found := _MARKER.search(data, stop)) and (marker := found[0][1]) != _END:
        start = found.end() + 2
        stop = max(start, found.end() + int.from_bytes(data[found.end() : start]))
        yield marker, start, stop


def coded_end(data: memoryview, start: int) -> int:
    """Where the coded data that follows a scan's header at `start` ends."""
    found = _MARKER.search(data, start)
    return found.start() if found else len(data)
