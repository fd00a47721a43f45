"""Turns a feed's steps into a model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from transformers.trainer_utils import unwrap_peft_model

from raydata_feed.api import connecting
from raydata_feed.api.dataset import Dataset
from raydata_feed.columns.to_numpy import to_rows
from raydata_feed.errors import FeedError
from raydata_feed.integrations.accelerate import Batches, with_replicas
from raydata_feed.loader.accessors import latest_rows
from raydata_feed.loader.outputs.output import Format
from raydata_feed.plan.labelling import model_batches
from raydata_feed.stages.order import Batch
from raydata_feed.stages.text.model_batches import FLASH


class Filler(dict[str, Any]):
    """Inputs that count for nothing. A rank with no row in a step runs them, to take part in the collective calls."""


class Inputs(Batches):
    """What a Trainer has in place of a DataLoader. Rows go through its collator, and batches straight to the model."""

    def __init__(self, trainer: Any, dataset: Dataset, size: int, options: Mapping[str, Any]):
        self.source = dataset
        self._convert: Callable[[Any], Any]
        self._format: Format
        labelled = model_batches(dataset.pipeline) is not None
        if (batch := batching_of(dataset)) is None:
            dataset = dataset.batch(size, remainder="drop" if trainer.args.dataloader_drop_last else "keep")
        # The rows of causal_lm need no collator, and one that adds an attention_mask would join their segments.
        if batch is None and not labelled:
            collator = trainer._get_collator_with_removed_columns(trainer.data_collator)
            self._format, self._convert = "arrow", partial(_collated, collator)
        elif batch is not None and batch.remainder == "pad":
            raise ValueError("Trainer would count the rows that remainder='pad' adds. Use 'keep' or 'drop'")
        else:
            self._format, self._convert = "torch", partial(_selected, _used_columns(trainer, labelled))
        self._batched = dataset
        options = with_replicas(options, trainer.accelerator, trainer.get_tp_size())
        super().__init__(trainer.accelerator, connecting.load(dataset, format=self._format, **options))
        self.rows = 0  # taken by all data ranks, in the current epoch
        self._spare: Any = None

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            step = latest_rows(self.loader)
            self.rows += step.stride
            yield self._convert(batch) if step.size else Filler(self._convert(self._spare_batch()))

    def _spare_batch(self) -> Any:
        if self._spare is None:
            if self._batched.pipeline.live:
                raise ValueError("the last step has no row for this rank. Set dataloader_drop_last or remainder='drop'")
            with connecting.load(self._batched, rank=0, trainers=1, format=self._format, epochs=1) as loader:
                self._spare = next(iter(loader))
        return self._spare


class TrainingInputs(Inputs):
    """Those of a call of `train`. Callbacks are given them too, and a pass of theirs would end the Trainer's epoch."""

    due = False  # whether the Trainer is about to begin a pass
    stopped = False

    def __iter__(self) -> Iterator[Any]:
        if not self.due:
            raise FeedError(
                "a pass over train_dataloader during training would take the rest of an epoch from the model. To look "
                "at batches, use rf.load(data); for metrics on the training data, trainer.evaluate(data)"
            )
        self.due = False
        yield from super().__iter__()
        self.stopped = not self.loader.epoch_complete


def batching_of(dataset: Dataset) -> Batch | None:
    return next((stage for stage in dataset.pipeline.stages if isinstance(stage, Batch)), None)


def _collated(collator: Callable[[Any], Any], table: Any) -> Any:
    rows = (row for part in table.to_batches() for row in to_rows(part))
    return collator([{name: _plain(value) for name, value in row.items()} for row in rows])


def _plain(value: Any) -> Any:
    """Collators expect numbers and lists, as `datasets` gives them. Images and other tensors stay in numpy."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) and value.ndim < 2 else value


def _used_columns(trainer: Any, labelled: bool) -> set[str] | None:
    if not trainer.args.remove_unused_columns:
        return None
    trainer._set_signature_columns_if_needed()  # a subclass may name only the columns that its collator takes
    parameters = inspect.signature(unwrap_peft_model(trainer.model).forward).parameters
    open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    unnamed = ("use_cache", "position_ids", *FLASH) if labelled and open_ended else ()
    return {*trainer._signature_columns, *parameters, *unnamed}


def _selected(used: set[str] | None, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch is a {type(batch).__name__}, and Trainer needs a dict of the model's arguments")
    inputs = {name: value for name, value in batch.items() if used is None or name in used}
    if "label" in inputs and "labels" not in inputs:  # as the default collator does
        inputs["labels"] = inputs.pop("label")
    return inputs
