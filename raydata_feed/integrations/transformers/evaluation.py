"""The part of the mixin that evaluates and predicts.

Trainer expects every rank's batch to be full, and trims the repeats that make it so. A feed's last batches are uneven
and repeat nothing, so the gathering and the mean loss are done here.
"""

from __future__ import annotations

from typing import Any

import torch

from raydata_feed.integrations.transformers.base import Base, replaced
from raydata_feed.integrations.transformers.inputs import Inputs
from raydata_feed.loader.accessors import latest_rows


class Evaluation(Base):
    _evaluating_feed = False

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        return self._eval_inputs(dataset) if self._is_fed(dataset) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        fed = self._is_fed(test_dataset)
        return self._eval_inputs(test_dataset) if fed else super().get_test_dataloader(test_dataset)

    def _eval_inputs(self, dataset: Any) -> Inputs:
        """A feed of its own, so every evaluation sees the dataset's first epoch, also after a resume."""
        return Inputs(self, dataset, self.args.eval_batch_size, {**self.feed_options, "name": None, "epochs": 1})

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Inputs):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        tally = _Pass(dataloader, self.args.device)
        # Each rank's loss must be the mean over its own labels.
        across = self.args.average_tokens_across_devices and self.args.world_size == 1
        with (
            dataloader,
            replaced(self, "_evaluating_feed", True),
            replaced(self, "gather_function", tally.gather),
            replaced(self, "prediction_step", tally.counting(self.prediction_step, self._get_num_items_in_batch)),
            replaced(self.args, "average_tokens_across_devices", across),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
            total, weight = self.accelerator.reduce(tally.sums, "sum").tolist()  # replicas add to both alike
        if weight:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = total / weight
        return output._replace(num_samples=dataloader.rows)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._evaluating_feed and items is not None:
            items = items * self.get_tp_size()  # Trainer divides by it, as if it had summed over the ranks
        return items


class _Pass:
    """One pass over an evaluation dataset, on one rank."""

    def __init__(self, inputs: Inputs, device: Any):
        self._inputs = inputs
        self.sums = torch.zeros(2, device=device, dtype=torch.float32 if device.type == "mps" else torch.float64)
        self._loss_comes = False

    def counting(self, prediction_step: Any, count_labels: Any) -> Any:
        """`prediction_step`, adding to `sums` each loss and its weight: its labels, or else its rows."""

        def step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            items = count_labels([inputs], self.sums.device)  # a subclass's own step, as TRL's, may not count them
            loss, logits, labels = prediction_step(model, inputs, *args, **kwargs)
            self._loss_comes, rows = loss is not None, latest_rows(self._inputs.loader).size
            if loss is not None and rows and (weight := rows if items is None else items.float().mean()):
                self.sums[0] += loss * weight
                self.sums[1] += weight
            return loss, logits, labels

        return step

    def gather(self, tensors: Any) -> Any:
        if self._loss_comes:  # it is gathered first, repeated for each row of a full batch
            self._loss_comes, tensors = False, tensors[:1].repeat(latest_rows(self._inputs.loader).size)
        return self._inputs.gather(tensors)
