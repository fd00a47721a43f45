"""How many cores a feed's readers may count on."""

from __future__ import annotations


def local_cores() -> int:
    """Those that this process may use, by its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def spare_cores(cores: int, trainers: int) -> int:
    """Each trainer is left one. But a trainer often waits, so the readers get half of them, and two, in any case."""
    return max(cores - trainers, cores // 2, min(cores, 2), 1)
