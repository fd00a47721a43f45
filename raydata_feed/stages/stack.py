"""The stage that joins columns of numbers into one tensor."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import Mask, allocate, number_dtype, tensor, tensor_items, values_of, wrap
from raydata_feed.columns.origin import OFFSET, SHARD, Rows
from raydata_feed.columns.padding import dimensions, filling
from raydata_feed.stages.cast import Cast, as_number_dtype
from raydata_feed.stages.column_stage import ColumnStage, new_column_name
from raydata_feed.stages.stage import Context

_RUN_BYTES = 2 << 20  # of the result that is written at a time, so that it stays in the processor's cache


class _Plan(NamedTuple):
    schema: pa.Schema  # of the rows that it is for
    shape: list[int]  # of one column's value
    dtype: np.dtype[Any]
    fill: Any
    plain: dict[str, np.dtype[Any] | None]  # by column, its dtype if it has single numbers that need no check
    kept: list[str]  # the other columns, and the first of those that are stacked


class Stack(ColumnStage):
    """Replaces n columns of one shape with a tensor of (n, *shape), which stands where the first of them stood."""

    kind = "stack"
    typed_by_schema = True

    def __init__(self, columns: list[str], into: str, dtype: object, fill: float | None):
        self.columns, self.into = columns, new_column_name(into)
        found = as_number_dtype(dtype)
        if dtype is not None and found is None:
            raise ValueError(f'dtype is {dtype!r}; it must be a number\'s, such as "float32"')
        if fill is not None and not isinstance(fill, numbers.Real | np.bool_):
            raise TypeError(f"fill is {fill!r}; it must be a number, or None to leave missing values missing")
        self.fill = fill.item() if isinstance(fill, np.generic) else fill
        self.dtype = None if found is None else found.newbyteorder("=")

    def arguments(self) -> dict[str, object]:
        dtype = None if self.dtype is None else self.dtype.name
        return {"columns": self.columns, "into": self.into, "dtype": dtype, "fill": self.fill}

    def passes_on(self, column: str) -> bool:
        return column not in (*self.columns, self.into)

    def check(self, schema: pa.Schema) -> None:
        self._shape(schema)
        self._filling(self._dtype(schema))
        if self.into in schema.names and self.into not in self.columns:
            raise ValueError(f"stack makes the column {self.into!r}, which the rows have already. Choose another name")

    def transform(self, rows: Rows, context: Context) -> Rows:
        plan = context.state.get("plan")
        if not (isinstance(plan, _Plan) and rows.schema.equals(plan.schema)):
            plan = context.state["plan"] = self._plan(rows.schema, context.schema)
        shape = (rows.num_rows, len(self.columns), *plan.shape)
        out, present = allocate(shape, plan.dtype), None
        parts = []
        for place, (name, own) in enumerate(plan.plain.items()):
            column = rows.column(name)
            if own is not None and not column.null_count:
                parts.append(values_of(column, own))
                continue
            values, valid = self._values(rows, name, plan, context)
            parts.append(values)
            if valid is not None:
                present = np.ones(shape, np.bool_) if present is None else present
                present[:, place] = valid.reshape(len(out), *plan.shape)
        try:
            _interleave(parts, out)
        except FloatingPointError:
            Cast(dict.fromkeys(self.columns, plan.dtype)).transform(rows, context)  # it names the value and its place
            raise
        stacked = tensor(wrap(out.reshape(-1), None if present is None else present.reshape(-1)), shape)
        return rows.select(plan.kept).set_column(plan.kept.index(self.columns[0]), self.into, stacked)

    def _plan(self, schema: pa.Schema, made: pa.Schema | None) -> _Plan:
        # A column that had no value in the sample must not change the dtype later.
        known = None if made is None else number_dtype(dimensions(made.field(self.into).type)[1])
        dtype, gone = self._dtype(schema) if known is None else known, set(self.columns[1:])
        kept = [name for name in schema.names if name not in gone]
        plain = {name: number_dtype(schema.field(name).type) for name in self.columns}
        for name, own in plain.items():
            if own is not None and (_may_not_fit(own, dtype) or (own.kind == "f" and self.fill is not None)):
                plain[name] = None
        return _Plan(schema, self._shape(schema), dtype, self._filling(dtype), plain, kept)

    def _values(self, rows: Rows, name: str, plan: _Plan, context: Context) -> tuple[NDArray[Any], Mask]:
        """A column's items, with the missing ones filled or else marked."""
        items, valid = tensor_items(rows.column(name))
        if (own := number_dtype(items.type)) is None:  # it has no value, and so no type
            values = np.zeros(rows.num_rows * math.prod(plan.shape), own := plan.dtype)
            valid = np.zeros(len(values), np.bool_)
        else:
            values = values_of(items, own)
        if self.fill is not None and own.kind == "f" and (lost := np.isnan(values)).any():
            valid = ~lost if valid is None else valid & ~lost
        if _may_not_fit(own, plan.dtype):
            column = tensor(wrap(values, valid), (rows.num_rows, *plan.shape))
            given = rows.select([SHARD, OFFSET]).add_column(0, name, column)
            cast = Cast({name: plan.dtype}).transform(given, context).column(0)
            values = values_of(tensor_items(cast)[0], plan.dtype)
        if valid is None or plan.fill is None:
            return values, valid
        return np.where(valid, values, plan.fill), None

    def _shape(self, schema: pa.Schema) -> list[int]:
        shapes: dict[tuple[Any, ...], str] = {}
        for name in self.columns:
            sizes, item = dimensions(type := self._type_of(schema, name))
            if None in sizes:
                raise ValueError(f"column {name!r} is ragged, but stack takes one shape. Pad it with map first")
            if number_dtype(item) is None and not pa.types.is_null(item):
                raise ValueError(f"column {name!r} is {type}, but stack takes numbers. Use hash or cast first")
            if not pa.types.is_null(type):
                shapes.setdefault(tuple(sizes), name)
        if len(shapes) > 1:
            (one, first), (other, second), *_ = shapes.items()
            raise ValueError(f"column {first!r} has the shape {one} and {second!r} has {other}, but stack takes one")
        return list(next(iter(shapes), ()))

    def _dtype(self, schema: pa.Schema) -> np.dtype[Any]:
        if self.dtype is not None:
            return self.dtype
        found = (number_dtype(dimensions(schema.field(name).type)[1]) for name in self.columns)
        dtypes = {dtype for dtype in found if dtype is not None} or {np.dtype(np.float64)}
        common = np.result_type(*dtypes)
        if common.kind == "f" and all(dtype.kind != "f" for dtype in dtypes):
            raise ValueError("stack was given signed integers and uint64, which no integer type holds. Pass dtype=")
        return common

    def _filling(self, dtype: np.dtype[Any]) -> Any:
        """What stands for a missing value, or None if that is to be marked as missing."""
        if self.fill is None:
            return dtype.type("nan") if dtype.kind == "f" else None
        if (found := filling(self.fill, pa.from_numpy_dtype(dtype))) is None:
            raise ValueError(f"fill is {self.fill!r}, which {dtype} cannot hold. Pass another, or a dtype= that does")
        return values_of(found, dtype)[0]


def _may_not_fit(own: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """As in `cast`, rounding to a float is no loss. An overflow there is found as the values are written."""
    return dtype.kind != "f" and not np.can_cast(own, dtype)


def _interleave(parts: list[NDArray[Any]], out: NDArray[Any]) -> None:
    """Writes the flat part i to `out[:, i]`. Raises FloatingPointError for a value beyond the largest of its floats."""
    size = math.prod(out.shape[2:])
    step = max(1, _RUN_BYTES // max(out[:1].nbytes, 1))
    room = allocate((len(parts), min(step, len(out)) * size + 16), out.dtype)  # rows of 4 KiB would share cache lines
    with np.errstate(over="raise", under="ignore", invalid="ignore"):
        for first in range(0, len(out), step):
            # Converting side by side and then transposing is quicker than writing each part with a stride.
            run = out[first : first + step]
            held = room[:, : len(run) * size]
            for place, part in enumerate(parts):
                held[place] = part if step >= len(out) else part[first * size : (first + step) * size]
            run[...] = held.reshape(len(parts), len(run), *out.shape[2:]).swapaxes(0, 1)
