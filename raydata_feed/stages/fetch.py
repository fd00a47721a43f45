"""The stage that replaces indices with the items of a sequence, such as a PyTorch dataset."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from raydata_feed.columns.from_python import from_rows
from raydata_feed.columns.origin import Rows, origin, with_origin
from raydata_feed.formats.custom.items import blamed, kept_row
from raydata_feed.stages.stage import Context, RowStage

UNSIZED_ITEMS = 4  # in a call of `__getitems__`, until the sample has shown how large items are

# Most datasets are written for one thread: two that seek in one open file would read each other's items. And there is
# no telling which datasets share a file, as PyTorch's subsets and concatenations do.
_TURN = threading.Lock()


class Fetch(RowStage):
    kind = "fetch"
    slow = fetches = user_code = True

    def __init__(self, items: Any, thread_safe: bool):
        self._items, self._thread_safe = items, thread_safe

    @property
    def label(self) -> str:
        return f"from_source({type(self._items).__name__})"

    def apply(self, rows: Rows, context: Context) -> Rows:
        made: list[dict[str, Any]] = []
        with nullcontext() if self._thread_safe else _TURN:
            items = self._each(origin(rows)[1].tolist(), context)
            for index in range(rows.num_rows):
                context.check_open()
                try:
                    row, size = kept_row(next(items))
                except Exception as failure:
                    raise blamed(partial(context.error, rows, index), "fetching it", failure) from None
                made.append(row)
                context.meter.add(size)
        try:
            return with_origin(from_rows(made, context.schema), *origin(rows))
        except (TypeError, ValueError) as error:
            raise context.error(rows, _first_misfit(made, context), str(error)) from None

    def _each(self, indices: list[int], context: Context) -> Iterator[Any]:
        many = getattr(self._items, "__getitems__", None)
        count = UNSIZED_ITEMS if context.schema is None else len(indices)
        for start in range(0, len(indices), count):
            run, items = indices[start : start + count], None
            with suppress(Exception):  # one by one, the error can name the item
                items = many(run) if many else None
            # Some datasets return a collated batch there, which only their own collate function understands.
            if isinstance(items, list) and len(items) == len(run):
                yield from items
            else:
                yield from (self._items[index] for index in run)


def _first_misfit(rows: list[dict[str, Any]], context: Context) -> int:
    for index, row in enumerate(rows):
        try:
            from_rows([row] if context.schema else [rows[0], row], context.schema)
        except (TypeError, ValueError):
            return index
    return 0
