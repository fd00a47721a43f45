"""Segmentation masks, whose numbers are classes: they are never scaled or blended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.stages.images.crops import Cut
from raydata_feed.stages.images.header import BadImage, Encoded, Pixels


def render_masks(mask: Encoded, cuts: Sequence[Cut], dtype: np.dtype[Any]) -> Pixels:
    """The classes as (views, height, width), cut as `render` cuts an image of the same size."""
    classes = _classes(mask.stored(), dtype)
    classes = classes.T if mask.orientation >= 5 else classes
    classes = classes[::-1] if mask.orientation in (3, 4, 7, 8) else classes
    classes = classes[:, ::-1] if mask.orientation in (2, 3, 6, 7) else classes
    return np.array([_view(classes, cut) for cut in cuts], dtype)


def _view(classes: Pixels, cut: Cut) -> Pixels:
    rows = cut.source.top + _nearest(cut.kept.top, cut.kept.height, cut.source.height, cut.height)
    columns = cut.source.left + _nearest(cut.kept.left, cut.kept.width, cut.source.width, cut.width)
    return classes[rows].take(columns[::-1] if cut.flip else columns, axis=1)


def _nearest(start: int, count: int, old_size: int, new_size: int) -> NDArray[np.int64]:
    """The old pixels under the centres of `count` new ones."""
    return (2 * np.arange(start, start + count) + 1) * old_size // (2 * new_size)


def _classes(stored: Pixels, dtype: np.dtype[Any]) -> Pixels:
    if stored.ndim == 3:
        if (stored[..., 1:3] != stored[..., :1]).any():
            raise BadImage("the mask has colours and no palette, so it does not say which class each one is")
        stored = stored[..., 0]
    if stored.dtype.kind == "f":
        raise BadImage("the mask has floats, and classes are whole numbers")
    if not np.can_cast(stored.dtype, dtype):
        limits = np.iinfo(dtype)
        for value in (int(stored.min()), int(stored.max())):
            if not limits.min <= value <= limits.max:
                raise BadImage(f"the mask has the class {value}, so it needs a wider mask_dtype than {dtype}")
    return stored
