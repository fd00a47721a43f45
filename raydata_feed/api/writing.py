"""Writes a dataset as shards."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed import checks
from raydata_feed.api.dataset import Dataset
from raydata_feed.columns.buffers import is_bytes
from raydata_feed.columns.infer import from_values
from raydata_feed.columns.origin import Rows
from raydata_feed.columns.sizes import row_sizes, total_size
from raydata_feed.errors import Option
from raydata_feed.formats.tfrecord.example_encoding_columns import encode_rows
from raydata_feed.formats.tfrecord.writer import TFRecordWriter, checked_sequence_columns

SHARD_BYTES = 256 << 20
ROW_GROUP_BYTES = 4 << 20  # decoded; a row group is read whole, so small ones shuffle well and share out among readers

_TFRECORD_SUFFIXES = {None: ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}


def write_tfrecord(
    dataset: Dataset,
    folder: str | os.PathLike[str],
    shards: int | None = None,
    *,
    prefix: str = "part",
    compression: Literal["gzip", "zlib"] | None = None,
    overwrite: bool = False,
    sequence_columns: Collection[str] = (),
    raw: bool = False,
    progress: Callable[[int], object] | None = None,
) -> list[str]:
    """Writes a dataset's first epoch as Examples, and returns the shards' paths. Read in order, they give its rows.

    The shards hold equal numbers of rows; by default there is one for every 256 MiB. None gets its name until all are
    complete. Shards with the same prefix from an earlier call are an error, unless `overwrite` replaces them.
    `progress` is called with the number of rows read so far.

    `sequence_columns`, and ragged columns of lists or arrays, become a SequenceExample's feature lists. With `raw`,
    the dataset's one column holds the records themselves.
    """
    if compression not in _TFRECORD_SUFFIXES:
        raise ValueError(f"compression is {compression!r}; it must be 'gzip', 'zlib' or None")
    listed = checked_sequence_columns(sequence_columns)
    if raw and listed:
        raise ValueError(
            Option("raw", True) + " copies records as they are, so it takes no sequence_columns; pass one or the other"
        )

    def prepare(rows: Rows) -> Rows:
        if unknown := sorted(listed.difference(rows.schema.names)):
            raise ValueError(f"sequence_columns names {unknown[0]!r}, but the columns are {rows.schema.names}")
        records = _raw_records(rows) if raw else from_values(encode_rows(rows, listed), pa.large_binary())
        return pa.RecordBatch.from_arrays([records], ["record"])

    def write(path: Path, schema: pa.Schema, runs: Iterator[Rows]) -> None:
        with TFRecordWriter(path, compression=compression) as writer:
            for rows in runs:
                for record in rows.column(0).to_pylist():
                    writer.write(record)

    format = _Format(_TFRECORD_SUFFIXES[compression], tuple(_TFRECORD_SUFFIXES.values()), prepare, write)
    return _write(dataset, folder, shards, prefix, overwrite, progress, format)


def write_parquet(
    dataset: Dataset,
    folder: str | os.PathLike[str],
    shards: int | None = None,
    *,
    prefix: str = "part",
    compression: Literal["snappy", "zstd", "gzip"] | None = "snappy",
    overwrite: bool = False,
    progress: Callable[[int], object] | None = None,
) -> list[str]:
    """As `write_tfrecord`, for Parquet. All shards have one schema, and row groups of about 4 MiB of decoded rows."""
    import pyarrow.parquet as pq

    if compression not in (None, "snappy", "zstd", "gzip"):
        raise ValueError(f"compression is {compression!r}; it must be 'snappy', 'zstd', 'gzip' or None")

    def prepare(rows: Rows) -> Rows:
        if not rows.num_columns:
            raise ValueError("the rows have no columns, and Parquet cannot hold such rows; keep at least one")
        return rows

    def write(path: Path, schema: pa.Schema, runs: Iterator[Rows]) -> None:
        with open(path, "xb") as file:
            with pq.ParquetWriter(file, schema, compression=compression or "none", write_page_checksum=True) as writer:
                for group in _row_groups(runs):
                    writer.write_table(group, row_group_size=group.num_rows)
            file.flush()
            os.fsync(file.fileno())

    format = _Format(".parquet", (".parquet",), prepare, write)
    return _write(dataset, folder, shards, prefix, overwrite, progress, format)


class _Format(NamedTuple):
    suffix: str
    suffixes: tuple[str, ...]  # of any shard in this format
    prepare: Callable[[Rows], Rows]  # what to keep of the dataset's rows until the shards are cut
    write: Callable[[Path, pa.Schema, Iterator[Rows]], None]


def _write(
    dataset: Dataset,
    folder: str | os.PathLike[str],
    shards: int | None,
    prefix: str,
    overwrite: bool,
    progress: Callable[[int], object] | None,
    format: _Format,
) -> list[str]:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset is a {type(dataset).__name__}; it must be a Dataset, such as from_arrays(columns)")
    shards = None if shards is None else checks.whole("shards", shards, 1)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is {progress!r}; it must be a function that takes a number of rows, or None")
    if "://" in os.fsdecode(folder):
        raise ValueError(f"folder is {folder!r}, but shards are written to the local file system; give a local path")
    if not prefix or os.sep in prefix or prefix[0] in "._":
        raise ValueError(f"prefix is {prefix!r}; it must be the start of a file name that is not hidden")
    target = Path(folder).expanduser().absolute()
    if target.is_file():
        raise FileExistsError(f"folder is {str(target)!r}, which is a file; give the folder for the shards")
    target.mkdir(parents=True, exist_ok=True)
    pattern = re.compile(rf"{re.escape(prefix)}-\d+-of-\d+({'|'.join(map(re.escape, format.suffixes))})")
    earlier = sorted(path for path in target.iterdir() if pattern.fullmatch(path.name))
    if earlier and not overwrite:
        raise FileExistsError(
            f"{earlier[0]} exists, and would be read with the new shards. Pass " + Option("overwrite", True)
        )

    with tempfile.TemporaryDirectory(prefix=".", dir=target) as draft, open(Path(draft, "spool"), "w+b") as file:
        # Equal shards in order need the number of rows, and a dataset may be one that can be read only once.
        spool = _Spool(file)
        with contextlib.closing(dataset._tables()) as tables:
            for rows in tables:
                spool.add(format.prepare(rows))
                if progress:
                    progress(spool.count)
        shards = shards or max(1, min(spool.count, -(-spool.size // SHARD_BYTES)))
        names = [f"{prefix}-{index:05}-of-{shards:05}{format.suffix}" for index in range(shards)]
        schema = _schema_of_nothing(dataset) if spool.schema is None else spool.schema
        file.seek(0)
        for index, name in enumerate(names):
            format.write(Path(draft, name), schema, spool.take(spool.count // shards + (index < spool.count % shards)))
        for name in names:
            Path(draft, name).replace(target / name)
    for path in earlier:
        if path.name not in names:
            path.unlink()
    return [str(target / name) for name in names]


def _schema_of_nothing(dataset: Dataset) -> pa.Schema:
    return pa.schema([]) if dataset.pipeline.stages else dataset.pipeline.source.schema


class _Spool:
    """Rows of one schema, kept in a file."""

    def __init__(self, file: BinaryIO):
        self.count = self.size = 0
        self.schema: pa.Schema | None = None
        self._file = file
        self._rest: Rows | None = None

    def add(self, rows: Rows) -> None:
        self.schema = rows.schema
        self.count += rows.num_rows
        self.size += total_size(rows)
        message = rows.serialize()
        self._file.writelines([message.size.to_bytes(8, "little"), message])

    def take(self, count: int) -> Iterator[Rows]:
        """The next `count` rows from the file's position."""
        while count:
            if self._rest is None or not self._rest.num_rows:
                message = self._file.read(int.from_bytes(self._file.read(8), "little"))
                self._rest = pa.ipc.read_record_batch(pa.py_buffer(message), self.schema)
            rows = self._rest.slice(0, count)
            self._rest = self._rest.slice(rows.num_rows)
            count -= rows.num_rows
            yield rows


