"""The sizes, limits and pauses with which files are read. Tests pass small ones, so that little data will do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tuning:
    """A storage keeps it, so it is pickled to the readers with its source."""

    batch_bytes: int = 32 << 20  # about the most that a source yields at a time
    always_scan_bytes: int = 64 << 20  # data up to this size is scanned for record boundaries, and none is guessed
    scan_step: int = 1 << 20  # bytes of a plain file that are framed at a time
    stream_step: int = 8 << 20  # the same for a compressed file
    index_marks: int = 1 << 20  # boundaries that a process remembers of a source
    line_limit: int = 256 << 20  # bytes in a line of text or JSON
    csv_record_limit: int = 64 << 20
    wide_leaves: int = 256  # a Parquet row group with more goes through a temporary file
    large_group_bytes: int = 64 << 10  # a Parquet footer with this much for each row group is parsed in parts
    kept_bytes: int = 16 << 20  # from a store: the first bytes read are the sample's, which the first epoch needs again
    trust_seconds: float = 10.0  # after which an open object is compared with its listing again
    first_pause: float = 0.1  # seconds before a failed request is tried again, which double up to `longest_pause`
    longest_pause: float = 8.0


DEFAULT = Tuning()


class TunedPaths(list[Any]):
    """A list of paths that takes its tuning to the source that reads it."""

    def __init__(self, paths: Iterable[Any], tuning: Tuning):
        super().__init__(paths)
        self.tuning = tuning


def tuning_of(paths: object) -> Tuning:
    return paths.tuning if isinstance(paths, TunedPaths) else DEFAULT
