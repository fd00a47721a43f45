"""Padding: what `padded_batch` does to a batch, and the check that no row is too long for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.columns.buffers import is_bytes, present_items, validity, wrap
from raydata_feed.columns.origin import Rows, visible
from raydata_feed.columns.padding import dimensions, filling, lengths, pad, pad_each
from raydata_feed.columns.to_numpy import to_numpy, unmasked
from raydata_feed.errors import FeedError
from raydata_feed.stages.stage import Context, RowStage

Shapes = Mapping[str, int | Sequence[int | None] | None]


class Padding:
    def __init__(self, shapes: Shapes | None = None, values: Any = None):
        if shapes is not None and not isinstance(shapes, Mapping):
            raise TypeError(f"padded_shapes is {shapes!r}; it must be a dict by column, such as {{'tokens': [128]}}")
        self.shapes = {name: _shape(name, shape) for name, shape in (shapes or {}).items() if shape is not None}
        self._values: dict[str, Any] = dict(values) if isinstance(values, Mapping) else {}
        self._every = None if isinstance(values, Mapping) else values

    @property
    def has_values(self) -> bool:
        return bool(self._values or self._every)

    @property
    def fixed(self) -> bool:
        return any(size is not None for shape in self.shapes.values() for size in shape)

    def value_of(self, name: str) -> Any:
        return self._values.get(name, self._every)

    def changed(self, names: Sequence[str], shapes: Shapes, values: Mapping[str, Any]) -> Padding:
        """With these shapes and values too, for rows that have only the columns in `names`."""
        every = {**self.shapes, **shapes}
        padding = Padding({name: every[name] for name in names if name in every}, self._every)
        padding._values = {name: value for name, value in {**self._values, **values}.items() if name in names}
        return padding

    def plan(self, schema: pa.Schema) -> dict[str, tuple[list[int | None], pa.Array]]:
        """The sizes and the filling of each column that is padded."""
        for name in {*self.shapes, *self._values} - set(schema.names):
            raise FeedError(f"padded_batch names the column {name!r}, but the columns are {schema.names}")
        plan = {}
        for field in schema:
            own, item = dimensions(field.type)
            asked = self.shapes.get(field.name, [None] * len(own))
            if len(asked) != len(own):
                raise FeedError(
                    f"padded_shapes gives {field.name!r} {len(asked)} dimension(s), but its values have {len(own)}"
                )
            sizes = [mine if size is None else size for size, mine in zip(asked, own, strict=True)]
            if None in own or (own and field.name in self.shapes):
                if f"{field.name}_length" in schema.names:
                    raise FeedError(f"padding adds the column '{field.name}_length', which the data has. Rename that")
                plan[field.name] = sizes, self._fill(field.name, item)
        return plan

    def _fill(self, name: str, item: pa.DataType) -> pa.Array:
        value = self.value_of(name)
        if name not in self._values and is_bytes(item) and not isinstance(value, str | bytes):
            value = None  # a number given for all columns leaves text its default
        if (found := filling(value, item)) is None:
            raise FeedError(f"the padding value {value!r} does not fit column {name!r}, which holds {item}")
        return found


def padded(rows: Rows, plan: dict[str, tuple[list[int | None], pa.Array]]) -> Rows:
    """A copy of a batch, with its ragged columns padded and their lengths added."""
    columns = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if name in plan:
            columns[name] = pad(column, *plan[name])
            columns[f"{name}_length"] = wrap(lengths(column), validity(column))
        else:
            columns[name] = pa.concat_arrays([column])
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def padded_arrays(
    rows: Rows, size: int, plan: dict[str, tuple[list[int | None], pa.Array]]
) -> Iterator[dict[str, Any]]:
    """Each batch of `size` rows as `padded` gives it, in numpy. The planned columns must be flat."""
    others = to_numpy(rows.drop_columns(list(plan)))
    pads = {name: pad_each(rows.column(name), size, sizes[0], fill) for name, (sizes, fill) in plan.items()}
    names = rows.schema.names
    for first in range(0, rows.num_rows, size):
        batch = {}
        for name in names:
            if name in pads:
                batch[name], batch[f"{name}_length"] = next(pads[name])
            else:
                batch[name] = unmasked(others[name][first : first + size])
        yield batch


class CheckLengths(RowStage):
    """Refuses a row that is longer than a fixed size. It runs on a reader, which knows where the row came from."""

    kind = "padded_shapes"
    keeps_columns = True

    def __init__(self, padding: Padding):
        self._padding = Padding(padding.shapes)  # its values may be for columns that a later stage makes

    def passes_on(self, column: str) -> bool:
        return column not in self._padding.shapes

    def apply(self, rows: Rows, context: Context) -> Rows:
        for name, (sizes, _) in self._padding.plan(visible(rows).schema).items():
            array, owners = rows.column(name), np.arange(rows.num_rows)
            for axis, size in enumerate(sizes):
                counts, array = present_items(array)
                if size is not None and counts.max(initial=0) > size:
                    first = int(np.argmax(counts > size))
                    cause = (
                        f"column {name!r} has {counts[first]} items in dimension {axis}, but padded_shapes allows "
                        f"{size}. Padding never cuts: raise the size, or shorten such rows with map"
                    )
                    raise context.error(rows, int(owners[first]), cause)
                if axis + 1 < len(sizes):
                    owners = owners.repeat(counts)
        return rows


def _shape(name: str, shape: int | Sequence[int | None]) -> list[int | None]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return [None if size in (None, -1) else checks.whole(f"a padded size of {name!r}", size, 0) for size in sizes]
