"""Looks closer at a resumed position whose digest no chunk has.

An edit that only changes the size of rows can cut them into other chunks. The digest is a sum over the rows from the
restart point on, so the rows are the same ones if some run of the first of them has it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from raydata_feed.columns.joining import join
from raydata_feed.columns.origin import MADE, Rows, origin, origin_hashes
from raydata_feed.formats.source import Block, Boundaries
from raydata_feed.plan.positions import DIGESTS
from raydata_feed.plan.shuffler import Epoch
from raydata_feed.plan.windows import Lane
from raydata_feed.reader.blocks import Blocks
from raydata_feed.reader.reader import Reader, Task, in_small_calls


@dataclass(frozen=True)
class _Recheck(Task[bool]):
    """Its answer is whether a run of at least `skip` first rows has the digest."""

    outputs = 0
    chain: int
    epoch: Epoch
    skip: int
    digest: int

    @abstractmethod
    def rows(self, reader: Reader, inputs: Sequence[Rows], stop: int) -> Iterator[Rows]:
        """What the chain's first `stop` stages give."""

    def run(self, reader: Reader, inputs: Sequence[Rows]) -> tuple[list[Rows], bool]:
        stages = reader.work.chains[self.chain].stages
        # The digest may be from before a stage skipped, and cover a bad row that lies past the position.
        stops = [len(stages), *(index for index, stage in enumerate(stages) if stage.skips)]
        hashed = partial(reader.as_hashed, self.chain, self.epoch)
        runs = [_running_digests(map(hashed, self.rows(reader, inputs, stop)))[self.skip :] for stop in stops]
        return [], any(len(runs[0]) and self.digest in run and run[0] == runs[0][0] for run in runs)


def _running_digests(batches: Iterator[Rows]) -> NDArray[np.uint64]:
    """The digest of no rows, of the first, of the first two, and so on."""
    hashes = [np.zeros(1, np.uint64)]
    for rows in batches:
        if rows.num_rows and origin(rows)[0].min() <= MADE:
            return np.zeros(0, np.uint64)  # such rows depend on where calls are cut
        hashes.append(origin_hashes(rows))
    return np.cumsum(np.concatenate(hashes)) % np.uint64(DIGESTS)


@dataclass(frozen=True)
class RecheckCall(_Recheck):
    spans: list[tuple[int, int]]  # for each input, the first row and the rows

    def rows(self, reader: Reader, inputs: Sequence[Rows], stop: int) -> Iterator[Rows]:
        given = join([rows.slice(*span) for rows, span in zip(inputs, self.spans, strict=True)])
        return in_small_calls(partial(reader.apply, self.chain, epoch=self.epoch, stop=stop), given)


@dataclass(frozen=True)
class RecheckLane(_Recheck):
    lane: Lane
    proved: Boundaries

    def rows(self, reader: Reader, inputs: Sequence[Rows], stop: int) -> Iterator[Rows]:
        source = reader.work.chains[self.chain].source
        blocks = Blocks(reader, source, self.chain, self.epoch, self.lane.streamed, self.proved)
        return blocks.rows(list(map(Block._make, self.lane.blocks.tolist())), None, stop)
