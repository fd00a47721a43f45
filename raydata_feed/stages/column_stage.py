"""What the stages that work on named, whole columns have in common."""

from __future__ import annotations

from abc import abstractmethod

import pyarrow as pa

from raydata_feed.columns.buffers import is_bytes
from raydata_feed.columns.origin import OFFSET, SHARD, Rows, visible
from raydata_feed.errors import FeedError
from raydata_feed.stages.stage import Context, RowStage


class ColumnStage(RowStage):
    """A stage whose input can be checked by its schema alone."""

    @abstractmethod
    def check(self, schema: pa.Schema) -> None:
        """Raises ValueError unless the stage can take rows of this schema."""

    @abstractmethod
    def transform(self, rows: Rows, context: Context) -> Rows:
        """As `apply`, for rows that passed `check`."""

    def apply(self, rows: Rows, context: Context) -> Rows:
        if (checked := context.state.get("checked")) is None or not rows.schema.equals(checked):
            try:
                self.check(visible(rows).schema)
            except ValueError as error:
                raise FeedError(str(error)) from None
            context.state["checked"] = rows.schema
        return self.transform(rows, context)

    def _type_of(self, schema: pa.Schema, column: str) -> pa.DataType:
        if schema.get_field_index(column) < 0:
            raise ValueError(f"{self.kind} names the column {column!r}, but the columns are {schema.names}")
        return schema.field(column).type

    def _check_bytes(self, schema: pa.Schema, column: str) -> None:
        type = self._type_of(schema, column)
        if not (is_bytes(type) or pa.types.is_fixed_size_binary(type) or pa.types.is_null(type)):
            raise ValueError(f"column {column!r} is {type}, but {self.kind} takes a column with one bytes value a row")


def column_name(column: object) -> str:
    if not isinstance(column, str):
        raise TypeError(f"column is {column!r}; it must be a column's name")
    return column


def new_column_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a column's new name is {name!r}; it must be a string")
    if name in (SHARD, OFFSET):
        raise ValueError(f"the column name {name!r} is reserved for the origin of rows. Choose another")
    return name
