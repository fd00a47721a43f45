"""Where the messages of an Arrow IPC file or stream lie, and what their headers say.

pyarrow tells neither without reading a message's body. The headers are FlatBuffers, whose tables and field numbers are
those of Message.fbs, Schema.fbs and File.fbs in Arrow's specification.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydata_feed.columns.buffers import running_total
from raydata_feed.formats.numbered import Damage
from raydata_feed.storage.base import Ints, Storage

FILE_MAGIC, MARKER = b"ARROW1", b"\xff\xff\xff\xff"  # each message starts with the marker and its header's length
HEADER_LIMIT = 256 << 20
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_USUAL_HEADER = 1024
_CUT = "it is cut short; copy it again"


class Dictionary(NamedTuple):
    start: int
    stop: int
    id: int
    delta: bool  # whether it adds to the one before it with that id, and does not replace it


class Messages(NamedTuple):
    """One file's. The arrays have an entry for each record batch that has rows."""

    schema: bytes  # a whole message
    dictionaries: list[Dictionary]  # where they all come before the batches, their order is all that counts
    spans: Ints  # where the message starts, its body starts, and it stops, and how many dictionaries precede it
    first_rows: Ints  # with the row count at the end
    nodes: Ints  # the length and the null count of each array, depth first
    buffers: Ints  # each buffer's offset in the file, and its length
    plain: bool  # whether buffers are uncompressed and little-endian. If not, the last two arrays are empty

    def needed(self, batch: int) -> list[tuple[int, int]]:
        """The ranges of a batch's dictionaries, and its own."""
        start, _, stop, count = self.spans[batch].tolist()
        current: list[Dictionary] = []
        for new in self.dictionaries[:count]:
            current = [*(old for old in current if new.delta or old.id != new.id), new]
        return [*((each.start, each.stop) for each in current), (start, stop)]


class _Table:
    def __init__(self, data: bytes, pointer: int = 0):
        self._data = data
        self.at = self._follow(pointer)
        vtable = self.at - struct.unpack_from("<i", data, self.at)[0]
        self._fields = struct.unpack_from(f"<{struct.unpack_from('<H', data, vtable)[0] // 2 - 2}H", data, vtable + 4)

    def has(self, field: int) -> bool:
        return field < len(self._fields) and self._fields[field] > 0

    def number(self, field: int, code: str) -> int:
        return struct.unpack_from(f"<{code}", self._data, self.at + self._fields[field])[0] if self.has(field) else 0

    def table(self, field: int) -> _Table:
        return _Table(self._data, self.at + self._fields[field])

    def structs(self, field: int, words: int) -> Ints:
        """A vector of structs of that many int64."""
        if not self.has(field):
            return np.zeros((0, words), np.int64)
        at = self._follow(self.at + self._fields[field])
        count = struct.unpack_from("<I", self._data, at)[0]
        return np.frombuffer(self._data, "<i8", count * words, at + 4).reshape(count, words)

    def _follow(self, pointer: int) -> int:
        return pointer + int(struct.unpack_from("<I", self._data, pointer)[0])


class _Message(NamedTuple):
    kind: int
    header: _Table
    start: int
    body: int
    stop: int


def find_messages(storage: Storage, shard: int) -> Messages:
    """Reads every message's header, and no body. Raises Damage."""
    head = storage.read(shard, 0, len(FILE_MAGIC)).tobytes()
    try:
        if head == FILE_MAGIC:
            return _of_file(storage, shard)
        if head.startswith(MARKER):
            return _of_stream(storage, shard)
    except (struct.error, ValueError, IndexError, OverflowError) as error:
        raise Damage(f"a message's header is damaged ({error}); copy the file again") from None
    if head.startswith(b"FEA1"):
        raise Damage("it is a Feather file of version 1; write it again with pyarrow.feather")
    raise Damage("it does not start as an Arrow IPC file or stream does; unpack it if it is compressed")


