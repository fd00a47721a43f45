"""Which rows a process takes in a job whose model is split over several processes."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from typing import Any, NamedTuple


class DataPlace(NamedTuple):
    data_rank: int
    replicas: int  # the processes that have each data rank


class RowShards(NamedTuple):
    """How a JAX sharding cuts the first dimension of an array."""

    pieces: int  # by device
    shares: int  # by process: the batches that make up one array
    share: int  # this process's
    processes: int


def is_sharding(value: Any) -> bool:
    module = sys.modules.get("jax.sharding")
    return module is not None and isinstance(value, module.NamedSharding)


def row_shards(sharding: Any) -> RowShards:
    """Raises unless the processes' batches, one after another, make up an array with this sharding."""
    jax, size = sys.modules["jax"], sharding.mesh.size
    by_rows = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[:1]))
    held: defaultdict[int, set[int]] = defaultdict(set)
    for device, (rows,) in by_rows.devices_indices_map((size,)).items():
        held[device.process_index].update(range(size)[rows])
    holders = Counter(tuple(sorted(rows)) for rows in held.values())
    shares = sorted(holders)
    even = len(set(map(len, shares))) == len(set(holders.values())) == 1
    if not even or [row for share in shares for row in share] != list(range(size)):
        raise ValueError(
            f"by {sharding.spec}, each process does not hold one unbroken, equal run of an array's rows, so the rows "
            "would be out of order. Order the mesh's devices so that each process's are neighbours along that axis"
        )
    if jax.process_index() not in held:
        raise ValueError(f"the sharding has no device of process {jax.process_index()}. Use a mesh of jax.devices()")
    share = shares.index(tuple(sorted(held[jax.process_index()])))
    return RowShards(size // by_rows.shard_shape((size,))[0], len(shares), share, len(held))


def place_in(mesh: Any, world_size: int) -> DataPlace:
    """`mesh` is the data-parallel dimension of a torch DeviceMesh, or the JAX sharding of a batch."""
    if is_sharding(mesh):
        shards = row_shards(mesh)
        if shards.processes != world_size:
            raise ValueError(
                f"the sharding spans {shards.processes} process(es), but the feed has {world_size} trainer(s). Use a "
                "mesh of all their devices, and leave rank= and trainers= out"
            )
        return DataPlace(shards.share, world_size // shards.shares)
    if not hasattr(mesh, "get_coordinate"):
        raise TypeError(
            f"mesh is a {type(mesh).__name__}; it must be the data-parallel dimension of a torch DeviceMesh, such as "
            "mesh['dp'], or a jax.NamedSharding. Without either, pass replicas="
        )
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh has the {mesh.ndim} dimensions {mesh.mesh_dim_names or tuple(mesh.shape)}, and only a data-parallel "
            "one can be given. Pass mesh['dp'], or join several with mesh['replicate', 'shard']._flatten()"
        )
    if (coordinate := mesh.get_coordinate()) is None or world_size % mesh.size():
        raise ValueError(f"mesh must come from a DeviceMesh that holds all {world_size} processes")
    return DataPlace(coordinate[0], world_size // mesh.size())
