"""What the survey finds: the sizes and rules that fix an order, and the stages' schemas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from raydata_feed.plan.windows import CALL_BYTES, Layout

LEAST_CALL_ROWS = 16


class Rules(NamedTuple):
    """What shapes the order besides a source's own numbers. A checkpoint carries them."""

    call_limit: int = 8 * CALL_BYTES  # a call that makes more bytes than this is split; 0 for no limit
    part_limit: bool = True  # whether a window's part may end before each lane has added a piece
    whole_windows: bool = True  # whether, without a shuffle, a position counts rows from its window's start
    fresh_turns: bool = True  # whether a row that a mixture repeats draws other random numbers each time
    follows_moves: bool = True  # whether rows that map_batches has permuted count as made, and draw as such


RULES_OF_VERSION_1 = Rules(0, False, False, False, False)


class PlanSizes(NamedTuple):
    """Where the data is cut. A checkpoint carries it, so that mending a function cannot move the order."""

    layouts: tuple[Layout, ...]  # by source
    chain_rows: tuple[int, ...]  # by chain, the rows in one call
    rules: Rules = Rules()

    def completed(self, surveyed: PlanSizes) -> PlanSizes:
        """With the survey's rows in a call for each chain that a checkpoint's pipeline did not have."""
        rows = zip(self.chain_rows, surveyed.chain_rows, strict=True)
        return self._replace(chain_rows=tuple(saved or found for saved, found in rows))


@dataclass(frozen=True)
class Survey:
    plan_sizes: PlanSizes
    schemas: tuple[tuple[pa.Schema | None, ...], ...]  # by chain and stage; None where no row of the sample came out
    schema: pa.Schema | None  # of the pipeline's rows
    inlets: dict[int, pa.Schema | None]  # of the rows that come into each live source or mixture
    records: float  # an estimate of those in an epoch
