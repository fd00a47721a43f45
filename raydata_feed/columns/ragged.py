"""A ragged column as values and offsets, with no object for each row."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns import buffers
from raydata_feed.columns.from_python import from_columns
from raydata_feed.columns.to_numpy import to_numpy, unmasked


class Ragged(NamedTuple):
    """A batch's ragged column, with `ragged="offsets"`. Row i is `values[offsets[i] : offsets[i + 1]]`.

    `offsets` starts at 0, and has one entry more than the batch has rows. Where the rows are lists of lists, `values`
    is a `Ragged` too.
    """

    values: Any
    offsets: Any


def to_ragged(array: pa.Array, edges: NDArray[np.int64]) -> list[Any]:
    """The rows between each two edges, as a `Ragged` if they are lists. The caller must own the array's buffers.

    A missing list is empty, and its offset is masked.
    """
    bounds = list(pairwise(edges.tolist()))
    if not pa.types.is_large_list(array.type):
        values = to_numpy(pa.RecordBatch.from_arrays([array], ["values"]), owned=True)["values"]
        return [unmasked(values[start:stop]) for start, stop in bounds]
    if (valid := buffers.validity(array)) is None:
        offsets, items = buffers.items_of(array)
    else:
        lengths, items = buffers.present_items(array)
        offsets = buffers.running_total(lengths)
    firsts = offsets[edges]
    own = [offsets[start : stop + 1] - first for (start, stop), first in zip(bounds, firsts[:-1].tolist(), strict=True)]
    for index, (start, stop) in enumerate(() if valid is None else bounds):
        if valid is not None and not valid[start:stop].all():
            own[index] = np.ma.MaskedArray(own[index], np.append(~valid[start:stop], False))
    return list(map(Ragged, to_ragged(items, firsts), own))


def from_ragged(column: Any) -> Any:
    """A `Ragged` as an Arrow array. Any other column is returned as it is."""
    if not isinstance(column, Ragged):
        return column
    items = from_columns({"values": from_ragged(column.values)}).column(0)
    offsets, missing = np.asarray(column.offsets), np.ma.getmaskarray(column.offsets)[:-1]
    lengths = np.diff(offsets)
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(items) or (lengths < 0).any():
        raise ValueError(f"a Ragged has the offsets {offsets}; they must rise from 0 to its {len(items)} values")
    return buffers.ragged(lengths, items, ~missing if missing.any() else None)
