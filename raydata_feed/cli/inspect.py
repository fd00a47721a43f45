"""Prints the format, size and columns of the data, and a reader call to paste."""

from __future__ import annotations

import argparse

import pyarrow as pa
from pyarrow import types

from raydata_feed.cli.call import Call
from raydata_feed.cli.flags import add_source_arguments
from raydata_feed.cli.terminal import Progress, counted, printable, say
from raydata_feed.cli.walking import Notifying, estimate, walk
from raydata_feed.formats.file_source import FileSource
from raydata_feed.formats.source import Source
from raydata_feed.storage.base import Ints

_QUICK_BYTES, _QUICK_FILES = 64 << 20, 1000  # data within these, stored and decoded, is counted unasked
_SHOWN_CLASSES = 20
_TYPE_NAMES = {
    "large_string": "str",
    "large_binary": "bytes",
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", action="store_true", help="count the rows even if the data is large")
    add_source_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    call = Call.of(arguments)
    dataset = call.open()
    source, schema = dataset.pipeline.source, dataset.pipeline.source.schema
    rows, compressed = _rows(source, arguments.count), int(source.shards.streamed.sum())
    say(f"format   {call.format}")
    say(f"files    {len(source.shards.sizes):,}" + f" ({compressed:,} read as streams)" * bool(compressed))
    say(f"bytes    {int(_stored(source).sum()):,}")
    say(f"rows     {rows}")
    if call.format == "images":
        classes = dataset.classes
        shown = ", ".join(classes[:_SHOWN_CLASSES]) + ", ..." * (len(classes) > _SHOWN_CLASSES)
        say(f"classes  {len(classes):,}: {shown}")
    say(f"columns  {len(schema):,}")
    width = min(max((len(printable(name)) for name in schema.names), default=0), 40)
    for field in schema:
        say(f"  {printable(field.name):<{width}}  {_type_name(field.type)}")
    for line in ["", *call.python()]:
        say(line)
    return 0


def _stored(source: Source) -> Ints:
    """Each file's bytes. Some formats count their shards in rows."""
    assert isinstance(source, FileSource)
    return source.storage.sizes


def _rows(source: Source, exact: bool) -> str:
    if (known := source.known_count()) is not None:
        return f"{known:,}"
    sizes = source.shards.sizes
    if not exact:
        rows, decoded = estimate(source) or (0, 0)
        if max(decoded, int(_stored(source).sum())) > _QUICK_BYTES or len(sizes) > _QUICK_FILES:
            guess = (
                f"about {int(float(f'{rows:.2g}')):,} (estimated from the first rows" if rows else "unknown (no sample"
            )
            return f"{guess}; --count reads them all)"
    count, behind, report = 0, 0, Notifying(lambda error: None)
    with Progress(int(sizes.sum())) as progress:
        for shard, size in enumerate(sizes.tolist()):
            for found, done in walk(source, shard, report):
                count += found.num_rows
                progress.show(behind + done, counted(count, "row"))
            behind += size
    return f"{count:,}" + f" (and {report.skipped:,} skipped)" * bool(report.skipped)


def _type_name(type: pa.DataType) -> str:
    """A list's dimensions follow its values' type, with ? for a ragged one."""
    shape = []
    while types.is_fixed_size_list(type) or types.is_large_list(type):
        shape.append(str(getattr(type, "list_size", "?")))
        type = type.value_type
    name = "json" if isinstance(type, pa.JsonType) else _TYPE_NAMES.get(str(type), str(type))
    if types.is_struct(type):
        name = "{" + ", ".join(f"{field.name}: {_type_name(field.type)}" for field in type) + "}"
    return f"{name}[{', '.join(shape)}]" if shape else name
