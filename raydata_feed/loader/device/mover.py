"""Moves a run of batches, of any structure, to a device."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from raydata_feed.loader.device.images import ImageJob, ImageMaker
from raydata_feed.loader.device.streams import Stream
from raydata_feed.loader.device.transfer import Cargo, Transfers
from raydata_feed.loader.images import Parcels
from raydata_feed.loader.outputs.output import map_leaves
from raydata_feed.stages.images.parcels import LateImages

MOST_LAG = 3  # transfers that the trainer has taken and its stream has not finished with; each holds its memory
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes; numpy has no bfloat16


class Arrival(NamedTuple):
    """Of one transfer. These are the arguments of `Stream.hand_over`."""

    mark: Any
    memory: list[torch.Tensor]
    users: list[Any]


class Mover:
    """For one thread at a time, except for `receive`."""

    def __init__(self, stream: Stream, images: Sequence[LateImages] = ()):
        self._stream, self._transfers = stream, Transfers(stream)
        self._taken: deque[Any] = deque([None] * MOST_LAG, MOST_LAG)  # the trainer's marks at the latest transfers
        with stream.current():  # nvImageCodec sets itself up on the current device
            self._makers = {each.column: ImageMaker(each, stream) for each in images}

    def send(self, batches: Sequence[Any], more: Sequence[Cargo] = ()) -> tuple[list[Any], Arrival]:
        """Starts one transfer, of the batches' tensors and parcels and of `more`, which are columns of their own."""
        load = _Load(self._stream.device, self._makers)
        for batch in batches:
            for column, value in _columns(batch):
                map_leaves(value, partial(load.add, column))
        with self._stream.current():
            self._stream.wait(self._taken[0])
            memory = self._transfers.send([*load.columns.values(), *([cargo] for cargo in more)])
            memory += load.make_images()
            arrival = Arrival(self._stream.mark(), memory, [])
        return [map_leaves(batch, load.moved) for batch in batches], arrival

    def receive(self, arrival: Arrival) -> None:
        """The trainer's thread calls this before it uses a batch of that transfer."""
        if (mark := self._stream.hand_over(*arrival)) is not None:
            self._taken.append(mark)


class _Load:
    """What goes into one transfer. Leaves are known by their `id`."""

    def __init__(self, device: torch.device, makers: dict[str, ImageMaker]):
        self._device, self._makers = device, makers
        self.columns: defaultdict[object, list[Cargo]] = defaultdict(list)
        self._tensors: dict[int, tuple[Cargo, list[int] | None]] = {}  # with the order of its axes in memory
        self._images: dict[int, ImageJob] = {}
        self._made: dict[int, torch.Tensor] = {}

    def add(self, column: object, leaf: Any) -> None:
        if type(leaf) is Parcels:
            self._images[id(leaf)] = job = ImageJob(self._makers[leaf.column], leaf.values)
            self.columns[column] += job.cargo
        elif _is_plain(leaf) and id(leaf) not in self._tensors:
            order = None if leaf.is_contiguous() else sorted(range(leaf.ndim), key=leaf.stride, reverse=True)
            bits = (leaf if order is None else leaf.permute(order)).view(_INTEGERS[leaf.element_size()])
            self._tensors[id(leaf)] = (cargo := Cargo([bits.numpy()], leaf.dtype)), order
            self.columns[column].append(cargo)

    def make_images(self) -> list[torch.Tensor]:
        self._made = {key: job.finished() for key, job in self._images.items()}
        return list(self._made.values())

    def moved(self, leaf: Any) -> Any:
        if (found := self._tensors.get(id(leaf))) is not None:
            cargo, order = found
            return cargo.tensor if order is None else cargo.tensor.movedim(list(range(len(order))), order)
        if isinstance(leaf, torch.Tensor):  # a function after `batch` made it, on the stream that is current now
            return leaf.to(self._device)
        return self._made.get(id(leaf), leaf)


def _columns(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.items()
    return enumerate(batch) if isinstance(batch, tuple | list) else [(None, batch)]


def _is_plain(leaf: Any) -> bool:
    """Whether it is a tensor on the CPU that is nothing but its bytes."""
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout != torch.strided:
        return False
    return not (leaf.requires_grad or leaf.is_quantized or leaf.is_nested or leaf.is_complex() or leaf.is_neg())
