"""Follows one call of `fit`, `evaluate` or `predict`. All that rests on Keras's internals is here.

Keras cuts every epoch to the length of the first, so each epoch gets an iterator and a length of its own. And it tells
its data nothing of the call that reads it: not the epoch, the steps done, or the arguments that it will ignore. Those
are found on the stack. Hence the upper bound on Keras in pyproject.toml.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter as DataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from raydata_feed.errors import FeedError
from raydata_feed.integrations.keras.columns import Columns
from raydata_feed.integrations.keras.stream import Stream
from raydata_feed.loader.loader import usual_steps
from raydata_feed.loader.outputs.output import map_leaves

_STEP_DONE = {"fit": "on_train_batch_end", "evaluate": "on_test_batch_end", "predict": "on_predict_batch_end"}
_SAMPLE_BATCHES = 4  # from which TensorFlow is told the shapes


class Call(DataAdapter):  # type: ignore[misc]
    """The data of one call of `fit`, `evaluate` or `predict`, or of the validation within a `fit`."""

    def __init__(self, making: FrameType, columns: Columns, stream_for: Callable[[str], Stream]):
        """`making` is the frame that is making the call's EpochIterator. This becomes that iterator's adapter."""
        iterator = _iterator_of(making)
        frame = _trainer_frame()
        method, names = frame.f_code.co_name, frame.f_locals
        self._method = "evaluate" if "epoch_iterator" in names else method  # fit makes its own iterator first
        self._training = self._method == "fit"
        metrics = getattr(names["self"], "_compile_metrics", None)
        columns.check_filling(self._method, has_unweighted_metrics=bool(metrics and metrics._user_metrics))
        self._columns, self._stream, self._iterator = columns, stream_for(self._method), weakref.ref(iterator)
        iterator.data_adapter = self
        # Keras would keep one iterator through all epochs of `steps_per_epoch`, and could not begin within one.
        self._asked, iterator.steps_per_epoch = iterator.steps_per_epoch, None
        self._across_epochs = self._training and self._asked is not None
        self._steps, self._done, self._begun = self._asked, 0, False
        if not self._training:
            self._rewind()
        self._stream.open_epoch()
        # A wrong column must raise now: with JAX, an error within the first step leaves the model without its weights.
        columns.arrays(next(self._stream.batches(1, across_epochs=False)))

    @property
    def num_batches(self) -> int | None:
        if self._across_epochs:
            return int(self._asked)
        try:
            whole = usual_steps(self._stream.loader)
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
        yield from map(self._columns.arrays, self._stream.batches(self._steps, self._across_epochs))

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = self.get_numpy_iterator()
        return data_adapter_utils.super_batch_iterator(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (map_leaves(batch, keras.ops.convert_to_tensor) for batch in self.get_numpy_iterator())

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        sample = list(self._stream.batches(_SAMPLE_BATCHES, across_epochs=False))
        signature = self._columns.tf_signature(sample)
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
        stream, expected = self._stream, self._stream.next_epoch(self._asked)
        if epoch and not self._asked and not stream.resumed and not stream.state["step"]:
            stream.seek(stream.first | {"epoch": epoch, "step": epoch * (self.num_batches or 0)})
        elif epoch or stream.resumed:  # or else this is one more `fit`, which counts from 0 and takes the next rows
            if epoch != expected:
                raise ValueError(
                    f"fit begins at epoch {epoch}, but the data is in epoch {expected}. Pass "
                    f"initial_epoch={expected}, or give the dataset resume=, the state_dict() saved with the model"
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
                if alive._method == "predict" and keras.backend.backend() == "jax":
                    _gather_predictions(logs["outputs"])
            tell(listeners(), step, logs)

        setattr(callbacks, name, step_done)

    def _consume(self, done: int) -> None:
        done = min(done, self._steps or done)  # `steps_per_execution` may count beyond the epoch's end
        self._stream.consume(done - self._done, self._across_epochs)
        self._done = done


def _gather_predictions(latest: Any) -> None:
    """Keras ends `predict` by making numpy of each step's outputs, which fails where other processes hold a part."""
    from jax.experimental.multihost_utils import process_allgather

    def gather(steps: list[Any]) -> None:
        if not getattr(steps[-1], "is_fully_addressable", True):
            steps[-1] = process_allgather(steps[-1], tiled=True)

    keras.tree.map_structure_up_to(latest, gather, _trainer_frame().f_locals["outputs"])


def _trainer_frame() -> FrameType:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _STEP_DONE and frame.f_globals["__name__"].startswith("keras.src.backend."):
            return frame
        frame = frame.f_back
    raise FeedError("this dataset is for Keras's own fit, evaluate and predict. In another loop, use rf.load(data)")


def _iterator_of(making: FrameType) -> Any:
    arguments = making.f_locals
    if not isinstance(iterator := arguments.get("self"), EpochIterator):
        raise AttributeError("num_batches is for Keras's fit, evaluate and predict")
    for name, ours in [("y", "targets"), ("sample_weight", "sample_weight"), ("class_weight", "sample_weight")]:
        if arguments[name] is not None:
            raise ValueError(f"Keras would ignore {name}=. Make it a column, and name that in dataset({ours}=)")
    return iterator
