"""Puts Lightning's fit loop and its loaders at one place: the start of an epoch, or some batches into one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from raydata_feed.loader.lightning.batches import TrainingBatches, batches_in
from raydata_feed.plan.checkpoint import Checkpoint


def resume(loop: Any) -> None:
    """Follows the checkpoint that the loop has read. With none, it begins the Trainer's current epoch."""
    combined, progress, epochs = loop._combined_loader, loop.epoch_loop.batch_progress, loop.epoch_progress.current
    if not (states := loop._combined_loader_states_to_load):
        _begin(loop)
        return
    stateful = [each for each in combined.flattened if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
    if len(stateful) != len(states):
        combined._load_state_dicts(states)  # raises
    ours = [(each, state) for each, state in zip(stateful, states, strict=True) if isinstance(each, TrainingBatches)]

    place = ours[0][1].get("lightning")
    over = False  # whether the loaders have yet to leave an epoch that the Trainer is done with
    if place is None:  # saved by release 0.2
        over, done = progress.is_last_batch, progress.current.processed
        place = {"epoch": max(epochs.started - (not over and done > 0), 0), "batches": 0 if over else done}
        if place["batches"] and ours[0][0].length is None:
            warnings.warn("this checkpoint is one batch ahead of its model, so that batch is skipped", stacklevel=1)
    epoch, batches = place["epoch"], place["batches"]
    index = batches and _batch_index(loop, ours, batches)
    if index is None:
        epoch, batches, over = epoch + 1, 0, True

    for each, state in zip(stateful, states, strict=True):
        if not isinstance(each, TrainingBatches):
            if batches or loop.restarting:
                each.load_state_dict(state)
        elif batches or not each.loader._spec.steps.eager:  # a generator can begin an epoch, though not replay one
            each.load_state_dict(state)
            if over and state["position"] is not None:
                each.go_to_epoch(state["epoch"] + 1)
    loop._combined_loader_states_to_load = []  # only now, so that a checkpoint after a refusal still holds them

    loop.epoch_loop.val_loop.batch_progress.reset_on_run()  # a validation that was cut off starts again
    if batches and index is not None:
        _enter_epoch(loop, epoch, batches, index)
    elif progress.is_last_batch and epoch == epochs.started > epochs.processed and not _in_batch_end(progress):
        loop.epoch_loop.restarting = loop._restarting = True  # Lightning ends the epoch, with its hooks
        for each, _ in ours:
            each.idle = True
    else:
        loop.epoch_loop._batches_that_stepped += _in_batch_end(progress)
        _start_epoch(loop, epoch)


def _begin(loop: Any) -> None:
    epochs = loop.epoch_progress.current
    epoch = epochs.processed
    if loop._loaded_from_state_dict and epochs.started > epoch:
        if loop.epoch_loop.batch_progress.is_last_batch:
            epoch += 1
        else:
            warnings.warn(f"the checkpoint holds no loader's position, so epoch {epoch} starts again", stacklevel=1)
    _start_epoch(loop, epoch)
    for each in batches_in(loop):
        # A new loader in a Trainer that has had epochs, as after reload_dataloaders_every_n_epochs.
        if epoch and each.loader._checkpoint(leave=False) == Checkpoint() and not each.loader._spec.steps.eager:
            each.go_to_epoch(epoch)


def _batch_index(loop: Any, ours: list[tuple[TrainingBatches, Mapping[str, Any]]], batches: int) -> int | None:
    """Where Lightning must count from, to end the epoch with the data. None if no step is left.

    It differs from `batches` after a change in the number of ranks or the batch size, or when files were added.
    """
    combined = loop._combined_loader
    total = (min if combined._mode == "min_size" else max)(combined.limits)
    for each, state in ours:
        spec = each.loader._spec
        if each.length == total and spec.epoch_rows is not None and "lightning" in state:
            earlier = Checkpoint.from_dict(state, spec.identity).earlier
            rows = spec.epoch_rows if earlier is None or earlier.rows is None else earlier.rows
            batches = total - spec.steps.count(rows - state["lightning"]["rows"])
            break
    return batches if batches < total else None


def _in_batch_end(progress: Any) -> bool:
    """Whether the checkpoint was taken in on_train_batch_end, when a batch is processed and not yet completed."""
    return bool(progress.total.processed > progress.total.completed)


def _start_epoch(loop: Any, epoch: int) -> None:
    progress = loop.epoch_loop.batch_progress
    _count(progress.total, progress.total.processed - (0 if progress.is_last_batch else _undone(loop, epoch)))
    progress.reset_on_run()
    for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
        _count(epochs, epoch)
    loop.epoch_loop.restarting = loop._restarting = False


def _undone(loop: Any, epoch: int) -> int:
    """The batches that `epoch` has had, and will have again."""
    return int(loop.epoch_loop.batch_progress.current.processed) if epoch < loop.epoch_progress.current.started else 0


def _enter_epoch(loop: Any, epoch: int, batches: int, index: int) -> None:
    progress = loop.epoch_loop.batch_progress
    again = progress.current.processed - batches
    open_batch = _in_batch_end(progress) and not again  # Lightning completes it
    _count(progress.total, progress.total.processed - again, open_batch)
    _count(progress.current, index, open_batch)
    progress.is_last_batch = False
    for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
        _count(epochs, epoch)
        epochs.ready = epochs.started = epoch + 1
    loop.epoch_loop.restarting = loop._restarting = True


def _count(tracker: Any, count: int, last_open: bool = False) -> None:
    tracker.ready = tracker.started = tracker.processed = count
    tracker.completed = count - last_open
