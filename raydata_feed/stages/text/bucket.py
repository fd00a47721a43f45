"""Bucketing: rows of like length share a step."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from raydata_feed import hashing
from raydata_feed.columns.buffers import is_bytes, is_list
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.padding import lengths
from raydata_feed.ordering import Rules
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.groups import GroupStage
from raydata_feed.stages.stage import Context


class Bucket(GroupStage, ColumnStage):
    """Sorts a group by length, cuts it into steps, and puts those in random order."""

    kind = "bucket_by_length"
    reorders = sorts_steps = True

    def __init__(self, column: str):
        self.column = column_name(column)

    def arguments(self) -> dict[str, object]:
        return {"column": self.column}

    @property
    def random(self) -> bool:
        return True

    def group_rows(self, sample: Rows, row_bytes: float, step_rows: int, share: float, rules: Rules) -> int:
        steps = max(rules.bucket_steps, rules.least_bucket_rows // step_rows)
        return (
            max(min(steps, int(rules.most_bucket_bytes / (row_bytes * step_rows))), rules.least_bucket_steps)
            * step_rows
        )

    def check(self, schema: pa.Schema) -> None:
        type = self._type_of(schema, self.column)
        if not (is_list(type) or is_bytes(type)):
            raise ValueError(
                f"column {self.column!r} is {type}, but bucket_by_length takes one of lists, text or bytes"
            )

    def transform(self, rows: Rows, context: Context) -> Rows:
        # The rows of an epoch's incomplete step stay last, whatever their length, so that dropping them has no bias.
        count = rows.num_rows - rows.num_rows % context.step_rows
        steps = np.argsort(lengths(rows.column(self.column))[:count], kind="stable").reshape(-1, context.step_rows)
        # Within a step they keep their order, so that no rank always gets the longest.
        steps = np.sort(steps)[hashing.permutation(int(context.row_keys(rows.slice(0, 1))[0]), len(steps))]
        order = np.concatenate([steps.reshape(-1), np.arange(count, rows.num_rows)])
        return gather([rows], order.astype(np.uint32), rows.num_rows)[0]
