"""Checkpoints: a position, the cuts that it points into, and the identity of the pipeline that it belongs to."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydata_feed.ordering import RULES_OF_VERSION_1, Rules
from raydata_feed.plan.identity import Identity, described_differences, from_state, to_state
from raydata_feed.plan.positions import Position, is_digest
from raydata_feed.plan.rearranging import rearranged
from raydata_feed.plan.sizes import PlanSizes
from raydata_feed.plan.windows import Layout, SliceMark

VERSION = 2  # of the format. The cuts say which order it points into
EPOCH_END = "end"  # the position after an epoch's last step


@dataclass(frozen=True)
class Checkpoint:
    epoch: int = 0
    step: int = 0
    position: Position = None
    plan_sizes: PlanSizes | None = None  # None until a row has been consumed

    def to_dict(self, identity: Identity) -> dict[str, Any]:
        state = {"version": VERSION, "epoch": self.epoch, "step": self.step, "position": self.position}
        sizes = self.plan_sizes
        saved = sizes and sizes._replace(layouts=tuple(map(_numbers, sizes.layouts)))
        result: dict[str, Any] = json.loads(json.dumps({**state, "cuts": saved, "pipeline": to_state(identity.saved)}))
        return result

    @staticmethod
    def from_dict(state: object, identity: Identity) -> Checkpoint:
        """Raises ValueError, saying what differs, unless `state` is a checkpoint of this pipeline."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a checkpoint is the dict that state_dict() returns, not a {type(state).__name__}")
        if missing := {"version", "epoch", "step", "position", "cuts", "pipeline"} - set(state):
            raise ValueError(f"this is not a checkpoint from state_dict(): it lacks {', '.join(sorted(missing))}")
        if state["version"] not in (1, VERSION):
            raise ValueError(
                f"the checkpoint has version {state['version']!r}, and this release reads versions 1 to {VERSION}. "
                "Resume with the release that wrote it, or a later one"
            )
        position = state["position"]
        try:
            theirs = from_state(state["pipeline"])
            earlier = [] if theirs == identity.saved else identity.earlier
            root = next((root for saved, root in earlier if saved == theirs), None)
            found = [] if root else list(described_differences(theirs, identity.saved))
            plan_sizes = None if state["cuts"] is None else _plan_sizes(state["version"], *state["cuts"])
            sound = _counts([state["epoch"], state["step"], plan_sizes and plan_sizes[:2]])
            sound = sound and state["epoch"] + state["step"] >= 0
            if position not in (None, EPOCH_END):
                sound = sound and plan_sizes is not None and len(position) == 2 and _counts(position, digests=True)
            if sound and root and plan_sizes:
                inner = None if position == EPOCH_END else position
                moved, plan_sizes = rearranged(root, identity.root, inner, plan_sizes)
                position = moved or position
        except (TypeError, KeyError, IndexError, ValueError):
            found, sound = [], False
        if found:
            raise ValueError(f"the checkpoint belongs to another dataset: {'; '.join(found)}")
        if not sound:
            raise ValueError("the checkpoint is damaged: its values are not those that state_dict() returned")
        if state["version"] == 1 and identity.changed and position not in (None, EPOCH_END):
            raise ValueError(
                f"release 0.2.0 or earlier made the checkpoint within an epoch, and read this data otherwise: "
                f"{identity.changed}. Finish the epoch with that release, or set the checkpoint's 'position' to None "
                "to begin the epoch again"
            )
        if identity.live and (state["step"] or position is not None):
            raise ValueError(
                "a generator or a queue cannot be replayed, so it cannot resume from a checkpoint. Start it afresh, or "
                "write its rows to files with write_tfrecord and read those"
            )
        return Checkpoint(state["epoch"], state["step"], copy.deepcopy(position), plan_sizes)


def _plan_sizes(version: int, layouts: list[Any], chain_rows: list[int], rules: Any = None) -> PlanSizes:
    """A checkpoint of version 1 lacks the rules, and some of a layout's numbers. It gets that version's."""
    saved = (Layout(*numbers) for numbers in layouts)
    marked = tuple(layout._replace(marks=tuple(map(SliceMark._make, layout.marks))) for layout in saved)
    rules = RULES_OF_VERSION_1 if version == 1 else Rules._make(rules)
    if min(rules) < 0:
        raise ValueError(rules)
    return PlanSizes(marked, tuple(chain_rows), rules)


def _numbers(layout: Layout) -> Any:
    """Without the last ones that are at their defaults."""
    numbers = list(layout)
    while len(numbers) > 4 and Layout(*numbers[:-1]) == layout:  # type: ignore[arg-type]
        numbers.pop()
    return numbers


def _counts(value: object, digests: bool = False) -> bool:
    """Whether `value` holds nothing but lists, None and integers that are not negative, and if allowed, digests."""
    if isinstance(value, list | tuple):
        return all(_counts(each, digests) for each in value)
    return value is None or (type(value) is int and value >= 0) or (digests and is_digest(value))
