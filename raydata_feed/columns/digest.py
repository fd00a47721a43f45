"""A digest of rows' values, whatever their storage."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import is_bytes, is_json, items_of, offsets_of, unsliced, validity, values_of, wrap
from raydata_feed.columns.casts import Misfit, typed
from raydata_feed.columns.origin import Rows


def digest(rows: Rows, as_structs: bool = False) -> str:
    """Covers every name and value of rows with a normal schema, in one pass over their memory.

    With `as_structs`, JSON that a struct could hold has that struct's digest, to which checkpoints are bound.
    """
    state = hashlib.sha256(repr((rows.num_rows, rows.schema.names)).encode())
    for column in rows.columns:
        for part in _parts(column, as_structs):
            state.update(part.nbytes.to_bytes(8, "little"))
            state.update(part.data)
    return state.hexdigest()[:32]


def _parts(array: pa.Array, as_structs: bool) -> Iterator[NDArray[Any]]:
    if as_structs and is_json(array.type):
        with suppress(Misfit):
            array = typed(array)
    if (valid := validity(array)) is not None:
        yield valid
        array = unsliced(array).filter(wrap(valid))
    type = array.type
    if not len(array):
        return
    if is_bytes(type):
        offsets = offsets_of(array)
        yield np.diff(offsets)
        yield np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    elif pa.types.is_struct(type):
        for field in array.flatten():
            yield from _parts(field, as_structs)
    elif pa.types.is_fixed_size_list(type):
        yield from _parts(array.values.slice(array.offset * type.list_size, len(array) * type.list_size), as_structs)
    elif pa.types.is_union(type):
        yield np.frombuffer(repr(array.to_pylist()).encode(), np.uint8)
    elif pa.types.is_nested(type):
        offsets, items = items_of(array)
        yield offsets
        yield from _parts(items, as_structs)
    else:
        yield values_of(array, np.bool_ if pa.types.is_boolean(type) else f"V{type.byte_width}").view(np.uint8)
