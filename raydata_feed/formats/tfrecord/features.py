"""What a user says of the features in an Example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

DTYPES = ("int64", "float32", "number", "bytes", "str")
MOST_VALUES = 2**31 - 1  # Arrow's limit for a fixed-size list, and more than a protobuf message holds
FLOAT32_OVERFLOW = 2**128 - 2**103  # the least magnitude that rounds to infinity


@dataclass(frozen=True, init=False, repr=False)
class FixedLen:
    """A feature with the same number of values in every record.

    `dtype` is "int64", "float32", "number" (float32, which some records may store as integers), "bytes" or "str" (bytes
    that must be UTF-8). A record without the feature takes `default`, which is one value or has the feature's shape.
    With `nullable=True` such a record has a missing value instead. With neither, it is an error. In a feature list this
    holds for each element, and either one also lets the whole list be absent, which reads as an empty list.
    """

    dtype: str
    shape: tuple[int, ...]
    default: Any
    nullable: bool

    def __init__(self, dtype: str, shape: int | Sequence[int] = (), default: object = None, *, nullable: bool = False):
        _check_dtype(dtype)
        shape = _checked_shape(shape)
        if nullable and (shape or default is not None):
            raise ValueError(
                f"nullable=True is for a single value with no default, but shape is {shape} and default is "
                f"{default!r}; leave out nullable, or use VarLen({dtype!r})"
            )
        default = None if default is None else _checked_default(default, dtype, shape)
        self.__dict__.update(dtype=dtype, shape=shape, default=default, nullable=bool(nullable))

    @property
    def size(self) -> int:
        """The number of values in a record."""
        return math.prod(self.shape)

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        default = "" if self.default is None else f", default={_literal(self.default)}"
        return f'FixedLen("{self.dtype}"{shape}{default}{", nullable=True" if self.nullable else ""})'


@dataclass(frozen=True, repr=False)
class VarLen:
    """A feature with any number of values. A record without it has none. `dtype` is as for `FixedLen`."""

    dtype: str

    def __post_init__(self) -> None:
        _check_dtype(self.dtype)

    def __repr__(self) -> str:
        return f'VarLen("{self.dtype}")'


Feature: TypeAlias = FixedLen | VarLen


def _check_dtype(dtype: object) -> None:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        error = ValueError if isinstance(dtype, str) else TypeError
        raise error(f'dtype is {dtype!r}, but a feature\'s dtype is "int64", "float32", "number", "bytes" or "str"')


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, list | tuple | np.ndarray) else (shape,)
    if not all(isinstance(size, int | np.integer) and not isinstance(size, bool) and size > 0 for size in sizes):
        raise ValueError(f"shape is {shape!r}, but must hold positive integers; use VarLen for a length that varies")
    sizes = tuple(map(int, sizes))
    if math.prod(sizes) > MOST_VALUES:
        raise ValueError(f"shape is {shape!r}, but a feature holds at most {MOST_VALUES:,} values")
    return sizes


def _checked_default(default: object, dtype: str, shape: tuple[int, ...]) -> object:
    """The default as one Python value, or as nested tuples of the feature's shape."""
    values = np.array(default, dtype=object)
    if values.ndim and values.size != math.prod(shape):
        raise ValueError(
            f"default has {values.size} values, but shape {shape} takes {math.prod(shape)}, or one for all"
        )
    if values.ndim > 1 and shape and values.shape != shape:
        raise ValueError(f"default has shape {values.shape}, but the feature has shape {shape}")
    flat = [_checked_value(value, dtype) for value in values.flat]
    return _nest(flat, shape if values.ndim else ())


def _checked_value(value: object, dtype: str) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if dtype == "int64" and isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"default {value} does not fit in int64")
        return int(value)
    if dtype in ("float32", "number") and isinstance(value, int | float):
        if FLOAT32_OVERFLOW <= abs(value) < math.inf:
            raise ValueError(f"default {value} does not fit in float32")
        return float(value)
    if dtype in ("bytes", "str") and isinstance(value, bytes | str):
        try:
            encoded = value.encode() if isinstance(value, str) else value
            return encoded.decode() if dtype == "str" else encoded
        except UnicodeError:
            raise ValueError(f"default {value!r} is not valid UTF-8") from None
    raise TypeError(f"default {value!r} is of type {type(value).__name__}, but the feature's dtype is {dtype!r}")


def _nest(flat: list[object], shape: tuple[int, ...]) -> object:
    if not shape:
        return flat[0]
    stride = len(flat) // shape[0]
    return tuple(_nest(flat[start : start + stride], shape[1:]) for start in range(0, len(flat), stride))


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
