"""Every random choice that shapes an order. Integer arithmetic only, so no library's version can change it."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

from raydata_feed import _native


def key(*parts: int | str) -> int:
    """A 64-bit key. Different tuples give unrelated keys, so (seed 1, epoch 0) is not (seed 0, epoch 1)."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(seed: int, *columns: NDArray[np.integer]) -> NDArray[np.uint64]:
    """A 64-bit hash of each row of `columns`, by SplitMix64's finaliser."""
    state = np.full(len(columns[0]), seed, np.uint64)
    for column in columns:
        state += (column.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def permutation(seed: int, count: int) -> NDArray[np.uint32]:
    """A uniform permutation of `range(count)`."""
    order = np.zeros(count, np.uint32)
    _native.permute(seed, order)
    return order


def permuted(keys: NDArray[np.uint64], index: int, count: int) -> NDArray[np.int64]:
    """For each key, entry `index` of that key's permutation of `range(count)`, without building the permutation."""
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    values = np.full(len(keys), index, np.uint64)
    pending = np.arange(len(keys))
    # A Feistel network permutes a power of four. Applying it until a value falls below `count` permutes range(count).
    while len(pending):
        left, right = values[pending] >> shift, values[pending] & mask
        for round_ in range(4):
            left, right = right, left ^ (scramble(round_, keys[pending], right) & mask)
        values[pending] = (left << shift) | right
        pending = pending[values[pending] >= count]
    # The rotation makes every value equally likely, which a network of a few bits does not.
    return ((values + keys % np.uint64(count)) % np.uint64(count)).astype(np.int64)
