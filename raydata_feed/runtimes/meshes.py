"""Which rows a process takes in a job whose model is split over several processes."""

from __future__ import annotations

from typing import Any, NamedTuple


class DataPlace(NamedTuple):
    data_rank: int
    replicas: int  # the processes that have each data rank


def place_in(mesh: Any, world_size: int) -> DataPlace:
    """`mesh` is the data-parallel dimension of a torch DeviceMesh."""
    if not hasattr(mesh, "get_coordinate"):
        raise TypeError(
            f"mesh is a {type(mesh).__name__}; it must be the data-parallel dimension of a torch DeviceMesh, such as "
            "mesh['dp']. Without torch, pass replicas="
        )
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh has the {mesh.ndim} dimensions {mesh.mesh_dim_names or tuple(mesh.shape)}, and only a data-parallel "
            "one can be given. Pass mesh['dp'], or join several with mesh['replicate', 'shard']._flatten()"
        )
    if (coordinate := mesh.get_coordinate()) is None or world_size % mesh.size():
        raise ValueError(f"mesh must come from a DeviceMesh that holds all {world_size} processes")
    return DataPlace(coordinate[0], world_size // mesh.size())
