"""The column `loss_mask`. Plain text that joins chats gets one that is all true, and no function may lose one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_list, items_of, number_dtype, ragged, tensor, values_of, wrap
from raydata_feed.columns.origin import Rows, visible
from raydata_feed.errors import FeedError

LOSS_MASK = "loss_mask"
_SEGMENTS = "segment_ids"


def with_shared_mask(schemas: Sequence[pa.Schema | None]) -> list[pa.Schema | None]:
    """If one of the schemas has a mask, all that have tokens get one."""
    masks = (each.field(LOSS_MASK) for each in schemas if each is not None and LOSS_MASK in each.names)
    mask = next(masks, None)
    return [each if each is None or mask is None else _with_mask(each, mask) for each in schemas]


def _with_mask(schema: pa.Schema, mask: pa.Field) -> pa.Schema:
    if (name := _to_mask(schema, mask)) is None:
        return schema
    item, size = mask.type.value_type, getattr(schema.field(name).type, "list_size", None)
    return schema.append(pa.field(LOSS_MASK, pa.large_list(item) if size is None else pa.list_(item, size)))


def masked(rows: Rows, schema: pa.Schema) -> Rows:
    """With the mask that `schema` has, if the rows lack it."""
    mask = schema.field(LOSS_MASK) if LOSS_MASK in schema.names else None
    if mask is None or (name := _to_mask(rows.schema, mask)) is None:
        return rows
    offsets, items = items_of(column := rows.column(name))
    flags = values_of(items, np.int32) != 0 if name == _SEGMENTS else np.ones(len(items), np.bool_)
    values, size = wrap(flags.astype(number_dtype(mask.type.value_type))), getattr(column.type, "list_size", None)
    made = ragged(np.diff(offsets), values) if size is None else tensor(values, (rows.num_rows, size))
    return rows.add_column(visible(rows).num_columns, LOSS_MASK, made)


def check_mask_kept(label: str, given: Rows, made: Rows, holders: Sequence[str]) -> None:
    """Raises if a stage was given a mask that hides tokens, and made rows with none of the columns `holders`."""
    if LOSS_MASK not in given.schema.names or not made.num_rows or not set(holders).isdisjoint(made.schema.names):
        return
    mask = given.column(LOSS_MASK)
    dtype = number_dtype(mask.type.value_type) if is_list(mask.type) else None
    if dtype is None or not values_of(items_of(mask)[1], dtype).all():
        raise FeedError(
            f"{label} was given {LOSS_MASK!r} and did not return it, so causal_lm would put a loss on masked tokens, "
            f"such as a user's turns. Return it with the other columns, as in {{**row, 'tokens': tokens}}. For a loss "
            "on every token, leave the mask out with select, before any pack"
        )


def _to_mask(schema: pa.Schema, mask: pa.Field) -> str | None:
    """The column whose shape a new mask takes. None if the rows need none, or have no tokens."""
    if LOSS_MASK in schema.names or not is_list(mask.type) or number_dtype(mask.type.value_type) is None:
        return None
    if _SEGMENTS in schema.names and getattr(schema.field(_SEGMENTS).type, "value_type", None) == pa.int32():
        return _SEGMENTS  # as `pack` makes it, with 0 in the padding
    names = (name for name in ("tokens", "input_ids") if name in schema.names)
    return next((name for name in names if is_list(schema.field(name).type)), None)
