"""The stages that choose columns and rename them. Neither touches a value."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydata_feed.columns.origin import OFFSET, SHARD, Rows, visible
from raydata_feed.errors import FeedError
from raydata_feed.stages.column_stage import ColumnStage, column_name, new_column_name
from raydata_feed.stages.functions import Map
from raydata_feed.stages.order import VALID
from raydata_feed.stages.stage import Context


class Naming(ColumnStage):
    typed_by_schema = True

    @abstractmethod
    def names(self, found: list[str]) -> dict[str, str]:
        """For each column that comes out, in order, the one of `found` that it is. Raises ValueError."""

    def on_batches(self) -> Map:
        """The same for finished batches, which may have columns that the rows had not. It runs in the trainer."""
        return _OnBatches(self)

    def check(self, schema: pa.Schema) -> None:
        self.names(schema.names)

    def transform(self, rows: Rows, context: Context) -> Rows:
        names = self.names(visible(rows).schema.names) | {SHARD: SHARD, OFFSET: OFFSET}
        return rows.select(list(names.values())).rename_columns(list(names))

    def _require(self, wanted: Sequence[str], found: list[str]) -> None:
        if absent := set(wanted).difference(found):
            raise ValueError(f"{self.kind} names the column {min(absent)!r}, but the columns are {found}")


class Select(Naming):
    kind = "select"

    def __init__(self, columns: list[str], also: str | None = None):
        """`also` is kept too, if the rows have it."""
        self.columns, self._also = columns, also

    def arguments(self) -> dict[str, object]:
        return {"columns": self.columns}

    def passes_on(self, column: str) -> bool:
        return column in self.columns

    def names(self, found: list[str]) -> dict[str, str]:
        self._require(self.columns, found)
        return {name: name for name in [*self.columns, *(each for each in found if each == self._also)]}


class Rename(Naming):
    kind = "rename"

    def __init__(self, new_names: Mapping[str, str]):
        if not new_names:
            raise ValueError('rename names no column; write, for example, rename(old="new")')
        self.new_names = {column_name(old): new_column_name(new) for old, new in new_names.items()}

    def arguments(self) -> dict[str, object]:
        return {"names": dict(sorted(self.new_names.items()))}

    def passes_on(self, column: str) -> bool:
        return column not in self.new_names

    def names(self, found: list[str]) -> dict[str, str]:
        self._require(list(self.new_names), found)
        names: dict[str, str] = {}
        for old in found:
            if (new := self.new_names.get(old, old)) in names:
                raise ValueError(
                    f"after rename, the columns {names[new]!r} and {old!r} would both be called {new!r}. "
                    "Give one of them another name, or leave it out with select"
                )
            names[new] = old
        return names


class _OnBatches(Map):
    def __init__(self, stage: Naming):
        super().__init__(self._renamed)
        self._stage, self.kind = stage, stage.kind  # type: ignore[misc]

    @property
    def label(self) -> str:
        return self.kind

    def _renamed(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise FeedError(f"{self.label} takes a dict of columns, but the batch is a {type(batch).__name__}")
        try:
            names = self._stage.names(list(batch))
        except ValueError as error:
            raise FeedError(str(error)) from None
        if VALID in batch and VALID not in names.values():  # without it, the filling would pass for rows
            names.setdefault(VALID, VALID)
        return {new: batch[old] for new, old in names.items()}
