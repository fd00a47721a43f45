"""Holds a wide row group's decoded rows in a temporary file, so that no decoder stays open for each of its columns."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import PerSchema, running_total
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import FeedError, Option
from raydata_feed.storage.base import Ints

SLAB_COLUMNS = 32
_IN_MEMORY_BYTES = 3 << 20  # enough for a row group of one batch


class _Slab(NamedTuple):
    """Where the batches of some columns lie. Batch i has the rows and the bytes from entry i up to entry i + 1."""

    rows: Ints
    offsets: Ints

    def batches(self, start: int, stop: int) -> range:
        """Those that hold these rows."""
        return range(int(self.rows.searchsorted(start, "right")) - 1, int(self.rows.searchsorted(stop)))


@PerSchema
def _shared_schemas(schema: pa.Schema) -> tuple[pa.Schema, list[pa.Schema]]:
    """The schema and its slabs' schemas, in one copy for all row groups."""
    fields = list(schema)
    return schema, [pa.schema(fields[start : start + SLAB_COLUMNS]) for start in range(0, len(fields), SLAB_COLUMNS)]


class Spill:
    """It is written a slab of SLAB_COLUMNS at a time, and read by rows. The file has no name, so none is left."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._slabs: list[_Slab] = []
        self._fields: list[pa.Field] = []
        self._schemas: tuple[pa.Schema, list[pa.Schema]] | None = None

    def write(self, batches: Iterable[Rows]) -> int:
        """Adds the next slab, whose columns hold no dictionaries. Returns its number of rows."""
        counts: list[int] = []
        offsets = [self._file.tell()]
        for rows in batches:
            if not counts:
                self._fields += rows.schema
            counts.append(rows.num_rows)
            try:
                offsets.append(offsets[-1] + self._file.write(rows.serialize()))
                self._file.flush()
            except OSError as error:
                raise FeedError(
                    f"a Parquet row group with many columns cannot be decoded into {tempfile.gettempdir()} ({error}); "
                    "make room there, set TMPDIR to another folder, or name fewer columns in " + Option("columns")
                ) from None
        self._slabs.append(_Slab(running_total(counts), np.array(offsets, np.int64)))
        return sum(counts)

    def size(self, start: int, stop: int) -> int:
        """The bytes that `read` fetches for these rows."""
        spans = ((slab.offsets, slab.batches(start, stop)) for slab in self._slabs)
        return sum(int(offsets[batches.stop] - offsets[batches.start]) for offsets, batches in spans)

    def read(self, start: int, stop: int) -> Rows:
        if self._schemas is None:
            self._schemas, self._fields = _shared_schemas(pa.schema(self._fields)), []
        whole, schemas = self._schemas
        columns = []
        for slab, schema in zip(self._slabs, schemas, strict=True):
            parts = []
            for batch in slab.batches(start, stop):
                message = pa.allocate_buffer(int(slab.offsets[batch + 1] - slab.offsets[batch]))
                self._file.seek(int(slab.offsets[batch]))
                self._file.readinto(message)
                first = int(slab.rows[batch])
                rows = pa.ipc.read_record_batch(message, schema)
                parts.append(rows.slice(max(start - first, 0), stop - max(start, first)))
            columns += (parts[0] if len(parts) == 1 else pa.concat_batches(parts)).columns
        return pa.RecordBatch.from_arrays(columns, schema=whole)

    def close(self) -> None:
        self._file.close()
