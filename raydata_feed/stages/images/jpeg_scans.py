"""Whether a JPEG's pixels are whole, found by following its codes.

libjpeg gives the same warning for harmless spare bytes as for damage that makes a scan end early, reports only its
first warning, and reads the zeros after a cut as pixels. So a file that it complains of is judged here:

- The scans must give every bit of every coefficient, and each must hold all of its blocks.
- Bytes may follow the last block, unless they look like the rest of the picture or like filler that it ran into.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.stages.images.header import BadImage
from raydata_feed.stages.images.jpeg_segments import (
    FRAMES,
    HUFFMAN_TABLES,
    PROGRESSIVE,
    RESTART_INTERVAL,
    SCAN,
    coded_end,
    segments,
)

HUFFMAN_FRAMES = (0xC0, 0xC1, PROGRESSIVE)  # the others are lossless or arithmetic, and are not followed here
ZEROS_AT_END = b"\0\0\xff\xd9"
_HOLE = bytes(128)
_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
_PIXEL_SEGMENTS = FRAMES | {SCAN, HUFFMAN_TABLES, RESTART_INTERVAL, 0xDB, 0xE0, 0xEE}  # quantisation, JFIF and Adobe
_ALL_COEFFICIENTS = (1 << 64) - 1
_AC = 4  # the slot of the first AC table, after those of the DC tables
_Band = tuple[NDArray[np.uint16], bytes, int, int, bool]  # the arguments of `walk_jpeg_scan` that describe a scan


class _Scan(NamedTuple):
    tables: dict[int, int]  # by component, the byte that names its DC and AC tables
    first: int  # the band of coefficients
    last: int
    refining: bool  # whether an earlier scan gave their high bits


class Frame:
    """The components of an image, and which of their coefficients the scans have given so far."""

    def __init__(self, marker: int, body: memoryview):
        self.progressive = marker == PROGRESSIVE
        _, self._height, self._width, count = struct.unpack_from(">BHHB", body)
        self.sampling = {body[at]: divmod(body[at + 1], 16) for at in range(6, len(body) - 2, 3)}
        factors = [factor for pair in self.sampling.values() for factor in pair]
        sized = self._height and self._width and len(body) == 6 + 3 * count and len(self.sampling) == count
        if not sized or not all(1 <= each <= 4 for each in factors):
            raise BadImage("the JPEG's header is damaged")
        # By component and bit, a mask of the coefficients that are known down to that bit.
        self._given: defaultdict[tuple[int, int], int] = defaultdict(int)

    @property
    def complete(self) -> bool:
        return all(self._given[component, 0] == _ALL_COEFFICIENTS for component in self.sampling)

    def add_scan(self, body: memoryview) -> _Scan:
        if len(body) < 6 or len(body) != 4 + 2 * body[0]:
            raise BadImage("the JPEG is damaged or cut short (in the header of a scan)")
        tables = dict(zip(body[1:-3:2], body[2:-3:2], strict=True))
        # Some cameras leave these at zero, since a sequential scan has no use for them.
        first, last, bits = body[-3:] if self.progressive else (0, 63, 0)
        band_is_legal = not self.progressive or last == first == 0 or (0 < first <= last < 64 and len(tables) == 1)
        if not band_is_legal or tables.keys() - self.sampling or any(each & 0xCC for each in tables.values()):
            raise BadImage("the JPEG is damaged (in the header of a scan)")
        band, (earlier_bit, lowest_bit) = (2 << last) - (1 << first), divmod(bits, 16)
        for component in tables:
            if earlier_bit and band & ~self._given[component, earlier_bit]:
                raise BadImage("the JPEG is damaged (it lacks a scan)")
            self._given[component, lowest_bit] |= band
        return _Scan(tables, first, last, refining=earlier_bit > 0)

    def units(self, scan: _Scan) -> tuple[int, bytes]:
        """How many units (MCUs) the scan has, and the slots of the DC and AC table for each block of one."""
        most_across, most_down = map(max, zip(*self.sampling.values(), strict=True))
        slots = {component: bytes([each >> 4, _AC + each % 16]) for component, each in scan.tables.items()}
        if len(slots) == 1:
            ((component, layout),) = slots.items()
            across, down = self.sampling[component]
        else:
            layout = b"".join(slots[each] * self.sampling[each][0] * self.sampling[each][1] for each in slots)
            across = down = 1
        columns, rows = -(-self._width * across // (8 * most_across)), -(-self._height * down // (8 * most_down))
        return columns * rows, layout


def has_all_scans(data: memoryview, frame: Frame) -> bool:
    """libjpeg does not notice a file that was cut between two scans and given an end marker."""
    for marker, start, stop in segments(data):
        if marker == SCAN:
            frame.add_scan(data[start:stop])
            if frame.complete:
                return True
    return False


def check_zeros(data: memoryview, frame: Frame) -> None:
    """Raises BadImage if zeros stand for lost bytes. libjpeg reads them as blocks, often with no warning."""
    busy = {_AC}  # the slots of the AC tables whose code of all zeros is a coefficient, as in the first standard one
    for marker, start, stop in segments(data):
        if marker == HUFFMAN_TABLES:
            for slot, _, symbols in _huffman_tables(data[start:stop]):
                busy = busy - {slot} if symbols.startswith(b"\0") else busy | {slot}
        elif marker == SCAN and not frame.progressive:
            _, layout = frame.units(frame.add_scan(data[start:stop]))
            if busy.isdisjoint(layout[1::2]):
                return  # under these tables, zeros are a flat area
            if _HOLE in data[stop : coded_end(data, stop)].tobytes():
                raise BadImage("the JPEG is damaged or cut short (a part of a scan is zeros)")
            break
    if data[-4:] == ZEROS_AT_END:
        proved_whole(data)


def proved_whole(data: memoryview) -> bytes:
    """Only the segments that make the pixels, with an end marker. Raises BadImage if the pixels are not whole."""
    tables, frame, interval = _standard_tables().copy(), None, 0
    nonzero: dict[int, NDArray[np.uint64]] = {}
    kept = [data[:2]]
    for marker, start, stop in segments(data):
        body = data[start:stop]
        if marker in FRAMES:
            if frame or marker not in HUFFMAN_FRAMES or len(body) < 6:
                raise BadImage("the JPEG's header is damaged")
            frame = Frame(marker, body)
        elif marker == HUFFMAN_TABLES:
            _define(tables, body)
        elif marker == RESTART_INTERVAL:
            interval = int.from_bytes(body[:2])
        elif marker == SCAN and frame:
            coded = bytes(data[stop : (stop := coded_end(data, stop))])
            _walk(coded, frame, frame.add_scan(body), interval, tables, nonzero)
        if marker in _PIXEL_SEGMENTS:
            kept.append(data[start - 4 : stop])
        if frame and frame.complete:
            return b"".join([*kept, b"\xff\xd9"])
    raise BadImage("the JPEG is cut short (it lacks a scan)")


def _walk(
    coded: bytes,
    frame: Frame,
    scan: _Scan,
    interval: int,
    tables: NDArray[np.uint16],
    nonzero: dict[int, NDArray[np.uint64]],
) -> None:
    """Checks one scan. `nonzero` keeps, for each block of a component, which of its coefficients are not zero."""
    total, layout = frame.units(scan)
    known = np.empty(0, np.uint64)
    if scan.first:
        known = nonzero.setdefault(next(iter(scan.tables)), np.zeros(total, np.uint64))
    parts = _RESTART.split(coded) if interval else [coded]
    interval = interval or total
    band = (tables, layout, scan.first, scan.last, scan.refining)
    for index, unit in enumerate(range(0, total, interval)):
        if 2 * index >= len(parts) or (index and parts[2 * index - 1][0] % 8 != (index - 1) % 8):
            raise BadImage("the JPEG is damaged or cut short (a restart marker is missing)")
        part, count = parts[2 * index].rstrip(b"\xff").replace(b"\xff\0", b"\xff"), min(interval, total - unit)
        done, end = _native.walk_jpeg_scan(part, 0, count, *band, known[unit:])
        if done < count:
            raise BadImage(f"the JPEG is damaged or cut short (a scan breaks off after {(unit + done) / total:.0%})")
        size = -(-end // 8)
        used, spare, padding = part[:size], part[size:], -end % 8
        ran_into_zeros = padding and (used[-1:] + spare[:1] == b"\0\0" or used.endswith(b"\0\0"))
        if ran_into_zeros or (spare and used.endswith(spare[:1] * 2)):
            raise BadImage("the JPEG is damaged or cut short (a scan ends in filler)")
        if spare and _ends_early(part, end, band, frame.progressive):
            raise BadImage("the JPEG is damaged (a scan has more blocks than the image)")


def _ends_early(part: bytes, end: int, band: _Band, progressive: bool) -> bool:
    """Whether what follows the last block, which ends at the bit `end`, is more of the picture."""
    size, padding = -(-end // 8), -end % 8
    is_filler = not part[size:].strip(part[size : size + 1])
    # An encoder fills its last byte with ones, or rarely with zeros.
    if not _ends_in_ones(part[size - 1], padding) and not (is_filler and part[size - 1] % (1 << padding) == 0):
        return True
    if is_filler or progressive:  # almost any bits are blocks of a progressive scan
        return False
    # After damage the codes soon fall into step again, so what is left over is whole units.
    more, end = _native.walk_jpeg_scan(part, end, 8 * len(part), *band, np.empty(0, np.uint64))
    left = 8 * len(part) - end
    return more > 0 and left < 8 and _ends_in_ones(part[-1], left)


def _ends_in_ones(byte: int, count: int) -> bool:
    return (byte + 1) % (1 << count) == 0


def _define(tables: NDArray[np.uint16], body: memoryview) -> None:
    """Puts the Huffman tables of a segment into their slots."""
    for slot, counts, symbols in _huffman_tables(body):
        tables[slot] = _lookup(counts, symbols)


def _huffman_tables(body: memoryview) -> Iterator[tuple[int, bytes, bytes]]:
    """Each table's slot, its number of codes of each length, and their symbols."""
    while body:
        size = 17 + sum(body[1:17])
        if len(body) < size or body[0] & 0xEC:
            raise BadImage("the JPEG is damaged or cut short (in a Huffman table)")
        yield _AC * (body[0] >> 4) + body[0] % 16, bytes(body[1:17]), bytes(body[17:size])
        body = body[size:]


@lru_cache(16)
def _lookup(counts: bytes, symbols: bytes) -> NDArray[np.uint16]:
    """For any 16 bits, the length of the code that they start with, times 256, plus its symbol. 0 if there is none."""
    lengths = np.repeat(np.arange(1, 17), list(counts))
    spans = 1 << (16 - lengths)
    if (unused := (1 << 16) - spans.sum()) < 0:
        raise BadImage("the JPEG is damaged (in a Huffman table)")
    entries = np.append(lengths * 256 + np.frombuffer(symbols, np.uint8), 0).astype(np.uint16)
    return np.repeat(entries, np.append(spans, unused))


@cache
def _standard_tables() -> NDArray[np.uint16]:
    """Frames of Motion JPEG leave these out. The encoder writes them into every file."""
    tables = np.zeros((2 * _AC, 1 << 16), np.uint16)
    data = memoryview(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8)))
    for marker, start, stop in segments(data):
        if marker == HUFFMAN_TABLES:
            _define(tables, data[start:stop])
    return tables
