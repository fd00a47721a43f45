"""The form in which rows go into Ray's object store. Reading one gives the rows back."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from raydata_feed.columns.origin import Rows

MANY_COLUMNS = 12  # from here on, one more copy costs less than pickling each column,
LARGE_COLUMN = 512 << 10  # unless they have this many bytes each


def storable(output: Rows | list[Rows]) -> Any:
    if isinstance(output, list):
        return [storable(rows) for rows in output]
    size = output.get_total_buffer_size()
    if output.num_columns >= MANY_COLUMNS and size < LARGE_COLUMN * output.num_columns:
        return _Message(output)
    # A slice would be stored with the whole of its parent's buffers.
    return pa.concat_batches([output]) if size > 1.1 * output.nbytes + 4096 else output


class _Message:
    def __init__(self, rows: Rows):
        self._rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _read, (self._rows.schema.serialize().to_pybytes(), self._rows.serialize())


def _read(schema: bytes, message: pa.Buffer) -> Rows:
    return pa.ipc.read_record_batch(message, pa.ipc.read_schema(pa.py_buffer(schema)))
