"""Tokens in a row for each document, which Megatron's index or a separating token delimits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from raydata_feed import ordering
from raydata_feed.checks import whole
from raydata_feed.columns.buffers import items_of, ragged, running_total
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError, Option, Placeholder
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numbered import Damage, Runs, check_size, read_items
from raydata_feed.formats.numpy.columns import column_of
from raydata_feed.formats.source import Sample
from raydata_feed.formats.tokens.files import TokenSource
from raydata_feed.storage.base import Ints
from raydata_feed.storage.listing import Paths

DOCUMENT_LIMIT = 1 << 26  # tokens through which a separator is looked for
_FIRST_SEARCH = 1024  # tokens
_BAD_INDEX = "its entry in the .idx file is damaged; copy that file again"


class IndexedDocuments(TokenSource):
    """The index is read along with the tokens, a block's part at a time, so its size costs no memory."""

    def __init__(self, paths: Paths, dtype: DTypeLike | None, *, on_error: OnError, key_column: str | None):
        super().__init__(paths, dtype, on_error=on_error, key_column=key_column)
        indexes = {shard: file.idx for shard, file in self.files.items() if file.idx is not None}
        for shard in sorted(self.files.keys() - indexes.keys())[:1]:
            raise DataError(
                "no .idx file says where its documents end; pass " + Option("length", 1024) + " for windows, or "
                + Option("eos", Placeholder("ID")) + " or " + Option("bos", Placeholder("ID"))
                + " for the token that ends or starts each document",
                self.storage.paths[shard],
            )  # fmt: skip
        # A writer that never ended a document means each sequence to be one.
        counts = {shard: index.bounds - 1 if index.bounds > 1 else index.sequences for shard, index in indexes.items()}
        self._table = np.zeros((len(self.names), 6), np.int64)
        self._table[list(indexes)] = [(*index, *index.places) for index in indexes.values()]
        row_bytes = int(self.storage.sizes.sum()) // max(sum(counts.values()), 1)
        self.set_rows(self.schema_of(_documents([], np.empty(0, self.dtype))), counts, row_bytes)
        files = self._table[list(indexes), 0]
        if self.indexes.sizes[files].sum() <= self.storage.tuning.kept_bytes:  # which saves four requests in five
            self.indexes.keep(files)

    def read_runs(self, runs: Runs) -> Rows:
        files, sequences, bounds, lengths_at, pointers_at, bounds_at = self._table[runs.shards].T
        # The sequence at which each document starts, and after each run the one at which it ends.
        edges, listed = Runs(files, runs.firsts, runs.counts + 1).numbers(), bounds > 1
        edges[listed.repeat(runs.counts + 1)] = read_items(
            self.indexes, files[listed], (bounds_at + 8 * runs.firsts)[listed], runs.counts[listed] + 1, "<i8"
        )
        ends = np.cumsum(runs.counts + 1) - 1
        firsts, stops, spans = edges[ends - runs.counts], edges[ends], np.delete(np.diff(edges), ends[:-1])
        if (spans < 0).any() or (firsts < 0).any() or (stops > sequences).any():
            raise Damage(_BAD_INDEX)
        counts = stops - firsts
        lengths = read_items(self.indexes, files, lengths_at + 4 * firsts, counts, "<i4")
        pointers = read_items(self.indexes, files, pointers_at + 8 * firsts, counts, "<i8")
        totals, places = running_total(lengths), running_total(counts)
        starts, sizes = np.append(pointers, 0)[places[:-1]] * (counts > 0), np.diff(totals[places])
        width = self.dtype.itemsize
        expected = (starts - totals[places[:-1]] * width).repeat(counts) + totals[:-1] * width
        beyond = (starts < 0) | (starts > self.storage.sizes[runs.shards] - sizes * width)
        if (lengths < 0).any() or (pointers != expected).any() or beyond.any():
            raise Damage(_BAD_INDEX)
        self._check_ends(files, pointers_at + 8 * stops, starts + sizes * width, (counts > 0) & (stops < sequences))
        check_size(self.storage, int(totals[-1]) * width, len(spans))
        tokens = read_items(self.storage, runs.shards, starts, sizes, self.dtype)
        return self.numbered({"tokens": _documents(np.diff(totals[running_total(spans)]), tokens)}, runs)

    def _check_ends(self, files: Ints, places: Ints, ends: Ints, inner: NDArray[np.bool_]) -> None:
        """A run must end where the next sequence starts, or a wrong length would pass at a block's end."""
        nexts = read_items(self.indexes, files[inner], places[inner], np.ones_like(files[inner]), "<i8")
        if (nexts != ends[inner]).any():
            raise Damage(_BAD_INDEX)


