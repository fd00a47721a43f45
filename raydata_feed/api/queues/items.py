"""Items on their way into and out of a queue.

A queue holds each item pickled. That is the copy which frees the producer's buffer, it refuses at the call what could
never reach another process, and the queue's actor needs none of the user's code.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.columns.from_python import from_columns
from raydata_feed.columns.infer import is_array_like
from raydata_feed.columns.to_numpy import to_numpy


def pack(items: list[Any]) -> tuple[list[bytes], str | None]:
    """Copies of the items, and the layout that they share, in words."""
    layouts = list(dict.fromkeys(map(_layout, items)))
    if len(layouts) > 1:
        raise ValueError(
            f"one item is {layouts[0]}, and another {layouts[1]}. Give every item the same form, with None for a "
            "missing value"
        )
    try:
        # Under protocol 5, a read-only array would come out read-only.
        return [pickle.dumps(_plain(item), protocol=4) for item in items], next(iter(layouts), None)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"an item cannot be copied: {error}. Enqueue data, such as numbers, text and arrays") from error


def unpack(packed: list[bytes]) -> list[Any]:
    return [pickle.loads(item) for item in packed]


def split(items: Any) -> list[Any]:
    """The items of a list, a dict of columns or an array."""
    if isinstance(items, tuple):
        raise TypeError(
            "items is a tuple, which could hold items or columns. Give a list of items, or a dict of columns"
        )
    if not isinstance(items, Mapping):
        return _entries("items", items, "a list of items, a dict of columns or an array")
    columns = {name: _entries(f"column {name!r}", values, "a list or an array") for name, values in items.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns have different numbers of rows: {lengths}. Give every column one value a row")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def stack(items: list[Any]) -> Any:
    """One array, or one for each column of rows or part of tuples. It refuses nothing: the items have left."""
    if isinstance(items[0], dict):
        return {name: _column([row[name] for row in items]) for name in items[0]}
    if isinstance(items[0], tuple):
        return tuple(_column(list(part)) for part in zip(*items, strict=True))
    return _column(items)


def _layout(item: Any) -> str:
    if isinstance(item, Mapping):
        return f"a row with the columns {', '.join(sorted(map(repr, item)))}"
    return f"a tuple of {len(item)}" if isinstance(item, tuple) else "a bare value"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, memoryview):
        return bytes(value)
    # A slice of a torch tensor would be pickled with all of its parent.
    return np.asarray(value) if is_array_like(value) else value


def _entries(what: str, values: Any, wanted: str) -> list[Any]:
    if isinstance(values, list | tuple | range):
        return list(values)
    # As an array, a table would lose its columns' names and types.
    if is_array_like(values) and not hasattr(values, "columns") and (array := np.asanyarray(values)).ndim:
        return list(array)
    raise TypeError(f"{what} is of type {type(values).__name__}; it must be {wanted}")


def _column(values: list[Any]) -> NDArray[Any]:
    if _alike(values):
        return np.stack(values)
    try:
        column = to_numpy(from_columns({"item": values}), owned=True)["item"]
    except (TypeError, ValueError):
        return np.fromiter(values, object, len(values))
    # Python lists make a ragged column even when they have one length.
    return np.stack(list(column)) if column.dtype == object and _alike(column) else column


def _alike(values: Iterable[Any]) -> bool:
    forms = {(value.shape, value.dtype) if type(value) is np.ndarray else None for value in values}
    return len(forms) == 1 and None not in forms
