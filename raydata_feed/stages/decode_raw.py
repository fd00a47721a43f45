"""Reads a column of bytes as numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import checks
from raydata_feed.columns.buffers import offsets_of, ragged, spread, tensor, validity, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.tfrecord.features import MOST_VALUES
from raydata_feed.stages.cast import as_number_dtype
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context


class DecodeRaw(ColumnStage):
    """The result's type follows from the arguments alone: ragged with no shape or one that starts with -1."""

    kind = "decode_raw"
    typed_by_schema = True

    def __init__(self, column: str, dtype: DTypeLike, shape: int | Sequence[int] | None = None):
        number = as_number_dtype(dtype)
        if number is None:
            raise ValueError(f'dtype is {dtype!r}; it must be a number\'s, such as "uint8", "float32" or ">i2"')
        self.column, self.dtype = column_name(column), number
        given: Any = -1 if shape is None else shape
        sizes = given if isinstance(given, Sequence | np.ndarray) else [given]
        self.shape = tuple(checks.whole("a size in shape", size) for size in sizes)
        self.ragged = self.shape[:1] == (-1,)
        self.cell = self.shape[self.ragged :]
        if min(self.cell, default=1) < 1 or math.prod(self.cell) > MOST_VALUES:
            raise ValueError(
                f"shape is {shape!r}; its sizes must be positive and hold at most {MOST_VALUES:,} values, "
                "though the first may be -1 for a length that varies"
            )

    def check(self, schema: pa.Schema) -> None:
        self._check_bytes(schema, self.column)

    def transform(self, rows: Rows, context: Context) -> Rows:
        column = rows.column(self.column).cast(pa.large_binary())
        valid = validity(column)
        present = column if valid is None else column.drop_null()
        offsets = offsets_of(present)
        lengths, width = np.diff(offsets), math.prod(self.cell) * self.dtype.itemsize
        wrong = np.flatnonzero(lengths % width if self.ragged else lengths != width)
        if len(wrong):
            index = int(wrong[0] if valid is None else np.flatnonzero(valid)[wrong[0]])
            raise context.error(rows, index, self._cause(int(lengths[wrong[0]]), width))
        data = np.frombuffer(present.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        # Copied, since bytes may start at any address and in either byte order.
        numbers = data != 0 if self.dtype.kind == "b" else data.view(self.dtype).astype(self.dtype.newbyteorder("="))
        cells = tensor(wrap(numbers), (len(data) // width, *self.cell))
        decoded = spread(ragged(lengths // width, cells) if self.ragged else cells, valid)
        return rows.set_column(rows.schema.get_field_index(self.column), self.column, decoded)

    def _cause(self, length: int, width: int) -> str:
        what = self.dtype.name if self.shape == (-1,) else f"{self.dtype.name} of shape {self.shape}"
        fix = "" if self.ragged else ", or leave shape out if the length varies"
        return (
            f"column {self.column!r} has {length:,} bytes, but decode_raw as {what} takes "
            f"{'a multiple of ' if self.ragged else ''}{width:,}; check the dtype and shape{fix}"
        )
