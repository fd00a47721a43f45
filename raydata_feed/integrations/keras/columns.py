"""From a batch's columns to the inputs, targets and weights that Keras takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from raydata_feed.errors import FeedError
from raydata_feed.loader.outputs.numbers import complete, narrowed
from raydata_feed.loader.outputs.output import map_leaves
from raydata_feed.stages.order import VALID


class Columns:
    """Which columns play which part. `batch` is the dataset's `batch` stage."""

    def __init__(self, inputs: Any, targets: Any, sample_weight: Any, batch: Any):
        if inputs is None:
            raise TypeError("inputs is None; it must be a column's name, or a list or dict of names")
        if targets is None and sample_weight is not None:
            raise ValueError("sample_weight= weighs targets, and there are none. Pass targets= too")
        self._names = tuple(_tupled(each) for each in (inputs, targets, sample_weight) if each is not None)
        self._filled, self._padding = batch.remainder == "pad", batch.padding

    def arrays(self, batch: Any) -> tuple[Any, ...]:
        """The inputs, then the targets and the weights if there are any."""
        arrays: tuple[Any, ...] = map_leaves(self._names, partial(_column, batch))
        if not self._filled:
            return arrays
        inputs, targets, *weights = arrays
        valid = _column(batch, VALID).astype(np.float32)  # the rows that fill a batch up weigh nothing
        return inputs, targets, map_leaves(weights[0], lambda each: (each.T * valid).T) if weights else valid

    def check_filling(self, method: str, has_unweighted_metrics: bool) -> None:
        """Raises where Keras would take the rows that fill a batch up for real ones."""
        if self._filled and (method == "predict" or len(self._names) == 1):
            raise ValueError(
                f"{method} would take the rows that remainder='pad' adds for real ones, with no targets to weigh. "
                "Use remainder='keep'"
            )
        if self._filled and method == "evaluate" and has_unweighted_metrics:
            raise ValueError("metrics= would count the rows that remainder='pad' adds. Compile with weighted_metrics=")

    def tf_signature(self, sample: Sequence[Any]) -> Any:
        """The shapes and dtypes of `arrays`, which TensorFlow needs beforehand, from a few batches."""
        import tensorflow as tf

        def spec(name: str, *values: Any) -> Any:
            shapes = zip(*(value.shape[1:] for value in values), strict=True)
            shape = [None, *(sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes)]
            if self._padding and f"{name}_length" in sample[0] and self._padding.shapes.get(name, [None])[0] is None:
                shape[1] = None  # padded to each batch's longest row
            return tf.TensorSpec(shape, tf.string if values[0].dtype.kind in "OSU" else values[0].dtype)

        arrays = [self.arrays(batch) for batch in sample]
        return tf.nest.map_structure(spec, (*self._names, VALID)[: len(arrays[0])], *arrays)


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
    return narrowed(values, name, "keras.config.set_x64_mode('explicit_x64')")


def _tupled(names: Any) -> Any:
    """TensorFlow would stack a list into one tensor."""
    if isinstance(names, Mapping):
        return {key: _tupled(each) for key, each in names.items()}
    if isinstance(names, list | tuple):
        return tuple(map(_tupled, names))
    if isinstance(names, str):
        return names
    raise TypeError(f"a column is given by its name, not by a {type(names).__name__}")
