"""From records to a decoder: types come from a sample, and are widened to fit all of small data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import number_dtype
from raydata_feed.formats.csv.columns import BYTES, TEXT, Column
from raydata_feed.formats.csv.decoding import Decoder, Outcome, holds_rows
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.csv.framing import Dialect
from raydata_feed.formats.csv.inference import Ambiguous, Inference
from raydata_feed.formats.csv.layout import Layout, Unclear
from raydata_feed.formats.csv.options import Options
from raydata_feed.formats.csv.quoting import doubts_quotes
from raydata_feed.formats.records.framing import Records
from raydata_feed.storage.base import Ints

LaidOut: TypeAlias = tuple[Records, Sequence[Layout], Ints]  # as `Decoder.parse` takes them


class Refusal(Exception):
    """A file can be read in two ways. Its arguments are the shard, the cause and the offset."""


class Texts(NamedTuple):
    """A column's fields as they stand, and where each one's record lies."""

    values: pa.Array
    shards: Ints
    offsets: Ints


@dataclass(frozen=True)
class Sampler:
    options: Options
    dialect: Dialect
    encoding: Encoding
    selected: Sequence[Column]  # one whose type is open has null's
    found: Sequence[str]  # the names of all the files' columns

    def decoders(self, sample: LaidOut, whole: Callable[[], Iterable[LaidOut]] | None) -> tuple[Decoder, Decoder]:
        """For the sample, and for all the records, which `whole` gives if the data is small. Raises Refusal."""
        try:
            doubted = self.options.quote == "auto" and doubts_quotes(self.dialect, self.found, self.encoding, *sample)
        except Unclear as unclear:
            cause, index = unclear.args
            raise Refusal(int(sample[0].shards[index]), cause, int(sample[0].offsets[index])) from None
        texts = self.texts([sample], [*dict.fromkeys([*self.found, *(column.name for column in self.selected)])])
        decoder = Decoder(self.dialect, self._infer(texts), doubted)
        _misfits(decoder, sample)
        inferred = [decoder.columns[column.name] for column in self.selected if pa.types.is_null(column.type)]
        if whole is None or not inferred or not len(sample[0].starts):
            return decoder, decoder
        # Columns to infer again: those of which the sample shows no value, and those that a later value does not fit.
        again = {c.name for c in inferred if not replace(c, type=pa.float64()).count(texts[c.name].values)}
        for batch in whole():
            misfits = _misfits(decoder, batch)
            if len(misfits[0].starts) and (left := [c for c in inferred if c.inferred and c.name not in again]):
                late = self.texts([misfits], [column.name for column in left])
                again |= {column.name for column in left if column.count(late[column.name].values) < 0}
        if not again:
            return decoder, decoder
        return decoder, Decoder(self.dialect, self._infer(texts | self.texts(whole(), sorted(again))), doubted)

    def texts(self, batches: Iterable[LaidOut], names: Sequence[str]) -> dict[str, Texts]:
        raw = Decoder(self.dialect, [Column(name, BYTES, self.encoding) for name in names])
        arrays, places = [], []
        for records, layouts, which in batches:
            parsed = raw.parse(records, layouts, which)
            arrays.append(raw.arrays(parsed, records.data))
            places.append(np.array([records.shards, records.offsets])[:, parsed.outcomes == Outcome.ROW])
        if not arrays:
            return {}
        shards, offsets = np.concatenate(places, axis=1)
        columns = (parts[0] if len(parts) == 1 else pa.concat_arrays(parts) for parts in zip(*arrays, strict=True))
        return {name: Texts(values, shards, offsets) for name, values in zip(names, columns, strict=True)}

    def type_names(self, texts: Mapping[str, Texts]) -> dict[str, str]:
        """The types of these columns, as `types` takes them."""
        try:
            columns = self._inference(texts).settle(self._open_columns(texts), [])
        except Ambiguous:
            return dict.fromkeys(texts, "str")
        return {column.name: "str" if column.type == TEXT else str(number_dtype(column.type)) for column in columns}

    def _infer(self, texts: Mapping[str, Texts]) -> list[Column]:
        chosen = {column.name for column in self.selected}
        others = self._open_columns(name for name in self.found if name not in chosen)
        try:
            return self._inference(texts).settle(self.selected, others)
        except Ambiguous as ambiguous:
            cause, name, row = ambiguous.args
            raise Refusal(int(texts[name].shards[row]), cause, int(texts[name].offsets[row])) from None

    def _inference(self, texts: Mapping[str, Texts]) -> Inference:
        values = {name: each.values for name, each in texts.items()}
        return Inference(values, chr(self.dialect.delimiter), self.options.decimal, self.options.thousands)

    def _open_columns(self, names: Iterable[str]) -> list[Column]:
        markers = self.options.markers()
        return [Column(name, pa.null(), self.encoding, na_values=markers) for name in names]


def _misfits(decoder: Decoder, batch: LaidOut) -> LaidOut:
    """The records with a value that does not fit. Quotes that join rows are no damage to skip, so they are refused."""
    records, layouts, which = batch
    outcomes = decoder.parse(*batch).outcomes
    for index in np.flatnonzero(outcomes == Outcome.HOLDS_ROWS)[:1].tolist():
        cause = holds_rows(records.data[records.starts[index] : records.stops[index]].tobytes())
        raise Refusal(int(records.shards[index]), cause, int(records.offsets[index]))
    misfit = outcomes == Outcome.MISFIT
    return records.select(misfit), layouts, which[misfit]