def _row_groups(runs: Iterator[Rows]) -> Iterator[pa.Table]:
    """Each group ends with the row that takes it to ROW_GROUP_BYTES."""
    held: list[Rows] = []
    room = ROW_GROUP_BYTES
    for rows in runs:
        ends = np.cumsum(row_sizes(rows))
        while len(ends) and ends[-1] >= room:
            cut = int(np.searchsorted(ends, room)) + 1
            yield pa.Table.from_batches([*held, rows.slice(0, cut)])
            held, room, rows, ends = [], ROW_GROUP_BYTES, rows.slice(cut), ends[cut:] - ends[cut - 1]
        if len(ends):
            held.append(rows)
            room -= int(ends[-1])
    if held:
        yield pa.Table.from_batches(held)


def _raw_records(rows: Rows) -> pa.Array:
    if rows.num_columns != 1 or not (is_bytes(rows[0].type) or pa.types.is_fixed_size_binary(rows[0].type)):
        found = ", ".join(f"{field.name} ({field.type})" for field in rows.schema)
        rule = f" takes one column, of bytes or text, but the columns are {found}; keep only that"
        raise ValueError(Option("raw", True) + rule)
    if rows[0].null_count:
        raise ValueError(f"column {rows.schema.names[0]!r} has a missing value, which is no record; filter it out")
    return rows[0].cast(pa.large_binary())
