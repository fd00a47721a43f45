"""Checks on arguments, made where the arguments are written."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Iterable


def whole(name: str, value: object, least: int | None = None) -> int:
    """Returns `value` as an int, if it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} is {value}; it must be at least {least}")
    return int(value)


def boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def seconds(name: str, value: object) -> float | None:
    """Returns a time-out as a float, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a number of seconds, or None")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value}; it must not be negative")
    return None if float(value) > threading.TIMEOUT_MAX / 2 else float(value)


def column_names(name: str, value: object) -> list[str]:
    """Returns `value` as a list, if it names at least one column and none twice, in a fixed order."""
    names = list(value) if isinstance(value, Iterable) else None
    if names is None or isinstance(value, str | set | frozenset) or not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} is {value!r}; it must be a list of column names, such as ['label']")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} is {value!r}; it must name at least one column, and none twice")
    return [str(item) for item in names]


def on_error(value: object) -> None:
    if value not in ("raise", "skip"):
        raise ValueError(f"on_error is {value!r}; it must be 'raise' or 'skip'")
