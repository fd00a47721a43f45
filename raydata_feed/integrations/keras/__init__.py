"""A dataset for Keras's `fit`, `evaluate` and `predict`, with the JAX, torch or TensorFlow backend."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import keras

from raydata_feed.api.connecting import load
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.feed import Feed, check_dataset
from raydata_feed.errors import FeedError
from raydata_feed.integrations.keras.calls import Call, DataAdapter
from raydata_feed.integrations.keras.columns import Columns
from raydata_feed.integrations.keras.stream import Stream
from raydata_feed.plan.program import compile_pipeline
from raydata_feed.runtimes import launchers

__all__ = ["KerasDataset", "dataset"]

_LOADER_OPTIONS = set(inspect.signature(load).parameters)


def dataset(data: Dataset, inputs: Any, targets: Any = None, sample_weight: Any = None, **options: Any) -> KerasDataset:
    """What `fit`, `evaluate` and `predict` take as `x`, and `fit` as `validation_data`.

    `inputs`, `targets` and `sample_weight` are each a column's name, or a list or dict of names. `options` are those of
    `load`; `resume` is for `fit`.
    """
    return KerasDataset(data, inputs, targets, sample_weight, options)


class KerasDataset(DataAdapter):  # type: ignore[misc]
    """It starts a feed for each of `fit`, `evaluate` and `predict` at its first use, and keeps them until closed."""

    def __init__(self, data: Dataset, inputs: Any, targets: Any, sample_weight: Any, options: dict[str, Any]):
        check_dataset(data)
        if (batch := compile_pipeline(data.pipeline).batching.batch) is None:
            raise ValueError("Keras takes batches, and this dataset has none. End it with .batch(size)")
        if taken := {"format", "device", "sharding", "epochs"} & set(options):
            raise TypeError(f"Keras decides the {' and '.join(sorted(taken))}. Leave that out")
        inspect.signature(Feed).bind(data, **{name: options[name] for name in set(options) - _LOADER_OPTIONS})
        self._data, self._options = data, options
        self._columns = Columns(inputs, targets, sample_weight, batch)
        self._streams: dict[str, Stream] = {}
        self._closed = False

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint of the steps that `fit` has trained on. It is a loader's, and the same on every rank."""
        return self._stream("fit").state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next `fit` go on from a checkpoint. Every rank must call it, with the same one."""
        stream = self._stream("fit")
        stream.seek(state)
        stream.resumed = True

    def initial_epoch(self, steps_per_epoch: int | None = None) -> int:
        """The `initial_epoch` with which `fit` goes on from the steps trained so far."""
        return self._stream("fit").next_epoch(steps_per_epoch)

    def close(self) -> None:
        """Closes its feeds. `state_dict` goes on working."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed = True
        with contextlib.ExitStack() as closing:
            for stream in self._streams.values():
                closing.callback(stream.loader.__exit__, kind, error, traceback)  # the other ranks get the error

    @property
    def num_batches(self) -> int | None:
        """Keras asks for this first, as it makes a call's EpochIterator. That gets an adapter of its own here."""
        return Call(sys._getframe(1), self._columns, self._stream).num_batches

    def _stream(self, method: str) -> Stream:
        if method not in self._streams:
            if self._closed:
                raise FeedError("this dataset is closed")
            if "rank" not in self._options:
                _check_one_model()
            options: dict[str, Any] = _place() | self._options | ({} if method == "fit" else {"resume": None})
            if method == "predict" and keras.backend.backend() == "torch" and "rank" not in options:
                # Keras does not join the processes' predictions, so each must make them all.
                launch = launchers.launch()
                options |= {"mesh": None, "replicas": launch.world_size if launch else 1}
            if options.get("name") and method != "fit":
                options["name"] += f"-{method}"
            self._streams[method] = Stream(load(self._data, **options), options.get("resume") is not None)
        return self._streams[method]


def _check_one_model() -> None:
    """Ranks that Keras does not join would each train a model of their own, on a share of the rows."""
    if (launch := launchers.launch()) is None or launch.world_size == 1:
        return
    backend = keras.backend.backend()
    if backend == "torch" and launch.by == "torch.distributed":
        return
    if backend == "jax" and launch.by == "JAX" and keras.distribution.distribution() is not None:
        return
    fix = {
        "torch": "Call torch.distributed.init_process_group first",
        "jax": "Call jax.distributed.initialize and keras.distribution.set_distribution first",
    }.get(backend, "Use Keras's jax or torch backend")
    raise ValueError(
        f"this is one of {launch.world_size} ranks, but Keras has not joined their models, so each would see only a "
        f"share of the rows. {fix}. For a model of this process alone, pass rank=0, trainers=1"
    )


def _place() -> dict[str, Any]:
    """What tells `load` which processes take the same batches."""
    if keras.backend.backend() == "tensorflow":
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        if sum(map(len, cluster.values())) > 1:
            raise ValueError(
                "TF_CONFIG names several workers, and TensorFlow would shard each one's batches again. Use Keras's jax "
                "or torch backend on several processes"
            )
    elif (distribution := keras.distribution.distribution()) is not None:
        if keras.backend.backend() == "jax":
            return {"mesh": distribution.get_data_layout((1,)).backend_layout}
        return {"mesh": distribution.device_mesh.backend_mesh[distribution.batch_dim_name]}
    return {}
