"""Columns from values that lie in memory as numpy lays them out."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns import buffers
from raydata_feed.formats.records.framing import binary_column

_WIDE_FIELD = 512  # bytes, from which the compiled copy is quicker than numpy's
_TIME_UNITS = {  # Arrow's unit for each of numpy's that it can hold
    "M": {"Y": "D", "M": "D", "W": "D", "D": "D", "h": "s", "m": "s", "s": "s", "ms": "ms", "us": "us", "ns": "ns"},
    "m": {"W": "s", "D": "s", "h": "s", "m": "s", "s": "s", "ms": "ms", "us": "us", "ns": "ns"},
}


def fields_of(records: NDArray[Any]) -> dict[str, pa.Array]:
    """A column for each field of a structured array."""
    dtype, columns = records.dtype, {}
    for name in dtype.names or ():
        values, (field, offset, *_) = records[name], cast(Any, dtype.fields)[name]
        if _WIDE_FIELD <= field.itemsize < dtype.itemsize and records.flags.c_contiguous:
            starts = np.arange(offset, records.nbytes, dtype.itemsize)
            copy = binary_column(records.reshape(-1).view(np.uint8), starts, starts + field.itemsize).buffers()[2]
            values = np.ndarray(values.shape, values.dtype, copy)
        columns[name] = column_of(name, values)
    return columns


def column_of(name: str, values: NDArray[Any]) -> pa.Array:
    """Copies the values at most once, and not at all if they are contiguous and in this machine's byte order."""
    dtype, count = values.dtype, math.prod(values.shape)
    if dtype.names:
        fields = {
            field: column_of(f"{name}.{field}", values[field].reshape(count, *dtype[field].shape))
            for field in dtype.names
        }
        return buffers.tensor(buffers.struct(fields, count), values.shape)
    unit = _TIME_UNITS[dtype.kind].get(np.datetime_data(dtype)[0]) if dtype.kind in "Mm" else None
    if not dtype.itemsize or not (unit or dtype.kind in "biufSVU") or (dtype.kind == "f" and dtype.itemsize > 8):
        raise TypeError(
            f"the field {name!r} is {dtype}; it must be a boolean, an integer, a float of up to 64 bits, a time, "
            "text, or bytes of some length, such as 'S8' or 'V8'"
        )
    if not (values.flags.c_contiguous and values.flags.aligned and dtype.isnative):
        copy = buffers.allocate(values.shape, dtype.newbyteorder("="))
        copy[...] = values
        values = copy
    flat = values.reshape(-1)
    if dtype.kind in "SV":
        starts = np.arange(count) * dtype.itemsize
        lengths = np.strings.str_len(flat) if dtype.kind == "S" else dtype.itemsize
        items = binary_column(flat.view(np.uint8), starts, starts + lengths)
    elif dtype.kind == "U":
        items = buffers.strings(flat.tolist())
    elif unit:
        items = pa.array(flat.astype(f"{dtype.kind}8[{unit}]", copy=False))
    else:
        items = buffers.wrap(flat)
    return buffers.tensor(items, values.shape)
