"""Joining rows, and cutting them anew."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from raydata_feed.columns.origin import Rows, visible
from raydata_feed.columns.types import conform, unify


def alike(batches: Sequence[Rows]) -> Sequence[Rows]:
    """Gives batches one schema. They differ only where the sample could not settle a column's type."""
    first = batches[0].schema
    if all(rows.schema.equals(first) for rows in batches):
        return batches
    schema = unify([visible(rows).schema for rows in batches])
    return [conform(rows, schema) for rows in batches]


def join(batches: Sequence[Rows]) -> Rows:
    """The batches as one, copied only if there are several."""
    batches = [rows for rows in batches if rows.num_rows]
    if len(batches) == 1:
        return batches[0]
    return pa.concat_batches(alike(batches)) if batches else pa.RecordBatch.from_arrays([], names=[])


def rows_between(batches: Iterable[Rows], first: int, count: int) -> Iterator[Rows]:
    """The parts of the batches that hold `count` of their rows, from row `first` on."""
    for rows in batches:
        if first < rows.num_rows and first + count > 0:
            yield rows.slice(max(first, 0), count + min(first, 0))
        first -= rows.num_rows


def runs_of(batches: Iterable[Rows], count: int) -> Iterator[Rows]:
    """Cuts rows into runs of `count`, wherever they were cut before."""
    held: list[Rows] = []
    room = count
    for rows in batches:
        while rows.num_rows >= room:
            yield join([*held, rows.slice(0, room)])
            rows, held, room = rows.slice(room), [], count
        if rows.num_rows:
            held.append(rows)
            room -= rows.num_rows
    if held:
        yield join(held)


def trimmed(rows: Rows) -> Rows:
    """The rows, copied if they are a slice, which would be pickled with the whole of its parent's buffers."""
    return pa.concat_batches([rows]) if rows.get_total_buffer_size() > 1.1 * rows.nbytes + 4096 else rows
