"""Notices that a Lightning Trainer has been given a loader, checks that the two fit, and joins its fit loop."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

from raydata_feed.errors import FeedError
from raydata_feed.loader.lightning.batches import TrainingBatches, batches_in
from raydata_feed.loader.lightning.resuming import resume
from raydata_feed.loader.lightning.unread import PACKAGES
from raydata_feed.loader.loader import Loader, next_pass

_LOOPS = ("loops.fit_loop", "loops.evaluation_loop", "loops.prediction_loop")


def intercept(loader: Loader, given: object) -> Iterator[Any] | None:
    """What `iter(given)` must return in place of a pass, if anything. `given` is the loader or stands for it."""
    frames = _lightning_frames()
    module, caller = frames[0] if frames else ("", None)
    checking = caller is not None and caller.f_code.co_name == "_check_dataloader_iterable"
    if not checking and module != "utilities.combined_loader":
        return next_pass(loader) if given is not loader else None  # a loop of the user's, perhaps in a hook
    loops = [(module, frame) for module, frame in frames if module in _LOOPS]
    if not loops:
        return None
    loop, training = loops[0][1].f_locals["self"], loops[0][0] == "loops.fit_loop"
    if training and not hasattr(loop, "is_resuming"):
        return _raising("this Lightning is too old to resume a loader exactly. Run: pip install 'lightning>=2.5.3'")
    if misfit := _misfit(loader, loop.trainer):
        return _raising(misfit)
    if checking and caller is not None and caller.f_locals["dataloader"] is given:
        if training:
            loop._load_combined_loader_states = partial(_set_up, loop)
            loop.load_state_dict = partial(_load_state_dict, loop)
        return iter(())
    if training and given is loader:
        return _raising(
            "Lightning is training on a dataset, on loader.steps(), or on something that wraps a loader, such as a "
            "DataLoader. A resume would lose or repeat rows. Give it the loader itself: "
            "trainer.fit(model, rf.load(data, format='torch')). To change the batches, use "
            "data.batch(size).map(function)"
        )
    return None


def _raising(message: str) -> Iterator[Any]:
    """Raises at the first batch, since Lightning's teardown hides an error from `iter()` behind one of its own."""
    yield from ()
    raise FeedError(message)


def _lightning_frames() -> list[tuple[str, Any]]:
    """Lightning's calls that led here, innermost first, each with its module's name within the package."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        name = str(frame.f_globals.get("__name__"))
        found += [(name.removeprefix(package), frame) for package in PACKAGES if name.startswith(package)]
    return found


def _misfit(loader: Loader, trainer: Any) -> str | None:
    fix = "trainer.fit(model, datamodule=raydata_feed.integrations.lightning.DataModule(data))"
    if loader.world_size != trainer.world_size:
        return (
            f"the loader serves {loader.world_size} rank(s), and the Trainer has {trainer.world_size}. Call rf.load "
            f"once Lightning has started its ranks, in a hook such as train_dataloader(), or write {fix}"
        )
    share = trainer.distributed_sampler_kwargs
    if share and share["num_replicas"] < trainer.world_size:
        theirs, ours = (share["rank"], share["num_replicas"]), (loader.data_rank, loader._spec.steps.trainers)
        if theirs != ours:
            return (
                f"the strategy splits the model, and this process needs share {theirs[0]} of {theirs[1]} of each step, "
                f"but the loader gives it share {ours[0]} of {ours[1]}. Pass rf.load "
                f"mesh=trainer.strategy.device_mesh['data_parallel'], or write {fix}"
            )
    return None


def _set_up(loop: Any) -> None:
    """Takes the place of the fit loop's loading of states, its last act before it fetches a batch."""
    combined = loop._combined_loader
    given = [each.loader if isinstance(each, TrainingBatches) else each for each in combined.flattened]
    combined.flattened = [TrainingBatches(each, loop) if isinstance(each, Loader) else each for each in given]
    if not batches_in(loop):  # a later fit of this Trainer, on other data
        vars(loop).pop("on_save_checkpoint", None)
        type(loop)._load_combined_loader_states(loop)
        return
    if len(given) > 1 and combined._mode == "max_size_cycle" and any(each.length is None for each in batches_in(loop)):
        raise FeedError(
            "Lightning repeats the shorter of several loaders, and where a length is unknown it does not save which "
            "have ended. Pass CombinedLoader(loaders, 'min_size') or 'max_size', or join the datasets with rf.mix"
        )
    resume(loop)
    # Otherwise a Trainer that is past its first epoch would call iter() again, and drop the batch it has fetched ahead.
    loop._resuming_from_checkpoint = True
    loop.on_save_checkpoint = partial(_on_save_checkpoint, loop, combined)


def _on_save_checkpoint(loop: Any, trained_on: Any) -> Any:
    """`validate`, `test` and `predict` drop the training loaders, whose position a later checkpoint still needs."""
    current = loop._combined_loader
    loop._combined_loader = trained_on if current is None else current
    try:
        return type(loop).on_save_checkpoint(loop)
    finally:
        loop._combined_loader = current


def _load_state_dict(loop: Any, *args: Any, **kwargs: Any) -> None:
    """`trainer.estimated_stepping_batches` sets up the data before the checkpoint is read, and never again after."""
    type(loop).load_state_dict(loop, *args, **kwargs)
    if not batches_in(loop) or loop._data_fetcher is None:
        vars(loop).pop("on_save_checkpoint", None)  # an earlier fit's loaders say nothing of this checkpoint
    elif loop.trainer.reload_dataloaders_every_n_epochs:
        loop._combined_loader = None  # it was loaded for epoch 0, and Lightning would replace it after the resume
    else:
        resume(loop)
        iter(loop._data_fetcher)
