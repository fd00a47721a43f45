"""Where a TFRecord file's records lie: a length, its checksum, the payload, and the payload's checksum."""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np

from raydata_feed import _native
from raydata_feed.formats.records.framing import COPY_AGAIN, FAR, Frames, Framing, Records, Spans, State
from raydata_feed.storage.base import Bytes

HEADER, TRAILER = 12, 4
PAYLOAD_LIMIT = 1 << 30  # LIMIT in native/tfrecord/framing.c
_SEARCH_STEP = 1 << 20


def frame_payload(payload: bytes) -> bytes:
    """The record that holds `payload`."""
    length = struct.pack("<Q", len(payload))
    checksums = [struct.pack("<I", _native.masked_crc32c(part)) for part in (length, payload)]
    return b"".join([length, checksums[0], payload, checksums[1]])


class TFRecordFraming(Framing):
    lookahead = HEADER
    limit = HEADER + PAYLOAD_LIMIT + TRAILER
    damage = "the record's payload fails its CRC, so the file is damaged; " + COPY_AGAIN

    def frame(self, data: Bytes, spans: Spans) -> Frames:
        room = int((spans.end - spans.begin).sum()) // (HEADER + TRAILER)
        starts, stops, damaged = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.bool_)
        table, outcomes = spans.tables()
        count = _native.frame_tfrecords(data, table, outcomes, starts, stops, damaged)
        return Frames(starts[:count], stops[:count], damaged[:count], *outcomes.T)

    def is_plain(self, head: bytes) -> bool:
        return _length(head) is not None

    def misleads(self, records: Records) -> bool:
        begins, ends = records.starts + HEADER, records.stops
        spans = Spans(begins, ends, ends, np.full_like(ends, FAR), np.ones_like(ends), records.offsets + HEADER)
        return bool((self.frame(records.data, spans).first >= 0).any())

    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        length = _length(head)
        if remaining < HEADER:
            return (
                f"the file is truncated: it ends {remaining} bytes into a record's {HEADER}-byte header; " + COPY_AGAIN
            )
        if length is None and offset == 0:
            return (
                f"the first record's length fails its CRC (the file starts with {head[:HEADER]!r}): either it is not "
                "a plain or compressed TFRecord file, so leave it out, or it is damaged, so " + COPY_AGAIN
            )
        if length is None:
            return "the record's length fails its CRC, so the file is damaged; " + COPY_AGAIN
        if length > PAYLOAD_LIMIT:
            return f"the record holds {length:,} bytes, over the limit of {PAYLOAD_LIMIT:,}; write smaller records"
        size = HEADER + length + TRAILER
        return f"the file is truncated: it ends {remaining:,} bytes into a record of {size:,}; " + COPY_AGAIN

    def resume(self, read: Callable[[int, int], Bytes], offset: int, size: int, suspect: int | None) -> int:
        # The next header in sight may lie inside the damaged record's payload, so it is the last resort.
        if suspect is not None and (found := self._after_torn(read, suspect, offset, size)) is not None:
            return found
        length = _length(read(offset, offset + HEADER).tobytes())
        if length is not None:
            end = offset + HEADER + length + TRAILER
            return end if end <= size else self._after_torn(read, offset, size, size) or size
        for reach in (64 << 10, 1 << 20, 16 << 20):
            if (found := _native.find_tfrecord_end(read(offset, offset + reach), size - offset)) >= 0:
                return offset + found
        for start in range(offset + 1, size, _SEARCH_STEP):
            data = read(start, start + _SEARCH_STEP + HEADER)
            frames = self.frame(data, Spans.one(len(data), start, _SEARCH_STEP, size - start, guess=True))
            if frames.first[0] >= 0:
                return start + int(frames.first[0])
        return size

    def _after_torn(self, read: Callable[[int, int], Bytes], record: int, end: int, size: int) -> int | None:
        """Where records go on if the one at `record` lost bytes and does not reach `end`, as its header says it does.

        Such records run on unbroken through `end`, which those held in a payload cannot.
        """
        start = record + HEADER
        data = read(start, min(end, start + self.limit) + HEADER)
        while True:
            frames = self.frame(data, Spans.one(len(data), start, end - start, size - start, guess=True))
            first, position = int(frames.first[0]), int(frames.next[0])
            if first < 0 or (first == 0 and start == record + HEADER and end == size):
                return None  # at the very start of a truncated payload, records are that payload's own
            if frames.state[0] != State.BROKEN:
                return start + first
            data, start = data[position:], start + position


def _length(head: bytes) -> int | None:
    """The payload's length, if `head` starts with a header that matches its checksum."""
    if len(head) < HEADER:
        return None
    length, checksum = struct.unpack_from("<QI", head)
    return int(length) if _native.masked_crc32c(head[:8]) == checksum else None
