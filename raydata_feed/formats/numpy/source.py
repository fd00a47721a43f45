"""`.npy` and `.npz` files as a source. A row is one index of the arrays' first axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import ordering
from raydata_feed.checks import column_names
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError, Option, message_of
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numbered import RECORD_LIMIT, Cursor, Damage, NumberedSource, Runs, read_items
from raydata_feed.formats.numpy.columns import column_of, fields_of
from raydata_feed.formats.numpy.files import NPY_MAGIC, ZIP_MAGIC, Contents, Header, Member, read_header, zip_members
from raydata_feed.formats.records.framing import REST_IS_LOST
from raydata_feed.formats.side_files import only_own, suffix_of
from raydata_feed.formats.signatures import compression_of
from raydata_feed.formats.source import Report
from raydata_feed.storage.listing import Paths, entries, list_files

FORTRAN_LIMIT = 256 << 20  # of a compressed array in Fortran order, which has to be inflated whole
_WHOLE = ""  # the name of a `.npy` file's one array


class _Array(NamedTuple):
    header: Header
    member: Member


_Arrays: TypeAlias = dict[str, _Array]


class NumpySource(NumberedSource):
    kind = "read_numpy"

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        self._chosen = None if columns is None else column_names("columns", columns)
        listed = list_files(paths := entries(paths))
        heads = dict(zip(listed.paths, listed.first_bytes(len(NPY_MAGIC)), strict=True))
        own = [suffix_of(path) in ("npy", "npz") or head == NPY_MAGIC for path, head in heads.items()]
        super().__init__(only_own(listed, paths, own), on_error=on_error, key_column=key_column)
        self._files = self.examine(lambda shard: self._arrays(shard, heads[self.storage.paths[shard]]))

        # Files are of one kind if their rows are laid out alike, and can then be read together.
        kinds: dict[object, int] = {}
        first_of = {
            shard: kinds.setdefault(tuple((name, *_row_layout(array)) for name, array in arrays.items()), shard)
            for shard, arrays in self._files.items()
        }
        self._kinds = self.by_shard(first_of)
        schema = self.shared_columns({shard: self._schema(shard) for shard in kinds.values()})
        if absent := [name for name in self._chosen or () if name not in schema.names]:
            raise ValueError(f"columns has {absent[0]!r}, which no file has; check the spelling")
        typical = [self._files[shard].values() for shard in kinds.values()]
        row_bytes = max(sum(array.header.row_bytes for array in arrays) for arrays in typical)
        self.set_rows(
            pa.schema([schema.field(name) for name in self._chosen or schema.names]),
            {shard: next(iter(arrays.values())).header.shape[0] for shard, arrays in self._files.items()},
            row_bytes,
            streamed=[shard for shard, arrays in self._files.items() if _compressed(arrays)],
        )
        if any(array.header.fortran for arrays in typical for array in arrays):
            self.grain = min(ordering.FORTRAN_GRAIN_ROWS, ordering.FORTRAN_GRAIN_BYTES // max(row_bytes, 1))

    def read_runs(self, runs: Runs) -> Rows:
        parts = []
        for alike in runs.split(self._kinds):
            names = self._files[int(alike.shards[0])]
            parts.append(self.rows({name: self._values(name, alike) for name in names}, alike))
        return join(parts)

    def cursor(self, shard: int) -> Cursor:
        return _Inflating(self, shard, self._files[shard]) if self.shards.streamed[shard] else super().cursor(shard)

    def rows(self, values: Mapping[str, NDArray[Any]], runs: Runs) -> Rows:
        return self.numbered(self._columns(values), runs)

    def _columns(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, pa.Array]:
        if (values := arrays.get(_WHOLE)) is None:
            return {name: column_of(name, values) for name, values in arrays.items()}
        if not values.dtype.names:
            return {"item": column_of("item", values)}
        names = [name for name in values.dtype.names if self._chosen is None or name in self._chosen]
        return fields_of(values[names]) if names else {}

    def _values(self, name: str, runs: Runs) -> NDArray[Any]:
        arrays = [self._files[shard][name] for shard in runs.shards.tolist()]
        starts = np.array([array.member.start + array.header.size for array in arrays], np.int64)
        header, count = arrays[0].header, int(runs.counts.sum())
        dtype, shape = header.dtype, (count, *header.shape[1:])
        if not header.fortran:
            starts += runs.firsts * header.row_bytes
            data = read_items(self.storage, runs.shards, starts, runs.counts * header.row_bytes, np.uint8)
            return np.ndarray(shape, dtype, data)
        # Each place within a row has its values of all rows side by side, and so needs a range of its own.
        places = np.arange(math.prod(shape[1:]))
        values = np.empty((len(places), count), dtype)
        for shard, first, rows, start, stop in zip(*runs, starts, np.cumsum(runs.counts), strict=True):
            offsets = start + (places * self.counts[shard] + first) * dtype.itemsize
            found = read_items(self.storage, np.full_like(places, shard), offsets, np.full_like(places, rows), dtype)
            values[:, stop - rows : stop] = found.reshape(len(places), rows)
        return values.reshape(shape[::-1]).T

    def _arrays(self, shard: int, head: bytes) -> _Arrays:
        path, size = self.storage.paths[shard], int(self.storage.sizes[shard])
        if head == NPY_MAGIC:
            members = {_WHOLE: Member(0, size, size)}
        elif head.startswith(ZIP_MAGIC):
            members = zip_members(self.storage, shard)
        elif compression := compression_of(self.storage, shard):
            member = Member(0, size, -1, compression=compression)
            header = read_header(Contents(self.storage, shard, member).read)
            arrays = {_WHOLE: _Array(header, member._replace(size=header.total_bytes))}
            _check(path, arrays)
            return arrays
        else:
            raise Damage(
                "it does not start as a .npy or .npz file does; "
                "use read_tokens or read_fixed_length if it holds bare values, as OLMo's token files do"
            )
        arrays = {}
        for name, member in members.items():
            if name == _WHOLE or self._chosen is None or name in self._chosen:
                arrays[name] = _Array(read_header(Contents(self.storage, shard, member).read), member)
        if not arrays:
            raise DataError(f"it has none of the arrays to read; its arrays are {list(members)}", path)
        _check(path, arrays)
        for header, member in arrays.values():
            header.check_size(member.size)
        return arrays

    def _schema(self, shard: int) -> pa.Schema:
        headers = {name: array.header for name, array in self._files[shard].items()}
        try:
            columns = self._columns(
                {name: np.empty((0, *each.shape[1:]), each.dtype) for name, each in headers.items()}
            )
        except TypeError as error:
            fix = ". Save it as such, or leave it out of " + Option("columns")
            raise DataError(str(error) + fix, self.storage.paths[shard]) from None
        return pa.schema([(name, column.type) for name, column in columns.items()])


class _Inflating:
    """A cursor in a compressed file, whose arrays are inflated side by side.

    It moves in steps of a fixed number of rows, so that what damage takes does not depend on where the calls are cut.
    """

    def __init__(self, source: NumpySource, shard: int, arrays: _Arrays):
        self._source, self._shard, self._arrays = source, shard, arrays
        self._contents = {name: Contents(source.storage, shard, array.member) for name, array in arrays.items()}
        self._step = max(ordering.NPZ_STEP_BYTES // max(sum(array.header.row_bytes for array in arrays.values()), 1), 1)
        self._whole: dict[str, NDArray[Any]] = {}
        self._held: dict[str, NDArray[Any]] = {}  # the rows from `_first` up to `_stop`
        self._first = self._stop = 0
        self._cause: str | None = None

    def __call__(self, first: int, stop: int, report: Report) -> Iterator[Rows]:
        source = self._source
        while first < stop:
            if self._cause is not None:
                source.reject(self._shard, first, self._cause, report, stop - first)
                return
            if first >= self._stop:
                self._advance()
                continue
            end = min(stop, self._stop)
            values = {name: held[first - self._first : end - self._first] for name, held in self._held.items()}
            yield source.rows(values, Runs.one(self._shard, first, end))
            first = end

    def _advance(self) -> None:
        self._first, self._stop = self._stop, min(self._stop + self._step, int(self._source.counts[self._shard]))
        try:
            self._held = {name: self._next(name, array.header) for name, array in self._arrays.items()}
        except Damage as damage:
            self._cause = message_of(damage) + REST_IS_LOST * (self._source.on_error == "skip")

    def _next(self, name: str, header: Header) -> NDArray[Any]:
        contents, count = self._contents[name], self._stop - self._first
        if not contents.offset:
            contents.read(header.size)
        if not header.fortran:
            return np.ndarray((count, *header.shape[1:]), header.dtype, contents.read(count * header.row_bytes))
        if name not in self._whole:
            data = contents.read(header.shape[0] * header.row_bytes)
            self._whole[name] = np.ndarray(header.shape, header.dtype, data, order="F")
        return self._whole[name][self._first : self._stop]


def _row_layout(array: _Array) -> tuple[object, ...]:
    return array.header.dtype, array.header.shape[1:], array.header.fortran


def _compressed(arrays: _Arrays) -> bool:
    return any(array.member.deflated or array.member.compression for array in arrays.values())


def _check(path: str, arrays: _Arrays) -> None:
    """Refuses arrays that are sound, but do not make rows."""
    lengths = {
        name: header.shape[0] for name, (header, _) in arrays.items() if header.shape and not header.dtype.hasobject
    }
    longest = [name for name, length in lengths.items() if length == max(lengths.values())]
    others = ", or pass " + Option("columns", longest) if longest and _WHOLE not in arrays else ""
    for name, (header, member) in arrays.items():
        what = f"the array {name!r}" if name else "the array"
        if header.dtype.hasobject:
            fix = "save it as numbers or text" + others
            raise DataError(f"{what} holds Python objects, which are never unpickled; " + fix, path)
        if not header.shape:
            raise DataError(f"{what} is a single value, so it has no rows; give it a first axis" + others, path)
        if name not in longest:
            cause = f"its arrays differ in length: {lengths}; save those that belong together in a file of their own"
            raise DataError(cause + others, path)
        if header.row_bytes > RECORD_LIMIT:
            raise DataError(f"a row of {what} has {header.row_bytes:,} bytes, and the limit is {RECORD_LIMIT:,}", path)
        if header.fortran and _compressed(arrays) and member.size > FORTRAN_LIMIT:
            raise DataError(
                f"{what} is compressed in Fortran order, so it would have to be held whole, and it has over "
                f"{FORTRAN_LIMIT:,} bytes; save numpy.ascontiguousarray of it, or use numpy.savez",
                path,
            )
