"""The mixin, and the Trainer that has it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from raydata_feed.integrations.transformers.base import replaced
from raydata_feed.integrations.transformers.evaluation import Evaluation
from raydata_feed.integrations.transformers.inputs import batching_of
from raydata_feed.integrations.transformers.training import Training

_TRAINERS_OWN = ("device", "epochs", "format", "rank", "resume", "trainers")


class FeedMixin(Training, Evaluation):
    """Lets a subclass of Trainer take datasets. It goes first: `class Mine(FeedMixin, SFTTrainer)`.

    `feed_options` go to `rf.load`, for example `{"readers": 8}`.
    """

    def __init__(self, *args: Any, feed_options: Mapping[str, Any] | None = None, **kwargs: Any):
        self.feed_options = dict(feed_options or {})
        if taken := [name for name in _TRAINERS_OWN if name in self.feed_options]:
            raise ValueError(f"feed_options has {taken[0]!r}, which follows from the TrainingArguments. Leave it out")
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = dict(zip(call.arguments, args, strict=False)) | kwargs
        datasets = {name: given.get(name) for name in ("train_dataset", "eval_dataset")}
        every = [each for value in datasets.values() for each in _values(value) if each is not None]
        fed = [each for each in every if self._is_fed(each)]
        if len(fed) == len(every) > 0 and given.get("data_collator") is not None and all(map(batching_of, fed)):
            raise ValueError(
                "a batched dataset goes straight to the model, so data_collator would not run. Leave out one of them"
            )
        if not fed or not any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            super().__init__(*args, **kwargs)
            return
        if not (getattr(given.get("args"), "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
            raise ValueError(
                "TRL cannot prepare this dataset. Tokenize and truncate it with map, and give SFTTrainer "
                "SFTConfig(dataset_kwargs={'skip_prepare_dataset': True})"
            )
        super().__init__(**given | {name: self._shown_to_trl(value) for name, value in datasets.items()})
        self.train_dataset, self.eval_dataset = datasets.values()

    def _validate_args(self) -> None:
        # Trainer demands max_steps of a dataset with no len.
        with replaced(self, "train_dataset", None if self._is_fed(self.train_dataset) else self.train_dataset):
            super()._validate_args()

    def _reject_skip_prepare_without_labels(self, datasets: Any, data_collator: Any) -> None:
        """SFTTrainer checks here the columns of a dataset that is passed to `evaluate`."""
        super()._reject_skip_prepare_without_labels(self._shown_to_trl(datasets), data_collator)

    def _shown_to_trl(self, dataset: Any) -> Any:
        """TRL takes only the classes of `datasets`. Unless it prepares one, it looks only at the columns' names."""
        if isinstance(dataset, dict):
            return {name: self._shown_to_trl(each) for name, each in dataset.items()}
        if not self._is_fed(dataset):
            return dataset
        import datasets

        return datasets.Dataset.from_dict({name: [None] for name in dataset.schema.names})


class Trainer(FeedMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which also takes datasets, and keeps the feed's position in its checkpoints."""


def _values(datasets: Any) -> list[Any]:
    return list(datasets.values()) if isinstance(datasets, dict) else [datasets]
