"""Carries the rows' provenance past a stage, which needs to know nothing of it."""

from __future__ import annotations

import numpy as np

from raydata_feed.columns.fingerprints import is_permuted
from raydata_feed.columns.origin import (
    Rows,
    has_provenance,
    keep_provenance,
    origin,
    origin_hashes,
    provenance,
    with_parents,
    with_provenance,
)
from raydata_feed.stages.stage import Stage


def inherited(stage: Stage, given: Rows, made: Rows) -> Rows:
    """Gives each row that a stage made the provenance of the given row whose origin it has."""
    # Rows have theirs already if the stage kept the hidden columns whole, or named each row's parents.
    if not has_provenance(given) or not made.num_rows or has_provenance(made):
        return made
    count = made.num_rows
    if np.array_equal(origin(given), origin(made)):
        # Under the rules of version 1, rows that a function has moved keep the origins of their places.
        if stage.row_by_row or not is_permuted(given, made):
            return keep_provenance(given, made)
    else:
        before, after = origin_hashes(given), origin_hashes(made)
        order = np.argsort(before)
        parents = order.take(before.searchsorted(after, sorter=order), mode="clip")
        if np.array_equal(before[parents], after):
            return with_parents(made, given, np.arange(count), parents)
    return with_provenance(made, provenance(given).shared(count))
