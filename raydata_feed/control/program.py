"""Turns a pipeline into what each party runs: a graph for the coordinator, work for readers, batching for loaders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.control.plan import Ints
from raydata_feed.formats.live import LiveSource
from raydata_feed.formats.source import Source
from raydata_feed.stages.groups import GroupStage, ShuffleGroups
from raydata_feed.stages.order import Batch, Shuffle
from raydata_feed.stages.slices import Slice, Take
from raydata_feed.stages.stage import RowStage, Stage


@dataclass(frozen=True)
class Pipeline:
    """A source and its stages, as the user wrote them."""

    source: Source
    stages: tuple[Stage, ...] = ()


@dataclass(frozen=True)
class Chain:
    """Row stages that run one after the other in a single reader call."""

    source: int
    stages: tuple[RowStage, ...]
    keys: tuple[int, ...]  # each stage's seed, hashed with its place among the random stages
    keep_origin: bool  # whether a later stage needs it


@dataclass(frozen=True)
class ReadNode:
    source: int
    chain: int
    shuffle: Shuffle | None
    next_chain: int | None  # the chain that takes its chunks, if one does


@dataclass(frozen=True)
class TapNode:
    source: int


@dataclass(frozen=True)
class ChainNode:
    input: Node
    chain: int
    grouped: bool  # its one stage takes fixed groups of rows


@dataclass(frozen=True)
class SliceNode:
    input: Node
    take: bool  # or else skip
    rows: int


Node: TypeAlias = ReadNode | TapNode | ChainNode | SliceNode


def reads(node: Node) -> Iterator[ReadNode]:
    if isinstance(node, ReadNode):
        yield node
    elif not isinstance(node, TapNode):
        yield from reads(node.input)


@dataclass(frozen=True)
class Graph:
    """What the coordinator knows of a pipeline. It holds no user code and no data."""

    root: Node
    shards: tuple[tuple[Ints, NDArray[np.bool_]], ...]  # for each source, its shards' sizes and which are streamed
    buffers: int  # the sum of its shuffles' `buffer_bytes`
    marked: bool  # whether a `take` or `skip` comes before a shuffle
    live: bool
    rows: int | None  # in an epoch, where that is known without reading


@dataclass(frozen=True)
class Work:
    """What readers know of a pipeline."""

    root: Node
    sources: tuple[Source, ...]
    chains: tuple[Chain, ...]
    step_rows: int


@dataclass(frozen=True)
class Batching:
    """What loaders know of a pipeline."""

    batch: Batch | None  # None delivers single rows
    stages: tuple[tuple[RowStage, int], ...]  # those written after `batch`, each with its key


@dataclass(frozen=True)
class Program:
    graph: Graph
    work: Work
    batching: Batching
    steady: bool  # whether all epochs have the same number of rows


def compile_pipeline(pipeline: Pipeline, trainers: int = 1) -> Program:
    keyed = _keyed(pipeline)
    before = list(takewhile(lambda pair: not isinstance(pair[0], Batch), keyed))
    batch = next((stage for stage in pipeline.stages if isinstance(stage, Batch)), None)
    after = tuple((stage, key) for stage, key in keyed[len(before) + 1 :] if isinstance(stage, RowStage))
    compiler = _Compiler(batch.size * trainers if batch else 1)
    root = compiler.node(pipeline.source, before)
    sources = tuple(compiler.sources)
    graph = Graph(
        root,
        tuple((source.shards.sizes, source.shards.streamed) for source in sources),
        buffers=sum(node.shuffle.buffer_bytes for node in reads(root) if node.shuffle),
        marked=any(isinstance(stage, Slice) for chain in compiler.chains for stage in chain.stages),
        live=any(isinstance(source, LiveSource) for source in sources),
        rows=_known_rows(pipeline, compiler.step_rows),
    )
    work = Work(root, sources, tuple(compiler.chains), compiler.step_rows)
    return Program(graph, work, Batching(batch, after), not graph.live and _steady(stage for stage, _ in before))


def _steady(stages: Iterable[Stage]) -> bool:
    shuffled = varied = False  # whether the rows' order, or the rows themselves, differ between epochs
    for stage in stages:
        if isinstance(stage, Slice):
            varied |= shuffled
        elif isinstance(stage, RowStage):
            varied |= stage.random or (shuffled and not stage.row_by_row)
            if varied and not stage.keeps_count:
                return False
        shuffled |= isinstance(stage, Shuffle)
    return True


def _known_rows(pipeline: Pipeline, step_rows: int) -> int | None:
    stages = list(takewhile(lambda stage: not isinstance(stage, Batch), pipeline.stages))
    if not all(stage.keeps_count or isinstance(stage, Slice) for stage in stages if isinstance(stage, RowStage)):
        return None
    rows = pipeline.source.known_count()
    for stage in stages:
        if isinstance(stage, Slice) and rows is not None:
            before = min(rows, stage.rows(step_rows))
            rows = before if isinstance(stage, Take) else rows - before
    return rows


_Keyed: TypeAlias = list[tuple[Stage, int]]


def _keyed(pipeline: Pipeline) -> _Keyed:
    """Each stage with its key, which is 0 unless it is random."""
    seed = next((stage.seed for stage in pipeline.stages if isinstance(stage, Shuffle)), 0)
    keyed: _Keyed = []
    randoms = 0
    for stage in pipeline.stages:
        key = 0
        if isinstance(stage, Shuffle) and isinstance(pipeline.source, LiveSource):
            stage = ShuffleGroups(stage.buffer_bytes)
        if isinstance(stage, RowStage) and stage.random:
            key = hashing.key("stage", seed if stage.own_seed is None else stage.own_seed, randoms)
            randoms += 1
        keyed.append((stage, key))
    return keyed


class _Compiler:
    def __init__(self, step_rows: int):
        self.step_rows = step_rows
        self.sources: list[Source] = []
        self.chains: list[Chain] = []

    def node(self, source: Source, stages: _Keyed) -> Node:
        index = len(self.sources)
        self.sources.append(source)
        node, rest = (TapNode(index), stages) if isinstance(source, LiveSource) else self._read(index, stages)
        while rest:
            stage, run = rest[0][0], _plain(rest) or rest[:1]
            rest = rest[len(run) :]
            if isinstance(stage, Slice):
                node = SliceNode(node, isinstance(stage, Take), stage.rows(self.step_rows))
            else:
                node = ChainNode(node, self._chain(index, run, rest), isinstance(stage, GroupStage))
        return node

    def _read(self, source: int, stages: _Keyed) -> tuple[Node, _Keyed]:
        """The node that reads a source, and the stages left after it."""
        shuffle = next((stage for stage, _ in stages if isinstance(stage, Shuffle)), None)
        if shuffle is not None:
            early = list(takewhile(lambda pair: pair[0] is not shuffle, stages))
        else:
            # A stream in file order keeps one reader busy, so its stages go to the whole pool, not with the read.
            early = [] if self.sources[source].shards.streamed.any() else _plain(stages)
        rest = stages[len(early) + (shuffle is not None) :]
        chain = self._chain(source, early, rest)
        return ReadNode(source, chain, shuffle, chain + 1 if _plain(rest) else None), rest

    def _chain(self, source: int, stages: _Keyed, later: _Keyed) -> int:
        rows = tuple(stage for stage, _ in stages if isinstance(stage, RowStage))
        keep_origin = any(not isinstance(stage, Slice) for stage, _ in later)
        self.chains.append(Chain(source, rows, tuple(key for _, key in stages), keep_origin))
        return len(self.chains) - 1


def _plain(stages: _Keyed) -> _Keyed:
    """The first stages, as far as they can share a call."""
    return list(takewhile(lambda pair: not isinstance(pair[0], Slice | GroupStage), stages))
