"""Prints the rows of one training step as JSON Lines, each with the files and offsets that it came from."""

from __future__ import annotations

import argparse
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pyarrow as pa

from raydata_feed.api.origins import traced_step
from raydata_feed.cli.flags import whole
from raydata_feed.cli.json_rows import json_lines
from raydata_feed.cli.target import load_checkpoint, load_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:DATASET", help="or FILE.py:DATASET; a dataset, or a function that returns one")
    add("--step", type=whole, required=True, metavar="N", help="from 0: loader.step before the batch was taken")
    add("--trainers", type=whole, default=1, metavar="N", help="the number of ranks in the run; the default is 1")
    add("--replicas", type=whole, default=1, metavar="N", help="the ranks that took the same batches; the default is 1")
    add("--resume", type=Path, metavar="FILE", help="a state_dict() from that step or before, saved as JSON")
    add("--allow-changes", action="store_true", help="if the run was resumed from that checkpoint with this option")
    add("--readers", type=whole, metavar="N", help="the default follows the cores")


def run(arguments: argparse.Namespace) -> int:
    resume = load_checkpoint(arguments.resume) if arguments.resume else None
    dataset = load_dataset(arguments.target)
    options = {"readers": arguments.readers, "allow_changes": arguments.allow_changes}
    table, rows = traced_step(dataset, arguments.step, arguments.trainers, arguments.replicas, resume, options)
    lines = [
        {"rank": rank, "row": row, "origins": [{key: each[key] for key in table.column_names[:3]} for each in records]}
        for (rank, row), records in groupby(table.to_pylist(), itemgetter("rank", "row"))
    ]
    for line in json_lines(pa.RecordBatch.from_pylist(lines).append_column("values", rows.to_struct_array())):
        print(line)
    return 0
