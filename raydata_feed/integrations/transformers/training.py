"""The part of the mixin that trains, saves and resumes."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState

from raydata_feed.api.dataset import Dataset
from raydata_feed.errors import FeedError
from raydata_feed.integrations.transformers.base import Base, replaced
from raydata_feed.integrations.transformers.inputs import Filler, Inputs, TrainingInputs
from raydata_feed.integrations.transformers.progress import EpochRows, Schedule, rows_in_epochs, schedule
from raydata_feed.loader.accessors import spec_of
from raydata_feed.loader.loader import next_start
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.identity import identify

KEY = "raydata_feed"  # in trainer_state.json, among the states of callbacks
IGNORED = -100  # the label that no loss counts


class _Place(NamedTuple):
    start: Checkpoint
    rows: int  # taken in its epoch


@dataclass
class _Run:
    """One call of `train`."""

    inputs: TrainingInputs
    epoch_rows: EpochRows | None
    schedule: Schedule
    rng_loaded: bool = False
    before: dict[int, _Place] = field(default_factory=dict)  # by global step, the place before the batches in hand

    @property
    def place(self) -> _Place:
        start = next_start(self.inputs.loader)
        return _Place(start, 0 if start.position is None else self.inputs.rows)

    def counts(self, epoch: int) -> dict[str, int | None]:
        """What a checkpoint in that epoch holds, so that a resume need not count the rows again."""
        if (rows := self.epoch_rows) is None:
            return {"epoch_rows": None}
        differs = epoch == self.schedule.first_epoch and rows.first != rows.later
        return {"epoch_rows": rows.later, **({"first_epoch_rows": rows.first} if differs else {})}

    def check_count(self) -> None:
        """Trainer ends an epoch by the count of its rows, which may date from before an edit to a filter."""
        spec = spec_of(self.inputs.loader)
        if self.epoch_rows is None or spec.epoch_rows is not None or self.inputs.loader.epoch_complete:
            return
        rows = self.epoch_rows.first if self.inputs.loader.epoch == self.schedule.first_epoch else self.epoch_rows.later
        if not spec.steps.count(max(0, rows - self.inputs.rows)):
            raise FeedError(
                f"this epoch has more than the {rows} rows that were counted, so Trainer would leave some "
                "out. If a function has changed since the checkpoint, set max_steps or ignore_data_skip=True"
            )


class _Position:
    """Stands in a TrainerState, and becomes the feed's position when that is copied, as each way of saving it does."""

    def __init__(self, run: _Run, state: TrainerState):
        self._run, self._state = run, state

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._run
        # A checkpoint on SIGTERM comes before the optimizer's step, so the batches in hand must come again.
        start, rows = run.before.get(self._state.global_step) or run.place
        feed = start.to_dict(spec_of(run.inputs.loader).identity)
        return dict, ({"feed": feed, "rows": rows, **run.counts(start.epoch)},)


