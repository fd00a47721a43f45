"""The stages that call a user's function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.columns.buffers import offsets_of, unsliced, wrap
from raydata_feed.columns.collecting import RowCollector
from raydata_feed.columns.fingerprints import fingerprint, is_permuted
from raydata_feed.columns.from_python import from_result, from_table, hints_from, snapshot
from raydata_feed.columns.origin import Rows, origin, visible, with_made_origin, with_origin
from raydata_feed.columns.sizes import value_size
from raydata_feed.columns.to_numpy import to_numpy, to_rows
from raydata_feed.columns.types import SchemaError, conform, with_json_of
from raydata_feed.stages.row_generators import row_generators
from raydata_feed.stages.stage import Context, RowStage, TooLarge


class FunctionStage(RowStage):
    """A stage around a function, or around a class whose instances are called. It never sees the origin."""

    slow = takes_batches = user_code = True
    format = "numpy"  # of the batches that it takes

    def __init__(self, fn: Callable[..., Any]):
        if not callable(fn):
            raise TypeError(f"{self.kind} takes a function or a class, not {type(fn).__name__}. Pass it uncalled")
        if isinstance(fn, type) and not any("__call__" in vars(base) for base in fn.__mro__):
            raise TypeError(f"{self.kind} calls an instance of the class {fn.__name__}. Give it a __call__ method")
        self.fn = fn

    @property
    def label(self) -> str:
        """The stage's name for a person, such as "map(tokenize)"."""
        named = getattr(self.fn, "func", self.fn)  # a functools.partial has no name of its own
        return f"{self.kind}({getattr(named, '__name__', type(named).__name__)})"

    def function(self, state: dict[str, object]) -> Callable[..., Any]:
        """What to call. A class is built once for each `state`."""
        if not isinstance(self.fn, type):
            return self.fn
        if "instance" not in state:
            with self._noted("while building"):
                state["instance"] = self.fn()
        return cast(Callable[..., Any], state["instance"])

    @contextmanager
    def _noted(self, when: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"{when} {self.label}")
            raise

    def _each(self, rows: Rows, context: Context, call: Callable[[Any], Any], take: Callable[[Any], int]) -> None:
        """`take` is given each row's result, and returns its size."""
        check_open, count, index = context.check_open, context.meter.add, 0
        try:
            for index, row in enumerate(to_rows(rows)):  # noqa: B007  (it places an error)
                check_open()
                count(take(call(row)))
        except TooLarge:
            raise
        except Exception as error:
            error.add_note(str(context.error(rows, index, f"raised in {self.label}")))
            raise

    def _mapped(self, rows: Rows, context: Context, call: Callable[[dict[str, Any]], Any]) -> Rows:
        collector = RowCollector(rows.num_rows, kept_value, self._not_a_row)
        self._each(rows, context, call, collector.add)
        return with_origin(self._collected(collector, rows, context), *origin(rows))

    def _collected(self, collector: RowCollector, given: Rows, context: Context) -> Rows:
        with self._noted("in the result of"):
            columns = collector.columns()
            return from_result(columns, _like(context), given, _hints(given, columns, context))

    def _not_a_row(self, result: object) -> str:
        return (
            f"{self.label} returned {described_result(result)}, but a row is a dict of column names to values. "
            "End the function with `return row`, or with a new dict"
        )


class Map(FunctionStage):
    """Replaces each row with `fn(row)`."""

    kind = "map"

    def apply(self, rows: Rows, context: Context) -> Rows:
        return self._mapped(rows, context, self.function(context.state))


class RandomMap(FunctionStage):
    """Replaces each row with `fn(row, rng)`, where `rng` is the row's own numpy Generator."""

    kind = "random_map"

    def __init__(self, fn: Callable[..., Any], seed: int | None = None):
        super().__init__(fn)
        self.seed = None if seed is None else checks.whole("seed", seed)

    def arguments(self) -> dict[str, object]:
        return {"seed": self.seed}

    @property
    def random(self) -> bool:
        return True

    @property
    def own_seed(self) -> int | None:
        return self.seed

    def apply(self, rows: Rows, context: Context) -> Rows:
        fn, generators = self.function(context.state), row_generators(context.row_keys(rows))
        return self._mapped(rows, context, lambda row: fn(row, next(generators)))


