"""Batches as dicts of numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.from_python import from_table
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.to_numpy import to_numpy, to_rows, unmasked
from raydata_feed.loader.outputs.output import Output, map_leaves


class Arrays(Output):
    def rows(self, rows: Rows) -> list[Any]:
        return to_rows(rows)

    def batches(self, rows: Rows, count: int) -> list[Any]:
        columns = to_numpy(rows, owned=True)
        # Iterating over a reshaped array is numpy's quickest way to make many views.
        stacked = [column.reshape(count, rows.num_rows // count, *column.shape[1:]) for column in columns.values()]
        # A mask comes only with a batch's own missing values, whatever else its lease held.
        runs = [map(unmasked, column) if type(column) is not np.ndarray else column for column in stacked]
        return [dict(zip(columns, views, strict=True)) for views in zip(*runs, strict=True)]

    def adopted(self, batch: Any) -> Any:
        return to_numpy(from_table(batch)) if isinstance(batch, pa.Table | pa.RecordBatch) else batch

    def owned(self, batch: Any) -> Any:
        # A function may return the same array for every batch, or a view with strides.
        return map_leaves(batch, lambda leaf: leaf.copy(order="C") if isinstance(leaf, np.ndarray) else leaf)


FORMAT = Arrays
