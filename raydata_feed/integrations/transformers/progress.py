"""How far training has come, and how far it has to go.

Trainer works out both from its global step. That fails for epochs of unknown length, and after a resume with another
number of ranks. Here they follow from the feed's position.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

from accelerate.utils import broadcast_object_list

from raydata_feed.integrations.transformers.inputs import Inputs
from raydata_feed.loader.accessors import spec_of
from raydata_feed.loader.loader import next_start
from raydata_feed.plan.identity import described_differences, from_state
from raydata_feed.plan.outer_mixture import outer_mixture


@dataclass(frozen=True)
class Schedule:
    """A step is a batch on each rank, and an update is a step of the optimizer."""

    epochs: int  # the number of the first epoch that is not begun
    max_updates: int
    epoch_steps: int
    first_epoch: int
    first_done: int  # the steps of that epoch to count as taken, in whole updates
    first_steps: int  # those, and the ones that are left


class EpochRows(NamedTuple):
    first: int  # in the epoch that the run begins or resumes in, which may lack files that were added since
    later: int


def schedule(inputs: Inputs, args: Any, epoch_rows: EpochRows | None, updates_done: int) -> Schedule:
    start, accumulation = next_start(inputs.loader), args.gradient_accumulation_steps
    # Trainer ends at an epoch in which it counts no step, and a resumed one may have none left.
    least_done = int(start.position is not None)
    if epoch_rows is None:
        steps, done = args.max_steps * accumulation, least_done * accumulation
        return Schedule(sys.maxsize, args.max_steps, steps, start.epoch, done, done + steps)
    count = spec_of(inputs.loader).steps.count
    steps, steps_left = count(epoch_rows.later), count(epoch_rows.first - inputs.rows)
    if not steps:
        raise ValueError(f"train_dataset has {epoch_rows.later} rows, which make no step")
    updates, updates_left = math.ceil(steps / accumulation), math.ceil(steps_left / accumulation)
    reached = (start.epoch + 1) * updates - updates_left  # the global step, had the whole run had this layout
    to_go = (
        args.max_steps - updates_done if args.max_steps > 0 else math.ceil(args.num_train_epochs * updates) - reached
    )
    done = max(updates - updates_left, least_done) * accumulation
    epochs = math.ceil((reached + to_go) / updates)
    return Schedule(epochs, updates_done + to_go, steps, start.epoch, done, done + max(steps_left, 1))


def rows_in_epochs(inputs: Inputs, args: Any, saved: dict[str, Any]) -> EpochRows | None:
    """`saved` is what the checkpoint holds, if there is one."""
    identity = spec_of(inputs.loader).identity
    may_change = saved and identity.listings is not None
    changed = may_change and any(described_differences(from_state(saved["feed"]["pipeline"]), identity.saved))
    later = _rows_in_epoch(inputs, args, None if changed else saved.get("epoch_rows"))
    if later is None or next_start(inputs.loader).position is None:
        return None if later is None else EpochRows(later, later)
    first = saved.get("first_epoch_rows", saved.get("epoch_rows") if changed else later)
    if first is None or (changed and outer_mixture(identity.root)):
        raise ValueError("the steps left in this epoch cannot be counted, since the data has changed. Set max_steps")
    return EpochRows(first, later)


def _rows_in_epoch(inputs: Inputs, args: Any, counted: int | None) -> int | None:
    """Reads the data to count them only if `num_train_epochs` needs it, and no earlier run has `counted` them."""
    known, pipeline = spec_of(inputs.loader).epoch_rows, inputs.source.pipeline
    if known is not None or args.max_steps > 0:
        return known
    cut_in_steps = any(stage.slices for stage in dropwhile(lambda stage: not stage.batches, pipeline.stages))
    if cut_in_steps or not pipeline.steady:
        raise ValueError("the steps in this dataset's epochs cannot be counted in advance. Set max_steps")
    if counted is None:
        [counted] = broadcast_object_list([inputs.source.count() if args.process_index == 0 else None])
    return counted
