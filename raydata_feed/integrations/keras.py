"""A dataset for Keras's `fit`, `evaluate` and `predict`, with the JAX, torch or TensorFlow backend.

Keras peeks at batches, reads ahead of the model, and cuts every epoch to the length of the first. So:

- Reading a batch does not consume it. It waits in a `_Stream` until Keras reports its step as done.
- Each of Keras's epochs gets an iterator and a length of its own.

Keras tells its data nothing of the call that reads it: not the epoch, the steps, or the arguments that it will ignore.
`_trainer_frame` finds those on the stack. That and `_Call` rest on Keras's internals, hence the extra's upper bound.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from raydata_feed.api.connecting import load
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.feed import check_dataset
from raydata_feed.errors import FeedError
from raydata_feed.loader.batches import VALID
from raydata_feed.loader.loader import Loader
from raydata_feed.loader.outputs.numbers import complete, narrowed
from raydata_feed.loader.outputs.output import map_leaves
from raydata_feed.plan.checkpoint import EPOCH_END
from raydata_feed.plan.program import compile_pipeline

_STEP_DONE = {"fit": "on_train_batch_end", "evaluate": "on_test_batch_end", "predict": "on_predict_batch_end"}
_SAMPLE_BATCHES = 4  # from which TensorFlow is told the shapes


def dataset(data: Dataset, inputs: Any, targets: Any = None, sample_weight: Any = None, **options: Any) -> KerasDataset:
    """What `fit`, `evaluate` and `predict` take as `x`, and `fit` as `validation_data`.

    `inputs`, `targets` and `sample_weight` are each a column's name, or a list or dict of names. `options` are those of
    `load`; `resume` is for `fit`.
    """
    return KerasDataset(data, inputs, targets, sample_weight, options)


class KerasDataset(DataAdapter):  # type: ignore[misc]
    """It starts one feed for `fit` and one for the other calls, each at its first use, and keeps them until closed."""

    def __init__(self, data: Dataset, inputs: Any, targets: Any, sample_weight: Any, options: dict[str, Any]):
        check_dataset(data)
        if (batch := compile_pipeline(data.pipeline).batching.batch) is None:
            raise ValueError("Keras takes batches, and this dataset has none. End it with .batch(size)")
        if taken := {"format", "device", "sharding", "epochs"} & set(options):
            raise TypeError(f"Keras decides the {' and '.join(sorted(taken))}. Leave that out")
        if targets is None and sample_weight is not None:
            raise ValueError("sample_weight= weighs targets, and there are none. Pass targets= too")
        self._data, self._batch, self._options = data, batch, options
        self._columns = tuple(map(_tupled, (inputs, targets, sample_weight)))
        self._streams: dict[bool, _Stream] = {}
        self._closed = False

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint of the steps that `fit` has trained on. It is a loader's, and the same on every rank."""
        return copy.deepcopy(self._stream(training=True).state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next `fit` go on from a checkpoint. Every rank must call it, with the same one."""
        stream = self._stream(training=True)
        stream.seek(state)
        stream.resumed = True

    def initial_epoch(self, steps_per_epoch: int | None = None) -> int:
        """The `initial_epoch` with which `fit` goes on from the steps trained so far."""
        state = self._stream(training=True).state
        if steps_per_epoch:
            return int(state["step"] // steps_per_epoch)
        return int(state["epoch"] + (state["position"] == EPOCH_END))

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
        asker = sys._getframe(1).f_locals
        if not isinstance(iterator := asker.get("self"), EpochIterator):
            raise AttributeError("num_batches is for Keras's fit, evaluate and predict")
        for name in ("y", "sample_weight", "class_weight"):
            if asker[name] is not None:
                argument = "targets" if name == "y" else "sample_weight"
                raise ValueError(f"Keras would ignore {name}=. Make it a column, and name that in dataset({argument}=)")
        iterator.data_adapter = call = _Call(self, iterator)
        return call.num_batches

    def _stream(self, training: bool) -> _Stream:
        if training not in self._streams:
            if self._closed:
                raise FeedError("this dataset is closed")
            options = _place() | self._options | ({} if training else {"resume": None})
            self._streams[training] = _Stream(load(self._data, **options), options.get("resume") is not None)
        return self._streams[training]

    def _arrays(self, batch: Any) -> tuple[Any, ...]:
        """A batch as Keras takes it: the inputs, then the targets and the weights if there are any."""
        inputs, targets, weights = self._columns
        x = map_leaves(inputs, lambda name: _column(batch, name))
        if targets is None:
            return (x,)
        y = map_leaves(targets, lambda name: _column(batch, name))
        if weights is not None:
            weights = map_leaves(weights, lambda name: _column(batch, name))
        if self._batch.remainder == "pad":  # the rows that fill a batch up weigh nothing
            valid = _column(batch, VALID).astype(np.float32)
            weights = valid if weights is None else map_leaves(weights, lambda each: (each.T * valid).T)
        return (x, y) if weights is None else (x, y, weights)


class _Read(NamedTuple):
    batch: Any  # None marks the end of an epoch
    state: dict[str, Any]  # the checkpoint after it


class _Stream:
    """A loader's batches, epoch after epoch. Each can be read many times and from any thread, until it is consumed."""

    def __init__(self, loader: Loader, resumed: bool):
        self.loader, self.resumed = loader, resumed
        self.first = self.state = loader.state_dict()  # `state` follows what is consumed
        self._interrupted = False
        self._lock = threading.RLock()
        self._ahead: deque[_Read] = deque()
        self._consumed = 0
        self._pass: Iterator[Any] | None = None

    def batches(self, count: int | None, across_epochs: bool) -> Iterator[Any]:
        """The next `count` batches, or all. It ends if it is overtaken, as an iterator that Keras has dropped is."""
        index, given, was_end = self._consumed, 0, False
        while given != count:
            with self._lock:
                if index < self._consumed:
                    return
                batch = self._read(index - self._consumed).batch
            if batch is None and (was_end or not across_epochs):
                return
            index, was_end = index + 1, batch is None
            if batch is not None:
                given += 1
                yield batch

    def consume(self, count: int, across_epochs: bool) -> None:
        with self._lock:
            while count and self._ahead and (across_epochs or self._ahead[0].batch is not None):
                count -= self._pop().batch is not None

    def open_epoch(self) -> None:
        """Passes the end of an epoch, if that comes next."""
        with self._lock:
            if self._interrupted:
                self.seek(self.state)
            if self._read(0).batch is None:
                self._pop()
            if self._read(0).batch is None:
                raise FeedError(
                    "there is no batch for Keras: the dataset is empty, remainder='drop' leaves nothing of it, or its "
                    "feed was stopped by another rank"
                )

    def seek(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self.loader.load_state_dict(state)
            self._consumed += len(self._ahead) + 1
            self._ahead.clear()
            self.state, self._pass, self._interrupted = self.loader.state_dict(), None, False

    def _pop(self) -> _Read:
        read = self._ahead.popleft()
        self._consumed, self.state = self._consumed + 1, read.state
        return read

    def _read(self, index: int) -> _Read:
        if index == len(self._ahead):
            if self._interrupted:
                raise FeedError("reading failed or was interrupted earlier in this epoch")
            self._interrupted = True  # Ctrl-C or a timeout ends a pass, which must not look like the epoch's end
            self._pass = self._pass or iter(self.loader)
            if (batch := next(self._pass, None)) is None:
                self._pass = None
            self._ahead.append(_Read(batch, self.loader.state_dict()))
            self._interrupted = False
        return self._ahead[index]


class _Call(DataAdapter):  # type: ignore[misc]
    """The data of one call of `fit`, `evaluate` or `predict`, or of the validation within a `fit`."""

    def __init__(self, owner: KerasDataset, iterator: Any):
        frame = _trainer_frame()
        method, names = frame.f_code.co_name, frame.f_locals
        self._method = "evaluate" if "epoch_iterator" in names else method  # fit makes its own iterator first
        self._training = self._method == "fit"
        if owner._batch.remainder == "pad":
            _check_padding(self._method, names["self"], has_targets=owner._columns[1] is not None)
        self._owner, self._stream, self._iterator = owner, owner._stream(self._training), weakref.ref(iterator)
        # Keras would keep one iterator through all epochs of `steps_per_epoch`, and could not begin within one.
        self._asked, iterator.steps_per_epoch = iterator.steps_per_epoch, None
        self._across_epochs = self._training and self._asked is not None
        self._steps, self._done, self._begun = self._asked, 0, False
        if not self._training:
            self._rewind()
        self._stream.open_epoch()

    @property
    def num_batches(self) -> int | None:
        if self._across_epochs:
            return int(self._asked)
        try:
            whole = len(self._stream.loader)
        except TypeError:
            return None
        return min(whole, self._asked or whole)

    def on_epoch_begin(self) -> None:
        names, stream = _trainer_frame().f_locals, self._stream
        if not self._training:
            self._rewind()
        stream.open_epoch()
        self._steps, self._done = self._asked, 0
        if self._training and "epoch" in names and not self._begun:  # before `epoch` is set, Keras only peeks
            self._begin_fit(names["epoch"], names["callbacks"].callbacks)
        if isinstance(callbacks := names["callbacks"], keras.callbacks.CallbackList):
            self._follow(callbacks)
        known = self.num_batches if stream.state["position"] is None else None
        iterator: Any = self._iterator()
        iterator._num_batches = self._steps if self._across_epochs else known

    def get_numpy_iterator(self) -> Iterator[Any]:
        yield from map(self._owner._arrays, self._stream.batches(self._steps, self._across_epochs))

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = self.get_numpy_iterator()
        return data_adapter_utils.super_batch_iterator(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (map_leaves(batch, keras.ops.convert_to_tensor) for batch in self.get_numpy_iterator())

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        padding = self._owner._batch.padding
        sample = list(itertools.islice(self._stream.batches(None, False), _SAMPLE_BATCHES))
        arrays = [self._owner._arrays(batch) for batch in sample]

        def spec(name: str | None, *values: Any) -> Any:
            shapes = zip(*(value.shape[1:] for value in values), strict=True)
            shape = [None, *(sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes)]
            if padding and f"{name}_length" in sample[0] and padding.shapes.get(name or "", [None])[0] is None:
                shape[1] = None  # padded to each batch's longest row
            return tf.TensorSpec(shape, tf.string if values[0].dtype.kind in "OSU" else values[0].dtype)

        signature = tf.nest.map_structure(spec, self._owner._columns[: len(arrays[0])], *arrays)
        call: Any = weakref.ref(self)  # TensorFlow keeps the function, which must not keep the feed
        return tf.data.Dataset.from_generator(lambda: call().get_numpy_iterator(), output_signature=signature)

    def _rewind(self) -> None:
        """Every evaluation and prediction is of the first epoch, so that they can be compared."""
        if self._stream.state["step"]:
            with contextlib.suppress(ValueError):  # a generator or a queue can only go on
                self._stream.seek(self._stream.first)

    def _begin_fit(self, epoch: int, callbacks: list[Any]) -> None:
        """Brings the feed and Keras's count of epochs into line."""
        if any(isinstance(each, keras.callbacks.BackupAndRestore) and each.save_freq != "epoch" for each in callbacks):
            raise ValueError(
                "BackupAndRestore begins an epoch again with weights from its middle, which repeats rows. Give it "
                "save_freq='epoch', or save the dataset's state_dict() with the model in a callback"
            )
        stream, expected = self._stream, self._owner.initial_epoch(self._asked)
        if epoch and not self._asked and not stream.resumed and not stream.state["step"]:
            stream.seek(stream.first | {"epoch": epoch, "step": epoch * (self.num_batches or 0)})
        elif epoch or stream.resumed:  # or else this is one more `fit`, which counts from 0 and takes the next rows
            if epoch != expected:
                raise ValueError(
                    f"fit begins at epoch {epoch}, but the data is at step {stream.state['step']}, in epoch {expected}. "
                    f"Pass initial_epoch={expected}, or give the dataset resume=, the state_dict() saved with the model"
                )
            if self._asked:
                self._steps = self._asked - stream.state["step"] % self._asked
        self._begun, stream.resumed = True, False

    def _follow(self, callbacks: Any) -> None:
        """Consumes each step before any callback hears of it. A callback of our own might be run late, on a thread."""
        name = _STEP_DONE[self._method]
        tell, listeners, call = getattr(type(callbacks), name), weakref.ref(callbacks), weakref.ref(self)

        def step_done(step: int, logs: Any = None) -> None:
            if (alive := call()) is not None:
                alive._consume(step + 1)
            tell(listeners(), step, logs)

        setattr(callbacks, name, step_done)

    def _consume(self, done: int) -> None:
        done = min(done, self._steps or done)  # `steps_per_execution` may count beyond the epoch's end
        self._stream.consume(done - self._done, self._across_epochs)
        self._done = done


def _trainer_frame() -> FrameType:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _STEP_DONE and frame.f_globals["__name__"].startswith("keras.src.backend."):
            return frame
        frame = frame.f_back
    raise FeedError("this dataset is for Keras's own fit, evaluate and predict. In another loop, use rf.load(data)")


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


def _check_padding(method: str, model: Any, has_targets: bool) -> None:
    if method == "predict" or not has_targets:
        raise ValueError(
            f"{method} would take the rows that remainder='pad' adds for real ones, with no targets to weigh. "
            "Use remainder='keep'"
        )
    if method == "evaluate" and getattr(model._compile_metrics, "_user_metrics", None):
        raise ValueError("metrics= would count the rows that remainder='pad' adds. Compile with weighted_metrics=")


def _column(batch: Any, name: str) -> Any:
    if not isinstance(batch, Mapping) or name not in batch:
        found = f"the columns are {list(batch)}" if isinstance(batch, Mapping) else "the batch is not a dict"
        raise FeedError(f"dataset() names the column {name!r}, but {found}")
    values, tensorflow = complete(np.asanyarray(batch[name]), name), keras.backend.backend() == "tensorflow"
    if values.dtype.kind in "OSUmM" and not (tensorflow and all(isinstance(each, str | bytes) for each in values.flat)):
        raise FeedError(
            f"column {name!r} is not an array of numbers. Pad lists with .padded_batch(size), and turn text or times "
            "into numbers with .map"
        )
    if tensorflow or keras.config.x64_mode() != "off":
        return values
    return narrowed(values, name, "keras.config.set_x64_mode('enable_x64')")


def _tupled(names: Any) -> Any:
    """TensorFlow would stack a list into one tensor."""
    if isinstance(names, Mapping):
        return {key: _tupled(each) for key, each in names.items()}
    if isinstance(names, list | tuple):
        return tuple(map(_tupled, names))
    if names is None or isinstance(names, str):
        return names
    raise TypeError(f"a column is given by its name, not by a {type(names).__name__}")
