"""Every use of Ray's private names, any of which a release of Ray may remove. test_ray_internals.py lists them.

Importing this does not import Ray. It imports nothing of this package either, since head.py loads it by its path.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any


def start_head_node(**parameters: Any) -> str:
    """Starts a cluster with these RayParams and no API server, and returns its address."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    ensure_token_if_auth_enabled(create_token_if_missing=True)
    # Ray's second between rounds of freeing lets a fast feed fill a gigabyte of new pages, at a fault for each.
    params = RayParams(**parameters, _system_config={"free_objects_period_milliseconds": 10})  # type: ignore[dict-item]
    # With spawn_reaper, Ray's processes end with this one even if it is killed.
    node = NodeWithoutApiServer(params, head=True, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=True)
    return str(node.gcs_address)


@contextlib.contextmanager
def driver_settings(loopback: bool) -> Iterator[Any]:
    """Gives the job config for a ray.init() within it, which then prints nothing and leaves signal handlers alone."""
    from unittest.mock import patch

    from ray._private import ray_constants, utils
    from ray.job_config import JobConfig

    with contextlib.ExitStack() as stack:
        # Ray would replace the SIGTERM handler twice, from Python and from C++, and warn where it cannot.
        stack.enter_context(patch.object(utils, "set_sigterm_handler", lambda _: None))
        stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        stack.enter_context(patch.object(logging.getLogger("ray._private.worker"), "disabled", True))
        config = JobConfig()
        if loopback:
            # cluster.CLOSED_ENVIRONMENT, for a process that may have imported Ray without it.
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
            # A worker puts each entry in turn at the front of its path.
            config = JobConfig(_py_driver_sys_path=[os.path.abspath(entry) for entry in reversed(sys.path)])
        yield config


def runs_on_this_machine(address: str) -> bool:
    from ray._private.services import find_gcs_addresses

    find_gcs_addresses.cache_clear()  # type: ignore[attr-defined]
    return address in find_gcs_addresses()  # type: ignore[no-untyped-call]


def init_started_the_cluster() -> bool:
    from ray._private import worker

    return bool(worker._global_node is not None and worker._global_node.is_head())


def owner_host_and_port(ref: Any) -> tuple[str, int]:
    """Where the process that owns an object listens."""
    from ray._private.worker import global_worker
    from ray.core.generated.common_pb2 import Address  # type: ignore[attr-defined]

    owner = Address.FromString(global_worker.core_worker.get_owner_address(ref))  # type: ignore[attr-defined]
    return owner.ip_address, owner.port


def preferably_on(node: str) -> Any:
    """A scheduling strategy that takes another node if this one is full or gone."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def identity_of(actor: Any) -> str:
    """What tells an actor from a later one of the same name."""
    return str(actor._actor_id.hex())


def class_name_of(actor: Any) -> str:
    return str(actor._ray_actor_creation_function_descriptor.class_name)


def ping(actor: Any) -> Any:
    return actor.__ray_ready__.options(max_task_retries=0).remote()


def train_worker_rank() -> tuple[int, int] | None:
    """A Ray Train worker's rank and world size. The older API's `get_context` calls any process rank 0 of 1."""
    older = sys.modules.get("ray.train._internal.session")
    if older is not None and (session := older.get_session()) is not None:
        # A Tune trial has such a session too, with no rank.
        return None if session.world_rank is None else (session.world_rank, session.world_size)
    if (newer := sys.modules.get("ray.train.v2.api.train_fn_utils")) is not None:
        with contextlib.suppress(RuntimeError):  # this process is no worker
            context = newer.get_context()
            return context.get_world_rank(), context.get_world_size()
    return None
