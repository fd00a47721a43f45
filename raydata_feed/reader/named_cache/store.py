"""One reader's side of a named cache, which any number of readers and jobs use at once.

1. A reader reads all the files of its variant, and appends only to two of its own. No one waits for anyone.
2. An entry's rows go to the `.rows` file, then a header with its report and the rows' places, and only then the
   header's place goes to the `.index` file. So an entry that a kill or a full disk cut short is never found.
3. Every place has a CRC, and all are checked before the entry gives a row. What fails, as after a power cut, is made
   again, and the newer file's entry is the one that is found.
4. A reader reserves room by making its file longer, and then adds up the sizes of all files. So jobs that write at once
   stay within `max_bytes` together.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import struct
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError, message_of
from raydata_feed.formats.source import Report
from raydata_feed.reader.caching import Entry, Key, Store, free_bytes, no_room, read_at, write_at
from raydata_feed.reader.named_cache import folders
from raydata_feed.stages.order import Cache

Place: TypeAlias = tuple[int, int, int]  # in a `.rows` file: a start, a size and a CRC

RECORD = struct.Struct("<16sQII")  # of an index: a digest of an entry's key, and its header's place
RESERVE_BYTES = 32 << 20  # the most that is reserved ahead
HELD_BYTES = 32 << 20  # a larger entry is not held in memory between its check and its use, but read twice
OPEN_FILES = 32
LOOK_SECONDS = 0.25  # between looks for what others have added


class NamedStore(Store):
    lasts = True

    def __init__(self, cache: Cache, key: str, first_chain: int):
        assert cache.name
        self._home = os.path.join(cache.folder or folders.default_folder(), cache.name)
        self._limit, self._first_chain = cache.max_bytes, first_chain
        self._own = f"{time.time_ns():020}-{secrets.token_hex(4)}"  # the name of this reader's files
        self._entries: dict[bytes, tuple[str, Place]] = {}  # each with the name of its file
        self._distrusted: set[bytes] = set()  # entries that are not to be taken from others again
        self._indexed: dict[str, int] = {}  # by file, the bytes of its index that have been read or written
        self._looked = -LOOK_SECONDS
        self._reading: dict[str, int] = {}  # descriptors, by file
        self._writing: list[int] = []  # those of its own rows and index
        self._schemas: dict[tuple[Any, ...], pa.Schema] = {}  # by file and place
        self._schema: tuple[pa.Schema, Place] | None = None  # the latest that it wrote
        self._end = self._reserved = 0
        self._variant: str | None = None
        try:
            self._variant, self._lock = folders.enter(self._home, key)
        except FileNotFoundError:  # it is being removed
            self.full = True
        except OSError as error:
            self._cannot_open(self._home, error)

    def __contains__(self, key: Key) -> bool:
        return self._find(self._digest(key)) is not None

    def read(self, key: Key, report: Report) -> Iterator[Rows] | None:
        if (found := self._find(digest := self._digest(key))) is None:
            return None
        name, place = found
        batches: Iterator[Rows]
        try:
            owner, messages, reported = json.loads(self._load(name, place).to_pybytes())
            if owner != digest.hex():
                raise ValueError("the index is damaged")
            if sum(rows[1] for rows, _ in messages) <= HELD_BYTES:
                batches = iter([self._rows(name, *message) for message in messages])
            else:
                for message in messages:
                    self._rows(name, *message)
                batches = self._read_again(name, os.dup(self._reading[name]), messages)
        except (OSError, ValueError):
            self.discard(key)
            return None
        report.add(_report_from(reported))
        return batches

    def keep(self, key: Key, entry: Entry) -> None:
        if not entry.whole:
            return
        digest = self._digest(key)
        try:
            place = self._save(json.dumps([digest.hex(), entry.messages, _plain(entry.report)]).encode())
            write_at(self._writing[1], self._indexed[self._own], RECORD.pack(digest, *place))
        except OSError:
            self.full = True
            return
        self._indexed[self._own] += RECORD.size
        self._entries[digest] = self._own, place

    def discard(self, key: Key) -> None:
        self._entries.pop(digest := self._digest(key), None)
        self._distrusted.add(digest)

    def close(self) -> None:
        if self._variant is None:
            return
        with suppress(OSError):
            if self._writing and self._indexed[self._own]:
                os.ftruncate(self._writing[0], self._end)
            else:
                os.unlink(self._path(self._own, ".rows"))
                os.unlink(self._path(self._own, ".index"))
        for file in [*self._reading.values(), *self._writing, self._lock]:
            os.close(file)
        self._variant, self.full = None, True
        self._entries.clear()

    def _digest(self, key: Key) -> bytes:
        """Chains are counted within the source, which may stand anywhere in a mixture."""
        return hashlib.blake2b(repr((key[0] - self._first_chain, *key[1])).encode(), digest_size=16).digest()

    def _path(self, name: str, suffix: str) -> str:
        if self._variant is None:
            raise no_room()
        return os.path.join(self._variant, name + suffix)

    def _find(self, digest: bytes) -> tuple[str, Place] | None:
        if digest not in self._entries and self._variant and time.monotonic() > self._looked + LOOK_SECONDS:
            with suppress(OSError):
                for file in sorted(os.listdir(self._variant)):
                    if file.endswith(".index") and not file.startswith(self._own):
                        self._read_index(file.removesuffix(".index"))
            self._looked = time.monotonic()
        return self._entries.get(digest)

    def _read_index(self, name: str) -> None:
        with suppress(OSError), open(self._path(name, ".index"), "rb") as file:
            file.seek(self._indexed.setdefault(name, 0))
            data = file.read()
            data = data[: len(data) - len(data) % RECORD.size]
            self._indexed[name] += len(data)
            for digest, start, size, crc in RECORD.iter_unpack(data):
                if digest not in self._distrusted:
                    self._entries[digest] = name, (start, size, crc)

    def _load(self, name: str, place: Place, file: int | None = None) -> pa.Buffer:
        if file is None and (file := self._reading.get(name)) is None:
            if len(self._reading) >= OPEN_FILES:
                os.close(self._reading.popitem()[1])
            file = self._reading[name] = os.open(self._path(name, ".rows"), os.O_RDONLY)
        start, size, crc = place
        if start + size > os.fstat(file).st_size or zlib_ng.crc32(data := read_at(file, start, size)) != crc:
            raise ValueError(f"{self._path(name, '.rows')} is damaged")
        return data

    def _rows(self, name: str, rows: Place, schema: Place, file: int | None = None) -> Rows:
        if (name, *schema) not in self._schemas:
            self._schemas[name, *schema] = pa.ipc.read_schema(self._load(name, schema, file))
        return pa.ipc.read_record_batch(self._load(name, rows, file), self._schemas[name, *schema])

    def _read_again(self, name: str, file: int, messages: list[tuple[Place, Place]]) -> Iterator[Rows]:
        """`file` stays open until the last row, since the cache may be cleared before then."""
        batches = (self._rows(name, *message, file) for message in messages)
        weakref.finalize(batches, os.close, file)
        return batches

    def _append(self, rows: Rows) -> tuple[Place, Place]:
        if self._schema is None or not rows.schema.equals(self._schema[0]):
            self._schema = rows.schema, self._save(rows.schema.serialize())
        return self._save(rows.serialize()), self._schema[1]

    def _save(self, data: Any) -> Place:
        if self._end + len(data) > self._reserved:
            self._reserve(self._end + len(data))
        write_at(self._writing[0], self._end, data)
        self._end += len(data)
        return self._end - len(data), len(data), zlib_ng.crc32(data)

    def _reserve(self, least: int) -> None:
        """Makes its file longer than `least` bytes, or raises OSError. Other variants make way, oldest first."""
        if self.full or self._variant is None or least > self._limit:
            raise no_room()
        for suffix in (".rows", ".index")[len(self._writing) :]:
            self._indexed[self._own] = 0
            self._writing.append(os.open(self._path(self._own, suffix), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        size = least + min(RESERVE_BYTES, self._limit // 256)
        os.truncate(self._path(self._own, ".rows"), size)  # by its path, which is gone if the cache has been cleared

        def has_room() -> bool:
            used = sum(map(folders.size_of, folders.variants(self._home)))
            return used <= self._limit and free_bytes(self._home) >= size - self._end

        if not folders.make_room(self._home, self._variant, has_room):
            os.ftruncate(self._writing[0], self._reserved)
            raise no_room()
        self._reserved = size


def _plain(report: Report) -> list[Any]:
    """As JSON holds it. A pickle would let whoever can write the file run code."""
    errors, edges = list(map(message_of, report.errors)), report.all_edges().tolist() if report.edges else []
    return [report.skipped, errors, edges, report.records, report.undecoded, report.ignored, report.counts]


def _report_from(plain: list[Any]) -> Report:
    skipped, errors, edges, records, undecoded, ignored, counts = plain
    found = [np.array(edges, np.int64)] if edges else []
    return Report(skipped, list(map(DataError, errors)), found, records, undecoded, ignored, Counter(counts))
