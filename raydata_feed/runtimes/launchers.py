"""Which rank of which job this process is, according to what launched it. It imports no framework, nor Ray."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import uuid
from typing import Any, NamedTuple

from raydata_feed.errors import FeedError
from raydata_feed.runtimes.ray.internals import train_worker_rank

# Each counts the processes of a job. Their ranks are not taken: Slurm also sets one in a batch script's lone process.
_COUNTS = (
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
)
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_JOB = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_STORE_MILLISECONDS = 60_000


class Launch(NamedTuple):
    by: str
    rank: int
    world_size: int


def launch() -> Launch | None:
    """None if no launcher that is known here gave this process a rank."""
    if (distributed := _distributed()) is not None:
        return Launch("torch.distributed", distributed.get_rank(), distributed.get_world_size())
    if (jax := _jax()) is not None:
        return Launch("JAX", jax.process_index(), jax.process_count())
    if (worker := train_worker_rank()) is not None:
        return Launch("Ray Train", *worker)
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    return None if rank is None or size is None else Launch("the launcher", rank, size)


def check_alone() -> None:
    """Raises if this process, which has no rank, is evidently one of several."""
    if sign := _sign_of_others():
        raise ValueError(
            f"{sign} says that this is one of several processes, but its rank is not known, "
            "and each would get all the data. Call torch.distributed.init_process_group or "
            "jax.distributed.initialize first, or pass rank= and trainers=. For a feed of this process alone, pass "
            "rank=0, trainers=1"
        )


def refuse_on_several_ranks() -> None:
    """For a loop over a dataset's batches."""
    if (found.world_size > 1) if (found := launch()) else _sign_of_others():
        raise FeedError(
            "this is one of several ranks, and a loop over the dataset would give each of them all the rows. Loop over "
            "rf.load(data), which shares them out. For all the rows in this process, use "
            "rf.load(data, rank=0, trainers=1)"
        )


def _sign_of_others() -> str | None:
    """A variable which says that this is one of several processes."""
    counts = [name for name in _COUNTS if _number(name) is not None]
    if "SLURM_STEP_NUM_TASKS" in counts:  # `srun -n 1` within a larger allocation
        counts = [name for name in counts if name not in ("SLURM_NTASKS", "SLURM_NPROCS")]
    signs = [name for name in counts if _number(name) != 1] + [name for name in _RANKS if _number(name)]
    return f"{signs[0]}={os.environ[signs[0]]}" if signs else None


def job_key() -> str:
    """Text that the ranks of this attempt at this job share, and no other job has. Empty if there is none."""
    # torchrun's store and address outlast a restart. It counts restarts for each machine apart.
    one_machine = _number("LOCAL_WORLD_SIZE") is not None and not on_several_machines()
    attempt = [os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")] if one_machine else []
    if (agreed := _agreed("job", uuid.uuid4().hex)) is not None:
        return " ".join([agreed, *attempt])
    if (found := launch()) is not None and found.by == "Ray Train":
        return str(sys.modules["ray"].get_runtime_context().get_placement_group_id())
    job = [os.environ[name] for name in _JOB if name in os.environ]
    # Jobs on two machines of one cluster may both be at 127.0.0.1:29500.
    return " ".join([*job, *attempt, socket.gethostname()] if job and one_machine else job)


def on_several_machines() -> bool:
    here, everywhere = _number("LOCAL_WORLD_SIZE"), _number("WORLD_SIZE")
    if here is not None and everywhere is not None:
        return here < everywhere
    if (host := _agreed("host", socket.gethostname())) is not None:
        return host != socket.gethostname()
    return (_number("SLURM_STEP_NUM_NODES") or 1) > 1


def refuse_in_data_loader() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise FeedError(
            "this is a worker of a torch DataLoader, and each worker would repeat all the rows. A feed reads in "
            "parallel by itself: loop over rf.load(data, format='torch'), or give the DataLoader num_workers=0"
        )


def allow_in_data_loader(kind: type) -> None:
    """Lets a DataLoader iterate over the class, in place of trying to index it."""
    if hasattr(data := sys.modules.get("torch.utils.data"), "IterableDataset"):
        data.IterableDataset.register(kind)  # type: ignore[union-attr]


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def _jax() -> Any:
    """JAX, if it runs on several processes. On a TPU pod it may do so without `jax.distributed`."""
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax is None or bridge is None or not (jax.distributed.is_initialized() or bridge.backends_are_initialized()):
        return None  # to count the processes now would start JAX, too early for `jax.distributed.initialize`
    return jax if jax.process_count() > 1 else None


def _agreed(key: str, offer: str) -> str | None:
    """The offer of the first rank to ask, if the ranks have a store. It is no collective, so it waits for no one."""
    key = f"raydata_feed/{key}"
    if (distributed := _distributed()) is not None:
        return str(distributed.distributed_c10d._get_default_store().compare_set(key, "", offer).decode())
    if (jax := _jax()) is None or not jax.distributed.is_initialized():
        return None
    store = sys.modules["jax._src.distributed"].global_state.client
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another rank was first
        store.key_value_set(key, offer)
    return str(store.blocking_key_value_get(key, _STORE_MILLISECONDS))


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None
