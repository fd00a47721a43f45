"""Batches as torch tensors on a device. Imported only for `device=`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raydata_feed.loader.device.mover import Mover
from raydata_feed.loader.device.streams import stream_on
from raydata_feed.loader.device.transfer import ALIGNMENT, Cargo
from raydata_feed.loader.outputs.output import Output, Run
from raydata_feed.loader.outputs.torch import Tensors, tensor_runs
from raydata_feed.stages.images.parcels import LateImages


class DeviceTensors(Tensors):
    """Each run of batches is one transfer. A batch that is sent is a pair, with the `Arrival` of its run."""

    receives = on_device = True

    def __init__(self, device: torch.device, images: Sequence[LateImages]):
        self._mover = Mover(stream_on(device, bool(images)), images)

    def send(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for run in runs:
            whole = _whole_columns(run) if isinstance(run, Run) and run else {}
            others = [name for name in run[0] if name not in whole] if whole else []
            for made in tensor_runs([{name: batch[name] for name in others} for batch in run] if whole else run):
                batches, arrival = self._mover.send(made, [column.cargo for column in whole.values()])
                if whole:
                    batches = _joined(run[0], whole, batches)
                yield [(batch, arrival) for batch in batches]

    def send_images(self, runs: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for run in runs:
            batches, arrival = self._mover.send(run)
            yield [(batch, arrival) for batch in batches]

    def receive(self, sent: Any) -> Any:
        batch, arrival = sent
        self._mover.receive(arrival)
        return batch


def output_on(device: Any, images: Sequence[LateImages] = ()) -> Output:
    """Must be called on the trainer's thread, whose current device "cuda" means."""
    found = torch.empty(0, device=device).device
    there_already = found.type == "cpu" and not any(each.device for each in images)
    return Tensors() if there_already else DeviceTensors(found, images)


FORMAT = output_on


class _Whole(NamedTuple):
    """A column that is copied whole and cut on the device, which spares most of the Python for each tensor."""

    cargo: Cargo
    lengths: list[int] | None  # of its rows, if it is ragged

    def cut(self, size: int) -> Sequence[Any]:
        """For batches of `size` rows. Unlike views, the pieces of an unsafe split count their changes apart."""
        if self.lengths is None:
            return list(self.cargo.tensor.unsafe_split(size))
        rows = self.cargo.tensor.unsafe_split_with_sizes(self.lengths)
        return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def _whole_columns(run: Run) -> dict[str, _Whole]:
    found = {}
    for name, first in run[0].items():
        if name in run.blocks and first.nbytes and not first.nbytes % ALIGNMENT:
            found[name] = _Whole(Cargo(run.blocks[name]), None)
        elif type(first) is np.ndarray and first.dtype == object and first.ndim == 1 and _are_numbers(first[:1]):
            rows = [row for batch in run for row in batch[name].tolist()]
            if _are_numbers(rows):
                found[name] = _Whole(Cargo(rows), list(map(len, rows)))
    return found


def _are_numbers(rows: Iterable[Any]) -> bool:
    """Whether they are arrays of numbers that differ only in their length."""
    kinds = {(row.dtype, row.shape[1:]) if type(row) is np.ndarray else None for row in rows}
    return len(kinds) == 1 and (kind := kinds.pop()) is not None and kind[0].kind in "biuf"


def _joined(first: dict[str, Any], whole: dict[str, _Whole], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Batches with the columns of `first`."""
    columns = [
        whole[name].cut(len(value)) if name in whole else [batch[name] for batch in others]
        for name, value in first.items()
    ]
    return [dict(zip(first, values, strict=True)) for values in zip(*columns, strict=False)][: len(others)]
