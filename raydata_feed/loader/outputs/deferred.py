"""Batches with text or JSON, which become Python objects only as the trainer takes them.

Making those objects needs the GIL on any thread. Made megabytes ahead, they have left the processor's cache before they
are used or freed, and take up to twice the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.columns.buffers import PerSchema, is_json
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import total_size

RUN_BYTES = 256 << 10  # smaller batches are made several at a time, to share the cost of a call

Split = Callable[[Rows, int], list[Any]]  # as `Output.batches`, but it may end before a batch that fails


class Deferred(NamedTuple):
    """Stands in the place of one batch."""

    split: Split
    rows: Rows
    size: int  # the rows in a batch
    first: int  # this batch's first row
    at_once: int

    def make(self) -> list[Any]:
        """This batch, and perhaps some that follow it. It changes nothing, so Ctrl-C may interrupt it."""
        rows = self.rows.slice(self.first, self.at_once * self.size)
        return self.split(rows, rows.num_rows // self.size)


def deferred(split: Split, rows: Rows, count: int) -> list[Any]:
    """In place of `split(rows, count)`. The rows are one or more for each batch."""
    size, at_once = rows.num_rows // count, max(1, RUN_BYTES * count // total_size(rows))
    return [Deferred(split, rows, size, first, at_once) for first in range(0, rows.num_rows, size)]


@PerSchema
def has_text(schema: pa.Schema) -> bool:
    return any(map(_holds_text, schema.types))


def _holds_text(type: pa.DataType) -> bool:
    inner = (type.field(index).type for index in range(type.num_fields))
    return pa.types.is_large_string(type) or is_json(type) or any(map(_holds_text, inner))
