"""Stages that decide which rows go where. They are descriptions: the coordinator and the loaders carry them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from raydata_feed.ordering import RULES_OF_VERSION_1, Rules
from raydata_feed.stages.padding import Padding
from raydata_feed.stages.stage import Stage

Remainder = Literal["keep", "drop", "pad"]

CACHE_BYTES = 16 << 30
VALID = "_valid"  # the column that remainder="pad" adds


@dataclass(frozen=True)
class Shuffle(Stage):
    kind = "shuffle"
    shuffles = reorders = True
    row_by_row = False
    seed: int
    buffer_bytes: int | None  # None is the default, which the sources of a mixture share

    def arguments(self) -> dict[str, object]:
        return {"seed": self.seed, "buffer_bytes": self.buffer(RULES_OF_VERSION_1)}  # the default, as first written

    def buffer(self, rules: Rules, share: float = 1) -> int:
        """The bytes that it mixes at a time, in a source that has this share of the default."""
        return self.buffer_bytes or max(int(rules.buffer_bytes * share), rules.least_buffer_bytes)


@dataclass(frozen=True)
class Batch(Stage):
    kind = "batch"
    batches, row_by_row = True, False
    size: int
    remainder: Remainder | None  # None is "keep", not asked for by name
    padding: Padding | None = None

    @property
    def pads_with_values(self) -> bool:
        return bool(self.padding and self.padding.has_values)

    def __post_init__(self) -> None:
        if self.remainder is not None and self.remainder not in get_args(Remainder):
            raise ValueError(f"remainder is {self.remainder!r}; it must be 'keep', 'drop' or 'pad'")


@dataclass(frozen=True)
class Cache(Stage):
    """It leaves no trace in the order or in a checkpoint."""

    kind = "cache"
    caches = True
    max_bytes: int  # on each reader
    folder: str | None
