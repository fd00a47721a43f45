"""Batches as JAX arrays, on one device or sharded. Imported only for `format="jax"`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np

from raydata_feed.loader.outputs.numbers import complete, narrowed
from raydata_feed.loader.outputs.numpy import Arrays
from raydata_feed.loader.outputs.output import map_leaves
from raydata_feed.runtimes.meshes import row_shards


class JaxArrays(Arrays):
    """Arrays are made on the trainer's thread, which has the default device and the x64 setting.

    JAX copies to a device in the background, so the copy overlaps the step before all the same.
    """

    receives = True

    def __init__(self, sharding: Any = None):
        self._sharding = sharding
        self._shares = 1 if sharding is None else row_shards(sharding).shares
        self._by_ndim: dict[int, Any] = {}

    def receive(self, sent: Any) -> Any:
        """Text, times and object arrays stay in numpy, and hold this process's rows alone."""
        if type(sent) is dict:
            return {name: map_leaves(value, partial(self._array, name)) for name, value in sent.items()}
        return map_leaves(sent, partial(self._array, "the batch"))

    def _array(self, name: str, value: Any) -> Any:
        if self._sharding is not None and isinstance(value, jax.Array) and value.is_fully_addressable:
            value = np.asarray(value)  # a function after `batch` made it, of this process's rows
        if not isinstance(value, np.ndarray) or not (value.dtype.kind in "biufc" or value.dtype == jax.numpy.bfloat16):
            return value
        value = complete(value, name)
        if not jax.enable_x64.value:
            value = narrowed(value, name, "jax.config.update('jax_enable_x64', True)")
        if self._sharding is None or not value.ndim:
            return jax.device_put(value)
        if (sharding := self._by_ndim.get(value.ndim)) is None:  # labels may have fewer dimensions than inputs
            spec = jax.P(*self._sharding.spec[: value.ndim])
            sharding = self._by_ndim[value.ndim] = self._sharding.update(spec=spec)
        if sharding.is_fully_addressable:  # a third quicker than the call below
            return jax.device_put(value, sharding)
        shape = (len(value) * self._shares, *value.shape[1:])
        return jax.make_array_from_process_local_data(sharding, value, shape)


FORMAT = JaxArrays
