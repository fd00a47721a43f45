"""Token sequences as a causal language model's inputs: ids, labels and positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import checks
from raydata_feed.columns.buffers import (
    allocate,
    is_list,
    items_of,
    number_dtype,
    ragged,
    tensor,
    values_of,
    wrap,
)
from raydata_feed.columns.loss_masks import LOSS_MASK
from raydata_feed.columns.origin import Rows, origin, with_origin
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.stage import Context
from raydata_feed.stages.text.pack import joined_runs, lacks_values

NO_LOSS = -100  # the label that PyTorch's cross_entropy passes over
MADE = ("input_ids", "labels", "position_ids", "shift_labels")
_SEGMENTS = ("segment_ids", "attention_mask")  # either is 0 in padding, and changes where a segment starts


class CausalLM(ColumnStage):
    """The part of `causal_lm` that works on rows, on a reader. `ModelBatches` does the rest."""

    kind = "causal_lm"
    owns_padding = typed_by_schema = True

    def __init__(
        self,
        column: str | None,
        cu_seqlens: bool | None,
        shift_labels: bool,
        eos: int | None,
        keep: str | Sequence[str],
    ):
        if cu_seqlens is not None:
            checks.boolean("cu_seqlens", cu_seqlens)
        checks.boolean("shift_labels", shift_labels)
        self.column = None if column is None else column_name(column)
        self.cu_seqlens, self._shift_labels = cu_seqlens, shift_labels
        self._eos = None if eos is None else checks.whole("eos", eos, 0)
        self._keep = [column_name(name) for name in (keep if isinstance(keep, list | tuple) else [keep])]
        if clash := set(self._keep).intersection(MADE):
            raise ValueError(f"keep names {clash.pop()!r}, which causal_lm makes. Rename that column first")

    def check(self, schema: pa.Schema) -> None:
        for name in self._keep:
            self._type_of(schema, name)
        tokens = self._tokens(schema)
        for name in [tokens, *self._beside(schema)]:
            type = self._type_of(schema, name)
            dtype = _dtype(type) if is_list(type) else None
            kinds, items = ("iu", "integers") if name in (tokens, "labels") else ("biuf", "numbers")
            if dtype is None or dtype.kind not in kinds:
                raise ValueError(f"column {name!r} is {type}, but causal_lm takes a list of {items} in each row")

    def transform(self, rows: Rows, context: Context) -> Rows:
        name = self._tokens(rows.schema)
        offsets = items_of(rows.column(name))[0]
        given = {each: _values(rows, each, name, offsets, context) for each in [name, *self._beside(rows.schema)]}
        count = int(offsets[-1])
        context.meter.expect(8 * count * (3 + self._shift_labels))
        ids, labels = allocate([count], np.int64), allocate([count], np.int64)
        ids[:] = given[name]
        labels[:] = given.get("labels", given[name])

        opens = np.zeros(count + 1, np.bool_)  # true at each segment's first token, and at the end
        opens[offsets] = True
        for segments in (given[each] for each in _SEGMENTS if each in given):
            opens[1:count] |= segments[1:] != segments[:-1]
        if self._eos is not None:
            opens[1:] |= given[name] == self._eos
        starts = np.flatnonzero(opens)
        # A model predicts each label from the place before it, which for a first token is in another segment.
        labels[starts[:-1]] = NO_LOSS
        for mask in (given[each] for each in (*_SEGMENTS, LOSS_MASK) if each in given):
            np.copyto(labels, NO_LOSS, where=mask == 0)
        sizes = np.diff(starts)
        positions = joined_runs([np.arange(sizes.max(initial=0))], [(0, sizes)])

        made = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self._shift_labels:
            made["shift_labels"] = shifted = allocate([count], np.int64)
            shifted[:-1], shifted[-1:] = labels[1:], NO_LOSS
        size = getattr(rows.column(name).type, "list_size", None)
        arrays = [
            ragged(np.diff(offsets), wrap(values)) if size is None else tensor(wrap(values), (rows.num_rows, size))
            for values in made.values()
        ]
        batch = pa.RecordBatch.from_arrays([*arrays, *map(rows.column, self._keep)], names=[*made, *self._keep])
        return with_origin(batch, *origin(rows))

    def _tokens(self, schema: pa.Schema) -> str:
        """By default the column with a usual name, or else the first that `pack` has packed."""
        usual = [name for name in ("tokens", "input_ids") if name in schema.names]
        packed = schema.names[:1] if "segment_ids" in schema.names else []
        return self.column or [*usual, *packed, "tokens"][0]

    def _beside(self, schema: pa.Schema) -> list[str]:
        return [name for name in (*_SEGMENTS, LOSS_MASK, "labels") if name in schema.names]


def _values(rows: Rows, name: str, tokens: str, offsets: NDArray[np.int64], context: Context) -> NDArray[Any]:
    """All of a column's numbers, which must lie as the tokens do."""
    column = rows.column(name)
    own, items = items_of(column)
    bad, cause = own[1:] != offsets[1:], f"column {name!r} differs in length from {tokens!r}; it needs a value a token"
    if column.null_count or items.null_count:
        bad = lacks_values(column)
        cause = f"column {name!r} has a missing value, which a model cannot take. Filter the row, or give a default"
    if bad.any():
        raise context.error(rows, int(bad.argmax()), cause)
    return values_of(items, _dtype(column.type) or np.int64)


def _dtype(column: pa.DataType) -> np.dtype[Any] | None:
    """That of a list's numbers. A column that has held only empty lists has none yet."""
    return np.dtype(np.int64) if column.value_type == pa.null() else number_dtype(column.value_type)
