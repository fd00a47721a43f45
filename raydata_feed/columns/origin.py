"""Rows, and the two hidden columns that say where each came from.

A row's origin is its shard's index and its offset there: the byte offset of its record (after decompression), or its
row number where a format has no such thing. It places errors and keys random generators. A row that a stage made out
of several has a shard of `MADE` or below, which is a digest of what it was made of, and a hash for an offset. Users
never see these columns.

While `origins` reads, the shard's column is a struct that also holds each row's provenance. So whatever moves rows,
or leaves the hidden columns out of their size, does the same for the provenance.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.columns.buffers import running_total, wrap
from raydata_feed.columns.provenance import Ints, Provenance

Rows: TypeAlias = pa.RecordBatch

SHARD, OFFSET = "__shard__", "__offset__"
MADE = -1


def with_origin(rows: Rows, shards: NDArray[np.integer] | int, offsets: NDArray[np.integer]) -> Rows:
    """Appends the origin to rows that have none. `shards` is one index for all rows, or one for each."""
    indices = np.full(len(offsets), shards, np.int32) if np.ndim(shards) == 0 else np.asarray(shards, np.int32)
    rows = rows.append_column(SHARD, wrap(indices, type=pa.int32()))
    return rows.append_column(OFFSET, wrap(np.asarray(offsets, np.int64), type=pa.int64()))


def with_shards(rows: Rows, renumber: Callable[[NDArray[np.integer]], NDArray[np.integer]]) -> Rows:
    """The same rows, with other numbers for their shards."""
    if not has_origin(rows) or not rows.num_rows:
        return rows
    shards, offsets = origin(rows)
    return keep_provenance(rows, with_origin(visible(rows), renumber(shards), offsets))


def has_origin(rows: Rows) -> bool:
    return bool(rows.schema.get_field_index(OFFSET) >= 0)


def origin(rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Each row's shard and offset."""
    shards = rows.column(SHARD)
    if isinstance(shards, pa.StructArray):
        shards = shards.field(0)
    return np.from_dlpack(shards), np.from_dlpack(rows.column(OFFSET))  # type: ignore[return-value]


def counts_from(rows: Rows, places: Sequence[tuple[int, int]]) -> list[int]:
    """Of rows in file order, how many lie from each (shard, offset) up to the next."""
    if not rows.num_rows:
        return [0] * len(places)
    shards, offsets = (column.data for column in origin(rows))
    firsts = [bisect_left(range(len(shards)), place, key=lambda row: (shards[row], offsets[row])) for place in places]
    return [stop - start for start, stop in pairwise([*firsts, rows.num_rows])]


def origin_hashes(rows: Rows) -> NDArray[np.uint64]:
    """A hash for each row. Their sum is a digest of which rows these are."""
    return hashing.scramble(0, *origin(rows)) if rows.num_rows else np.zeros(0, np.uint64)


def random_origin(rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The origin as it keys random choices, which the digest in a made row's shard must not change."""
    shards, offsets = origin(rows)
    return np.maximum(shards, MADE), offsets


def visible(rows: Rows) -> Rows:
    """The user's columns. The origin, where there is one, is always the last two."""
    return rows.select(range(rows.num_columns - 2)) if has_origin(rows) else rows


def with_child_origin(made: Rows, parents: Rows, counts: NDArray[np.int64]) -> Rows:
    """Gives the `counts[i]` rows made of parent i an origin: a hash of its own, and of each one's index among them."""
    which = np.repeat(np.arange(parents.num_rows), counts)
    indices = np.arange(made.num_rows) - running_total(counts)[which]
    keys = hashing.scramble(hashing.key("child"), *random_origin(parents))
    shards = np.minimum(origin(parents)[0], MADE)  # a parent that was made passes its digest on
    made = with_origin(made, shards[which], hashing.scramble(0, keys[which], indices).view(np.int64))
    return with_parents(made, parents, np.arange(made.num_rows), which)


def with_made_origin(made: Rows, inputs: Rows, content: int, parents: tuple[Ints, Ints] | None = None) -> Rows:
    """Gives rows that a stage made out of `inputs` an origin: a hash of the first input's, and of each one's index.

    `content` is a digest that changes if the stage puts the inputs into other rows, which a resume must notice.
    `parents`, if the stage knows them, are the two arrays for `with_parents`.
    """
    shards, offsets = random_origin(inputs)
    seed = hashing.key("made", int(shards[0]), int(offsets[0]))
    shard = MADE - hashing.key(content, int(origin_hashes(inputs).sum())) % (1 << 30)
    made = with_origin(made, shard, hashing.scramble(seed, np.arange(made.num_rows)).view(np.int64))
    return made if parents is None else with_parents(made, inputs, *parents)


def with_parents(made: Rows, inputs: Rows, children: Ints, parents: Ints) -> Rows:
    """Passes on the provenance, if any: input `parents[i]` went into made row `children[i]`. `children` ascends."""
    if not has_provenance(inputs):
        return made
    return with_provenance(made, provenance(inputs).regrouped(made.num_rows, children, parents))


def has_provenance(rows: Rows) -> bool:
    return has_origin(rows) and bool(pa.types.is_struct(rows.schema.field(SHARD).type))


def provenance(rows: Rows) -> Provenance:
    return Provenance.from_arrow(rows.column(SHARD).field(1))


def with_provenance(rows: Rows, provenance: Provenance) -> Rows:
    """For rows that have an origin and no provenance."""
    column = pa.StructArray.from_arrays([rows.column(SHARD), provenance.to_arrow()], ["shard", "provenance"])
    return rows.set_column(rows.num_columns - 2, SHARD, column)


def with_own_provenance(rows: Rows, source: int) -> Rows:
    """Rows that have no provenance yet are each the record of `source` that their origin names."""
    if not rows.num_rows or has_provenance(rows):
        return rows
    return with_provenance(rows, Provenance.of_records(source, *origin(rows)))


def keep_provenance(before: Rows, after: Rows) -> Rows:
    """Gives rows back the provenance, if any, that they had before their origin was written anew."""
    return with_provenance(after, provenance(before)) if has_provenance(before) else after
