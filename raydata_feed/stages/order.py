"""Stages that decide which rows go where. They are descriptions: the coordinator and the loaders carry them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from raydata_feed.stages.padding import Padding
from raydata_feed.stages.stage import Stage

Remainder = Literal["keep", "drop", "pad"]

BUFFER_BYTES = 128 << 20
LEAST_BUFFER_BYTES = 64 << 10
CACHE_BYTES = 16 << 30


@dataclass(frozen=True)
class Shuffle(Stage):
    kind = "shuffle"
    seed: int
    buffer_bytes: int | None  # None is the default, which the sources of a mixture share

    def arguments(self) -> dict[str, object]:
        return {"seed": self.seed, "buffer_bytes": self.buffer()}

    def buffer(self, share: float = 1) -> int:
        """The bytes that it mixes at a time, in a source that has this share of the default."""
        return self.buffer_bytes or max(int(BUFFER_BYTES * share), LEAST_BUFFER_BYTES)


@dataclass(frozen=True)
class Batch(Stage):
    kind = "batch"
    size: int
    remainder: Remainder | None  # None is "keep", not asked for by name
    padding: Padding | None = None

    def __post_init__(self) -> None:
        if self.remainder is not None and self.remainder not in get_args(Remainder):
            raise ValueError(f"remainder is {self.remainder!r}; it must be 'keep', 'drop' or 'pad'")


@dataclass(frozen=True)
class Cache(Stage):
    """It leaves no trace in the order or in a checkpoint."""

    kind = "cache"
    max_bytes: int  # on each reader
    folder: str | None
