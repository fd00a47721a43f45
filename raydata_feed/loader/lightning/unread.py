"""Keeps a loader's position between Lightning's reading of a checkpoint and its setting up of the training data.

Lightning leaves that position out of a checkpoint saved in this time, as by OnExceptionCheckpoint in the sanity check.
It has not yet called the loader, which may not even exist. So the fit loop's class is changed, and not one loop.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def keep_unread_positions() -> None:
    """Does nothing unless Lightning has been imported. Checkpoints of other kinds of loader are left as they are."""
    for package in PACKAGES:
        kind = getattr(sys.modules.get(f"{package}loops.fit_loop"), "_FitLoop", None)
        if kind is not None and not hasattr(kind, "_keeps_unread_positions"):
            _extend(kind)


def _extend(kind: Any) -> None:
    save = kind.on_save_checkpoint

    def on_save_checkpoint(loop: Any) -> Any:
        state = save(loop)
        if getattr(loop, "is_resuming", False) and _any_ours(unread := loop._combined_loader_states_to_load):
            on_other_loaders = loop._combined_loader is not None and not _any_ours(state.get("combined_loader", ()))
            if not on_other_loaders:
                state["combined_loader"] = unread
        return state

    kind.on_save_checkpoint, kind._keeps_unread_positions = on_save_checkpoint, True


def _any_ours(states: Iterable[object]) -> bool:
    return any(isinstance(state, Mapping) and {"pipeline", "position", "cuts"} <= state.keys() for state in states)
