"""What the sources that run a user's code share: turning an item into a row, and an exception into an error."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_feed.columns.from_python import snapshot
from raydata_feed.columns.sizes import value_size
from raydata_feed.errors import DataError
from raydata_feed.formats.memory import as_row

_NUMBERS = frozenset({int, float, bool, type(None)})  # spared a call to `snapshot`


def kept_row(item: Any) -> tuple[dict[str, Any], int]:
    """An item as a row that later items cannot change, and its size. A plain tuple gives `item_0`, `item_1`, ..."""
    if type(item) is dict:
        row = item.copy()
    elif type(item) is tuple:
        row = {f"item_{index}": value for index, value in enumerate(item)}
    else:
        row = dict(as_row(item))
    size = 8 * len(row)
    for name, value in row.items():
        if type(value) not in _NUMBERS:
            value = row[name] = snapshot(value)
            size += value.nbytes if type(value) is np.ndarray else value_size(value)
    return row, size


def blamed(place: Callable[[str], DataError], who: str, failure: Exception) -> DataError:
    """The error for an exception in a user's code. The traceback is a note, so that it reaches other processes."""
    error = place(f"{who} raised {type(failure).__name__}: {failure}")
    error.add_note("".join(traceback.format_exception(failure)).rstrip())
    return error


def described(owner: Any) -> dict[str, object]:
    """What binds a checkpoint to a user's source or stage: its class's name, and its `arguments()`."""
    name, arguments = type(owner).__name__, owner.arguments()
    try:
        return {"name": name, "arguments": json.dumps(arguments, sort_keys=True, default=_number)}
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}.arguments() must return JSON, such as {{'size': 3}}: {error}") from None


def plain_attributes(owner: object) -> dict[str, Any]:
    """The public attributes that hold numbers, text or None, or lists or dicts of them."""
    return {name: value for name, value in vars(owner).items() if not name.startswith("_") and _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.integer | np.floating | np.bool_)


def _number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")
