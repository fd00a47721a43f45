"""The form in which rows go into Ray's object store. Reading one gives the rows back."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from raydata_feed.columns.joining import trimmed
from raydata_feed.columns.origin import Rows

MANY_COLUMNS = 12  # from here on, one more copy costs less than pickling each column,
LARGE_COLUMN_BYTES = 512 << 10  # unless they are this large


def storable(output: Rows | list[Rows]) -> Any:
    if isinstance(output, list):
        return [storable(rows) for rows in output]
    columns = output.num_columns
    if columns >= MANY_COLUMNS and output.get_total_buffer_size() < columns * LARGE_COLUMN_BYTES:
        return _Message(output)
    return trimmed(output)


class _Message:
    def __init__(self, rows: Rows):
        self._rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _read, (self._rows.schema.serialize().to_pybytes(), self._rows.serialize())


def _read(schema: bytes, message: pa.Buffer) -> Rows:
    return pa.ipc.read_record_batch(message, pa.ipc.read_schema(pa.py_buffer(schema)))