class SeparatedDocuments(TokenSource):
    """Its unit is the token. A document belongs to the block in which it starts, and keeps its separator."""

    def __init__(
        self, paths: Paths, name: str, token: int, dtype: DTypeLike | None, *, on_error: OnError, key_column: str | None
    ):
        """`name` is "eos" or "bos"."""
        self._name, self._token = name, whole(name, token, 0)
        self._shift = int(name == "eos")  # from a separator to the start of a document
        super().__init__(paths, dtype, on_error=on_error, key_column=key_column)
        if self._token > np.iinfo(self.dtype).max:
            raise ValueError(f"{name} is {token}, which {self.dtype} cannot hold; check it and dtype")
        counts = {shard: file.tokens for shard, file in self.files.items()}
        self.set_rows(self.schema_of(_documents([], np.empty(0, self.dtype))), counts, self.dtype.itemsize)
        self.batch_rows = max(self.storage.tuning.batch_bytes // (2 * self.dtype.itemsize), 1)
        self.sample_rows = ordering.FIXED_SAMPLE_BYTES // self.dtype.itemsize

    def arguments(self) -> dict[str, object]:
        return super().arguments() | {self._name: self._token}

    def known_count(self) -> None:
        return None

    def row_counts(self) -> None:
        return None

    def sample(self) -> Sample:
        sample = super().sample()
        return replace(sample, size=len(items_of(sample.rows.column(0))[1]))

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(cause, self.storage.paths[shard], int(self.starts[shard]) + offset * self.dtype.itemsize)

    def read_runs(self, runs: Runs) -> Rows:
        stops = runs.firsts + runs.counts
        firsts = self._next_starts(runs.shards, runs.firsts, stops)
        shards, firsts, stops = runs.shards[firsts < stops], firsts[firsts < stops], stops[firsts < stops]
        stops = self._next_starts(shards, stops, np.minimum(self.counts[shards], stops + DOCUMENT_LIMIT + 1))
        tokens, places = self._tokens(shards, firsts, stops), running_total(stops - firsts)
        edges = np.union1d(np.flatnonzero(tokens == self._token) + self._shift, places)
        if (np.diff(edges) > DOCUMENT_LIMIT).any():
            raise Damage(f"a document has over {DOCUMENT_LIMIT:,} tokens; check {self._name} and dtype")
        run = places.searchsorted(edges[:-1], "right") - 1
        rows = pa.RecordBatch.from_arrays([_documents(np.diff(edges), tokens)], schema=self.columns)
        return self.finish(rows, shards[run], edges[:-1] + (firsts - places[:-1])[run])

    def _next_starts(self, shards: Ints, cuts: Ints, limits: Ints) -> Ints:
        """Where the first document from each cut starts, or the limit if none does before it."""
        found, step = cuts.copy(), _FIRST_SEARCH
        open_ = np.flatnonzero((cuts > 0) & (cuts < limits))
        while len(open_):
            lows, highs = found[open_], np.minimum(found[open_] + step, limits[open_])
            tokens = self._tokens(shards[open_], lows - self._shift, highs - self._shift)
            hits, places = np.append(np.flatnonzero(tokens == self._token), len(tokens)), running_total(highs - lows)
            found[open_] = np.minimum(lows + hits[hits.searchsorted(places[:-1])] - places[:-1], highs)
            open_ = open_[(found[open_] == highs) & (highs < limits[open_])]
            step = min(2 * step, max(self.batch_rows // max(len(open_), 1), _FIRST_SEARCH))
        return found

    def _tokens(self, shards: Ints, firsts: Ints, stops: Ints) -> NDArray[Any]:
        starts = self.starts[shards] + firsts * self.dtype.itemsize
        return read_items(self.storage, shards, starts, stops - firsts, self.dtype)


def _documents(lengths: Ints | list[int], tokens: NDArray[Any]) -> pa.Array:
    return ragged(lengths, column_of("tokens", tokens))
