"""Batches as dicts of numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import PerSchema
from raydata_feed.columns.from_python import from_table
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.ragged import to_ragged
from raydata_feed.columns.to_numpy import to_numpy, to_rows, unmasked
from raydata_feed.loader.outputs.output import Output, Run, map_leaves


class Arrays(Output):
    def rows(self, rows: Rows) -> list[Any]:
        return to_rows(rows)

    def batches(self, rows: Rows, count: int) -> list[Any]:
        if self.ragged == "objects" or not (lists := _lists(rows.schema)):
            return self._arrays(rows, count)
        edges = np.arange(count + 1) * (rows.num_rows // count)
        others, names = self._arrays(rows.drop_columns(lists), count), rows.schema.names
        columns = {name: to_ragged(rows.column(name), edges) for name in lists}
        batches = (
            {name: columns[name][index] if name in columns else others[index][name] for name in names}
            for index in range(count)
        )
        return Run(batches, others.blocks)

    def _arrays(self, rows: Rows, count: int) -> Run:
        columns = to_numpy(rows, owned=True)
        # Iterating over a reshaped array is numpy's quickest way to make many views.
        stacked = [column.reshape(count, rows.num_rows // count, *column.shape[1:]) for column in columns.values()]
        # A mask comes only with a batch's own missing values, whatever else its lease held.
        runs = [map(unmasked, column) if type(column) is not np.ndarray else column for column in stacked]
        batches = [dict(zip(columns, views, strict=True)) for views in zip(*runs, strict=True)]
        blocks = columns.items() if self.on_device else ()
        return Run(batches, {name: [each] for name, each in blocks if type(each) is np.ndarray and _is_number(each)})

    def adopted(self, batch: Any) -> Any:
        if isinstance(batch, pa.Table | pa.RecordBatch):
            return self.batches(from_table(batch), 1)[0] if batch.num_columns else {}
        return batch

    def owned(self, batch: Any) -> Any:
        # A function may return the same array for every batch, or a view with strides.
        return map_leaves(batch, lambda leaf: leaf.copy(order="C") if isinstance(leaf, np.ndarray) else leaf)


FORMAT = Arrays


def _is_number(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf"


@PerSchema
def _lists(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if pa.types.is_large_list(field.type)]
