"""Small datasets whose rows are numbers, and the order that the pure planner gives them."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from raydata_feed import hashing
from raydata_feed.ordering import RULES
from raydata_feed.plan.program import ChainNode, Graph, ReadNode
from raydata_feed.plan.shuffler import Epoch, Shuffler
from raydata_feed.plan.sizes import PlanSizes, Survey
from raydata_feed.plan.windows import Layout, Plan
from raydata_feed.stages.order import Shuffle

SEED = 7


def rows_of(lane):
    """A record takes one byte of its shard."""
    return [100 * shard + offset for shard, start, stop in lane.blocks.tolist() for offset in range(start, stop)]


@dataclass(frozen=True)
class Data:
    shards: tuple[int, ...]  # the rows in each
    block: int
    window: int  # 0 for no shuffle
    row_bytes: int  # megabytes, so that a few rows make several chunks and leases
    call_rows: int = 0  # of a stage after the shuffle; 0 for no stage

    @property
    def rows(self):
        return [100 * shard + offset for shard, size in enumerate(self.shards) for offset in range(size)]

    @cached_property
    def graph(self):
        buffer = 2 * self.window * self.row_bytes
        root = ReadNode(0, 0, Shuffle(SEED, buffer) if self.window else None, 1 if self.call_rows else None)
        root = ChainNode(root, 1, False, False, 1) if self.call_rows else root
        shards = np.array(self.shards, np.int64), np.zeros(len(self.shards), np.bool_)
        return Graph(root, (shards,), buffer, False, False, None)

    @cached_property
    def survey(self):
        sizes = PlanSizes((Layout(self.block, self.window, 0),), (1, self.call_rows))
        return Survey(sizes, ((), ()), None, {}, sum(self.shards))

    @cache  # noqa: B019  (there are only a few datasets)
    def ask_shuffler(self, method, *args):
        """The real shuffler. It has no state, so schedules share its answers."""
        return method(Shuffler(self.graph.shards), *args)

    @cache  # noqa: B019
    def windows(self, epoch):
        """The rows of each window, in the order in which they must be delivered."""
        layout = self.survey.plan_sizes.layouts[0]
        plan, windows = Plan(*self.graph.shards[0], layout, RULES.lanes), []
        for number in range(plan.windows):
            if not self.window:
                windows.append(rows_of(*plan.in_order(number)))
                continue
            lanes = self.ask_shuffler(Shuffler.window, 0, (layout, RULES.lanes), SEED, Epoch(epoch), number)
            rows = [row for lane in lanes for row in rows_of(lane)]
            key = self.ask_shuffler(Shuffler.permute, SEED, Epoch(epoch), number, 0, len(rows), 1, 0, RULES).key
            windows.append([rows[place] for place in hashing.permutation(key, len(rows))])
        return windows


DATASETS = [
    Data((9, 4), block=5, window=16, row_bytes=4 << 20),  # one window
    Data((8, 11), block=4, window=8, row_bytes=6 << 20),
    Data((12, 5), block=6, window=9, row_bytes=2 << 20, call_rows=5),
    Data((7, 0, 6), block=4, window=0, row_bytes=2 << 20),  # a block comes in two pieces
    Data((2,), block=2, window=4, row_bytes=1 << 20),  # fewer rows than ranks
]
