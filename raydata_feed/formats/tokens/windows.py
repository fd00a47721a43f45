"""Tokens in rows of one length. A row never spans two files."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from raydata_feed.checks import whole
from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numbered import Runs, read_items
from raydata_feed.formats.numpy.columns import column_of
from raydata_feed.formats.tokens.files import TokenSource
from raydata_feed.storage.listing import Paths


class TokenWindows(TokenSource):
    def __init__(
        self,
        paths: Paths,
        length: int,
        overlap: int,
        dtype: DTypeLike | None,
        *,
        on_error: OnError,
        key_column: str | None,
    ):
        self._length, self._overlap = whole("length", length, 1), whole("overlap", overlap, 0)
        self._stride = self._length - self._overlap
        if self._stride < 1:
            raise ValueError(f"overlap is {overlap}; it must be less than length, which is {length}")
        super().__init__(paths, dtype, on_error=on_error, key_column=key_column)
        tokens = {shard: file.tokens for shard, file in self.files.items()}
        if (longest := max(tokens.values())) < self._length:
            raise ValueError(f"length is {length:,}, but the longest file has {longest:,} tokens; choose a shorter one")
        counts = {shard: max(count - self._overlap, 0) // self._stride for shard, count in tokens.items()}
        used = {shard: count and count * self._stride + self._overlap for shard, count in counts.items()}
        self.set_rows(
            self.schema_of(column_of("tokens", np.empty((0, self._length), self.dtype))),
            counts,
            self._length * self.dtype.itemsize,
            tails=[shard for shard, count in tokens.items() if count > used[shard]],
        )

    def arguments(self) -> dict[str, object]:
        return super().arguments() | {"length": self._length, "overlap": self._overlap}

    def read_runs(self, runs: Runs) -> Rows:
        starts = self.starts[runs.shards] + runs.firsts * self._stride * self.dtype.itemsize
        sizes = runs.counts * self._stride + self._overlap
        tokens = read_items(self.storage, runs.shards, starts, sizes, self.dtype)
        if self._overlap:
            places = running_total(sizes)[:-1] - runs.firsts * self._stride
            tokens = sliding_window_view(tokens, self._length)[
                places.repeat(runs.counts) + runs.numbers() * self._stride
            ]
        return self.numbered({"tokens": column_of("tokens", tokens.reshape(-1, self._length))}, runs)