class Filter(FunctionStage):
    """Keeps the rows for which `fn(row)` is true, as they were before the call."""

    kind = "filter"
    keeps_columns = True

    @property
    def keeps_count(self) -> bool:
        return False

    def apply(self, rows: Rows, context: Context) -> Rows:
        keep: list[bool] = []

        def take(result: object) -> int:
            keep.append(bool(result))
            return 0

        self._each(rows, context, self.function(context.state), take)
        kept = rows if all(keep) else unsliced(rows).filter(wrap(np.array(keep, np.bool_)))
        if (like := _like(context)) and with_json_of(like, kept.schema) is not like:
            with suppress(SchemaError):  # it is text again if no other value is left
                return conform(kept, like)
        return kept


class MapBatches(FunctionStage):
    """Replaces a run of rows with `fn(batch)`, which may have any number of them."""

    kind = "map_batches"
    slow = row_by_row = False

    def __init__(self, fn: Callable[..., Any], format: str = "numpy"):
        super().__init__(fn)
        if format not in ("numpy", "arrow"):
            raise ValueError(f"format is {format!r}, but map_batches takes 'numpy' or 'arrow'")
        self.format = format

    @property
    def keeps_count(self) -> bool:
        return False

    def apply(self, rows: Rows, context: Context) -> Rows:
        fn = self.function(context.state)
        if context.schema is None and context.meter.limit < math.inf and rows.num_rows > context.rules.probed_rows:
            size = 0  # the sample did not show how large its rows become, so one row is tried first
            with suppress(Exception):  # a function may refuse a call of one row
                size = value_size(fn(self._batch(rows.slice(0, 1))))
            context.meter.expect(size * rows.num_rows)
        with self._noted("raised in"):
            result = fn(self._batch(rows))
        if not isinstance(result, Mapping | pa.Table | pa.RecordBatch):
            raise TypeError(
                f"{self.label} returned {described_result(result)}, but a batch is a dict of column names to arrays, "
                "or a pyarrow.Table. Return one of them"
            )
        with self._noted("in the result of"):
            if isinstance(result, Mapping):
                made = from_result(result, _like(context), rows, hints_from(rows, result, _like(context)))
            else:
                made = from_table(result, _like(context))
        if made.num_rows == rows.num_rows and not (context.rules.follows_moves and is_permuted(rows, made)):
            return with_origin(made, *origin(rows))
        return with_made_origin(made, rows, fingerprint(rows, made))

    def _batch(self, rows: Rows) -> Any:
        # A table is copied too: numpy and torch can write through one.
        return to_numpy(rows) if self.format == "numpy" else pa.Table.from_batches([pa.concat_batches([visible(rows)])])


def kept_value(value: Any) -> tuple[Any, int]:
    value = snapshot(value)
    return value, value_size(value)


def _like(context: Context) -> pa.Schema | None:
    # A function that gave no columns for the sample has not yet shown its schema.
    return context.schema if context.schema is not None and len(context.schema) else None


def _hints(rows: Rows, columns: Mapping[str, Iterable[Any]], context: Context) -> pa.Schema:
    """The input's schema, with a tensor in place of each ragged column that the function pads to one length."""
    hints = hints_from(rows, columns, _like(context))
    for index, field in enumerate(rows.schema if context.schema is None else ()):
        values = list(columns.get(field.name, [None]))
        if pa.types.is_large_list(field.type) and all(isinstance(value, np.ndarray) and value.ndim for value in values):
            before, after = np.diff(offsets_of(rows.column(index))), {len(cast(Any, value)) for value in values}
            # Cutting alone proves nothing: a later row may be shorter.
            if len(after) == 1 and before.min() < min(before.max(), *after):
                hints = hints.set(index, field.with_type(pa.list_(field.type.value_type, after.pop())))
    return hints


def described_result(result: object) -> str:
    return "None" if result is None else f"a value of type {type(result).__name__}"
