"""The same rows in many formats: one integer column, whose values count up."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from arrays import write_arrow
from tuning import as_if_large

import raydata_feed as rf


def _tfrecord(path, table, compression=None):
    with rf.TFRecordWriter(path, compression=compression) as writer:
        for row in table.to_pylist():
            writer.write(row)


def _lines(table, spell):
    return "".join(spell(row) + "\n" for row in table.to_pylist()).encode()


def _csv(table):
    return (table.column_names[0] + ",pad\n").encode() + _lines(table, lambda row: '{},"x\ny"'.format(*row.values()))


def _tar(path, table):
    with tarfile.open(path, "w") as archive:
        for value in table[0].to_pylist():
            member = tarfile.TarInfo(f"{value:06}.cls")
            member.size = len(str(value))
            archive.addfile(member, io.BytesIO(str(value).encode()))


def _fixed(table):
    return bytes(5) + table[0].to_numpy().tobytes()


def _own_format(name):
    return lambda file: ({name: int(line)} for line in file)


# By name: the files' suffix, what writes one, and what reads a folder of them.
FORMATS = {
    "tfrecord": ("tfrecord", _tfrecord, lambda folder, name: rf.read_tfrecord(folder)),
    "large tfrecord": ("tfrecord", _tfrecord, lambda folder, name: rf.read_tfrecord(as_if_large(folder))),
    "trusted tfrecord": ("tfrecord", _tfrecord, lambda folder, name: rf.read_tfrecord(as_if_large(folder), scan=False)),
    "gzip tfrecord": (
        "tfrecord.gz",
        lambda *given: _tfrecord(*given, "gzip"),
        lambda folder, _: rf.read_tfrecord(folder),
    ),
    "csv": (
        "csv",
        lambda path, table: path.write_bytes(_csv(table)),
        lambda folder, name: rf.read_csv(as_if_large(folder), columns=[name]),
    ),
    "jsonl": (
        "jsonl",
        lambda path, table: path.write_bytes(_lines(table, lambda row: json.dumps(row) + "\n")),
        lambda folder, name: rf.read_jsonl(folder),
    ),
    "gzip text": (
        "txt.gz",
        lambda path, table: path.write_bytes(gzip.compress(_lines(table, lambda row: str(*row.values())))),
        lambda folder, name: rf.read_text(folder).map(lambda row: {name: int(row["text"])}),
    ),
    "parquet": (
        "parquet",
        lambda path, table: pq.write_table(table, path, row_group_size=70),
        lambda folder, name: rf.read_parquet(folder),
    ),
    "arrow": ("arrow", lambda path, table: write_arrow(path, table, 50), lambda folder, name: rf.read_arrow(folder)),
    "npz": (
        "npz",
        lambda path, table: np.savez_compressed(path, **{table.column_names[0]: table[0].to_numpy()}),
        lambda folder, name: rf.read_numpy(folder),
    ),
    "fixed": (
        "bin",
        lambda path, table: path.write_bytes(_fixed(table)),
        lambda folder, name: rf.read_fixed_length(folder, [(name, "<i8")], header_bytes=5),
    ),
    "gzip fixed": (
        "bin.gz",
        lambda path, table: path.write_bytes(gzip.compress(_fixed(table))),
        lambda folder, name: rf.read_fixed_length(folder, [(name, "<i8")], header_bytes=5),
    ),
    "tar": (
        "tar",
        _tar,
        lambda folder, name: rf.read_webdataset(as_if_large(folder)).map(lambda row: {name: row["cls"]}),
    ),
    "own": (
        "own",
        lambda path, table: path.write_bytes(_lines(table, lambda row: str(*row.values()))),
        lambda folder, name: rf.from_files(folder, _own_format(name)),
    ),
}


def counting(folder, format, counts, first=0, name="id"):
    """A dataset with a file for each of `counts`, whose column `name` counts up from `first`."""
    suffix, write, read = FORMATS[format]
    folder.mkdir(parents=True, exist_ok=True)
    for index, count in enumerate(counts):
        write(folder / f"{index:03}.{suffix}", pa.table({name: np.arange(first, first + count)}))
        first += count
    return read(folder, name)
