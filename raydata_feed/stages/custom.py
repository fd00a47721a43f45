"""The public `Stage`, and the stage that runs one and holds it to its traits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import checks
from raydata_feed.columns.buffers import is_list
from raydata_feed.columns.digest import digest
from raydata_feed.columns.fingerprints import fingerprint, is_permuted
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, origin, visible, with_made_origin, with_origin
from raydata_feed.columns.sizes import total_size
from raydata_feed.columns.to_numpy import to_numpy
from raydata_feed.columns.types import SchemaError
from raydata_feed.errors import FeedError
from raydata_feed.formats.custom.items import described, plain_attributes
from raydata_feed.formats.custom.ranges import batch_rows
from raydata_feed.stages.row_generators import row_generators
from raydata_feed.stages.stage import Context, RowStage

_TRAITS = ("keeps_count", "row_by_row", "random")


class Stage(ABC):
    """A step of your own, for `Dataset.apply`. It is pickled to the readers, and several threads may call it at once.

    Each trait that it declares lets the feed do more, and is checked while it runs.
    """

    keeps_count: bool = False  # it returns as many rows as it is given
    row_by_row: bool = False  # what it makes of a row does not depend on the other rows of the batch
    random: bool = False  # it is called as `apply(batch, rngs)`, with a numpy Generator for each row
    seed: int | None = None  # of those generators; None for the shuffle's
    format: str = "numpy"  # or "arrow", to be given a pyarrow.Table

    @abstractmethod
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Write it as `apply(self, batch)`: it takes a dict of columns, and returns one or a pyarrow.Table."""

    def arguments(self) -> Mapping[str, Any]:
        """What a checkpoint is bound to, as JSON. By default, the public attributes that hold plain values."""
        return plain_attributes(self)


class Apply(RowStage):
    kind = "apply"
    user_code = True

    def __init__(self, stage: Stage):
        if not isinstance(stage, Stage):
            raise TypeError(f"apply takes an instance of an rf.Stage, not {stage!r}. For a function, use map_batches")
        self._stage, self._name = stage, type(stage).__name__
        self._traits = {trait: getattr(stage, trait) for trait in _TRAITS}
        for trait, value in self._traits.items():
            if not isinstance(value, bool):
                raise TypeError(f"{self._name}.{trait} is {value!r}; it must be True or False")
        if stage.format not in ("numpy", "arrow"):
            raise ValueError(f"{self._name}.format is {stage.format!r}; it must be 'numpy' or 'arrow'")
        self._seed = checks.whole("seed", stage.seed) if stage.random and stage.seed is not None else None
        # If the count changes, there is no telling which row became which, and so origins depend on the calls.
        self.row_by_row = stage.keeps_count and stage.row_by_row
        declared = "+".join(trait for trait in _TRAITS if self._traits[trait])
        self._arguments = described(stage) | {"traits": declared, "seed": self._seed}

    def arguments(self) -> dict[str, object]:
        return self._arguments

    @property
    def label(self) -> str:
        return f"apply({self._name})"

    @property
    def keeps_count(self) -> bool:
        return bool(self._traits["keeps_count"])

    @property
    def random(self) -> bool:
        return bool(self._traits["random"])

    @property
    def own_seed(self) -> int | None:
        return self._seed

    def apply(self, rows: Rows, context: Context) -> Rows:
        made = self._call(rows, context, context.schema or None)
        context.meter.expect(total_size(made))
        moved = made.num_rows != rows.num_rows or (not self.row_by_row and is_permuted(rows, made))
        self._check(rows, made, context)
        return with_made_origin(made, rows, fingerprint(rows, made)) if moved else with_origin(made, *origin(rows))

    def _call(self, rows: Rows, context: Context, like: pa.Schema | None) -> Rows:
        # A table is copied too: numpy and torch can write through one.
        arrow = self._stage.format == "arrow"
        batch = pa.Table.from_batches([pa.concat_batches([visible(rows)])]) if arrow else to_numpy(rows)
        rngs = [list(row_generators(context.row_keys(rows)))] if self.random else []
        try:
            made = batch_rows(self._stage.apply(batch, *rngs), like, rows)
        except Exception as error:
            error.add_note(str(context.error(rows, 0, f"{self.label} had {rows.num_rows} rows, from this one on")))
            raise
        if self.keeps_count and made.num_rows != rows.num_rows:
            raise FeedError(
                f"{self._name} declares keeps_count, but it made {made.num_rows} rows of {rows.num_rows}. "
                "Return one row for each, or set keeps_count = False"
            )
        return made

    def _check(self, rows: Rows, made: Rows, context: Context) -> None:
        """Makes rows again: all those of a reader's first call, and after that one row of each call."""
        first, count = "checked" not in context.state, rows.num_rows
        if first and not same_rows(made, self._again([rows], made, context)):
            raise FeedError(
                f"{self._name} gave two results for the same rows. Keep no state between calls, and for random "
                "numbers set random = True and draw from the rngs that apply(batch, rngs) is then given"
            )
        if self._traits["row_by_row"] and count > 1:
            row = int(context.row_keys(rows.slice(0, 1))[0]) % count if self.keeps_count else count - 1
            if first or (self.keeps_count and is_permuted(rows, made)):
                parts = [rows.slice(0, row), rows.slice(row, 1), rows.slice(row + 1)]
                expected, again = made, self._again(parts, made, context)
            else:
                again = self._again([rows.slice(row, 1)], made, context)
                start = row if self.keeps_count or again is None else max(made.num_rows - again.num_rows, 0)
                expected = made.slice(start, 1 if self.keeps_count else None)
            if not same_rows(expected, again):
                raise FeedError(
                    f"{self._name} declares row_by_row, but what it makes of a row changes with the other rows of "
                    "the batch. Treat each row alone, or set row_by_row = False"
                )
        context.state["checked"] = True

    def _again(self, parts: list[Rows], made: Rows, context: Context) -> Rows | None:
        """What calls for these parts give, with the columns of `made`; None if it does not fit them."""
        try:
            return join([self._call(part, context, made.schema or None) for part in parts if part.num_rows])
        except SchemaError:
            return None


def same_rows(one: Rows, other: Rows | None) -> bool:
    """Floats may differ by rounding, which in a matrix product follows the batch's size."""
    if other is None or one.num_rows != other.num_rows:
        return False
    for name in one.schema.names if one.num_rows else ():
        if digest(one.select([name])) != digest(other.select([name])):
            ours, theirs = _floats(one.column(name)), _floats(other.column(name))
            if ours is None or theirs is None or ours.shape != theirs.shape:
                return False
            margin = np.finfo(ours.dtype).eps ** 0.5 * np.abs(ours[np.isfinite(ours)]).max(initial=0)
            if not np.allclose(ours, theirs, 0, margin, equal_nan=True):
                return False
    return True


def _floats(column: pa.Array) -> NDArray[np.floating] | None:
    while is_list(column.type):
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False) if pa.types.is_floating(column.type) else None
