"""Refuses to be read through a DataLoader that Accelerate has prepared, as Hugging Face's Trainer does to any dataset.

Such a DataLoader deals one process's batches out to all, reads a batch ahead, and resumes by replaying. It leaves no
mark on its dataset, so only the call stack shows it. Every rank calls `iter` on the dataset before the first collective
call, so all of them raise.
"""

from __future__ import annotations

import sys
import traceback

from raydata_feed.errors import FeedError

_PREPARED = "accelerate.data_loader"
_TRAINER = "transformers.trainer"


def refuse_if_prepared() -> None:
    if _PREPARED not in sys.modules or _PREPARED not in (callers := _callers()):
        return
    if _TRAINER in callers:
        raise FeedError(
            "transformers.Trainer would lose or repeat this data's rows, on several ranks or after a resume. Write "
            "`from raydata_feed.integrations.transformers import Trainer`, and give it the dataset, not a loader. "
            "For a subclass of Trainer, use FeedMixin from that module"
        )
    raise FeedError(
        "a DataLoader from accelerator.prepare would lose this data's rows: it shares them out a second time, and "
        "reads a batch ahead of any checkpoint. In its place, write "
        "`from raydata_feed.integrations.accelerate import load` and `batches = load(accelerator, data.batch(size))`"
    )


def _callers() -> set[str | None]:
    """The modules on this thread's stack."""
    return {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(1))}
