"""The same-rows check: a digest of delivered rows that ignores their order and how they are cut into batches."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

Batch = Mapping[str, np.ndarray]


class WrongRows(Exception):
    """A side did not deliver what the workload holds, so its speed means nothing."""


def count_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def digest(batches: Iterable[Batch]) -> str:
    """The row count and the sum of the rows' hashes. A row's hash covers its columns' names, dtypes and values."""
    rows = total = 0
    for batch in batches:
        hashes = np.zeros(count_rows(batch), np.uint64)
        for name, column in sorted(batch.items()):
            if not (isinstance(column, np.ndarray) and column.flags.writeable):
                raise WrongRows(f"column {name!r} is not a writable numpy array; copy it in the side")
            label = np.uint64(zlib.crc32(f"{name} {column.dtype}".encode()))
            hashes = _mix(hashes + label + _hash_cells(column))
        rows += len(hashes)
        total += int(hashes.sum())
    return f"{rows} rows, hash {total % 2**64:016x}"


def require_same_rows(side: str, delivered: str, expected: str) -> None:
    if delivered != expected:
        raise WrongRows(f"{side} delivered {delivered}, but the data holds {expected}")


def _hash_cells(column: np.ndarray) -> np.ndarray:
    """One number a row. Trailing zeros add nothing, so it does not depend on how far a batch is padded."""
    if column.dtype == object:
        return np.array([_hash_object(value) for value in column], np.uint64)
    cells = np.ascontiguousarray(column).reshape(len(column), -1)
    pixels = column.dtype == np.uint8 and cells.shape[1] % 8 == 0  # these are many, so they go eight at a time
    values = cells.view("u8" if pixels else f"u{column.itemsize}").astype(np.uint64)
    weights = _mix(np.arange(1, values.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return (_mix(values) * weights).sum(axis=1)


def _hash_object(value: object) -> int:
    """Of text, bytes or nested values. An array counts as the list of its items."""
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, default=np.ndarray.tolist).encode()
    return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest())


def _mix(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = (words ^ (words >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> 32)
