"""Hugging Face Accelerate: batches that take the place of a prepared DataLoader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from raydata_feed.api import connecting
from raydata_feed.api.dataset import Dataset
from raydata_feed.loader.accessors import latest_rows, spec_of
from raydata_feed.loader.loader import Loader, next_start


def load(accelerator: Accelerator, dataset: Dataset, **options: Any) -> Batches:
    """This process's batches, as tensors on the accelerator's device. `options` are those of `rf.load`.

    The tensor and context peers of the accelerator's `parallelism_config` get the same batches. The accelerator's
    `gather_for_metrics` learns to join batches of different sizes, as an epoch's last ones are.
    """
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
    options = with_replicas(options, accelerator)
    if options.setdefault("format", "torch") == "torch" and accelerator.device.type != "cpu":
        options.setdefault("device", accelerator.device)
    return Batches(accelerator, connecting.load(dataset, **options))


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own needs one shape on all ranks, and would hang or fail in an uneven step."""
    batches = accelerator.gradient_state.active_dataloader
    if isinstance(batches, Batches):
        if not use_gather_object and _only_tensors(input_data):
            return batches.gather(input_data)
        if accelerator.process_index not in batches._speakers:  # a replica's objects would come twice
            input_data, use_gather_object = [], True
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _only_tensors(data: Any) -> bool:
    if isinstance(data, Mapping):
        data = list(data.values())
    # An empty list is one rank's share of a list of objects.
    return bool(data) and all(map(_only_tensors, data)) if isinstance(data, list | tuple) else torch.is_tensor(data)


def with_replicas(options: Mapping[str, Any], accelerator: Accelerator, tp_size: int | None = None) -> dict[str, Any]:
    """Adds `replicas`, unless the options give a layout. `tp_size` is for a model that was split without Accelerate."""
    if "mesh" in options or "replicas" in options:
        return dict(options)
    layout = accelerator.parallelism_config
    if layout is None:
        return {**options, "replicas": tp_size or 1}
    if layout.sp_size > 1:
        raise ValueError(f"sp_size is {layout.sp_size}, but DeepSpeed's sequence parallelism needs a DataLoader")
    return {**options, "replicas": (tp_size or layout.tp_size) * layout.cp_size}


class Batches:
    """A loader that tells Accelerate of each epoch's last step, without reading ahead. Each pass is the next epoch."""

    def __init__(self, accelerator: Accelerator, loader: Loader):
        self.loader, self._accelerator = loader, accelerator
        self._pads = spec_of(loader).steps.remainder == "pad"

    def __iter__(self) -> Iterator[Any]:
        batches, state = iter(self.loader), self._accelerator.gradient_state
        state._add_dataloader(self)
        try:
            yield from batches
        finally:
            state._remove_dataloader(self)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def epochs(self) -> Iterator[int]:
        """Yields epoch numbers until the limit or a stop. Pass over the batches once for each."""
        return self.loader.epochs()

    @property
    def end_of_dataloader(self) -> bool:
        """`accumulate` steps the optimizer when this is true."""
        return self.loader.epoch_complete

    @property
    def remainder(self) -> int:
        """`gather_for_metrics` keeps this many objects of the last step, or all of them if it is 0."""
        return latest_rows(self.loader).stride if self._pads else 0

    def gather(self, tensors: Any) -> Any:
        """Joins all ranks' results for the current step, in the dataset's order and with each row once.

        It takes a tensor, or dicts, lists and tuples of them. Their first dimension may differ between ranks.
        """
        return recursively_apply(self._gather, tensors, error_on_other_type=True)

    def state_dict(self) -> dict[str, Any]:
        """As the loader's, but a resume after an epoch's last step begins with the next epoch."""
        return next_start(self.loader).to_dict(spec_of(self.loader).identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._accelerator.gradient_state._remove_dataloader(self)  # a traceback may keep a pass alive
        self.loader.__exit__(*exception)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor, rows = tensor if tensor.ndim else tensor[None], latest_rows(self.loader).size
        if not rows or (self._pads and self.end_of_dataloader):
            tensor = tensor[:rows]
        if self._accelerator.num_processes == 1:
            return tensor
        sizes = self._each(len(tensor))
        padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        parts = self._accelerator.gather(padded).unflatten(0, (len(sizes), max(sizes)))
        return torch.cat([parts[process, : sizes[process]] for process in self._speakers])

    @cached_property
    def _speakers(self) -> list[int]:
        """One process for each data rank, in order."""
        data_ranks = self._each(self.loader.data_rank)
        return [data_ranks.index(rank) for rank in sorted(set(data_ranks))]

    def _each(self, number: int) -> list[int]:
        return list(self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist())
