"""Checkpoints: a position, the cuts that it points into, and the identity of the pipeline that it belongs to."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.errors import Option
from raydata_feed.ordering import RULES_OF_VERSION_1, Rules
from raydata_feed.plan.added_files import Listing
from raydata_feed.plan.changes import Change, Refused, located
from raydata_feed.plan.identity import Identity, bound, described_differences, from_state, to_state
from raydata_feed.plan.outer_mixture import outer_mixture
from raydata_feed.plan.positions import Position, is_digest
from raydata_feed.plan.rearranging import rearranged
from raydata_feed.plan.sizes import Earlier, Files, PlanSizes
from raydata_feed.plan.windows import Layout, SliceMark

VERSION = 2  # of the format. The cuts say which order it points into
EPOCH_END = "end"  # the position after an epoch's last step
MOST_GAPS = 6  # runs of added files that a checkpoint lists. More than that are found again when it is resumed


@dataclass(frozen=True)
class Checkpoint:
    epoch: int = 0
    step: int = 0
    position: Position = None
    plan_sizes: PlanSizes | None = None  # None until a row has been consumed
    rows: int = 0  # delivered in all epochs, for a schedule of weights. Only a mixture's checkpoint holds it

    @property
    def earlier(self) -> Earlier | None:
        """None unless its epoch goes on without some files that were added."""
        found = self.plan_sizes.earlier if self.plan_sizes else ()
        return next((each for each in found if each.epoch == self.epoch), None)

    def to_dict(self, identity: Identity) -> dict[str, Any]:
        state = {"version": VERSION, "epoch": self.epoch, "step": self.step, "position": self.position}
        saved: list[Any] | None = None
        if (sizes := self.plan_sizes) is not None:
            saved = [list(map(_numbers, sizes.layouts)), sizes.chain_rows, sizes.rules]
            earlier = [_listed(each) for each in sizes.earlier if _in_force(each, self.epoch, self.position)]
            saved += [self.rows, *earlier] if earlier or outer_mixture(identity.root) else []
        result: dict[str, Any] = json.loads(json.dumps({**state, "cuts": saved, "pipeline": to_state(identity.saved)}))
        return result

    @staticmethod
    def from_dict(
        state: object, identity: Identity, listings: Callable[[], Sequence[Listing]] | None = None
    ) -> Checkpoint:
        """Raises ValueError, saying what differs, unless `state` is a checkpoint of this pipeline.

        If the identity has listings, the pipeline may have changed. Otherwise `listings` may give them, when needed.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"a checkpoint is the dict that state_dict() returns, not a {type(state).__name__}")
        if missing := {"version", "epoch", "step", "position", "cuts", "pipeline"} - set(state):
            raise ValueError(f"this is not a checkpoint from state_dict(): it lacks {', '.join(sorted(missing))}")
        if state["version"] not in (1, VERSION):
            raise ValueError(
                f"the checkpoint has version {state['version']!r}, and this release reads versions 1 to {VERSION}. "
                "Resume with the release that wrote it, or a later one"
            )
        position, rows = state["position"], 0
        try:
            theirs = from_state(state["pipeline"])
            earlier = [] if bound(theirs) == bound(identity.saved) else identity.earlier
            root = next((root for saved, root in earlier if saved == bound(theirs)), None)
            found = [] if root else list(described_differences(theirs, identity.saved))
            plan_sizes, rows = (None, 0) if state["cuts"] is None else _cuts(state["version"], *state["cuts"])
            sound = _counts([state["epoch"], state["step"], rows, plan_sizes and plan_sizes[:2]])
            sound = sound and state["epoch"] + state["step"] + rows >= 0
            if position not in (None, EPOCH_END):
                sound = sound and plan_sizes is not None and len(position) == 2 and _counts(position, digests=True)
            if sound and root and plan_sizes:
                inner = None if position == EPOCH_END else position
                moved, plan_sizes = rearranged(root, identity.root, inner, plan_sizes)
                position = moved or position
            if sound and found and identity.listings is not None:
                change, found = Change(theirs, identity), []
                plan_sizes = plan_sizes and change.sizes(plan_sizes, state["epoch"])
                position = position if position in (None, EPOCH_END) else change.position(position, rows)
            if sound and not found and plan_sizes and plan_sizes.earlier:
                known = identity.listings or (listings and listings())
                kept = (each for each in plan_sizes.earlier if _in_force(each, state["epoch"], position))
                plan_sizes = plan_sizes._replace(earlier=tuple(located(each, known) for each in kept))
        except Refused as cause:
            raise ValueError(f"the checkpoint cannot be carried over to this dataset: {cause}") from None
        except (TypeError, KeyError, IndexError, ValueError, AttributeError):
            found, sound = [], False
        if found:
            fix = ". To go on with other weights or sources in a mixture, or added files, pass "
            grown = isinstance(count := theirs["files"][0], int) and count < identity.saved["files"][0]
            may_help = identity.listings is None and ("sources" in theirs or grown)
            refusal = f"the checkpoint belongs to another dataset: {'; '.join(found)}"
            raise ValueError(refusal + fix + Option("allow_changes", True) if may_help else refusal)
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
        return Checkpoint(state["epoch"], state["step"], copy.deepcopy(position), plan_sizes, rows)


def _cuts(
    version: int, layouts: list[Any], chain_rows: list[int], rules: Any = None, rows: int = 0, *earlier: Any
) -> tuple[PlanSizes, int]:
    """A checkpoint of version 1 lacks the rules, and some of a layout's numbers. It gets that version's."""
    rules = RULES_OF_VERSION_1 if version == 1 else Rules._make(rules)
    if min(rules) < 0 or not _counts([[epoch, source, rest] for epoch, source, _, *rest in earlier]):
        raise ValueError(rules)
    before = (
        Earlier(epoch, source, Files(*files), _layout(layout), count) for epoch, source, files, layout, count in earlier
    )
    return PlanSizes(tuple(map(_layout, layouts)), tuple(chain_rows), rules, tuple(before)), rows


def _layout(numbers: list[Any]) -> Layout:
    layout = Layout(*numbers)
    return layout._replace(marks=tuple(map(SliceMark._make, layout.marks)), absent=tuple(layout.absent))


def _in_force(earlier: Earlier, epoch: int, position: Position) -> bool:
    return earlier.epoch == epoch and position not in (None, EPOCH_END)


def _listed(earlier: Earlier) -> Any:
    layout = earlier.layout
    if len(layout.absent) > 2 * MOST_GAPS:
        marks = tuple(mark._replace(shard=int(layout.added.numbers(np.array(mark.shard)))) for mark in layout.marks)
        layout = layout._replace(marks=marks, absent=())
    return [*earlier[:3], _numbers(layout), earlier.rows]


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
