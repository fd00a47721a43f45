"""What all formats that are read from files share: the list of files, `on_error` and `key_column`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.columns.buffers import strings, wrap
from raydata_feed.columns.origin import OFFSET, SHARD, Rows, with_origin
from raydata_feed.errors import DataError
from raydata_feed.formats.side_files import without_side_files
from raydata_feed.formats.signatures import Signature, sampled_heads, signature_of
from raydata_feed.formats.source import Report, Source
from raydata_feed.storage.base import Ints, Storage
from raydata_feed.storage.listing import Found, Paths, find_files, relative_names, storage_of
from raydata_feed.storage.revisions import Versioned
from raydata_feed.storage.tuning import tuning_of

OnError: TypeAlias = Literal["raise", "skip"]


class FileSource(Source, Versioned):
    """A subclass sets `shards` (with `names`), calls `set_columns` once, and passes each batch through `finish`.

    Its `kind` says which files of a folder are data (side_files.py) and which formats are its own (signatures.py). It
    may override `choose_files` and `accepts`.
    """

    kind = "files"

    def __init__(self, paths: Paths | Storage, *, on_error: OnError = "raise", key_column: str | None = None):
        checks.on_error(on_error)
        if key_column is not None and not isinstance(key_column, str):
            raise TypeError(f"key_column is {key_column!r}; it must be the name of a new column, such as 'key'")
        if key_column == "":
            raise ValueError("key_column is empty; it must be the name of a new column, such as 'key'")
        self.on_error, self.key_column = on_error, key_column
        if isinstance(paths, Storage):  # the format has chosen its files, and their order
            self.storage = paths
        else:
            self.storage = storage_of(self.choose_files(find_files(paths)), tuning_of(paths))
        self.names = relative_names(self.storage.paths)
        self.revisions = self.storage.revisions()
        if not self.revisions:
            self._made_with = (), {}
        self.check_formats()

    def choose_files(self, found: list[Found]) -> list[Found]:
        """The data files among all that `paths` name."""
        return without_side_files(found, self.kind)

    def accepts(self, signature: Signature, shard: int, head: bytes) -> bool:
        """Whether a file that starts with `head`, and so has this signature, is data for this source."""
        return self.kind in signature.readers

    def stored(self) -> tuple[Ints, Ints] | None:
        return (self.storage.sizes, self.storage.modified) if len(self.storage.sizes) == len(self.names) else None

    def check_formats(self) -> None:
        """Raises if a file is plainly of another format. Among many files it looks at a sample."""
        for shard, head in sampled_heads(self.storage):
            self.check_format(shard, head)

    def check_format(self, shard: int, head: bytes) -> None:
        """It is an error even where damage is skipped, since parts of such a file can pass for records."""
        if (signature := signature_of(head)) and not self.accepts(signature, shard, head):
            raise DataError(signature.cause(among_others=len(self.names) > 1), self.storage.paths[shard])

    def set_columns(self, columns: pa.Schema) -> None:
        """Sets `schema` to the format's own columns and the key column."""
        for name in (SHARD, OFFSET):
            if name in (*columns.names, self.key_column):
                raise ValueError(f"a column is named {name!r}, which is reserved; leave it out or rename it")
        if self.key_column in columns.names:
            raise ValueError(f"key_column is {self.key_column!r}, but the data has such a column; choose another name")
        self.schema = columns.append(pa.field(self.key_column, pa.large_string())) if self.key_column else columns

    def narrowed(self, names: Sequence[str]) -> Self:
        columns = pa.schema([self.schema.field(name) for name in names if name != self.key_column])
        # A record with a bad value in another column would no longer be skipped, and every later row would move.
        if self.on_error == "skip" or not columns:
            return self
        source = copy.copy(self)
        if not source.decode_only(columns):
            return self
        source.key_column = self.key_column if self.key_column in names else None
        source.set_columns(columns)
        source._narrowed_to = names
        return source

    def decode_only(self, columns: pa.Schema) -> bool:
        """Makes a shallow copy decode just these of its columns, in their order. False if the format cannot."""
        return False

    def finish(self, rows: Rows, shards: Ints, offsets: Ints) -> Rows:
        """Adds the key column and the origin.

        Keys hold relative names, since the size of a row shapes the order and must not change when files move.
        """
        if self.key_column:
            rows = rows.append_column(self.key_column, self._keys(shards, offsets))
        return with_origin(rows, shards, offsets)

    _made_with: tuple[tuple[Any, ...], dict[str, Any]]  # its constructor's arguments, kept if it has revisions
    _narrowed_to: Sequence[str] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        source = super().__new__(cls)
        source._made_with = args, kwargs
        return source

    def remade(self) -> Self:
        args, kwargs = self._made_with
        source = type(self)(*args, **kwargs)
        return source.narrowed(self._narrowed_to) if self._narrowed_to else source

    def place(self, shard: int, offset: int) -> tuple[str | None, int]:
        return self.storage.paths[shard], offset

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        return DataError(cause, self.storage.paths[shard], offset)

    def reject(self, shard: int, offset: int, cause: str, report: Report, rows: int = 1) -> None:
        """Raises the error for damaged data or, on request, notes it as skipped. Not for a read that failed."""
        self.storage.confirm(shard)
        error = self.error(shard, offset, cause)
        if self.on_error == "raise":
            raise error
        report.skip(error, rows)

    def _keys(self, shards: Ints, offsets: Ints) -> pa.Array:
        import pyarrow.compute as pc

        distinct, which = np.unique(shards, return_inverse=True)
        paths = strings([self.names[shard] for shard in distinct.tolist()]).take(wrap(which))
        return pc.binary_join_element_wise(paths, wrap(offsets).cast(pa.large_string()), strings([":"])[0])
