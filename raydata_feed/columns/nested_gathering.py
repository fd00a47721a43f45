"""Reorders the rows of a column that the compiled gather does not take whole, such as a list of messages."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns.buffers import is_bytes, items_of, ragged, running_total, wrap

Cuts = Sequence[NDArray[np.uint32]]  # for each chunk, its rows among those of all the pieces


def gather_nested(
    pieces: Sequence[pa.Array], cuts: Cuts, past_cache: bool, allocate: Callable[[int], pa.Buffer]
) -> list[pa.Array]:
    """An array for each cut. Text within lists and structs is copied once, with no joining of the pieces."""
    type, complete = pieces[0].type, not any(piece.null_count for piece in pieces)
    if complete and is_bytes(type) and all(map(len, cuts)):
        exported = tuple(pa.RecordBatch.from_arrays([piece], [""]).__arrow_c_array__() for piece in pieces)
        made = [_native.gather_column(exported, 0, cut, len(cut), past_cache, allocate) or () for cut in cuts]
        return [pa.Array.from_buffers(type, len(cut), [None, *its]) for cut, its in zip(cuts, made, strict=True)]
    if complete and pa.types.is_struct(type) and _holds_bytes(type):
        fields = [
            gather_nested([piece.field(index) for piece in pieces], cuts, past_cache, allocate)
            for index in range(type.num_fields)
        ]
        return [pa.Array.from_buffers(type, len(its[0]), [None], children=its) for its in zip(*fields, strict=True)]
    if complete and pa.types.is_large_list(type) and _holds_bytes(type):
        offsets, items = zip(*map(items_of, pieces), strict=True)
        if sum(map(len, items)) < 1 << 32:
            lengths = np.concatenate([np.diff(each) for each in offsets])
            starts = running_total(lengths)
            chunks = gather_nested(items, [_runs(starts[cut], lengths[cut]) for cut in cuts], past_cache, allocate)
            return [ragged(lengths[cut], chunk) for cut, chunk in zip(cuts, chunks, strict=True)]
    joined = pa.concat_arrays(pieces)
    return [joined.take(wrap(cut)) for cut in cuts]


def _holds_bytes(type: pa.DataType) -> bool:
    return is_bytes(type) or any(_holds_bytes(type.field(index).type) for index in range(type.num_fields))


def _runs(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.uint32]:
    """The indices in each run, one run after another."""
    places = running_total(lengths)
    return (np.repeat(starts - places[:-1], lengths) + np.arange(places[-1])).astype(np.uint32)
