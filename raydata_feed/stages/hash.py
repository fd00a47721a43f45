"""The stage that puts categories into buckets.

A value's bucket is `1 + murmur3(its bytes) % (buckets - 1)`, and an integer counts as its decimal digits, so that 7 and
"7" agree however a file's types were inferred. Bucket 0 is for a missing value, and for an empty one, which is how
CSV and TFRecord files write missing text. Models are trained on these numbers, so they must never change.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from raydata_feed import _native, checks
from raydata_feed.columns import buffers
from raydata_feed.columns.buffers import number_dtype, offsets_of, values_of, wrap
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.padding import dimensions
from raydata_feed.stages.column_stage import ColumnStage
from raydata_feed.stages.stage import Context

MOST_BUCKETS = 1 << 32
_TAKEN = (types.is_large_string, types.is_large_binary, types.is_fixed_size_binary, types.is_integer, types.is_null)


class Hash(ColumnStage):
    """Replaces each value with its bucket, inside tensors and ragged columns too. Nothing in the result is missing."""

    kind = "hash"
    typed_by_schema = True

    def __init__(self, columns: list[str], buckets: int | Sequence[int]):
        counts = list(buckets) if isinstance(buckets, list | tuple | np.ndarray) else [buckets] * len(columns)
        if len(counts) != len(columns):
            raise ValueError(f"buckets has {len(counts)} numbers for {len(columns)} columns. Give one, or one for each")
        self.buckets = {name: checks.whole("buckets", count, 2) for name, count in zip(columns, counts, strict=True)}
        if (most := max(self.buckets.values())) > MOST_BUCKETS:
            raise ValueError(f"buckets is {most}; it must be at most 2**32, since the hash has 32 bits")

    def arguments(self) -> dict[str, object]:
        return {"buckets": self.buckets}

    def passes_on(self, column: str) -> bool:
        return column not in self.buckets

    def check(self, schema: pa.Schema) -> None:
        for name in self.buckets:
            item = dimensions(type := self._type_of(schema, name))[1]
            if not any(is_taken(item) for is_taken in _TAKEN):
                raise ValueError(
                    f"column {name!r} is {type}, but hash takes text, bytes or integers. Convert it with cast or map"
                )

    def transform(self, rows: Rows, context: Context) -> Rows:
        names = rows.schema.names
        columns = [
            _hashed(column, self.buckets[name]) if name in self.buckets else column
            for name, column in zip(names, rows.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, names=names)


def _hashed(array: pa.Array, buckets: int) -> pa.Array:
    shape = [len(array)]
    items, valid = buffers.tensor_items(array, shape)
    type = items.type
    if types.is_large_list(type):
        lengths, inner = buffers.present_items(items)
        if valid is not None and lengths[~valid].any():  # lists within a tensor that is missing
            lengths, inner = lengths * valid, buffers.unsliced(inner).filter(wrap(np.repeat(valid, lengths)))
        return buffers.tensor(buffers.ragged(lengths, _hashed(inner, buckets)), shape)
    out = buffers.allocate([len(items)], np.int64)
    if (dtype := number_dtype(type)) is not None:
        wide = values_of(items, dtype).astype(f"{dtype.kind}8", copy=False)
        _native.bucket_integers(wide, dtype.kind == "i", buckets, out)
    elif items.null_count < len(items):
        items = items.cast(pa.large_binary()) if types.is_fixed_size_binary(type) else items
        _native.bucket_bytes(items.buffers()[2] or b"", offsets_of(items), buckets, out)
    if valid is not None:
        out *= valid
    return buffers.tensor(wrap(out), shape)
