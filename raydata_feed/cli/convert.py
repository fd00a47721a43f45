"""Writes the rows as TFRecord or Parquet shards."""

from __future__ import annotations

import argparse
import os
from typing import Any

import pyarrow as pa

from raydata_feed.api.writing import write_parquet, write_tfrecord
from raydata_feed.cli.call import Call
from raydata_feed.cli.flags import add_source_arguments, names, whole
from raydata_feed.cli.terminal import Progress, counted, remark, say
from raydata_feed.cli.walking import estimate
from raydata_feed.formats.source import Source
from raydata_feed.formats.tfrecord.source import TFRecordSource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="the folder for the shards")
    add = parser.add_argument
    add("--to", choices=("tfrecord", "parquet"), help="the default is tfrecord, unless OUT ends in 'parquet'")
    add("--shards", type=whole, metavar="N", help="how many; the default is one for every 256 MiB")
    add("--prefix", default="part", help="the start of each shard's name; the default is 'part'")
    add("--compression", metavar="NAME", help="tfrecord: gzip or zlib; parquet: snappy (the default), zstd, gzip, none")
    add("--sequence-columns", type=names, metavar="A,B", help="tfrecord: the columns to write as feature lists")
    add("--overwrite", action="store_true", help="replace earlier shards with the same prefix")


def run(arguments: argparse.Namespace) -> int:
    out = arguments.out
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"OUT is {out!r}, which is a file; end the command with the folder for the shards")
    to = arguments.to or ("parquet" if out.rstrip("/").lower().endswith("parquet") else "tfrecord")
    if to == "parquet" and arguments.sequence_columns:
        raise ValueError("--sequence-columns does not apply to parquet; leave it out")
    if not arguments.to and out.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".txt", ".tar", ".gz")):
        remark(f"{out!r} will be a folder of TFRecord shards, whatever its name; the other choice is --to parquet")
    call = Call.of(arguments)
    dataset = call.open()
    source = dataset.pipeline.source
    options: dict[str, Any] = {"prefix": arguments.prefix, "overwrite": arguments.overwrite}
    if arguments.compression:
        options["compression"] = None if arguments.compression.lower() == "none" else arguments.compression
    if to == "tfrecord":
        options["raw"] = call.format == "tfrecord" and "raw" in call.options and len(source.schema) == 1
        options["sequence_columns"] = (arguments.sequence_columns or []) + _feature_lists(source)

    count = 0
    with Progress(source.known_count() or (estimate(source) or (0, 0))[0]) as progress:

        def advance(rows: int) -> None:
            nonlocal count
            progress.show(count := rows, counted(rows, "row"))

        write = write_tfrecord if to == "tfrecord" else write_parquet
        paths = write(dataset, out, arguments.shards, progress=advance, **options)
    for path in paths:
        say(path)
    if to == "tfrecord" and (wide := [field.name for field in source.schema if _has_float64(field.type)]):
        remark(f"TFRecord has no float64, so {wide} were rounded to float32; --to parquet keeps every digit")
    remark(f"wrote {counted(count, 'row')} to {counted(len(paths), 'shard')}")
    return 0


def _feature_lists(source: Source) -> list[str]:
    """The columns that were read from feature lists, which come after the features."""
    if not isinstance(source, TFRecordSource) or source.parser is None:
        return []
    return list(source.parser.schema.names[len(source.parser.features) :])


def _has_float64(type: pa.DataType) -> bool:
    return type == pa.float64() or any(_has_float64(type.field(index).type) for index in range(type.num_fields))
