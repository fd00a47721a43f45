"""Writes TFRecord files that TensorFlow reads."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
import zlib
from collections.abc import Collection, Mapping
from typing import BinaryIO, Literal, Self

from raydata_feed.errors import Option
from raydata_feed.formats.tfrecord.example_encoding import encode_example, holds_lists
from raydata_feed.formats.tfrecord.framing import PAYLOAD_LIMIT, frame_payload
from raydata_feed.storage.compression import Compression


class TFRecordWriter:
    """Writes one shard, which appears under `path` only when `close` succeeds, replacing any file there.

    Until then it has a hidden name in the same folder, which is made if need be. An exception in a `with` block or a
    failed write discards it, and so does dropping the writer unclosed, with a warning. `compression` is "gzip", "zlib"
    or None, which means gzip for a name that ends in .gz and otherwise no compression. `sequence_columns` names the
    columns that `write` stores as feature lists whatever their values.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: Literal["gzip", "zlib"] | None = None,
        sequence_columns: Collection[str] = (),
    ):
        self._lists = checked_sequence_columns(sequence_columns)
        self._features: set[str] = set()
        name = os.fsdecode(path)
        if "://" in name:
            raise ValueError(f"path is {name!r}, but shards are written to the local file system; give a local path")
        self.path = os.path.join(os.getcwd(), os.path.expanduser(name))
        folder, name = os.path.split(self.path)
        if not name or os.path.isdir(self.path):
            raise ValueError(f"path is the folder {self.path!r}; give the name of a file")
        kind = ("gzip" if name.lower().endswith(".gz") else "") if compression is None else str(compression).lower()
        if kind not in ("", "gzip", "zlib"):
            raise ValueError(f"compression is {compression!r}; it must be 'gzip', 'zlib' or None")
        self._deflater = zlib.compressobj(wbits=Compression[kind.upper()]) if kind else None
        os.makedirs(folder, exist_ok=True)
        self._temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(8).hex()}.tmp")
        self._file = open(self._temporary, "xb", buffering=1 << 20)  # noqa: SIM115
        self._failed = False
        self._abandon = weakref.finalize(self, _abandon, self._file, self._temporary, self.path, os.getpid())

    def write(self, row_or_bytes: Mapping[str, object] | bytes | bytearray | memoryview) -> None:
        """Adds a dict as an Example, or bytes as they are. A value that is refused leaves the file as it was.

        A list of lists or of arrays is a feature list, in this row and later ones, and makes a SequenceExample.
        """
        if isinstance(row_or_bytes, (bytes, bytearray, memoryview)):
            self._add(bytes(row_or_bytes))
        elif isinstance(row_or_bytes, Mapping):
            self._add_row(row_or_bytes)
        else:
            raise TypeError(
                f"cannot write a {type(row_or_bytes).__name__}; give a dict of features, or bytes such as "
                "text.encode() or message.SerializeToString()"
            )

    def write_sequence(self, context: Mapping[str, object], feature_lists: Mapping[str, object]) -> None:
        """Adds a SequenceExample."""
        self._add(encode_example(context, feature_lists))

    def close(self) -> None:
        """Puts the finished file in place. Closing again does nothing."""
        if self._failed:
            raise OSError(f"{self.path} was discarded after a failed write; write it again with a new writer")
        if self._file.closed:
            return
        try:
            if self._deflater:
                self._file.write(self._deflater.flush())
            self._file.flush()
            os.fsync(self._file.fileno())  # or a power cut could leave the name without the contents
            self._file.close()
            os.replace(self._temporary, self.path)
        except BaseException:
            self._discard(failed=True)
            raise
        self._abandon.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard(failed=False)

    def _add_row(self, row: Mapping[str, object]) -> None:
        context, lists = {}, {}
        for name, value in row.items():
            if name in self._lists or holds_lists(value):
                if name in self._features:
                    raise ValueError(
                        f"column {name!r} holds lists, which make a feature list, but earlier rows stored it as one "
                        "feature; pass " + Option("sequence_columns", [name]) + " to the writer"
                    )
                lists[name] = value
            elif value is not None and not (isinstance(value, (list, tuple)) and not value):  # may yet be either
                context[name] = value
        self._add(encode_example(context, lists))
        self._features.update(context)
        self._lists.update(lists)

    def _add(self, payload: bytes) -> None:
        if self._file.closed:
            raise ValueError(f"the writer of {self.path} is closed; write before closing it")
        if len(payload) > PAYLOAD_LIMIT:
            raise ValueError(f"the record holds {len(payload):,} bytes, over the limit of {PAYLOAD_LIMIT:,}; split it")
        record = frame_payload(payload)
        try:
            self._file.write(self._deflater.compress(record) if self._deflater else record)
        except BaseException:
            self._discard(failed=True)
            raise

    def _discard(self, failed: bool) -> None:
        self._failed |= failed
        self._abandon.detach()
        _remove(self._file, self._temporary)


def checked_sequence_columns(sequence_columns: Collection[str]) -> set[str]:
    """The argument as a set, if it is a collection of names."""
    names: object = sequence_columns
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'sequence_columns is {names!r}; it must be a list of column names, such as ["frames"]')
    return set(sequence_columns)


def _remove(file: BinaryIO, temporary: str) -> None:
    with contextlib.suppress(OSError):
        file.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary)


def _abandon(file: BinaryIO, temporary: str, path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's file alone
        _remove(file, temporary)
        warnings.warn(f"{path} was not written: its writer was never closed; use `with` or close()", stacklevel=1)
