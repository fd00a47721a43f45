"""Runs the pipeline over a fixed sample, to learn each stage's schema and how large rows become."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.columns.buffers import validity
from raydata_feed.columns.digest import digest
from raydata_feed.columns.from_python import from_rows
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import Rows, origin, visible, with_origin
from raydata_feed.columns.padding import dimensions
from raydata_feed.columns.sizes import total_size
from raydata_feed.columns.types import conform, unify
from raydata_feed.errors import FeedError
from raydata_feed.formats.live import POLL_SECONDS, TAP_ROWS
from raydata_feed.formats.source import Proof
from raydata_feed.ordering import SPREAD_COLUMNS, WEIGHT_SUM
from raydata_feed.plan.pipeline import Mixture, shared_schema
from raydata_feed.plan.program import ChainNode, LiveNode, MixNode, Node, ReadNode, SliceNode, reads
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.sizes import PlanSizes, Survey
from raydata_feed.plan.windows import Estimate, Layout, lay_out
from raydata_feed.reader.named_cache.keys import NamedFiles
from raydata_feed.reader.reader import Reader, T, Task, in_small_calls
from raydata_feed.stages.groups import GroupStage
from raydata_feed.stages.slices import Skip, Slice, Take
from raydata_feed.stages.stage import Stage
from raydata_feed.storage.compression import Compressible


@dataclass(frozen=True)
class MakeSurvey(Task[Survey]):
    outputs = 0

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], Survey]:
        return [], survey(reader)


@dataclass(frozen=True)
class AdoptSurvey(Task[None]):
    """A reader's first task."""

    outputs = 0
    survey: Survey

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], None]:
        reader.forget()
        reader.survey = self.survey
        return [], None


def survey(reader: Reader) -> Survey:
    named = NamedFiles(reader.work)
    surveyor = _Surveyor(reader, reader.work.rules.stage_sample)
    if surveyor.unsettled:
        # A filter let nothing through, or a column held only None or empty lists: the whole sample may tell more.
        surveyor = _Surveyor(reader, None)
    if surveyor.unsettled and surveyor.sliced:
        # The rows that `skip` leaves out are mostly like those that it keeps, but they may be a header.
        with contextlib.suppress(Exception):
            surveyor = _Surveyor(reader, reader.work.rules.stage_sample, obey_slices=False)
    reader.report.clear()  # the sample's damage is counted when it is read for an epoch
    sizes = PlanSizes(_in_order(surveyor.layouts), _in_order(surveyor.chain_rows), reader.work.rules)
    rows = surveyor.result.rows
    made = tuple(digest(rows.select([index])) for index in range(rows.num_columns) if reader.work.runs_user_code)
    schemas, caches = _in_order(surveyor.schemas), named.digests(surveyor.cached)
    return Survey(sizes, schemas, surveyor.result.schema, surveyor.inlets, surveyor.records, made, caches)


def _in_order(by_number: dict[int, T]) -> tuple[T, ...]:
    return tuple(by_number[number] for number in sorted(by_number))


def tapped_rows(rows: list[dict[str, Any]], first: int, schema: pa.Schema | None) -> Rows:
    return with_origin(from_rows(rows, schema), 0, np.arange(first, first + len(rows)))


class _Sampled(NamedTuple):
    """The sample at one point of the pipeline."""

    rows: Rows
    schema: pa.Schema | None
    row_bytes: float
    total: float  # an estimate of an epoch's rows; filters do not lower it, as they may favour the sample
    group: int = 0  # the rows in a group, after a stage that takes groups


