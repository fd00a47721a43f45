"""Ragged columns made into tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.buffers import (
    allocate,
    is_bytes,
    is_list,
    number_dtype,
    offsets_of,
    tensor,
    validity,
    values_of,
    wrap,
)
from raydata_feed.columns.casts import cast
from raydata_feed.columns.infer import from_values


def dimensions(type: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """The size of each dimension of one value, None where it is ragged, and the type of its items."""
    sizes = []
    while is_list(type):
        sizes.append(getattr(type, "list_size", None))
        type = type.value_type
    return sizes, type


def lengths(array: pa.Array) -> NDArray[np.int64]:
    """The length of each list; zero for a missing one."""
    found, valid = np.diff(offsets_of(array)), validity(array)
    return found if valid is None else found * valid


def filling(value: Any, item: pa.DataType) -> pa.Array | None:
    """`value` as an array of one `item`, or None if it does not fit. For None it is zero, empty text or missing."""
    dtype = number_dtype(item)
    rounds = dtype is not None and dtype.kind == "f" and isinstance(value, int | float)
    if dtype is not None and (value is None or (rounds and not float(np.finfo(dtype).max) < abs(value) < np.inf)):
        return wrap(np.array([value or 0], dtype))
    if dtype is not None and dtype.kind == "b" and value in (0, 1):
        return wrap(np.array([value], dtype))
    if value is None and not is_bytes(item):
        return pa.nulls(1, item)
    if pa.types.is_large_binary(item) and not isinstance(value, bytes):
        value = str(value or "").encode()
    try:
        return cast(from_values(["" if value is None else value], item), item)
    except (TypeError, ValueError):
        return None


def pad(array: pa.Array, sizes: Sequence[int | None], fill: pa.Array) -> pa.Array:
    """Pads each dimension at its end with `fill[0]`, to its size or, for None, to the longest. None may be longer."""
    shape = [len(array)]
    starts, counts = offsets_of(array)[:-1], lengths(array)
    for axis, size in enumerate(sizes):
        shape.append(int(counts.max(initial=0)) if size is None else size)
        array = array.values
        if (dtype := _plain_dtype(array)) is not None:
            values = _runs(values_of(array, dtype), starts, counts, shape[-1], values_of(fill, dtype))
            return tensor(wrap(values), shape)
        # Only the items that these rows cover, since `array` may be the whole of a large chunk's.
        low = int(starts[counts > 0].min(initial=len(array)))
        array = array.slice(low, int((starts + counts)[counts > 0].max(initial=low)) - low)
        blank = np.array([len(array)])
        index = _runs(np.arange(len(array)), (starts - low) * (counts > 0), counts, shape[-1], blank)
        if axis + 1 < len(sizes):
            starts, counts = offsets_of(array)[index], np.append(lengths(array), 0)[index]
    return tensor(pa.concat_arrays([array, fill]).take(wrap(index)), shape)


def is_flat(array: pa.Array) -> bool:
    """Whether `pad_each` takes it: lists of numbers, with nothing missing."""
    return not array.null_count and _plain_dtype(array.values) is not None


def pad_each(
    array: pa.Array, rows: int, size: int | None, fill: pa.Array
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Each run of `rows` rows as `pad` and `lengths` give it, in numpy, at a fraction of their cost a call."""
    dtype = number_dtype(fill.type)
    assert dtype is not None
    values, offsets = values_of(array.values, dtype), offsets_of(array)
    counts, places = np.diff(offsets).reshape(-1, rows), offsets * dtype.itemsize
    widths = counts.max(axis=1).tolist() if size is None else [size] * len(counts)
    blank = values_of(fill, dtype).repeat(max(widths))
    # Not through `_runs`, which would work out the places and the blank again for each batch.
    for first, width, found in zip(range(0, len(array), rows), widths, counts, strict=True):
        out = allocate((rows, width), dtype)
        _native.pad_runs(values, places[first : first + rows], places[first + 1 : first + rows + 1], blank[:width], out)
        yield out, found


def _plain_dtype(items: pa.Array) -> np.dtype[Any] | None:
    """The dtype of items that can be copied as bytes. Booleans are bits, and so is what marks a missing value."""
    return None if items.null_count or pa.types.is_boolean(items.type) else number_dtype(items.type)


def _runs(
    values: NDArray[Any], starts: NDArray[np.int64], counts: NDArray[np.int64], width: int, fill: NDArray[Any]
) -> NDArray[Any]:
    """Each run of `values`, filled up to `width`, one after the other."""
    size, out = values.itemsize, allocate([len(starts) * width], values.dtype)
    _native.pad_runs(values, starts * size, (starts + counts) * size, fill.repeat(width), out)
    return out
