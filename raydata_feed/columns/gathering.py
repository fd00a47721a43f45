"""Reorders the rows of many batches into chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.buffers import is_bytes, is_list, number_dtype, wrap
from raydata_feed.columns.joining import alike
from raydata_feed.columns.origin import Rows

CACHE_BYTES = 16 << 20  # a larger result would be gone from the processor's cache before it is read
EXPORTED_COLUMNS = 128  # at a time, since each takes up about a kilobyte for every batch


def gather(
    batches: Sequence[Rows],
    order: NDArray[np.uint32],
    chunk_rows: int,
    allocate: Callable[[int], pa.Buffer] = pa.allocate_buffer,
    cache_bytes: int = CACHE_BYTES,
) -> list[Rows]:
    """The batches' rows in `order`, cut into chunks that share no buffer."""
    batches = alike(batches)
    schema = batches[0].schema
    large = batches[0].nbytes * len(order) > cache_bytes * batches[0].num_rows
    cuts = [order[start : start + chunk_rows] for start in range(0, len(order), chunk_rows)]
    columns = []
    for index, type in enumerate(schema.types):
        if not (place := index % EXPORTED_COLUMNS):
            some = range(index, min(index + EXPORTED_COLUMNS, len(schema)))
            exported = tuple(
                (rows.select(some) if len(some) < len(schema) else rows).__arrow_c_array__() for rows in batches
            )
        made = _native.gather_column(exported, place, order, chunk_rows, large, allocate)
        if made is None:
            joined = pa.concat_arrays([rows.column(index) for rows in batches])
            columns.append([joined.take(wrap(cut)) for cut in cuts])
        else:
            columns.append([_array(type, len(cut), *made[number :: len(cuts)]) for number, cut in enumerate(cuts)])
    return [pa.RecordBatch.from_arrays(list(chunk), schema=schema) for chunk in zip(*columns, strict=True)]


def _array(type: pa.DataType, count: int, *buffers: pa.Buffer) -> pa.Array:
    """Wraps the items of numbers or tensors, or the offsets and items of ragged rows or text."""
    if number_dtype(type) is not None or is_bytes(type):
        return pa.Array.from_buffers(type, count, [None, *buffers])
    assert is_list(type)
    *offsets, items = buffers
    inner = int(np.frombuffer(offsets[0], np.int64)[-1]) if offsets else count * type.list_size
    return pa.Array.from_buffers(type, count, [None, *offsets], children=[_array(type.value_type, inner, items)])
