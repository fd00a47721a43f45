"""Cheap ways to tell rows apart by their values, for rows whose origin cannot: those that map_batches gives."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.columns.buffers import JSON, number_dtype, validity, values_of
from raydata_feed.columns.origin import Rows, visible
from raydata_feed.columns.sizes import row_sizes


def fingerprint(given: Rows, rows: Rows) -> int:
    """A digest of the rows that a stage made of those given: of their integers, and their sizes if they have no id.

    Floats count only where nothing else tells the rows apart, since another machine may round them otherwise.
    """
    integers = _numbers(rows, "biu")
    columns = list(integers.values())
    if not _has_id(_numbers(visible(given), "iu"), integers):
        columns.insert(0, row_sizes(rows).view(np.uint64))
    if not any((column != column[0]).any() for column in columns if len(column)):
        columns += _numbers(rows, "f").values()
    weights = hashing.scramble(0, np.arange(rows.num_rows))
    return hashing.key(*(int(column @ weights) for column in columns))


def is_permuted(given: Rows, made: Rows) -> bool:
    """Whether some column that both have shows the same numbers or sizes in another order."""
    before, after = ({**_sizes(rows), **_numbers(rows, "biuf")} for rows in (visible(given), made))
    return any(
        before[name].sum() == after[name].sum()
        and not np.array_equal(before[name], after[name])
        and np.array_equal(np.sort(before[name]), np.sort(after[name]))
        for name in before.keys() & after.keys()
    )


def _has_id(before: dict[str, NDArray[np.uint64]], after: dict[str, NDArray[np.uint64]]) -> bool:
    """Whether a column has another value in each given row, and in each made row one of those, only once."""
    for name in (name for name in after if name in before and len(after[name]) <= len(before[name])):
        given, made = np.sort(before[name]), np.sort(after[name])
        distinct = (given[1:] != given[:-1]).all() and (made[1:] != made[:-1]).all()
        if distinct and np.array_equal(given.take(given.searchsorted(made), mode="clip"), made):
            return True
    return False


def _numbers(rows: Rows, kinds: str) -> dict[str, NDArray[np.uint64]]:
    """The bits of each column of single numbers of these kinds, with 0 for a missing one."""
    found = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if (dtype := number_dtype(column.type)) is not None and dtype.kind in kinds:
            bits, valid = values_of(column, dtype).view(f"u{dtype.itemsize}").astype(np.uint64), validity(column)
            found[name] = bits if valid is None else bits * valid
    return found


def _sizes(rows: Rows) -> dict[str, NDArray[np.uint64]]:
    varying = (field.name for field in rows.schema if field.type.id in _VARYING)
    return {name: row_sizes(rows.select([name])).view(np.uint64) for name in varying}


_VARYING = {pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id, JSON.id}
