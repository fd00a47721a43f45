"""Reads everything, and prints each bad record with its place."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from raydata_feed.api.dataset import Dataset
from raydata_feed.cli.call import Call
from raydata_feed.cli.detection import data_files, idx_layout
from raydata_feed.cli.flags import add_source_arguments
from raydata_feed.cli.messages import describe
from raydata_feed.cli.terminal import Progress, counted, remark, say
from raydata_feed.cli.walking import Notifying, walk
from raydata_feed.columns.buffers import running_total
from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError
from raydata_feed.formats.fixed_length import FixedLengthSource
from raydata_feed.formats.image_folder import ImageFolderSource
from raydata_feed.formats.source import Block, Report, Source
from raydata_feed.stages.stage import Context, RowStage
from raydata_feed.storage.listing import find_files
from raydata_feed.storage.remote.address import spelled_as

_IMAGE_RUN_BYTES = 256 << 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, without=("on_error", "key_column"))


def run(arguments: argparse.Namespace) -> int:
    call, findings = Call.of(arguments, lenient=True), _Findings()
    dataset = _open(call, findings)
    if dataset is not None:
        if call.format == "images":
            dataset = dataset.decode_image("image", on_error="skip")
        _read(dataset, findings)
    summary = f"{counted(findings.rows, 'good row')} in {counted(findings.files, 'file')}"
    remark(f"{counted(findings.faults, 'fault')}; {summary}")
    return int(findings.faults > 0)


class _Findings:
    def __init__(self) -> None:
        self.rows = self.files = self.faults = 0

    def bad_record(self, error: DataError) -> None:
        self.faults += 1
        say(describe(error, asides=False))

    def bad_file(self, error: DataError) -> None:
        cause = error.cause + " (the rest of this file was not checked)"
        self.bad_record(DataError(cause, error.path, error.offset, error.line))


def _open(call: Call, findings: _Findings) -> Dataset | None:
    """The dataset of all the files but those that its reader refuses, or None if it refuses all."""
    files, given = None, call.paths
    while True:
        try:
            return call.open(on_error="skip")
        except DataError as error:
            files = list(data_files(find_files(call.paths), call.format).paths) if files is None else files
            if error.path not in files or call.format == "images":
                raise
            if call.infers_features and "CRC" in error.cause:  # no record is sound, and each is to be reported
                call.options["raw"] = True
                continue
            findings.bad_file(error)
            findings.files += 1
            files.remove(error.path)
            if not files:
                return None
            call.paths = [spelled_as(path, given) for path in files]


def _read(dataset: Dataset, findings: _Findings) -> None:
    source, report = dataset.pipeline.source, Notifying(findings.bad_record)
    behind = running_total(source.shards.sizes).tolist()
    with Progress(behind[-1]) as progress:
        for shards, batches in _walks(source, report):
            faults, before = findings.faults, findings.rows
            try:
                for rows, done in batches:
                    findings.rows += _staged(dataset, rows, report).num_rows
                    found = f"{counted(findings.rows, 'row')}, {counted(findings.faults, 'fault')}"
                    progress.show(behind[shards[0]] + done, found)
                if findings.faults == faults:
                    _check_idx(source, shards[0], findings.rows - before, report)
            except DataError as error:
                findings.bad_file(error)
            findings.files += len(shards)


def _walks(source: Source, report: Report) -> Iterator[tuple[list[int], Iterable[tuple[Rows, int]]]]:
    """Each file with its walk. Small images come several at a time, since a call costs more than decoding one."""
    sizes = source.shards.sizes
    most = _IMAGE_RUN_BYTES if isinstance(source, ImageFolderSource) else 1
    # A file that reaches across a multiple of `most` is a run of its own.
    starts, stops = (np.cumsum(sizes) - sizes) // most, np.cumsum(sizes) // most
    alone = (starts != stops) | (most == 1)
    for run in np.split(np.arange(len(sizes)), np.flatnonzero(alone[1:] | alone[:-1]) + 1):
        shards = run.tolist()
        if len(shards) > 1:
            with suppress(DataError):  # one by one, the other files are still checked
                blocks = [Block(shard, 0, int(sizes[shard])) for shard in shards]
                yield shards, [(rows, 0) for rows in source.read(blocks, report)]
                continue
        yield from (([shard], walk(source, shard, report)) for shard in shards)


def _staged(dataset: Dataset, rows: Rows, report: Report) -> Rows:
    for stage in dataset.pipeline.stages:
        assert isinstance(stage, RowStage)
        rows = stage.apply(rows, Context(0, None, report, dataset.pipeline.source.error, {}))
    return rows


def _check_idx(source: Source, shard: int, count: int, report: Report) -> None:
    """Only its header can show that an idx file was cut between two records."""
    if isinstance(source, FixedLengthSource) and (layout := idx_layout(source.storage, shard)):
        options, declared = dict(layout[0].options), layout[1]
        header, record = options["header_bytes"], np.dtype(options["dtype"]).itemsize
        if (source.header, source.dtype.itemsize) == (header, record) and count != declared:
            cause = f"the idx header declares {declared:,} records, but the file has {count:,}; copy it again"
            report.skip(source.error(shard, 0, cause))
