"""What the loader needs of a batch format."""

from __future__ import annotations

import copy
import importlib
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

from raydata_feed.columns.origin import Rows

Format = Literal["numpy", "arrow", "torch", "jax"]  # each is a module here, with a subclass of Output called FORMAT
RaggedForm = Literal["objects", "offsets"]


class Output(ABC):
    """Makes rows into the batches of one format. It is built on the trainer's thread, and the fetcher uses it too."""

    arrays = True  # whether batches start out as dicts of numpy arrays
    receives = False  # whether `receive` has work to do without a device
    ragged: RaggedForm = "objects"

    def __init__(self, device: Any = None):
        self.device = device

    @abstractmethod
    def rows(self, rows: Rows) -> list[Any]:
        """Each row alone, for a dataset with no batches."""

    @abstractmethod
    def batches(self, rows: Rows, count: int) -> list[Any]:
        """The rows as `count` batches of one size."""

    @abstractmethod
    def adopted(self, batch: Any) -> Any:
        """What a user's function returned, as `batches` would give it where that can be done."""

    def owned(self, batch: Any) -> Any:
        """An adopted batch that shares no memory that can be written to."""
        return batch

    def send(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """The last step before the trainer, which runs ahead of it. It may cut the runs of batches shorter."""
        return runs

    def receive(self, sent: Any) -> Any:
        """Completes on the trainer's thread what `send` began for a device."""
        return sent


def output_of(format: str, place: Any = None, ragged: RaggedForm = "objects") -> Output:
    """Imports only that format's module, and so only its library. `place` is a device, or for JAX a sharding."""
    output: Output = importlib.import_module(f"{__package__}.{format}").FORMAT(place)
    output.ragged = ragged
    return output


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Changes what lies within dicts, lists and tuples, and keeps their classes."""
    if type(value) is dict:
        return {name: map_leaves(each, change) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_leaves(each, change) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_leaves(each, change) for each in value)
    if isinstance(value, (dict, UserDict)):  # tokenizers return a UserDict
        changed = copy.copy(value)
        for name, each in value.items():
            changed[name] = map_leaves(each, change)
        return changed
    return change(value)
