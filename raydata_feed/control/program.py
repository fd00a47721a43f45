"""Turns a pipeline into what each party runs: a graph for the coordinator, work for readers, batching for loaders."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed import hashing
from raydata_feed.control.plan import Ints
from raydata_feed.formats.source import Source
from raydata_feed.stages.order import Batch, Shuffle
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
class ChainNode:
    input: Node
    chain: int


Node: TypeAlias = ReadNode | ChainNode


@dataclass(frozen=True)
class Graph:
    """What the coordinator knows of a pipeline. It holds no user code and no data."""

    root: Node
    shards: tuple[tuple[Ints, NDArray[np.bool_]], ...]  # for each source, its shards' sizes and which are streamed
    shuffled: bool
    rows: int | None  # in an epoch, where that is known without reading


@dataclass(frozen=True)
class Work:
    """What readers know of a pipeline."""

    root: Node
    sources: tuple[Source, ...]
    chains: tuple[Chain, ...]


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


def compile_pipeline(pipeline: Pipeline) -> Program:
    compiler = _Compiler()
    keyed = compiler.keyed(pipeline)
    before = list(takewhile(lambda pair: not isinstance(pair[0], Batch), keyed))
    batch = next((stage for stage in pipeline.stages if isinstance(stage, Batch)), None)
    after = tuple((stage, key) for stage, key in keyed[len(before) + 1 :] if isinstance(stage, RowStage))
    root = compiler.node(pipeline.source, before)
    shards = tuple((source.shards.sizes, source.shards.streamed) for source in compiler.sources)
    graph = Graph(root, shards, compiler.shuffled, known_rows(pipeline))
    return Program(graph, Work(root, tuple(compiler.sources), tuple(compiler.chains)), Batching(batch, after))


def known_rows(pipeline: Pipeline) -> int | None:
    """The rows in an epoch, where that is known without reading them."""
    stages = takewhile(lambda stage: not isinstance(stage, Batch), pipeline.stages)
    counted = all(stage.keeps_count for stage in stages if isinstance(stage, RowStage))
    return pipeline.source.known_count() if counted else None


_Keyed: TypeAlias = list[tuple[Stage, int]]


class _Compiler:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.chains: list[Chain] = []
        self.shuffled = False

    def keyed(self, pipeline: Pipeline) -> _Keyed:
        seed = next((stage.seed for stage in pipeline.stages if isinstance(stage, Shuffle)), 0)
        keyed: _Keyed = []
        randoms = 0
        for stage in pipeline.stages:
            key = 0
            if isinstance(stage, RowStage) and stage.random:
                key = hashing.key("stage", seed if stage.own_seed is None else stage.own_seed, randoms)
                randoms += 1
            keyed.append((stage, key))
        return keyed

    def node(self, source: Source, stages: _Keyed) -> Node:
        index = len(self.sources)
        self.sources.append(source)
        shuffle = next((stage for stage, _ in stages if isinstance(stage, Shuffle)), None)
        self.shuffled |= shuffle is not None
        # A stream in file order keeps one reader busy, so its stages go to the whole pool instead of with the read.
        early = [] if shuffle is None and source.shards.streamed.any() else _row_stages(stages)
        rest = stages[len(early) + (shuffle is not None) :]
        chain = self._chain(index, early, rest)
        node: Node = ReadNode(index, chain, shuffle, chain + 1 if _row_stages(rest) else None)
        if rest:
            node = ChainNode(node, self._chain(index, rest, []))
        return node

    def _chain(self, source: int, stages: _Keyed, later: _Keyed) -> int:
        rows = tuple(stage for stage, _ in stages if isinstance(stage, RowStage))
        keep_origin = any(isinstance(stage, RowStage) for stage, _ in later)
        self.chains.append(Chain(source, rows, tuple(key for _, key in stages), keep_origin))
        return len(self.chains) - 1


def _row_stages(stages: _Keyed) -> _Keyed:
    return list(takewhile(lambda pair: isinstance(pair[0], RowStage), stages))
