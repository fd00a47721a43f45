"""A hash of each row's values, which does not depend on the rows around it."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native, hashing
from raydata_feed.columns.buffers import (
    is_bytes,
    items_of,
    offsets_of,
    running_total,
    unsliced,
    validity,
    values_of,
    wrap,
)
from raydata_feed.columns.origin import Rows


def row_hashes(rows: Rows) -> NDArray[np.uint64]:
    """For rows with a normal schema, at least one column and no origin."""
    edges = np.arange(rows.num_rows + 1)
    return hashing.scramble(0, *(_sums(rows.column(name), edges) for name in sorted(rows.schema.names)))


def _sums(array: pa.Array, edges: NDArray[np.int64]) -> NDArray[np.int64]:
    """A checksum of each run of values between two edges. An empty run has 0, whatever its type."""
    type = array.type
    if array.null_count == len(array):
        return np.diff(edges)
    if (valid := validity(array)) is not None:
        kept = running_total(valid)[edges]
        return np.diff(edges - kept) + _sums(unsliced(array).filter(wrap(valid)), kept)
    if is_bytes(type):
        return _crcs(array.buffers()[2] or b"", offsets_of(array)[edges])
    if pa.types.is_struct(type):
        fields = (number * _sums(field, edges) for number, field in enumerate(array.flatten(), 1))
        return sum(fields, np.zeros(len(edges) - 1, np.int64))
    if pa.types.is_fixed_size_list(type):
        return _sums(array.flatten(), edges * type.list_size)
    if pa.types.is_nested(type):
        offsets, items = items_of(array)
        return _sums(items, offsets[edges])
    values = values_of(array, np.bool_ if pa.types.is_boolean(type) else f"V{type.byte_width}")
    return _crcs(values.view(np.uint8), edges * values.itemsize)


def _crcs(buffer: Any, edges: NDArray[np.int64]) -> NDArray[np.int64]:
    data: Any = memoryview(buffer)
    crcs = [_native.masked_crc32c(data[start:stop]) for start, stop in pairwise(edges.tolist())]
    return np.array(crcs, np.int64) - _native.masked_crc32c(b"")
