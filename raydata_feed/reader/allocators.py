"""How much freed memory the allocators keep for later."""

from __future__ import annotations

import ctypes

import numpy as np
import pyarrow as pa

REUSED_BYTES = 8 << 20


def reuse_freed_memory() -> None:
    """Has glibc keep what one row frees for the next, in place of taking a page fault for every 4 KiB of it.

    It keeps twice the largest block that the process has freed, and the steps of decoding one photo need more than
    twice their largest. This block is never touched, so it takes no memory itself.
    """
    np.empty(REUSED_BYTES, np.uint8)


def release_free_memory() -> None:
    """They keep over 100 MiB that large or wide rows have freed. Getting it again takes time."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's, which serves numpy
        trim(0)
