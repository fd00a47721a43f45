"""Bare loops: reading and decoding on one core, with no pipeline, shuffle or batches."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.workload import Data


def decoded(source: Callable[[Data], Any], data: Data) -> Iterator[Any]:
    """The compiled framer and parser of a dataset's format, on each shard from start to end."""
    reader = source(data).pipeline.source
    reader.prepare()
    while True:
        for shard in range(len(data.shards)):
            for framed in reader.scan(shard):
                yield reader.decode(framed).rows


def records(source: Callable[[Data], Any], data: Data) -> Iterator[int]:
    return (rows.num_rows for rows in decoded(source, data))
