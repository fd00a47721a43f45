"""Arrow IPC files and streams as a source.

Uncompressed batches of the usual types are entered at any row. If any file has other batches, pyarrow decodes those
whole, and every batch belongs to the block or stream in which its first row lies, as a Parquet row group does.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa

from raydata_feed import ordering
from raydata_feed.checks import column_names
from raydata_feed.columns.buffers import allocate, running_total
from raydata_feed.columns.casts import Misfit, normal_type
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.arrow.folders import arrow_files
from raydata_feed.formats.arrow.messages import Messages, find_messages
from raydata_feed.formats.arrow.slices import Slicer, extent
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.numbered import Cursor, Damage, NumberedSource, Runs
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.tensors import column_types, reshaped
from raydata_feed.storage.listing import Paths

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ArrowSource(NumberedSource):
    kind = "read_arrow"

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        chosen = None if columns is None else column_names("columns", columns)
        super().__init__(arrow_files(paths, split), on_error=on_error, key_column=key_column)
        self.files = self.examine(self._messages)
        kinds: dict[bytes, int] = {}  # the first file with each schema
        first_of = {shard: kinds.setdefault(file.schema, shard) for shard, file in self.files.items()}
        self.files = {
            shard: file._replace(schema=self.files[first_of[shard]].schema) for shard, file in self.files.items()
        }
        self._kinds = self.by_shard(first_of)
        schema = self.shared_columns({shard: self._normal(shard, chosen) for shard in kinds.values()})
        if absent := [name for name in chosen or () if name not in schema.names]:
            names = _schema(next(iter(kinds))).names
            raise ValueError(f"columns has {absent[0]!r}, but the files have {names}; check the spelling")
        if not len(schema):
            raise DataError("the file has no columns", self.storage.paths[0])
        counts = {shard: int(file.first_rows[-1]) for shard, file in self.files.items()}
        row_bytes = int(self.storage.sizes.sum()) // max(sum(counts.values()), 1) + 1
        self.set_rows(pa.schema([schema.field(name) for name in chosen or schema.names]), counts, row_bytes)

        self.placed = all(file.plain for file in self.files.values())
        if self.placed:
            # Each buffer takes a read of its own, so a block has enough rows to make those worth their cost.
            reads = max(
                int((file.buffers[0, :, 1] > 0).sum()) if counts[shard] else 0 for shard, file in self.files.items()
            )
            self.grain = min(reads * ordering.ARROW_READ_BYTES, ordering.ARROW_GRAIN_BYTES) // row_bytes
        else:
            sizes = np.sort(np.concatenate([[0], *(np.diff(file.first_rows) for file in self.files.values())]))
            self.grain = int(sizes[np.cumsum(sizes).searchsorted(sizes.sum() / 2)])  # the median row's batch
            self.sample_files = ordering.ARROW_SAMPLE_FILES

    def decode_only(self, columns: pa.Schema) -> bool:
        self.columns = columns
        return True

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        if self.placed:
            yield from super().read(blocks, report)
            return
        for block in blocks:
            with closing(self.stream(block)) as stream:
                yield from stream.read(block.stop, report)

    def rows_of(self, segment: Block) -> tuple[int, int]:
        first, stop = super().rows_of(segment)
        if self.placed or first == stop:
            return first, stop
        first_rows = self.files[segment.shard].first_rows
        first, stop = first_rows[first_rows.searchsorted([first, stop])].tolist()
        return first, stop

    def cursor(self, shard: int) -> Cursor:
        return super().cursor(shard) if self.files[shard].plain else _WholeBatches(self, shard)

    def read_runs(self, runs: Runs) -> Rows:
        return join([self._sliced(alike) for alike in runs.split(self._kinds)])

    def numbered(self, columns: Mapping[str, pa.Array], runs: Runs) -> Rows:
        shard = int(runs.shards[0])
        types, tensors = _types(self.files[shard].schema)
        try:
            shaped = {name: reshaped(columns[name], types[name]) for name in tensors if name in columns}
        except Misfit as misfit:
            raise DataError(f"{misfit}; write the file again", self.storage.paths[shard]) from None
        return super().numbered({**columns, **shaped}, runs)

    def decode(self, shard: int, batch: int) -> Rows:
        """The chosen columns of a whole batch, as they are stored. Raises Damage."""
        file = self.files[shard]
        starts, stops = np.array(file.needed(batch), np.int64).T
        places = len(file.schema) + running_total(stops - starts)
        data = allocate([int(places[-1])])
        data[: len(file.schema)] = np.frombuffer(file.schema, np.uint8)
        self.storage.read_ranges(np.full_like(starts, shard), starts, stops, data, places[:-1])
        wanted = set(self.columns.names)
        fields = [index for index, name in enumerate(_schema(file.schema).names) if name in wanted]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with _as_damage():
            rows = pa.ipc.open_stream(pa.py_buffer(data), options=options).read_next_batch()
            rows.validate(full=True)
        return rows

    def _sliced(self, runs: Runs) -> Rows:
        """Of files with one schema."""
        pieces = []  # the runs, cut at the batches' edges
        for own in runs.split(np.arange(len(self.names))):
            file = self.files[int(own.shards[0])]
            stops, first_rows = own.firsts + own.counts, file.first_rows
            lows = first_rows.searchsorted(own.firsts, "right") - 1
            spans = first_rows.searchsorted(stops) - lows
            batches = Runs(own.shards, lows, spans).numbers()
            firsts = np.maximum(own.firsts.repeat(spans), first_rows[batches])
            counts = np.minimum(stops.repeat(spans), first_rows[batches + 1]) - firsts
            tables = file.nodes[batches], file.buffers[batches]
            pieces.append((own.shards.repeat(spans), firsts - first_rows[batches], counts, *tables))
        shards, firsts, counts, nodes, places = map(np.concatenate, zip(*pieces, strict=True))
        slicer, columns = Slicer(self.storage, shards, nodes, places, int(counts.sum())), {}
        wanted = set(self.columns.names)
        for field in _schema(file.schema):
            if field.name not in wanted:
                slicer.skip(field.type)
                continue
            with _as_damage():
                columns[field.name] = slicer.read(field.type, firsts, counts)
                columns[field.name].validate(full=True)
        return self.numbered(columns, runs)

    def _messages(self, shard: int) -> Messages:
        file = find_messages(self.storage, shard)
        extents = [extent(type) for type in _schema(file.schema).types]
        known = [each for each in extents if each]
        if file.plain and len(known) == len(extents):
            expected = sum(nodes for nodes, _ in known), sum(buffers for _, buffers in known)
            if len(file.spans) and (file.nodes.shape[1], file.buffers.shape[1]) != expected:
                raise Damage("its batches do not fit its schema; copy it again", int(file.first_rows[-1]))
            return file
        return file._replace(plain=False, nodes=file.nodes[:0].copy(), buffers=file.buffers[:0].copy())

    def _normal(self, shard: int, chosen: list[str] | None) -> pa.Schema:
        stored = _schema(self.files[shard].schema)
        fields = [
            field for field in stored if (field.name in chosen if chosen else not _PANDAS_INDEX.fullmatch(field.name))
        ]
        types, tensors = _types(self.files[shard].schema)
        for field in fields:
            if refusal := tensors.get(field.name):
                raise DataError(f"column {field.name!r} {refusal}", self.storage.paths[shard])
            if stored.get_field_index(field.name) < 0:
                cause = f"several columns are named {field.name!r}; rename them, or choose other columns"
                raise DataError(cause, self.storage.paths[shard])
        return pa.schema([(field.name, types[field.name]) for field in fields])


class _WholeBatches:
    """A cursor that keeps the batch it is in."""

    def __init__(self, source: ArrowSource, shard: int):
        self._source, self._shard, self._batch = source, shard, -1
        self._held: Rows | str = ""  # or why it could not be decoded

    def __call__(self, first: int, stop: int, report: Report) -> Iterator[Rows]:
        source, shard = self._source, self._shard
        first_rows = source.files[shard].first_rows
        while first < stop:
            batch = int(first_rows.searchsorted(first, "right")) - 1
            start, end = first_rows[batch : batch + 2].tolist()
            if batch != self._batch:
                self._batch, self._held = -1, ""
                try:
                    self._held = source.decode(shard, batch)
                except Damage as damage:
                    self._held = str(damage)
                self._batch = batch
            end = min(end, stop)
            if isinstance(self._held, str):
                source.reject(shard, first, self._held, report, end - first)
            else:
                # Compression hides how large the rows are, and a dictionary's values are about to be repeated.
                most = source.storage.tuning.batch_bytes * self._held.num_rows // max(self._held.nbytes, 1)
                end = min(end, first + max(min(most, source.batch_rows), 1))
                rows = self._held.slice(first - start, end - first)
                yield source.numbered(
                    dict(zip(rows.schema.names, rows.columns, strict=True)), Runs.one(shard, first, end)
                )
            first = end


@lru_cache(16)
def _schema(message: bytes) -> pa.Schema:
    """A source keeps only the message, since a pickled extension type would need its library on every reader."""
    with _as_damage():
        schema = pa.ipc.read_schema(pa.py_buffer(message))
        normal_type(pa.struct(schema))  # a name that is not UTF-8 would raise at some later use
        return schema


@lru_cache(16)
def _types(message: bytes) -> tuple[dict[str, pa.DataType], dict[str, str | None]]:
    return column_types(_schema(message))


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Damage(f"it cannot be decoded ({str(error).strip()}); copy the file again") from None
