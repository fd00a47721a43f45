"""Stages that work on fixed groups of rows, and carry nothing from one group to the next."""

from __future__ import annotations

from abc import abstractmethod

from raydata_feed import hashing
from raydata_feed.columns.gathering import gather
from raydata_feed.columns.origin import Rows
from raydata_feed.ordering import Rules
from raydata_feed.stages.order import Shuffle
from raydata_feed.stages.stage import Context, RowStage


class GroupStage(RowStage):
    """Each call gets the next `group_rows` rows, wherever chunks are cut. Only an epoch's last group is smaller."""

    takes_groups, row_by_row = True, False

    @abstractmethod
    def group_rows(self, sample: Rows, row_bytes: float, step_rows: int, share: float, rules: Rules) -> int:
        """It shapes the order, and a checkpoint carries it. `share` is the source's share of the usual memory."""


class ShuffleGroups(GroupStage):
    """The shuffle of a live source, whose rows cannot be drawn from across the data."""

    kind = "shuffle"

    def __init__(self, shuffle: Shuffle):
        self._shuffle = shuffle

    @property
    def random(self) -> bool:
        return True

    def group_rows(self, sample: Rows, row_bytes: float, step_rows: int, share: float, rules: Rules) -> int:
        # Python makes small rows too slowly for the first batch to wait for a whole buffer of them.
        return max(1, min(int(self._shuffle.buffer(rules, share) / row_bytes), rules.call_rows))

    def apply(self, rows: Rows, context: Context) -> Rows:
        key = int(context.row_keys(rows.slice(0, 1))[0])
        return gather([rows], hashing.permutation(key, rows.num_rows), rows.num_rows)[0]
