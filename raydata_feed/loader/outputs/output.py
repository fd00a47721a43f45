"""What the loader needs of a batch format."""

from __future__ import annotations

import copy
import importlib
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal

from numpy.typing import NDArray

from raydata_feed.columns.origin import Rows
from raydata_feed.stages.images.parcels import LateImages

Format = Literal["numpy", "arrow", "torch", "jax"]  # each is a module here, whose FORMAT makes its Output
RaggedForm = Literal["objects", "offsets"]


class Run(list[Any]):
    """Batches of one size. `blocks` has each column of plain numbers once more, as the arrays that it was cut from."""

    def __init__(self, batches: Iterable[Any], blocks: dict[str, list[NDArray[Any]]]):
        super().__init__(batches)
        self.blocks = blocks


def joined(runs: Sequence[list[Any]]) -> Run:
    blocks = [run.blocks if isinstance(run, Run) else {} for run in runs]
    shared = [name for name in blocks[0] if all(name in each for each in blocks)]
    return Run(chain.from_iterable(runs), {name: [block for each in blocks for block in each[name]] for name in shared})


class Output(ABC):
    """Makes rows into the batches of one format. It is built on the trainer's thread, and the fetcher uses it too."""

    arrays = True  # whether batches start out as dicts of numpy arrays
    receives = False  # whether `receive` has work to do
    on_device = False  # whether `send` starts a copy to a device, and makes images of parcels there
    ragged: RaggedForm = "objects"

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

    def send_images(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """As `send`, but it leaves all other columns as they are."""
        return runs

    def receive(self, sent: Any) -> Any:
        """Completes on the trainer's thread what `send` began for a device."""
        return sent


def output_of(
    format: str, ragged: RaggedForm, device: Any = None, sharding: Any = None, images: Sequence[LateImages] = ()
) -> Output:
    """Imports only that format's module, and so only its library."""
    module = importlib.import_module(f"{__package__}.{format if device is None else 'device'}")
    places = (device, images) if device is not None else (sharding,) if sharding is not None else ()
    output: Output = module.FORMAT(*places)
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
