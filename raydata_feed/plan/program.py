"""Turns a pipeline into what each party runs: a graph for the coordinator, work for readers, batching for loaders."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.formats.live import LiveSource
from raydata_feed.formats.source import Proof, Source
from raydata_feed.ordering import WEIGHT_SUM, Rules
from raydata_feed.plan.labelling import model_batches
from raydata_feed.plan.late_images import late_stages
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.plan.shares import Schedule
from raydata_feed.plan.tuning import TUNING, Tuning
from raydata_feed.plan.windows import Ints
from raydata_feed.stages.functions import FunctionStage
from raydata_feed.stages.groups import ShuffleGroups
from raydata_feed.stages.images.parcels import LateImages
from raydata_feed.stages.order import Batch, Cache, Shuffle
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.stage import RowStage, Stage
from raydata_feed.stages.text.model_batches import ModelBatches


@dataclass(frozen=True)
class Chain:
    """Row stages that run one after the other in a single reader call."""

    source: int
    stages: tuple[RowStage, ...]
    keys: tuple[int, ...]  # each stage's seed, hashed with its place among the random stages
    keep_origin: bool  # whether a later stage needs it
    share: float = 1  # of the usual memory; less in a mixture of many sources
    cache: Cache | None = None
    cached: int = 0  # the stages whose result it holds

    @property
    def selects(self) -> bool:
        """Whether the stages may decide which rows come out or in what order, so that an edit can move rows."""
        return any(stage.on_error or not stage.one_for_one for stage in self.stages)


@dataclass(frozen=True)
class ReadNode:
    source: int
    chain: int
    shuffle: Shuffle | None
    next_chain: int | None  # the chain that takes its chunks, if one does
    cached: bool = False
    bare: bool = True  # whether no stage runs with the read
    selects: bool = False  # as for its chain
    share: float = 1  # as for its chain
    proof: Proof = Proof.NOT_NEEDED


@dataclass(frozen=True)
class LiveNode:
    source: int


@dataclass(frozen=True)
class ChainNode:
    input: Node
    chain: int
    grouped: bool  # its one stage takes fixed groups of rows
    cached: bool
    share: float  # as for its chain
    selects: bool = False  # the same


@dataclass(frozen=True)
class SliceNode:
    input: Node
    take: bool  # or else skip
    rows: int


@dataclass(frozen=True)
class MixNode:
    inputs: tuple[Node, ...]
    source: int
    chain: int  # it has no stages, and stands for the size of a call
    schedule: Schedule
    names: tuple[str, ...] | None
    until_all: bool
    share: float  # as for its chain
    totals: tuple[int | None, ...]  # by input, its rows, where known without reading
    steady: tuple[bool, ...]
    live: tuple[bool, ...]


Node: TypeAlias = ReadNode | LiveNode | ChainNode | SliceNode | MixNode


def reads(node: Node) -> Iterator[ReadNode]:
    if isinstance(node, ReadNode):
        yield node
    elif isinstance(node, MixNode):
        for input in node.inputs:
            yield from reads(input)
    elif not isinstance(node, LiveNode):
        yield from reads(node.input)


@dataclass(frozen=True)
class Graph:
    """What the coordinator knows of a pipeline. It holds no user code and no data."""

    root: Node
    shards: tuple[tuple[Ints, NDArray[np.bool_]], ...]  # for each source, its shards' sizes and which are streamed
    buffers: int  # the sum of its shuffles' buffers
    marked: bool  # whether a `take` or `skip` comes before a shuffle
    live: bool
    rows: int | None  # in an epoch, where that is known without reading
    tuning: Tuning = TUNING


@dataclass(frozen=True)
class Work:
    """What readers know of a pipeline."""

    root: Node
    sources: tuple[Source, ...]
    chains: tuple[Chain, ...]
    step_rows: int
    rules: Rules  # for a fresh run
    tuning: Tuning
    provenance: bool = False  # as for its pipeline

    @property
    def runs_user_code(self) -> bool:
        stages = [stage for chain in self.chains for stage in chain.stages]
        return any(stage.user_code for stage in stages) or any(source.user_code for source in self.sources)


@dataclass(frozen=True)
class Batching:
    """What loaders know of a pipeline."""

    batch: Batch | None  # None delivers single rows
    stages: tuple[tuple[FunctionStage, int], ...]  # those written after `batch`, each with its key
    causal_lm: ModelBatches | None = None
    provenance: bool = False  # whether batches are tables that keep their hidden columns
    images: tuple[LateImages, ...] = ()  # the columns that arrive as parcels


@dataclass(frozen=True)
class Program:
    graph: Graph
    work: Work
    batching: Batching


def compile_pipeline(pipeline: Pipeline, trainers: int = 1) -> Program:
    late = late_stages(pipeline)
    keyed = [(late[id(stage)][0] if id(stage) in late else stage, key) for stage, key in _keyed(pipeline)]
    count = len(list(takewhile(lambda pair: not pair[0].batches, keyed)))
    batch = next((stage for stage in pipeline.stages if isinstance(stage, Batch)), None)
    after = tuple((stage, key) for stage, key in keyed[count + 1 :] if isinstance(stage, FunctionStage))
    compiler = _Compiler(batch.size * trainers if batch else 1, pipeline.rules, pipeline.provenance)
    root = compiler.node(pipeline.source, keyed[:count], origin=pipeline.provenance, part=1)
    sources = tuple(compiler.sources)
    graph = Graph(
        root,
        tuple((source.shards.sizes, source.shards.streamed) for source in sources),
        buffers=sum(node.shuffle.buffer(pipeline.rules, node.share) for node in reads(root) if node.shuffle),
        marked=any(stage.slices for chain in compiler.chains for stage in chain.stages),
        live=pipeline.live,
        rows=pipeline.known_rows(compiler.step_rows),
        tuning=pipeline.tuning,
    )
    work = Work(root, sources, tuple(compiler.chains), compiler.step_rows, pipeline.rules, pipeline.tuning)
    images = tuple(images for _, images in late.values())
    batching = Batching(batch, after, model_batches(pipeline), pipeline.provenance, images)
    return Program(graph, replace(work, provenance=pipeline.provenance), batching)


_Keyed: TypeAlias = list[tuple[Stage, int]]


def _keyed(pipeline: Pipeline) -> _Keyed:
    """Each stage with its key, which is 0 unless it is random."""
    keyed: _Keyed = []
    # Counted on from a mixture's sources, so that a stage after it never draws what one within it drew.
    inner = [stage for part in list(pipeline.parts())[1:] for stage in part.stages]
    randoms = sum(stage.random for stage in inner)
    for stage in pipeline.planned:
        key = 0
        if isinstance(stage, Shuffle) and pipeline.live:
            stage = ShuffleGroups(stage)
        if stage.random:
            key = hashing.key("stage", (pipeline.seed or 0) if stage.own_seed is None else stage.own_seed, randoms)
            randoms += 1
        keyed.append((stage, key))
    return keyed


class _Compiler:
    def __init__(self, step_rows: int, rules: Rules, provenance: bool):
        self.step_rows, self._rules, self._provenance = step_rows, rules, provenance
        self.sources: list[Source] = []
        self.chains: list[Chain] = []

    def node(self, source: Source, written: _Keyed, origin: bool, part: float) -> Node:
        """`origin` says whether what takes the node's rows needs theirs. `part` is its part of the whole mixture."""
        index, share = len(self.sources), min(1, part * self._rules.mixture_memory)
        self.sources.append(source)
        # The nodes are the same with a cache as without, so that a checkpoint fits both.
        stages = [pair for pair in written if not pair[0].caches]
        cache = next((stage for stage, _ in written if isinstance(stage, Cache)), None)
        cached = len(list(takewhile(lambda pair: pair[0] is not cache, written)))
        cache = cache and replace(cache, before=tuple(stage for stage, _ in written[:cached]))

        def chain(start: int, stop: int, first: bool = False) -> int:
            rows = tuple(stage for stage, _ in stages[start:stop] if isinstance(stage, RowStage))
            keys = tuple(key for _, key in stages[start:stop])
            made = Chain(index, rows, keys, origin or _needs_origin(stages[stop:]), share)
            # A run for `origins` neither fills a cache nor reads one, whose rows would have no provenance.
            if cache is not None and not self._provenance and (first or start < cached):
                made = replace(made, cache=cache, cached=min(cached, stop) - start)
            self.chains.append(made)
            return len(self.chains) - 1

        node: Node
        done = 0
        if isinstance(source, LiveSource):
            node = LiveNode(index)
        elif isinstance(source, Mixture):
            parts, keep = source.pipelines, origin or _needs_origin(stages)
            # Half by weight, so that the sources that give most rows mix best, and half equally, so that none starves.
            sizes = [(weight / WEIGHT_SUM + 1 / len(parts)) / 2 for weight in source.weights]
            if len(parts) <= self._rules.mixture_memory:
                sizes = [1 / len(parts)] * len(parts)
            inputs = tuple(
                self.node(each.source, _keyed(each), keep, part * size) for each, size in zip(parts, sizes, strict=True)
            )
            facts = zip(*((each.known_rows(), each.steady, each.live) for each in parts), strict=True)
            until_all = source.until == "all"
            node = MixNode(inputs, index, chain(0, 0), source.schedule, source.names, until_all, share, *facts)
        else:
            shuffle = next((stage for stage, _ in stages if isinstance(stage, Shuffle)), None)
            if shuffle is not None:
                done = len(list(takewhile(lambda pair: pair[0] is not shuffle, stages)))
            elif not source.shards.streamed.any():
                # A stream in file order keeps one reader busy, so its stages go to the whole pool, not with the read.
                done = _plain(stages)
            first = chain(0, done, first=True)
            done += shuffle is not None
            following = first + 1 if _plain(stages[done:]) else None
            bare, selects = not self.chains[first].stages, self.chains[first].selects or bool(source.code)
            kept = self.chains[first].cache is not None
            node = ReadNode(index, first, shuffle, following, kept, bare, selects, share, source.proof)
        while done < len(stages):
            stage, stop = stages[done][0], done + max(1, _plain(stages[done:]))
            if isinstance(stage, Slice):
                node = SliceNode(node, not stage.drops_first, stage.rows(self.step_rows))
            else:
                number = chain(done, stop)
                made = self.chains[number]
                node = ChainNode(node, number, stage.takes_groups, made.cache is not None, share, made.selects)
            done = stop
        return node


def _needs_origin(stages: _Keyed) -> bool:
    return any(isinstance(stage, RowStage) and not stage.slices for stage, _ in stages)


def _plain(stages: _Keyed) -> int:
    """How many of the first stages can share a call."""
    return len(list(takewhile(lambda pair: not (pair[0].slices or pair[0].takes_groups), stages)))
