"""What the frameworks' tensors cannot hold: missing values, and in JAX and Keras, numbers of 64 bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.errors import FeedError

_NARROW = {np.dtype(wide): np.dtype(narrow) for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4")]}


def complete(values: NDArray[Any], name: str) -> NDArray[Any]:
    """The values without a mask. Raises if one is missing."""
    if type(values) is np.ndarray:
        return values
    if np.ma.is_masked(values):
        raise FeedError(
            f"column {name!r} has a missing value, which a tensor of {values.dtype} cannot hold. Give it a default: "
            f"defaults={{{name!r}: 0}} in the reader or FixedLen(..., default=0), or cast it to a float to get NaN. "
            "The default for a missing list is []"
        )
    return np.asarray(values)


def narrowed(values: NDArray[Any], name: str, switch: str) -> NDArray[Any]:
    """The values in 32 bits. Floats are rounded, and any other change raises. `switch` turns 64 bits on."""
    if (dtype := _NARROW.get(values.dtype)) is None:
        return values
    try:
        with np.errstate(over="raise", under="ignore"):
            narrow = values.astype(dtype)
    except FloatingPointError:
        lost = np.isfinite(values) & (np.abs(values) > np.finfo(dtype).max)
    else:
        if dtype.kind == "f" or not (lost := narrow != values).any():
            return narrow
    raise FeedError(
        f"column {name!r} holds {values[lost].flat[0]}, which would change when {values.dtype} is narrowed to {dtype}. "
        f"Keep 64 bits with {switch}, or leave the column out"
    )
