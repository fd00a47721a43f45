"""What a process asks of its loader."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from raydata_feed import checks
from raydata_feed.errors import FeedError
from raydata_feed.loader.outputs.output import Format, RaggedForm
from raydata_feed.plan.steps import Steps
from raydata_feed.protocol.messages import FeedSpec
from raydata_feed.runtimes.meshes import RowShards, is_sharding, place_in, row_shards
from raydata_feed.stages.images.parcels import LateImages

_LIBRARIES = {"torch": "PyTorch", "jax": "JAX"}


@dataclass(frozen=True)
class LoaderOptions:
    """How a rank wants its batches."""

    format: Format
    timeout: float | None
    device: Any = None
    sharding: Any = None
    ragged: RaggedForm = "objects"
    data_rank: int | None = None  # if it is not the rank over the replicas
    shards: RowShards | None = None  # if its batches are to be sharded by JAX

    def __post_init__(self) -> None:
        if self.format not in get_args(Format):
            raise ValueError(f"format is {self.format!r}; it must be one of {', '.join(map(repr, get_args(Format)))}")
        if self.device is not None and self.format != "torch":
            fix = "sharding= instead" if self.format == "jax" else "format='torch'"
            raise ValueError(f"device= moves tensors, and format is {self.format!r}. Pass {fix}")
        if (name := self.format) in _LIBRARIES and importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"format={name!r} needs {_LIBRARIES[name]}: pip install {name}", name=name)
        if self.sharding is not None and self.format != "jax":
            raise ValueError(f"sharding= places JAX arrays, and format is {self.format!r}. Pass format='jax'")
        if self.sharding is not None and not is_sharding(self.sharding):
            raise TypeError(
                f"sharding is a {type(self.sharding).__name__}; it must be such as "
                "jax.NamedSharding(mesh, jax.P('data'))"
            )
        if self.ragged not in get_args(RaggedForm):
            raise ValueError(f"ragged is {self.ragged!r}; it must be 'objects' or 'offsets'")
        if self.ragged == "offsets" and self.format == "arrow":
            raise ValueError("an Arrow list is values and offsets already. With format='arrow', leave ragged= out")
        if self.ragged == "offsets" and self.sharding is not None:
            raise ValueError("sharding= cuts arrays by rows, which ragged='offsets' has not. Use padded_batch instead")
        object.__setattr__(self, "timeout", checks.seconds("timeout", self.timeout))

    def placed(self, mesh: Any, world_size: int) -> tuple[LoaderOptions, int | None]:
        """The options with this process's place in `mesh` or its sharding, and the replicas, if either tells them."""
        if self.sharding is not None and not self.sharding.is_fully_addressable:
            if mesh is not None:
                raise ValueError("mesh= and sharding= both say which processes take the same batches. Pass only one")
            mesh = self.sharding
        sharding = mesh if is_sharding(mesh) else self.sharding
        options = self if sharding is None else replace(self, shards=row_shards(sharding))
        if mesh is None:
            return options, None
        place = place_in(mesh, world_size)
        return replace(options, data_rank=place.data_rank), place.replicas

    def fitted(self, mesh: Any, spec: FeedSpec) -> LoaderOptions:
        """The options, placed, for a feed that is running."""
        options, replicas = self.placed(mesh, spec.steps.ranks)
        if replicas not in (None, spec.steps.replicas):
            raise ValueError(
                f"by {'sharding' if mesh is None else 'mesh'}=, {replicas} processes take the same batches. "
                f"Start the feed with replicas={replicas}"
            )
        options.check_steps(spec.steps if spec.batching.batch else None, spec.epoch_rows)
        return options

    def device_for(self, images: Sequence[LateImages]) -> Any:
        """Where batches go: to its own device, or else to the one that is to decode images."""
        decoding = next((each.device for each in images if each.device), None)
        if decoding is None or self.format == "arrow":  # tables are for looking and writing, and the CPU decodes those
            return self.device
        if self.format != "torch":
            raise FeedError(
                f"decode_image(device={decoding!r}) gives torch tensors, and the format is {self.format!r}. Take the "
                "batches from rf.load(data, format='torch'), or leave device= out"
            )
        return decoding if self.device is None else self.device

    def check_steps(self, steps: Steps | None, epoch_rows: int | None) -> None:
        """Raises unless every step can be cut into the shards: now, and not at the end of an epoch."""
        if self.shards is None:
            return
        if steps is None:
            raise ValueError("a sharding cuts batches, and this dataset has none. End it with .batch(size)")
        devices = self.shards.pieces // self.shards.shares
        if steps.batch % devices:
            raise ValueError(
                f"the batch size is {steps.batch}, but each process cuts its batch into {devices} shards. "
                f"Use a multiple of {devices}"
            )
        if steps.remainder == "keep" and self.shards.pieces > 1:
            tail = None if epoch_rows is None else steps.shape(epoch_rows)[1]
            if tail is None or any(rows % (devices * steps.trainers) for rows in tail):
                raise ValueError(
                    f"an epoch's last rows {'may' if tail is None else 'do'} not divide into {self.shards.pieces} "
                    f"equal shards. Use .batch({steps.batch}, remainder='pad'), or remainder='drop'"
                )
