"""The stage that makes any number of rows out of each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_feed.columns.collecting import RowCollector
from raydata_feed.columns.origin import Rows, with_child_origin
from raydata_feed.stages.functions import FunctionStage, described_result, kept_value
from raydata_feed.stages.stage import Context

ROW_LIMIT = 1 << 30  # bytes that one row may become, since they are held together
_VALUE_BYTES = 32  # that Python takes for a value besides its content
_FEW = 16  # rows in a list that are taken with no check between them


class FlatMap(FunctionStage):
    """Replaces each row with those that `fn(row)` returns or yields."""

    kind = "flat_map"
    # Its rows have origins of their own, so the planner must treat it as a stage that makes new rows.
    takes_batches = row_by_row = False
    expands = True

    @property
    def keeps_count(self) -> bool:
        return False

    def apply(self, rows: Rows, context: Context) -> Rows:
        collector = RowCollector(rows.num_rows, kept_value, self._not_rows)
        add, counts = collector.add, []

        def take(result: Any) -> int:
            if type(result) is list and 0 < (count := len(result)) <= _FEW:
                size = sum(map(add, result)) + _VALUE_BYTES * count * len(result[0])
            else:
                count, size = self._add_many(result, add, context)
            counts.append(count)
            return size

        self._each(rows, context, self.function(context.state), take)
        return with_child_origin(self._collected(collector, rows, context), rows, np.array(counts, np.int64))

    def _add_many(self, result: Any, add: Callable[[Any], int], context: Context) -> tuple[int, int]:
        """Returns the number of rows, and their size."""
        if not hasattr(result, "__iter__") or hasattr(result, "keys") or isinstance(result, str):
            raise TypeError(
                f"{self.label} returned {described_result(result)}, but it must return a list of rows, or yield them. "
                "Return [row] for one row, and [] for none"
            )
        count = size = 0
        for count, row in enumerate(result, 1):
            size += add(row) + _VALUE_BYTES * len(row)
            if size > ROW_LIMIT:
                raise ValueError(
                    f"{self.label} has made {count:,} rows of one row, which pass the limit of {ROW_LIMIT:,} bytes. "
                    "Divide such rows first. For the rows of large files, use from_files"
                )
            context.check_open()
        return count, size

    def _not_rows(self, row: object) -> str:
        return (
            f"{self.label} gave {described_result(row)} among its rows, but a row is a dict of column names to values. "
            "Write, for example, [{'word': word} for word in words]"
        )
