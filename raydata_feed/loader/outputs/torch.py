"""Batches as torch tensors. Imported only for `format="torch"`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from raydata_feed.columns.buffers import NUMBER_DTYPES
from raydata_feed.errors import FeedError
from raydata_feed.loader.outputs.numbers import complete
from raydata_feed.loader.outputs.numpy import Arrays
from raydata_feed.loader.outputs.output import map_leaves

_SINGLE = frozenset({int, float, bool, str, bytes, type(None), *(dtype.type for dtype in NUMBER_DTYPES)})


class Tensors(Arrays):
    def send(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for run in runs:
            yield from tensor_runs(run)


FORMAT = Tensors


def tensor_runs(run: list[Any]) -> Iterator[list[Any]]:
    """The run as tensors. If a batch fails, the batches before it come first, since the error belongs to its step."""
    made = []
    try:
        for batch in run:
            made.append(to_tensors(batch))
    except FeedError:
        if made:
            yield made
        raise
    yield made


def to_tensors(batch: Any) -> Any:
    """Numbers become tensors over the same memory, ragged columns and text become lists, and times stay in numpy."""
    if type(batch) is dict:
        return {name: value if type(value) in _SINGLE else _tensor(value, name) for name, value in batch.items()}
    return _tensor(batch, "the batch")


def _tensor(value: Any, name: str) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return torch.from_numpy(value)
    if not isinstance(value, np.ndarray):
        return map_leaves(value, lambda leaf: _tensor(leaf, name) if isinstance(leaf, np.ndarray) else leaf)
    value = complete(value, name)
    if value.dtype.kind in "biuf":
        return torch.from_numpy(value)
    if value.dtype.kind != "O":
        return value
    items = value.tolist()
    nested = isinstance(next((item for item in items if item is not None), None), np.ndarray)
    return [_tensor(item, name) for item in items] if nested else items
