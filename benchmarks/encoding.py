"""Serialises many Examples of scalar features at once, as columns of bytes."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.digest import Batch, count_rows


class Span(NamedTuple):
    """A run of bytes in every record: a row of `octets` each, of which those marked in `used` count."""

    octets: np.ndarray
    used: np.ndarray


def write_examples(path: Path, columns: Batch) -> Batch:
    import raydata_feed as rf

    with rf.TFRecordWriter(path) as writer:
        for record in serialise_examples(columns):
            writer.write(record)
    return columns


def serialise_examples(columns: Batch) -> Iterator[bytes]:
    """One Example a row of float32 and int64 columns, with packed lists, as TensorFlow writes them."""
    rows = count_rows(columns)
    entries = []
    for name, values in columns.items():
        if values.dtype == np.float32:
            feature = _field(2, _field(1, [_fixed(values.astype("<f4").view(np.uint8).reshape(rows, 4), rows)]))
        else:
            feature = _field(3, _field(1, [_varint(values)]))
        key = _fixed(np.frombuffer(name.encode(), np.uint8), rows)
        entries += _field(1, _field(1, [key]) + _field(2, feature))
    octets, used = (np.hstack(parts) for parts in zip(*_field(1, entries), strict=True))
    for row, mask in zip(octets, used, strict=True):
        yield row[mask].tobytes()


def _field(number: int, body: list[Span]) -> list[Span]:
    lengths = sum(span.used.sum(axis=1) for span in body)
    return [_fixed(np.array([number << 3 | 2], np.uint8), len(lengths)), _varint(lengths), *body]


def _fixed(octets: np.ndarray, rows: int) -> Span:
    shape = rows, octets.shape[-1]
    return Span(np.broadcast_to(octets, shape), np.broadcast_to(True, shape))


def _varint(values: np.ndarray) -> Span:
    words = values.astype(np.uint64)
    rests = words[:, None] >> np.arange(0, max(1, int(words.max()).bit_length()), 7, dtype=np.uint64)
    used = rests > 0
    used[:, 0] = True
    return Span((rests & 127).astype(np.uint8) | (rests > 127).astype(np.uint8) << 7, used)
