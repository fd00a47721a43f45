"""Packing: token sequences laid side by side in rows of one length."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native, checks, hashing
from raydata_feed.columns.buffers import (
    allocate,
    is_list,
    items_of,
    number_dtype,
    offsets_of,
    running_total,
    tensor,
    validity,
    values_of,
    wrap,
)
from raydata_feed.columns.loss_masks import LOSS_MASK
from raydata_feed.columns.origin import Rows, origin, visible, with_made_origin
from raydata_feed.columns.padding import filling
from raydata_feed.ordering import Rules
from raydata_feed.stages.column_stage import ColumnStage, column_name
from raydata_feed.stages.groups import GroupStage
from raydata_feed.stages.stage import Context

Ints = NDArray[np.int64]
Token = int | float | Mapping[str, int | float]
TooLong = Literal["split", "truncate", "drop", "raise"]
ADDED = ("segment_ids", "positions")


class Pack(GroupStage, ColumnStage):
    kind = "pack"
    _takes_mask = _makes_mask = False  # see `with_loss_mask`

    def __init__(
        self,
        columns: str | Sequence[str],
        length: int,
        mode: Literal["whole", "concat"],
        eos: Token | None,
        pad: Token,
        too_long: TooLong = "split",
    ):
        self.columns = [column_name(name) for name in (columns if isinstance(columns, list | tuple) else [columns])]
        if not self.columns or len({*self.columns, *ADDED}) < len(self.columns) + 2:
            raise ValueError(f"column is {columns!r}; name one column or several, none twice, and neither of {ADDED}")
        if mode not in ("whole", "concat"):
            raise ValueError(f"mode is {mode!r}; it must be 'whole' or 'concat'")
        if too_long not in get_args(TooLong):
            raise ValueError(f"too_long is {too_long!r}; it must be 'split', 'truncate', 'drop' or 'raise'")
        if isinstance(eos, bool):
            raise TypeError(f"eos is {eos}; it must be the id of the token that ends a sequence, or None for no token")
        self.length, self.mode, self.too_long = checks.whole("length", length, 1), mode, too_long
        self._eos, self._pad = None if eos is None else self._by_column("eos", eos), self._by_column("pad", pad)
        self._one_for_all = not (isinstance(eos, Mapping) or isinstance(pad, Mapping))

    def arguments(self) -> dict[str, object]:
        usual = {"column": self.columns[0], "length": self.length, "mode": self.mode, "eos": self._eos is not None}
        # Up to its error, "raise" gives the rows that "split" does.
        return usual if self.too_long in ("split", "raise") else usual | {"too_long": self.too_long}

    def with_loss_mask(self, always: bool) -> Pack:
        """Also packs the rows' `loss_mask`, unasked. With `always`, rows that have none get one that is all true."""
        stage = copy.copy(self)
        stage._takes_mask = LOSS_MASK not in self.columns
        stage._makes_mask = stage._takes_mask and always
        return stage

    @property
    def keeps_count(self) -> bool:
        return False

    def group_rows(self, sample: Rows, row_bytes: float, step_rows: int, share: float, rules: Rules) -> int:
        tokens = min(max(rules.pack_rows * self.length, rules.least_pack_tokens), rules.most_pack_tokens)
        tokens = int(tokens * rules.call_share(share))
        lengths = np.diff(offsets_of(sample.column(self.columns[0]))) if sample.num_rows else np.array([256])
        usual = (lengths.clip(max=self.length) if self.too_long in ("truncate", "drop") else lengths).mean()
        return int(min(max(tokens, rules.least_pack_rows * self.length) / max(usual, 1), rules.most_pack_sequences)) + 1

    def check(self, schema: pa.Schema) -> None:
        for name in self._packed(schema):
            type = self._type_of(schema, name)
            if not is_list(type) or (number_dtype(type.value_type) is None and type.value_type != pa.null()):
                raise ValueError(f"column {name!r} is {type}, but pack takes a list of numbers in each row")
            if not self._follows_tokens(name, schema):
                self._specials(name, _dtype(type))

    def transform(self, rows: Rows, context: Context) -> Rows:
        firsts = running_total(own := self._lengths(rows, context))
        lengths = self._kept(own + (self._eos is not None), rows, context)
        ends = running_total(lengths)
        starts, sizes, places = self._whole(lengths, ends) if self.mode == "whole" else self._concat(ends)
        count = int(places[-1]) // self.length + 1 if len(places) else 0
        if not count:
            return visible(rows).slice(0, 0)
        gaps = np.diff(places, append=count * self.length) - sizes  # the padding after each segment
        owners = np.searchsorted(ends, starts, "right") - 1
        starts = starts - ends[owners] + firsts[owners]  # among the column's own tokens
        closed = (starts + sizes > firsts[owners + 1]).astype(np.int64)  # 1 where a segment ends with an eos
        columns = {}
        for name in self._packed(rows.schema):
            dtype = _dtype(rows.column(name).type)
            tokens = values_of(items_of(rows.column(name))[1], dtype)
            if self._follows_tokens(name, rows.schema):  # an eos has a loss if the token before it has
                masks = (starts, sizes - closed), ((firsts[owners + 1] - 1).clip(0), closed), (len(tokens), gaps)
                columns[name] = joined_runs([tokens != 0, np.zeros(self.length, np.bool_)], masks)
                continue
            eos, pad = self._specials(name, dtype)
            specials = np.full(1 + self.length, pad, dtype)
            specials[0] = pad if eos is None else eos
            runs = (starts, sizes - closed), (len(tokens), closed), (len(tokens) + 1, gaps)
            columns[name] = joined_runs([tokens, specials], runs)
        if self._makes_mask and LOSS_MASK not in columns:
            columns[LOSS_MASK] = np.ones(count * self.length, np.bool_)
        row = places // self.length
        numbers = np.zeros((len(sizes), 2), np.int32)
        numbers[:, 0] = np.arange(len(sizes)) - np.searchsorted(row, row) + 1
        columns["segment_ids"] = numbers.repeat(np.column_stack([sizes, gaps]).ravel())
        ramp = np.arange(self.length, dtype=np.int32)
        columns["positions"] = joined_runs([ramp, np.zeros_like(ramp)], ((0, sizes), (self.length, gaps)))
        arrays = [tensor(wrap(values), (count, self.length)) for values in columns.values()]
        content = int(hashing.scramble(0, np.arange(len(lengths)), lengths, *origin(rows)).sum())
        return with_made_origin(pa.RecordBatch.from_arrays(arrays, names=list(columns)), rows, content, (row, owners))

    def columns_after(self, schema: pa.Schema) -> pa.Schema:
        self.check(schema)
        dtypes = {name: _dtype(schema.field(name).type) for name in self.columns}
        masked = self._makes_mask or len(self._packed(schema)) > len(self.columns)
        dtypes |= {LOSS_MASK: np.dtype(np.bool_)} if masked else {}
        dtypes |= dict.fromkeys(ADDED, np.dtype(np.int32))
        return pa.schema((name, pa.list_(pa.from_numpy_dtype(dtype), self.length)) for name, dtype in dtypes.items())

    def _packed(self, schema: pa.Schema) -> list[str]:
        return [*self.columns, LOSS_MASK] if self._takes_mask and LOSS_MASK in schema.names else self.columns

    def _follows_tokens(self, name: str, schema: pa.Schema) -> bool:
        """Whether it is a mask for which `eos` and `pad`, being tokens' ids, have no value."""
        if name != LOSS_MASK or name == self.columns[0]:
            return False
        return name not in self.columns or (self._one_for_all and schema.field(name).type.value_type == pa.bool_())

    def _kept(self, lengths: Ints, rows: Rows, context: Context) -> Ints:
        """How many tokens of each sequence are packed. Counts what is lost."""
        over = lengths > self.length
        if self.too_long == "split" or not over.any():
            return lengths
        if self.too_long == "raise":
            index, eos = int(over.argmax()), " with its eos" * (self._eos is not None)
            cause = (
                f"column {self.columns[0]!r} has {lengths[index]:,} tokens{eos}, but a row holds {self.length:,}. "
                "Raise length, or give too_long='split', 'truncate' or 'drop'"
            )
            raise context.error(rows, index, cause)
        drops = self.too_long == "drop"
        kept = np.where(over, 0 if drops else self.length, lengths)
        context.report.counts["sequences_dropped" if drops else "sequences_truncated"] += int(over.sum())
        context.report.counts["tokens_dropped"] += int((lengths - kept).sum())
        return kept

    def _whole(self, lengths: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """Each segment's first token, size and place in the output, in the output's order."""
        pieces = -(-lengths // self.length)
        owners = np.arange(len(lengths)).repeat(pieces)
        starts = ends[owners] + (np.arange(len(owners)) - running_total(pieces)[owners]) * self.length
        sizes = np.minimum(ends[owners + 1] - starts, self.length)
        longest_first, bins = np.argsort(-sizes, kind="stable"), np.empty_like(sizes)
        _native.first_fit(sizes[longest_first], self.length, bins)
        # A row stands where its longest segment stood, so rows of long and of short segments stay mixed.
        openers = longest_first[np.unique(bins, return_index=True)[1]]
        row = np.empty_like(sizes)
        row[longest_first] = np.argsort(np.argsort(openers))[bins]
        order = np.argsort(row, kind="stable")
        row, before = row[order], running_total(sizes[order])[:-1]
        return starts[order], sizes[order], row * self.length + before - before[np.searchsorted(row, row)]

    def _concat(self, ends: Ints) -> tuple[Ints, Ints, Ints]:
        cuts = np.union1d(ends, np.arange(0, ends[-1], self.length))
        return cuts[:-1], np.diff(cuts), cuts[:-1]

    def _lengths(self, rows: Rows, context: Context) -> Ints:
        lengths = np.diff(offsets_of(rows.column(self.columns[0])))
        for name in self._packed(rows.schema):
            offsets, items = items_of(rows.column(name))
            bad = np.diff(offsets) != lengths
            cause = f"column {name!r} differs in length from {self.columns[0]!r}, so they cannot be packed together"
            if rows.column(name).null_count or items.null_count:
                bad = lacks_values(rows.column(name))
                cause = (
                    f"column {name!r} has a missing value, which pack cannot hold. Filter the row, or give a default"
                )
            if bad.any():
                raise context.error(rows, int(np.argmax(bad)), cause)
        return lengths

    def _specials(self, name: str, dtype: np.dtype[Any]) -> tuple[Any, Any]:
        """The column's `eos` and `pad`, in its dtype."""
        return self._eos and _token("eos", self._eos[name], name, dtype), _token("pad", self._pad[name], name, dtype)

    def _by_column(self, option: str, token: Token) -> dict[str, int | float]:
        tokens = dict(token) if isinstance(token, Mapping) else dict.fromkeys(self.columns, token)
        if set(tokens) != set(self.columns) or not all(isinstance(t, int | float | np.number) for t in tokens.values()):
            raise ValueError(
                f"{option} is {token!r}; it must be a number, or a dict with one for each of {self.columns}"
            )
        return tokens


def lacks_values(column: pa.Array) -> NDArray[np.bool_]:
    """For each row, whether its list or one of its items is missing."""
    offsets, items = items_of(column)
    lacks = np.zeros(len(column), np.bool_) if (valid := validity(column)) is None else ~valid
    return lacks if (known := validity(items)) is None else lacks | (np.diff(running_total(~known)[offsets]) > 0)


def joined_runs(parts: list[NDArray[Any]], runs: Sequence[tuple[Ints | int, Ints]]) -> NDArray[Any]:
    """For each segment in turn, its run of each kind. A run is a start and a size within `parts`, taken as one."""
    dtype = parts[0].dtype
    source = np.concatenate(parts, out=allocate([sum(map(len, parts))], dtype))
    starts = np.column_stack([np.broadcast_to(start, size.shape) for start, size in runs]).ravel() * dtype.itemsize
    sizes = np.column_stack([size for _, size in runs]).ravel() * dtype.itemsize
    out = allocate([int(sizes.sum())])
    _native.join_ranges(source.view(np.uint8), starts, starts + sizes, out.data)
    return out.view(dtype)


def _dtype(column: pa.DataType) -> np.dtype[Any]:
    """That of the tokens. A column that has held only empty lists has none yet."""
    return number_dtype(column.value_type) or np.dtype(np.int64)


def _token(option: str, value: int | float, column: str, dtype: np.dtype[Any]) -> Any:
    found = filling(value, pa.from_numpy_dtype(dtype))
    if found is None:
        raise ValueError(
            f"{option} is {value!r}, which does not fit column {column!r} of {dtype}. Cast the column first, or give "
            f"{option} as a dict with a value for each column"
        )
    return values_of(found, dtype)[0]
