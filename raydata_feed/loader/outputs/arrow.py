"""Batches as Arrow tables."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from raydata_feed.columns.buffers import nests_tensors, unsliced
from raydata_feed.columns.from_python import from_columns
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.ragged import from_ragged
from raydata_feed.loader.outputs.output import Output


class Tables(Output):
    arrays = False

    def rows(self, rows: Rows) -> list[Any]:
        return self.batches(rows, rows.num_rows)

    def batches(self, rows: Rows, count: int) -> list[Any]:
        size = rows.num_rows // count
        starts = [index * size for index in range(count)]
        if nests_tensors(rows):
            return [pa.Table.from_batches([unsliced(rows.slice(start, size))]) for start in starts]
        table = pa.Table.from_batches([rows])
        return [table.slice(start, size) for start in starts]

    def adopted(self, batch: Any) -> Any:
        if not isinstance(batch, dict):
            return batch
        return pa.Table.from_batches([from_columns({name: from_ragged(column) for name, column in batch.items()})])


FORMAT = Tables
