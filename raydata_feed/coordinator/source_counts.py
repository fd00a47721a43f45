"""Counts what each source of the outermost mixture has delivered, for `stats()`."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.plan.outer_mixture import mixture_row, outer_mixture
from raydata_feed.plan.positions import Position
from raydata_feed.plan.program import ChainNode, Node, SliceNode
from raydata_feed.plan.shares import Stretch


class Blended(NamedTuple):
    """One call of the mixture."""

    first: int  # the rows that the mixture gave before it in the epoch
    rows: int
    stretch: Stretch
    spans: list[tuple[int, int, int]]  # an input, its turn and its rows


@dataclass
class MixLog:
    """An epoch's calls and chunks, from when they are made until a trainer has had them."""

    calls: deque[Blended] = field(default_factory=deque)
    chunks: deque[tuple[int, Position]] = field(default_factory=deque)  # each one's first row, and its position
    rows: int = 0  # in all chunks so far
    ended: bool = False
    taken: int = 0  # of those, by the furthest rank
    counted: int | None = None  # the mixture's rows up to here are in the figures

    def add(self, rows: int, position: Position) -> None:
        self.chunks.append((self.rows, position))
        self.rows += rows


class SourceCounts:
    def __init__(self, root: Node):
        self._root, self._mix = root, outer_mixture(root)
        count = len(self._mix.inputs) if self._mix else 0
        self._rows, self._passes = [0] * count, [0] * count
        self._latest: list[object] = [None] * count  # the pass that each is in
        self._logs: dict[tuple[int, int], MixLog] = {}  # by generation and epoch
        self._closed = (-1, 0)
        while isinstance(root, ChainNode) or (isinstance(root, SliceNode) and not root.take):
            root = root.input
        self._uses_all = root is self._mix  # whether an epoch takes all rows that the mixture gives

    def open(self, key: tuple[int, int]) -> MixLog | None:
        return self._logs.setdefault(key, MixLog()) if self._mix and key > self._closed else None

    def note(self, key: tuple[int, int], rows: int) -> None:
        """Takes note that a rank is so many rows into an epoch."""
        if log := self._logs.get(key):
            log.taken = max(log.taken, rows)
            self._count(key, log, exact=False)

    def close(self, key: tuple[int, int]) -> None:
        """Takes note that this epoch and those before it are over."""
        self._closed = max(self._closed, key)
        for over in sorted(each for each in self._logs if each <= key):
            self._count(over, self._logs.pop(over), exact=True)

    def figures(self) -> list[dict[str, Any]]:
        for key, log in sorted(self._logs.items()):
            self._count(key, log, exact=True)
        names = self._mix and self._mix.names
        return [
            {"name": names[number] if names else None, "rows": rows, "passes": passes}
            for number, (rows, passes) in enumerate(zip(self._rows, self._passes, strict=True))
        ]

    def _count(self, key: tuple[int, int], log: MixLog, exact: bool) -> None:
        """Unless `exact`, it leaves a call that is partly delivered for later, which saves picking its rows again."""
        if not log.taken or not log.chunks:
            return
        if log.counted is None:
            log.counted = mixture_row(self._root, log.chunks[0][1])
        while len(log.chunks) > 1 and log.chunks[1][0] < log.taken:
            log.chunks.popleft()
        first, position = log.chunks[0]
        stop = mixture_row(self._root, position) + min(log.taken, log.rows) - first
        if log.ended and log.taken >= log.rows and self._uses_all and log.calls:
            stop = log.calls[-1].first + log.calls[-1].rows
        while log.calls and ((whole := (call := log.calls[0]).first + call.rows <= stop) or exact):
            low, high = max(log.counted - call.first, 0), min(stop - call.first, call.rows)
            if low < high:
                self._add(key, call, low, high)
                log.counted = call.first + high
            if not whole:
                break
            log.calls.popleft()

    def _add(self, key: tuple[int, int], call: Blended, low: int, high: int) -> None:
        lows, highs = [0] * len(self._rows), [high] * len(self._rows)
        if high - low < call.rows:
            picks = call.stretch.picks(high)
            lows, highs = (np.bincount(picks[:stop], minlength=len(self._rows)).tolist() for stop in (low, high))
        for input, turn, rows in call.spans:
            if (given := min(highs[input], rows) - max(lows[input], 0)) > 0:
                self._rows[input] += given
                self._passes[input] += self._latest[input] != (key, turn)
                self._latest[input] = key, turn
            lows[input], highs[input] = lows[input] - rows, highs[input] - rows
