"""Carries the rows' provenance past a stage, which needs to know nothing of it.

A user's function of many rows does not say which row became which. Its rows are matched only on evidence: a column that
identifies them, or a second call that shows each row to stay in its place.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import is_bytes
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.loss_masks import check_mask_kept
from raydata_feed.columns.origin import (
    Rows,
    has_provenance,
    keep_provenance,
    origin,
    origin_hashes,
    provenance,
    visible,
    with_parents,
    with_provenance,
)
from raydata_feed.columns.provenance import Ints
from raydata_feed.formats.source import Report
from raydata_feed.stages.custom import same_rows
from raydata_feed.stages.stage import Context, Meter, RowStage


def applied(stage: RowStage, given: Rows, context: Context) -> Rows:
    """`stage.apply`. If the given rows have provenance, so have those that it returns."""
    made = stage.apply(given, context)
    if stage.mask_holders:
        check_mask_kept(stage.label, given, made, stage.mask_holders)
    # Rows have theirs already if the stage kept the hidden columns whole, or named each row's parents.
    if not has_provenance(given) or not made.num_rows or has_provenance(made):
        return made
    in_place = np.array_equal(origin(given), origin(made))
    if in_place and (stage.row_by_row or given.num_rows == 1):
        return keep_provenance(given, made)
    parents = None if in_place else _by_origin(given, made)
    if parents is None:
        parents = _by_column(stage, given, made, context)
    if parents is not None:
        return with_parents(made, given, np.arange(made.num_rows), parents)
    if made.num_rows == given.num_rows and _keeps_places(stage, given, made, context):
        return keep_provenance(given, made)
    return with_provenance(made, provenance(given).shared(made.num_rows))


def _by_origin(given: Rows, made: Rows) -> Ints | None:
    """For each made row, the given one that has its origin, if all have one."""
    before, after = origin_hashes(given), origin_hashes(made)
    order = np.argsort(before)
    parents = order.take(before.searchsorted(after, sorter=order), mode="clip")
    return parents if np.array_equal(before[parents], after) else None


def _by_column(stage: RowStage, given: Rows, made: Rows, context: Context) -> Ints | None:
    """The same by a column of integers or text that differs in every given row, and that the stage passes on."""
    import pyarrow.compute as pc

    for field in visible(given).schema:
        name, kept = field.name, made.schema.get_field_index(field.name)
        if kept < 0 or made.schema.types[kept] != field.type:
            continue
        if not (pa.types.is_integer(field.type) or is_bytes(field.type)):
            continue
        places = pc.index_in(made[name], given[name])
        if places.null_count or pc.count_distinct(given[name]).as_py() < given.num_rows:
            continue
        parents: Ints = places.to_numpy().astype(np.int64)
        if np.array_equal(parents, np.arange(given.num_rows)):
            return parents
        # The stage may have written new numbers that happen to be among the old. One row alone shows that.
        one = given.slice(int(parents.max()), 1)
        again = _again(stage, one, context)
        if again is not None and pc.unique(again[name]).equals(one[name]):
            return parents
    return None


def _keeps_places(stage: RowStage, given: Rows, made: Rows, context: Context) -> bool:
    """Whether the rows in another order give the same results in that order."""
    count = given.num_rows
    cycle, order = hashing.permutation(0, count), np.empty(count, np.uint32)
    order[cycle] = np.roll(cycle, 1)  # no row stays where it was
    return same_rows(gather([visible(made)], order, count)[0], _again(stage, gather([given], order, count)[0], context))


def _again(stage: RowStage, rows: Rows, context: Context) -> Rows | None:
    """What the stage makes of these rows; None if it refuses them or makes nothing."""
    try:
        made = stage.apply(rows, replace(context, report=Report(), meter=Meter(rows.num_rows)))
    except Exception:
        return None
    return made if made.num_rows else None
