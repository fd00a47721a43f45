"""Columns of JSON, in which each value has its own keys and types. They travel as text.

The compiled loops stand in for the json module, which costs a call for each value and turns a key of 1 into "1".
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import _native
from raydata_feed.columns.buffers import JSON, bitmap, offsets_of, spread, unsliced, validity, wrap


def encode(values: Sequence[Any], numpy_scalars: bool = False) -> pa.Array | None:
    """None if a value would not come back as it is, such as bytes, an array or, unless allowed, a numpy number."""
    made = _native.dump_json(list(values), _plain_or_number if numpy_scalars else _plain)
    if made is None:
        return None
    valid = np.diff(np.frombuffer(made[0], np.int64)) > 0
    return pa.Array.from_buffers(JSON, len(valid), [bitmap(None if valid.all() else valid), *map(pa.py_buffer, made)])


def decode(array: pa.Array) -> list[Any]:
    """Each value as json.loads gives it, or None for a missing one."""
    if (valid := validity(array)) is not None and np.diff(offsets_of(array))[~valid].any():
        array = spread(unsliced(array).filter(wrap(valid)), valid)  # Arrow allows any text under a null
    return _native.load_json(array.buffers()[2] or b"", offsets_of(array), json.loads)


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else None


def _plain_or_number(value: object) -> object:
    return value.item() if isinstance(value, np.bool_ | np.integer | np.floating) else _plain(value)
