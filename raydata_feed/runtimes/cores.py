"""How many cores a feed's readers may count on."""

from __future__ import annotations

# The readers are the parallelism, so a library's own pool would only multiply the threads.
ONE_THREAD = dict.fromkeys(
    [
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "NUMBA_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "RAYON_NUM_THREADS",
        "POLARS_MAX_THREADS",
    ],
    "1",
)


def local_cores() -> int:
    """Those that this process may use, by its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def spare_cores(cores: int, trainers: int) -> int:
    """Each trainer is left one. But a trainer often waits, so the readers get half of them, and two, in any case."""
    return max(cores - trainers, cores // 2, min(cores, 2), 1)
