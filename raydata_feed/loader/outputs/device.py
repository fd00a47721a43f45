"""Batches as torch tensors on a device. Imported only for `device=`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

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
            # A column that lies in blocks is copied whole and cut on the device, with no Python for each batch.
            blocks = run.blocks if isinstance(run, Run) and len(run) > 1 else {}
            whole = {
                name: Cargo(arrays)
                for name, arrays in blocks.items()
                if (size := run[0][name].nbytes) and not size % ALIGNMENT
            }
            others = [name for name in run[0] if name not in whole] if whole else []
            for made in tensor_runs([{name: batch[name] for name in others} for batch in run] if whole else run):
                batches, arrival = self._mover.send(made, list(whole.values()))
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


def _joined(first: dict[str, Any], whole: dict[str, Cargo], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Batches with the columns of `first`. Unlike views, the pieces of `unsafe_split` count their changes apart."""
    columns = [
        whole[name].tensor.unsafe_split(len(value)) if name in whole else [batch[name] for batch in others]
        for name, value in first.items()
    ]
    return [dict(zip(first, values, strict=True)) for values in zip(*columns, strict=False)][: len(others)]
