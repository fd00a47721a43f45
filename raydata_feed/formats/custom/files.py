"""Files of any format, which a user's function reads from their start.

1. The planner cuts a file by bytes, but the function gives only rows. So row `i` is taken to start at byte
   `i * row_bytes`, and the last block has all rows that are left. `row_bytes` is estimated once, and a checkpoint is
   bound to it. A poor estimate makes the shuffle less even, and loses no row.
2. A file is a stream, like a compressed one. A file of a few rows is read whole instead, with its first block.
3. An edited function may give other rows under the same numbers. So a row's offset holds a hash of its values above
   its number, and the digest in a position sees the edit. Under a shuffle that is not enough, since a file can be
   under way and have no row in the position's window. There the digest covers the function's code too.
"""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from raydata_feed import ordering
from raydata_feed.columns.from_python import from_rows
from raydata_feed.columns.origin import Rows, visible, with_origin
from raydata_feed.columns.row_hashes import row_hashes
from raydata_feed.columns.types import unify
from raydata_feed.errors import DataError
from raydata_feed.formats.custom.code import code_digest
from raydata_feed.formats.custom.items import blamed, kept_row
from raydata_feed.formats.file_source import FileSource, OnError
from raydata_feed.formats.signatures import refuse_pointers
from raydata_feed.formats.source import Block, Report, Sample, Shards, Stream
from raydata_feed.storage.base import Storage
from raydata_feed.storage.compression import spread
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.seekable import SeekableFile

FileFunction: TypeAlias = Callable[[BinaryIO], Iterable[Any]]
_Row: TypeAlias = tuple[int, int, dict[str, Any], int]  # its shard, number, values and size

RUN_ROWS, RUN_BYTES = 2048, 2 << 20  # that are converted at once, and that each open stream may hold
NUMBER_BITS = 40  # of an offset; the others hold a hash


