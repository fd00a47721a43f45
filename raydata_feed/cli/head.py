"""Prints the first rows as JSON Lines."""

from __future__ import annotations

import argparse
from collections.abc import Generator
from contextlib import closing

from raydata_feed.cli.call import Call
from raydata_feed.cli.flags import add_source_arguments, whole
from raydata_feed.cli.json_rows import json_lines
from raydata_feed.cli.messages import describe
from raydata_feed.cli.terminal import remark
from raydata_feed.cli.walking import walk
from raydata_feed.columns.origin import Rows, origin, visible
from raydata_feed.errors import DataError
from raydata_feed.formats.source import Report, Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--rows", type=whole, default=10, metavar="N", help="how many; the default is 10")
    add_source_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    call, left = Call.of(arguments), arguments.rows
    # Rows are decoded many at a time, and a bad one after the last that is wanted must not be raised.
    with closing(_in_order(call.open(on_error="skip").pipeline.source)) as items:
        while left and (item := next(items, None)) is not None:
            if not isinstance(item, DataError):
                for line in json_lines(visible(item).slice(0, min(left, item.num_rows))):
                    print(line)
                    left -= 1
            elif call.skips:
                remark(f"skipped {describe(item)}")
            else:
                raise item
    return 0


def _in_order(source: Source) -> Generator[Rows | DataError]:
    """Runs of rows, with each bad record in its place among them."""
    for shard in range(len(source.shards.sizes)):
        report = Report()
        for rows, _ in walk(source, shard, report):
            # An error is reported before the rows around it. One with no offset lies before all that are yet to come.
            report.errors.sort(key=lambda error: -(error.offset or 0))
            offsets, start = origin(rows)[1], 0
            while report.errors and (stop := int(offsets.searchsorted(report.errors[-1].offset or 0))) < len(offsets):
                yield rows.slice(start, stop - start)
                yield report.errors.pop()
                start = stop
            yield rows.slice(start)
        yield from sorted(report.errors, key=lambda error: error.offset or 0)
