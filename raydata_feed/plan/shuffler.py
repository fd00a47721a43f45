"""The one place that decides each epoch's mix. It sees plans and row counts, never rows, and keeps no state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.ordering import Rules
from raydata_feed.plan.windows import Ints, Lane, Layout, Plan

P = ParamSpec("P")
T = TypeVar("T")
SourceSizes: TypeAlias = tuple[Layout, int]  # and the lanes


class Epoch(NamedTuple):
    """An epoch as a source sees it. A mixture may go through a small source in several turns."""

    number: int
    turn: int = 0


class WindowShuffle(NamedTuple):
    """How the rows of a window become chunks."""

    key: int  # of the permutation
    chunk_rows: int


class Shuffler:
    def __init__(self, shards: Sequence[tuple[Ints, NDArray[np.bool_]]]):
        """Takes, for each source, its shards' sizes and which of them are streamed."""
        self._shards = shards
        self._plans: dict[int, tuple[SourceSizes, Plan]] = {}

    def window(self, source: int, sizes: SourceSizes, seed: int, epoch: Epoch, window: int) -> list[Lane]:
        """The blocks that are mixed together."""
        return self._plan(source, sizes).shuffled(hashing.key("blocks", seed, *epoch), window)

    def open_cuts(self, source: int, sizes: SourceSizes, seed: int, epoch: Epoch, window: int) -> Ints:
        """Where the windows before this one stopped within a file."""
        return self._plan(source, sizes).open_cuts(hashing.key("blocks", seed, *epoch), window)

    def _plan(self, source: int, sizes: SourceSizes) -> Plan:
        if source not in self._plans or self._plans[source][0] != sizes:
            self._plans[source] = sizes, Plan(*self._shards[source], *sizes)
        return self._plans[source][1]

    def permute(
        self, seed: int, epoch: Epoch, window: int, part: int, rows: int, size: int, stage_rows: int, rules: Rules
    ) -> WindowShuffle:
        """How to mix `rows` rows of `size` bytes, for stages that take `stage_rows` a call (0 if none follow)."""
        key = hashing.key("rows", seed, *epoch, window, part)
        if stage_rows:
            return WindowShuffle(key, stage_rows * -(-rows // (stage_rows * rules.most_chunks)))
        return WindowShuffle(key, -(-rows // max(1, size // rules.chunk_bytes)))


class ShufflerLink(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Shuffler, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        """Calls a method of the shuffler, wherever it runs."""