class _Surveyor:
    def __init__(self, reader: Reader, most_rows: int | None, obey_slices: bool = True):
        self._reader, self._most_rows, self._obey_slices = reader, most_rows, obey_slices
        self._rules = reader.work.rules
        self.layouts: dict[int, Layout] = {}
        self.chain_rows: dict[int, int] = {}
        self.schemas: dict[int, tuple[pa.Schema | None, ...]] = {}
        self.inlets: dict[int, pa.Schema | None] = {}
        self.cached: dict[int, list[str]] = {}  # by source, digests of the rows that its named cache would hold
        self.records = 0.0
        self._split_bytes = 0.0  # of the rows that reach the latest split
        self.unsettled = self.sliced = False
        self.result = self.node(reader.work.root)

    def node(self, node: Node, sliced: bool = False) -> _Sampled:
        """`sliced` says that a `take` or `skip` follows."""
        match node:
            case ReadNode():
                return self._read(node, sliced)
            case ChainNode():
                return self._chain(node.chain, self.node(node.input, sliced))
            case LiveNode():
                return self._tap(node.source)
            case MixNode():
                return self._mix(node)
            case SliceNode():
                flow = self.node(node.input, sliced=True)
                shuffled = any(read.shuffle for read in reads(node.input))
                return flow if shuffled else self._slice(flow, (Take if node.take else Skip)(node.rows))

    def _slice(self, flow: _Sampled, stage: Slice) -> _Sampled:
        self.sliced = True
        if not self._obey_slices:
            return flow
        return flow._replace(rows=stage.cut(flow.rows, min(stage.count, flow.rows.num_rows)))

    def _mix(self, node: MixNode) -> _Sampled:
        mixture = self._reader.work.sources[node.source]
        assert isinstance(mixture, Mixture)
        flows, shares = list(map(self.node, node.inputs)), [weight / WEIGHT_SUM for weight in mixture.weights]
        try:
            schema = self.inlets[node.source] = shared_schema([flow.schema for flow in flows], mixture.names)
        except ValueError as error:
            raise FeedError(str(error)) from None
        self.layouts[node.source] = Layout(1, 0, 0)
        parts = [
            mixture.labelled(number, flow.rows.slice(0, math.ceil(share * (self._most_rows or 1024))), schema)
            for number, (flow, share) in enumerate(zip(flows, shares, strict=True))
            if flow.rows.num_rows
        ]
        if schema is not None and mixture.column is not None:
            schema = schema.append(pa.field(mixture.column, pa.int64()))
        row_bytes = sum(flow.row_bytes * share for flow, share in zip(flows, shares, strict=True))
        lengths = (flow.total / share for flow, share in zip(flows, shares, strict=True) if share)
        total = (max if node.until_all else min)(lengths)
        return self._chain(node.chain, _Sampled(join(parts), schema, row_bytes, total))

    def _tap(self, source: int) -> _Sampled:
        reader = self._reader
        tap = reader.taps.get(source) or reader.open_tap(source)
        # A shuffle must not depend on timing. Otherwise the sample waits only for what the first step needs anyway.
        fixed = any(stage.takes_groups for chain in reader.work.chains for stage in chain.stages)
        count = self._rules.stage_sample if fixed else reader.work.step_rows
        while (found := tap.peek(count, POLL_SECONDS)) is None:
            reader.check_open()
        found = found[:count] if fixed else tap.peek(TAP_ROWS, POLL_SECONDS) or tap.peek(0, 0) or []
        reader.live_samples[source] = found
        rows = tapped_rows(found, 0, None) if found else join([])
        self.layouts[source], self.inlets[source] = Layout(1, 0, 0), visible(rows).schema if found else None
        row_bytes = total_size(rows) / len(found) if found else 1024.0
        return _Sampled(
            rows.slice(0, self._most_rows), self.inlets[source], row_bytes, TAP_ROWS * self._rules.epoch_calls
        )

    def _read(self, node: ReadNode, sliced: bool) -> _Sampled:
        source = self._reader.work.sources[node.source]
        sample = source.sample()
        rows, count = sample.rows, sample.rows.num_rows
        record = sample.size / count if count and sample.size else 1024.0
        row_bytes = total_size(rows) / count if count else record
        records = max(int(source.shards.sizes.sum()) / record, 1)
        self.records += records
        stages = self._reader.work.chains[node.chain].stages
        sliced = (sliced and not node.shuffle) or any(stage.slices for stage in stages)
        if sliced and self._obey_slices and count:
            shards = origin(rows)[0]  # only the first shard's rows are at known places in the order
            rows = rows.slice(0, min(int((shards == shards[0]).sum()), self._most_rows or count))
        elif self._most_rows and count > self._most_rows:
            spread = (np.arange(self._most_rows) * count // self._most_rows).astype(np.uint32)
            chosen = _with_rare_text(rows, spread) if self._reader.work.runs_user_code else spread
            rows = gather([rows], chosen, len(chosen))[0]
        split = _before_a_split(stages) if sliced else 0
        flow = self._chain(node.chain, _Sampled(rows, source.schema, row_bytes, records), split)
        stage_rows = self.chain_rows[node.chain] if stages else 0
        grouped = any(stage.takes_groups for stage in stages)
        decoded, guessed = flow.row_bytes * flow.total / records, source.proof != Proof.NOT_NEEDED
        estimate = Estimate(record, decoded, sample.grain, stage_rows, grouped, guessed, node.share)
        estimate = estimate._replace(wide=len(flow.schema or source.schema) > SPREAD_COLUMNS)
        if isinstance(source, Compressible):
            estimate = estimate._replace(held=max(record, row_bytes), decoder=source.compressions.decoder_bytes)
        buffer = node.shuffle.buffer(self._rules, node.share) if node.shuffle else None
        layout = lay_out(source.shards, estimate, buffer, self._rules)
        if split:
            estimate = estimate._replace(decoded=self._split_bytes / records, share=1)
            if source.shards.streamed.any():  # in file order, its stages do not run with the read
                estimate = estimate._replace(decoded=row_bytes, stage_rows=0)
            unshuffled = lay_out(source.shards, estimate, None, self._rules)
            layout = layout._replace(block=unshuffled.block, segment=unshuffled.segment)
        shared = node.shuffle and buffer != node.shuffle.buffer(self._rules)
        self.layouts[node.source] = layout._replace(buffer=buffer or 0) if shared else layout
        return flow

    def _chain(self, chain: int, start: _Sampled, split: int = 0) -> _Sampled:
        """If `split` is not 0, only that many stages size the calls."""
        stages, share = self._reader.work.chains[chain].stages, self._reader.work.chains[chain].share
        left = {index: stage.count for index, stage in enumerate(stages) if isinstance(stage, Slice)}
        kept: list[Rows] = []
        calls = []
        # The sample is one call, unless a stage makes it too large for that.
        for rows, found in in_small_calls(lambda rows: self._call(chain, start._replace(rows=rows), left), start.rows):
            calls.append(found)
            if rows.num_rows and sum(map(total_size, kept)) < self._rules.sample_bytes:
                kept.append(rows)
        flows = [_merged(found) for found in zip(*calls, strict=True)]
        self.unsettled |= any(
            flow.schema is None or any(pa.types.is_null(dimensions(type)[1]) for type in flow.schema.types)
            for stage, flow in zip(stages, flows, strict=True)
            if not stage.slices
        )
        self.schemas[chain] = tuple(flow.schema for flow in flows)
        sizing = flows
        if split:
            stages, sizing, share = stages[:split], flows[:split], 1
            self._split_bytes = sizing[-1].row_bytes * sizing[-1].total
        widest = max([start.row_bytes, *(flow.row_bytes * flow.total / start.total for flow in sizing)])
        spread = max(start.total / self._rules.epoch_calls, self._rules.least_call_rows)
        most = self._rules.slow_call_rows if any(stage.slow for stage in stages) else self._rules.call_rows
        if any(stage.fetches for stage in stages):
            most = self._rules.fetch_call_rows
        group = next((flow.group for flow in reversed(flows) if flow.group), 0)
        size = self._rules.call_bytes * self._rules.call_share(share)
        self.chain_rows[chain] = group or max(1, int(min(size / widest, spread, most)))
        if not flows:
            return start
        return flows[-1]._replace(rows=join([conform(rows, flows[-1].schema) for rows in kept]), group=0)

    def _call(self, chain: int, flow: _Sampled, left: dict[int, int]) -> tuple[Rows, list[_Sampled]]:
        """What a chain makes of some of the sample, and the flow after each stage, without its rows."""
        work, flows, counts = self._reader.work, [], dict(left)
        limit = self._rules.sample_bytes if flow.rows.num_rows > 1 else 0
        for index, stage in enumerate(work.chains[chain].stages):
            given, group = flow, 0
            if isinstance(stage, Slice):
                flow = self._slice(flow, replace(stage, count=counts[index]))
                counts[index] = max(0, counts[index] - given.rows.num_rows)
            elif not stage.splits:  # all parts of a split get the whole sample, and so the same columns and types
                flow = self._stage(chain, index, flow, limit)
            if isinstance(stage, GroupStage):
                share = work.chains[chain].share
                group = stage.group_rows(given.rows, given.row_bytes, work.step_rows, share, self._rules)
            flows.append(flow._replace(rows=join([]), group=group))
        left.update(counts)
        return flow.rows, flows

    def _stage(self, chain: int, index: int, flow: _Sampled, limit: int) -> _Sampled:
        given = flow.rows.num_rows
        rows = join(
            [self._reader.apply_stage(chain, index, flow.rows, Epoch(0), None, limit, self._rules)] if given else []
        )
        if not rows.num_rows:
            return flow._replace(rows=rows, schema=None)
        stages = self._reader.work.chains[chain]
        if stages.cache and stages.cache.fingerprint and stages.cache.version is None and index < stages.cached:
            self.cached.setdefault(stages.source, []).append(digest(rows))
        growth = rows.num_rows / given
        if not stages.stages[index].takes_groups:
            growth = max(1, growth)
        size = total_size(rows) + sum(stage.bytes_to_come(rows) for stage in stages.stages[: index + 1])
        return _Sampled(rows, visible(rows).schema, size / rows.num_rows, flow.total * growth)


def _with_rare_text(rows: Rows, chosen: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Adds a row for each text column that has no value in those chosen, to show what a function makes of one."""
    for index, type in enumerate(rows.schema.types):
        valid = validity(rows.column(index)) if pa.types.is_large_string(type) else None
        if valid is not None and valid.any() and not valid[chosen].any():
            chosen = np.union1d(chosen, [valid.argmax()]).astype(np.uint32)
    return chosen


def _before_a_split(stages: Sequence[Stage]) -> int:
    """How many stages come before `take` or `skip`, if one of them sees several rows at once; otherwise 0.

    Each side of a split must give such a stage the same calls, whatever follows, or rows could end up on both sides.
    """
    before = list(takewhile(lambda stage: not stage.slices, stages))
    fixed = all(stage.row_by_row for stage in before) or any(stage.takes_groups for stage in stages)
    return 0 if fixed else len(before)


def _merged(flows: Sequence[_Sampled]) -> _Sampled:
    """One stage's flow, from those of the calls that the sample was split into."""
    filled = [flow for flow in flows if flow.schema is not None]
    if len(filled) < 2:
        return (filled or flows)[0]
    schema = unify((flow.schema for flow in filled), any_shape=True)
    row_bytes, total = np.mean([(flow.row_bytes, flow.total) for flow in filled], axis=0).tolist()
    return filled[0]._replace(schema=schema, row_bytes=row_bytes, total=total)
