"""A numpy Generator for each row, made from the row's key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raydata_feed import hashing


class _RowSeed:
    """Hands a bit generator words that are already well mixed. numpy's SeedSequence would take four times as long."""

    def __init__(self, words: NDArray[np.uint64]):
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[Any]:
        if n_words == len(self._words) and dtype is np.uint64:
            return self._words
        return np.random.SeedSequence(self._words.tolist()).generate_state(n_words, cast(Any, dtype))

    def spawn(self, n_children: int) -> list[np.random.SeedSequence]:
        if self._parent is None:
            self._parent = np.random.SeedSequence(self._words.tolist())
        return self._parent.spawn(n_children)


def row_generators(keys: NDArray[np.uint64]) -> Iterator[np.random.Generator]:
    # Registered here and not inherited, so that importing the package does not import numpy.random.
    np.random.bit_generator.ISpawnableSeedSequence.register(_RowSeed)
    for words in np.stack([hashing.scramble(word, keys) for word in range(4)], axis=1):
        yield np.random.Generator(np.random.PCG64(cast(Any, _RowSeed(words))))