def _of_stream(storage: Storage, shard: int) -> Messages:
    size, first = int(storage.sizes[shard]), _message(storage, shard, 0)
    if first is None or first.kind != _SCHEMA:
        raise Damage("it does not start with a schema; copy it again")

    def rest(offset: int) -> Iterator[_Message]:
        while offset < size:  # a writer may leave out the end marker
            if (message := _message(storage, shard, offset)) is None:
                if offset + 8 < size:
                    raise Damage("more bytes follow the stream's end; give each stream a file of its own")
                return
            yield message
            offset = message.stop

    return _collected(storage.read(shard, 0, first.stop).tobytes(), first.header, rest(first.stop))


def _of_file(storage: Storage, shard: int) -> Messages:
    end = int(storage.sizes[shard]) - 4 - len(FILE_MAGIC)
    tail = storage.read(shard, max(end, 0), end + 4 + len(FILE_MAGIC)).tobytes()
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != FILE_MAGIC or length > min(end, HEADER_LIMIT):
        raise Damage(_CUT)
    data = storage.read(shard, end - length, end).tobytes()
    footer = _Table(data)

    def listed() -> Iterator[_Message]:
        for offset in [*footer.structs(2, 3)[:, 0].tolist(), *footer.structs(3, 3)[:, 0].tolist()]:
            if offset < 0 or (message := _message(storage, shard, offset)) is None:
                raise ValueError("the footer points at no message")
            yield message

    # Not every writer repeats the schema as a message. This is a message's table, which points into the footer.
    schema = footer.table(1)
    table = struct.pack("<I5H2xiIhB5x", 16, 10, 12, 8, 10, 4, 12, schema.at + 12, footer.number(0, "h"), _SCHEMA)
    header = table + data + bytes(-len(data) % 8)
    return _collected(MARKER + len(header).to_bytes(4, "little") + header, schema, listed())


def _message(storage: Storage, shard: int, start: int) -> _Message | None:
    """None for the end marker."""
    data, size = storage.read(shard, start, start + _USUAL_HEADER).tobytes(), int(storage.sizes[shard])
    length = int.from_bytes(data[4:8], "little")
    if len(data) >= 8 and (not data.startswith(MARKER) or length > HEADER_LIMIT):
        raise Damage(f"no message starts at byte {start:,}; copy it again, or write it with Arrow 0.15 or later")
    if (body := start + 8 + length) > size:
        raise Damage(_CUT)
    if not length:
        return None
    if body > start + len(data):
        data += storage.read(shard, start + len(data), body).tobytes()
    message = _Table(data[8 : 8 + length])
    if not body <= (stop := body + message.number(3, "q")) <= size:
        raise Damage(_CUT)
    return _Message(message.number(1, "B"), message.table(2), start, body, stop)


def _collected(schema: bytes, schema_table: _Table, messages: Iterator[_Message]) -> Messages:
    dictionaries: list[Dictionary] = []
    buffers: list[Ints] = []
    spans, counts, nodes, plain = [], [], [], schema_table.number(0, "h") == 0
    for kind, header, start, body, stop in messages:
        if kind == _DICTIONARY:
            dictionaries.append(Dictionary(start, stop, header.number(0, "q"), bool(header.number(2, "?"))))
            continue
        places = header.structs(2, 2)
        outside = (places < 0) | (places > stop - body) | (places.sum(axis=1, keepdims=True) > stop - body)
        if kind != _BATCH or header.number(0, "q") < 0 or outside.any():
            raise ValueError(f"the one at byte {start:,} is no record batch")
        if count := header.number(0, "q"):
            plain = plain and not header.has(3) and not (buffers and len(places) != len(buffers[0]))
            spans.append((start, body, stop, len(dictionaries)))
            counts.append(count)
            if plain:
                nodes.append(header.structs(1, 2).copy())
                buffers.append(places + np.array([body, 0]))
    tables = (np.array(each if plain else [], np.int64) for each in (nodes, buffers))
    table = np.array(spans, np.int64).reshape(-1, 4)
    return Messages(schema, dictionaries, table, running_total(counts), next(tables), next(tables), plain)
