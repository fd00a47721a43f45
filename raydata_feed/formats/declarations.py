"""What the readers of tables share of `types` and `defaults`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import validity, wrap
from raydata_feed.columns.casts import normal_type
from raydata_feed.errors import Option

_TEXT = ("str", "string", "object", "category")


def declared_type(given: Any) -> pa.DataType | None:
    """The type that a Python, numpy, pandas or pyarrow type, or its name, stands for. None if there is none."""
    if given is None:
        return None  # which numpy would take for float64
    try:
        if isinstance(given, pa.DataType):
            return normal_type(given)
        name = given if isinstance(given, str) else str(getattr(given, "name", ""))
        if given is object or name in _TEXT:
            return pa.large_string()
        if name.startswith(("Int", "UInt", "Float", "boolean")):  # pandas' names for types that allow missing values
            given = name.lower().removesuffix("ean")
        return normal_type(pa.from_numpy_dtype(np.dtype(given)))
    except (TypeError, ValueError, NotImplementedError):
        return None


def by_column(argument: str, values: object, columns: Sequence[str] | None) -> Mapping[str, Any]:
    """A dict by column name, from one or from a list in the order of `columns`."""
    if values is None or isinstance(values, Mapping):
        return values or {}
    if not isinstance(values, list | tuple) or columns is None:
        rule = "it must be a dict by column name, or a list with an entry for each of " + Option("columns")
        raise TypeError(f"{argument} is {values!r}; " + rule)
    if len(values) != len(columns):
        raise ValueError(f"{argument} has {len(values)} entries; it needs one for each of the columns {list(columns)}")
    return dict(zip(columns, values, strict=True))


def with_default(column: pa.Array, default: pa.Array) -> pa.Array:
    """The column, of any type, with the one value of `default` in place of each null."""
    if (valid := validity(column)) is None:
        return column
    return pa.concat_arrays([column, default]).take(wrap(np.where(valid, np.arange(len(column)), len(column))))
