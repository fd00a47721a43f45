"""A digest of a user's function, which an edit changes, but not a comment or a move to another line or file."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from raydata_feed import hashing


def code_digest(fn: Any) -> int:
    """Covers the code and plain arguments of `fn`, and of the functions in its module that it names. It is never 0."""
    parts: list[str] = []
    while isinstance(fn, partial):
        parts += _plain(fn.args, fn.keywords)
        fn = fn.func
    fn = inspect.unwrap(getattr(fn, "__func__", fn) if inspect.isroutine(fn) else type(fn).__call__)
    functions = [fn] if isinstance(fn, FunctionType) else []
    for function in functions:  # the list grows meanwhile
        parts += _plain(function.__defaults__ or (), function.__kwdefaults__ or {})
        named = []
        for code in _nested(function.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            # The order within a set differs from process to process.
            texts = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
            parts.append(repr((code.co_code, code.co_names, texts)))
            named += [function.__globals__.get(name) for name in code.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                named.append(cell.cell_contents)
        for each in named:
            if isinstance(each, FunctionType) and each.__module__ == fn.__module__ and each not in functions:
                functions.append(each)
    return hashing.key(*parts) | 1


def _plain(values: tuple[Any, ...], named: Mapping[str, Any]) -> list[str]:
    """Other values may print an address, which differs from process to process."""
    arguments = [*enumerate(values), *sorted(named.items())]
    return [repr(each) for each in arguments if isinstance(each[1], int | float | str | bytes | None)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
