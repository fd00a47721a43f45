"""Pickles a numpy.memmap, or a view of one, as its place in its file. numpy would copy the whole of it."""

from __future__ import annotations

import mmap
import os
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class _Mapping(NamedTuple):
    path: str
    inode: int
    mode: Literal["r", "r+"]
    offset: int
    size: int


def by_file_name(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """As `__reduce__` gives, or None if another process could not map the same bytes."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if type(array) not in (np.ndarray, np.memmap) or not array.size:
        return None
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    if root.mode == "c" or not (root.filename and os.path.isfile(root.filename)):
        return None
    path = str(root.filename)
    mapping = _Mapping(path, os.stat(path).st_ino, "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    return _mapped, (
        mapping,
        type(array),
        array.shape,
        array.dtype,
        array.ctypes.data - root.ctypes.data,
        array.strides,
    )


def _mapped(mapping: _Mapping, kind: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    if os.stat(mapping.path).st_ino != mapping.inode:
        raise OSError(f"{mapping.path} has been replaced since it was mapped")
    memory = np.memmap(mapping.path, np.uint8, mapping.mode, mapping.offset, mapping.size)
    return np.ndarray.__new__(kind, shape, dtype, memory, start, strides)
