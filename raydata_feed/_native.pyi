from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# shuffle.c
def permute(key: int, out: NDArray[np.uint32], /) -> None: ...

# padding.c
def pad_runs(
    data: object, starts: NDArray[np.int64], stops: NDArray[np.int64], blank: object, out: object, /
) -> None: ...

# framing.c
def find_tfrecord_end(data: NDArray[np.uint8], file_end: int, /) -> int: ...
def frame_tfrecords(
    data: NDArray[np.uint8],
    spans: NDArray[np.int64],
    outcomes: NDArray[np.int64],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    damaged: NDArray[np.bool_],
    /,
) -> int: ...
def join_ranges(
    data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64], out: memoryview, /
) -> None: ...
def masked_crc32c(data: bytes, by_table: bool = False, /) -> int: ...
def read_ranges(paths: bytes, ranges: NDArray[np.int64], out: NDArray[np.uint8], /) -> tuple[int, int]: ...

# example.c
def parse_examples(
    plan: tuple[tuple[bytes, int, int, bytes, bool, bool, bool, bool], ...],
    data: object,
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    exhaustive: bool,
    skip: bool,
    allocate: Callable[[int], pa.Buffer],
    /,
) -> tuple[int, list[pa.Buffer], list[int], list[tuple[int, int, bytes, int, int, int]]]:
    """Returns the number of rows, the buffers, the place of each direct column in the first buffer, and the faults.

    A column of the plan is (key, kind, values a cell or -1, default as a Feature, listed, text, nullable, direct).
    After the first buffer come the validity bits of the nullable direct columns, then the other columns' buffers,
    outermost first. A fault is (record, problem, key, listed, found, element). Without `skip`, a fault leaves the
    buffers incomplete.
    """
