"""Has the allocators give back the memory that they keep for later."""

from __future__ import annotations

import ctypes

import pyarrow as pa


def release_free_memory() -> None:
    """They keep over 100 MiB that large or wide rows have freed. Getting it again takes time."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's, which serves numpy
        trim(0)