class Training(Base):
    _feed_run: _Run | None = None

    def get_train_dataloader(self) -> Any:
        if self._feed_run is not None:
            return self._feed_run.inputs
        if self._is_fed(self.train_dataset):
            return Inputs(self, self.train_dataset, self._train_batch_size, self.feed_options)
        return super().get_train_dataloader()

    def _inner_training_loop(
        self, batch_size: int, args: Any, resume_from_checkpoint: str | None = None, **others: Any
    ) -> Any:
        with contextlib.ExitStack() as stack:
            if self._is_fed(self.train_dataset):
                resume, saved, updates_done = self._saved_feed(self.train_dataset, resume_from_checkpoint)
                options = {**self.feed_options, "resume": resume}
                inputs = stack.enter_context(TrainingInputs(self, self.train_dataset, batch_size, options))
                inputs.rows, epoch_rows = saved.get("rows", 0), rows_in_epochs(inputs, args, saved)
                self._train_batch_size = spec_of(inputs.loader).steps.batch
                self._feed_run = _Run(inputs, epoch_rows, schedule(inputs, args, epoch_rows, updates_done))
                stack.callback(setattr, self, "_feed_run", None)
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **others)

    def _saved_feed(self, dataset: Dataset, folder: str | None) -> tuple[Any, dict[str, Any], int]:
        """The feed's `resume`, all that was saved with it, and the global step."""
        if folder is None:
            return None, {}, 0
        state = TrainerState.load_from_json(os.path.join(folder, TRAINER_STATE_NAME))
        if self.args.ignore_data_skip:
            ranks = self.get_total_train_batch_size(self.args) // self._train_batch_size
            identity = identify(dataset.pipeline, ranks // self.args.gradient_accumulation_steps)
            return Checkpoint(int(state.epoch)).to_dict(identity), {}, state.global_step
        if (saved := state.stateful_callbacks.get(KEY)) is None:
            raise ValueError(
                f"{folder} holds no position of a feed, so the rows that it has seen are unknown. To start its epoch "
                "again, set ignore_data_skip=True"
            )
        return saved["feed"], saved, state.global_step

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if (run := self._feed_run) is None:
            return super().set_initial_training_values(args, dataloader)
        plan, accumulation = run.schedule, args.gradient_accumulation_steps
        update_rows = spec_of(run.inputs.loader).steps.stride * accumulation
        samples = plan.max_updates * update_rows
        epoch_rows = run.epoch_rows.later if run.epoch_rows else 0
        if epoch_rows and args.max_steps <= 0:
            samples = epoch_rows * args.num_train_epochs
        updates, examples = math.ceil(plan.epoch_steps / accumulation), epoch_rows or samples
        return plan.epochs, updates, examples, samples, update_rows, plan.epoch_steps, plan.max_updates

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        trained = super()._init_training_state(*args, **kwargs)
        if (run := self._feed_run) is None:
            return trained
        self.state.stateful_callbacks[KEY] = _Position(run, self.state)
        finished = self.state.global_step >= run.schedule.max_updates
        return run.schedule.epochs if finished else run.schedule.first_epoch, 0

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(KEY, None)
        super()._load_callback_state()

    def _run_epoch(self, **epoch: Any) -> None:
        if (run := self._feed_run) is None:
            super()._run_epoch(**epoch)
            return
        if epoch["epoch"] == run.schedule.first_epoch:
            # Trainer would do this after it has fetched batches, too late for a collator that draws random numbers.
            self._load_rng_state(epoch["resume_from_checkpoint"])
            run.rng_loaded, steps = True, run.schedule.first_steps
            epoch["steps_in_epoch"], epoch["steps_trained_in_current_epoch"] = steps, run.schedule.first_done
            epoch["num_update_steps_per_epoch"] = math.ceil(steps / self.args.gradient_accumulation_steps)
        else:
            run.inputs.rows = 0
        run.inputs.due = True
        super()._run_epoch(**epoch)
        run.check_count()
        self.control.should_training_stop |= run.inputs.stopped

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._feed_run is None or not self._feed_run.rng_loaded:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return super().get_resumed_dataloader(dataloader, num_batches) if self._feed_run is None else dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if (run := self._feed_run) is None:
            return super().get_batch_samples(*args, **kwargs)
        run.before = {self.state.global_step: run.place}
        batches, items = super().get_batch_samples(*args, **kwargs)
        if not batches:
            run.before = {}
            self.control.should_epoch_stop = True  # with no length, Trainer would ask max_steps times more
        return batches, items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, Filler):
            return super().training_step(model, inputs, *args, **kwargs)
        compute = self.compute_loss  # replaced on the instance, since a subclass's own may not call super()
        with replaced(self, "compute_loss", lambda *args, **kwargs: compute(*args, **kwargs) * 0):
            return super().training_step(model, inputs, *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        counted = [_unlabelled(batch) if isinstance(batch, Filler) else batch for batch in batch_samples]
        items = super()._get_num_items_in_batch(counted, device)
        if items is not None and all(isinstance(batch, Filler) for batch in batch_samples):
            return items + (items == 0)  # the loss is divided by it, and even a filler's gradient would be NaN
        return items


def _unlabelled(batch: Filler) -> dict[str, Any]:
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return batch | {name: torch.full(batch[name].shape, IGNORED, device=batch[name].device) for name in names}