class _WatchedFile(SeekableFile):
    """Notes the sectors that the opening thread reads. What other threads read ahead depends on timing."""

    def __init__(self, storage: Storage, shard: int):
        super().__init__(storage, shard)
        self._thread = threading.get_ident()
        self.sectors: set[int] = set()

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if threading.get_ident() == self._thread and count:
            self.sectors.update(
                range(start // ordering.SECTOR_BYTES, math.ceil((start + count) / ordering.SECTOR_BYTES))
            )
        return count


class _Head(NamedTuple):
    rows: list[_Row]  # a file's first
    size: int  # of the file
    total: float  # an estimate of all its rows


class FunctionSource(FileSource):
    kind = "from_files"
    user_code = True

    def __init__(self, paths: Paths, fn: FileFunction, *, on_error: OnError, key_column: str | None):
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}; it must be a function that yields the rows of one file")
        super().__init__(paths, on_error=on_error, key_column=key_column)
        self._fn, self.code = fn, code_digest(fn)
        self._label = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        sizes = np.maximum(self.storage.sizes, 1)  # the function decides what an empty file holds
        heads = self._heads()
        rows = [row for head in heads for row in head.rows]
        self._columns = self._infer(rows) if rows else pa.schema([("item", pa.null())])
        self.set_columns(self._columns)
        estimate = sum(head.size for head in heads) / sum(head.total for head in heads) if heads else 1024
        fraction, exponent = math.frexp(estimate)
        self.row_bytes = math.ldexp(math.floor(fraction * 32) / 32, exponent)  # a small change then seldom shows
        self.shards = Shards(self.names, sizes, sizes > ordering.WHOLE_FILE_ROWS * self.row_bytes)
        self._sample = self._convert(rows, None)

    def check_formats(self) -> None:
        """The function may read any format."""
        refuse_pointers(self.storage)

    def arguments(self) -> dict[str, object]:
        return {"row_bytes": self.row_bytes}

    def row_numbers(self, offsets: np.typing.NDArray[np.int64]) -> np.typing.NDArray[np.int64]:
        return offsets % (1 << NUMBER_BITS)

    def sample(self) -> Sample:
        return Sample(self._sample, self._sample.num_rows * self.row_bytes)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        files = (self.rows_of(block.shard, lambda: report) for block in blocks if not block.start)
        return self.batches(chain.from_iterable(files), report)

    def stream(self, segment: Block) -> Stream:
        return _FileStream(self, segment.shard)

    def place(self, shard: int, offset: int) -> tuple[str | None, int]:
        return self.storage.paths[shard], offset % (1 << NUMBER_BITS)

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(f"row {offset % (1 << NUMBER_BITS)}: {cause}", self.storage.paths[shard])

    def rows_of(self, shard: int, report: Callable[[], Report], file: SeekableFile | None = None) -> Generator[_Row]:
        """A file's rows. An exception in the function ends them, and is raised or goes to the report of that moment."""
        file, number = file or SeekableFile(self.storage, shard), 0
        with io.BufferedReader(file, ordering.SECTOR_BYTES) as buffered:
            try:
                items = self._fn(buffered)
                if items is None or isinstance(items, Mapping | str | bytes):
                    raise TypeError(f"it returned a {type(items).__name__}. Yield each row, or return a list of them")
                for item in items:
                    if file.failure:
                        break
                    yield shard, number, *kept_row(item)
                    number += 1
            except Exception as failure:
                if not file.failure:
                    self.storage.confirm(shard)
                    error = blamed(partial(self.error, shard, number), self._label, failure)
                    if self.on_error == "raise" or isinstance(failure, MemoryError):  # which may not recur
                        raise error from None
                    report().skip(DataError(f"{error.cause}; the rest of this file is lost", error.path))
            finally:
                items = ()  # a generator closes what it has opened while the file is still there
        if file.failure:
            raise file.failure

    def batches(self, rows: Iterable[_Row], report: Report) -> Iterator[Rows]:
        run: list[_Row] = []
        size = 0
        for row in rows:
            run.append(row)
            size += row[3]
            if size >= RUN_BYTES or len(run) >= RUN_ROWS:
                made, run, size = self._convert(run, report), [], 0
                yield made
        if run:
            yield self._convert(run, report)

    def _convert(self, run: list[_Row], report: Report | None) -> Rows:
        """Without a report, rows that do not fit the columns are left out."""
        try:
            rows = from_rows([row[2] for row in run], self._columns)
        except (TypeError, ValueError):
            run = [row for row in run if self._fits(row, self._columns, report)]
            rows = from_rows([row[2] for row in run], self._columns)
        shards, numbers = (np.array([row[index] for row in run], np.int64) for index in (0, 1))
        hashes = (row_hashes(rows) >> np.uint64(NUMBER_BITS + 1)).astype(np.int64)
        return with_origin(visible(self.finish(rows, shards, numbers)), shards, hashes << NUMBER_BITS | numbers)

    def _fits(self, row: _Row, columns: pa.Schema | None, report: Report | None) -> bool:
        try:
            from_rows([row[2]], columns)
        except (TypeError, ValueError) as error:
            if report is not None:
                self.reject(row[0], row[1], str(error), report)
            return False
        return True

    def _infer(self, rows: list[_Row]) -> pa.Schema:
        """The columns of these rows or, if they disagree, of those that agree with the first sound one."""
        with suppress(TypeError, ValueError):
            return from_rows([row[2] for row in rows]).schema
        first = next((row for row in rows if self._fits(row, None, Report())), None)
        if first is None:
            raise self.error(*rows[0][:2], "none of the first rows can be stored. Leave out on_error to see why")
        columns = from_rows([first[2]]).schema
        for row in rows:
            with suppress(TypeError, ValueError):
                columns = unify([columns, from_rows([row[2]]).schema], any_shape=True)
        return columns

    def _heads(self) -> list[_Head]:
        """Those of the largest file and a few others; failing that, of the first file that has a row."""
        shards = np.arange(len(self.names))
        chosen = sorted({*spread(shards, ordering.CUSTOM_SAMPLE_SHARDS - 1).tolist(), int(self.storage.sizes.argmax())})
        errors = Report()
        heads = [head for shard in chosen if (head := self._head(shard, errors)).rows]
        for shard in np.setdiff1d(shards, chosen).tolist():
            if heads or (errors.errors and self.on_error == "raise"):
                break
            heads = [head] if (head := self._head(shard, errors)).rows else []
        if errors.errors and not heads:
            raise errors.errors[0]
        return heads

    def _head(self, shard: int, errors: Report) -> _Head:
        """Estimates a file's rows by the pace at which the function reads on, or else by their decoded size."""
        file, size = _WatchedFile(self.storage, shard), max(int(self.storage.sizes[shard]), 1)
        sample: list[_Row] = []
        count = decoded = 0
        steps: dict[int, int] = {}  # by the bytes read so far, the first row that came after them
        try:
            with closing(self.rows_of(shard, lambda: errors, file)) as rows:
                for count, row in enumerate(rows, 1):
                    if count <= ordering.CUSTOM_SAMPLE_ROWS and decoded < ordering.CUSTOM_SAMPLE_BYTES:
                        sample.append(row)
                    decoded += row[3]
                    steps.setdefault(read := len(file.sectors) * ordering.SECTOR_BYTES, count)
                    seen_enough = (
                        len(steps) > 2
                        or not 0 < read < size
                        or count >= ordering.PACE_ROWS
                        or decoded >= ordering.PACE_BYTES
                    )
                    if count > len(sample) and seen_enough:
                        break
                else:
                    return _Head(sample, size, count)
        except DataError as error:  # it is raised when the file is read for an epoch
            errors.skip(error)
            if not count:
                return _Head([], size, 0)
        first, last = min(steps), max(steps)
        if last > first:
            return _Head(sample, size, max(count, size * (steps[last] - 1) / (last - first)))
        return _Head(sample, size, size * count / min(decoded or 1, last or size, size))


class _FileStream(Stream):
    def __init__(self, source: FunctionSource, shard: int):
        self._source, self._size = source, int(source.shards.sizes[shard])
        self._report, self._count = Report(), 0
        self._rows = source.rows_of(shard, lambda: self._report)

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        self._report = report
        return self._source.batches(self._until(stop), report)

    def skip(self, stop: int) -> None:
        self._report = Report()  # what is skipped here was counted when this part was first read
        for _ in self._until(stop):
            pass

    def close(self) -> None:
        self._rows.close()

    def _until(self, stop: int) -> Iterator[_Row]:
        before, self._count = self._count, math.ceil(stop / self._source.row_bytes)
        return self._rows if stop >= self._size else islice(self._rows, self._count - before)
