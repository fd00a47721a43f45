"""Brace patterns in paths, such as `shard-{000..127}.tar` and `{train,val}`, as a shell expands them."""

from __future__ import annotations

import re
from collections.abc import Sequence

MOST_NAMES = 1_000_000
_RANGE = re.compile(r"([0-9]{1,30})\.\.([0-9]{1,30})(?:\.\.([1-9][0-9]{0,29}))?")
_MARKS = re.compile(r"\[[{},]\]|[{},]")  # `[{]` is a glob's way to write a plain brace


def expand_braces(pattern: str) -> list[str]:
    """The names that a pattern stands for. Braces with neither a range nor a comma are plain text."""
    names, done = [""], 0
    while group := _next_group(pattern, done):
        start, stop, choices = group
        _check_count(len(names) * len(choices))
        names = [name + pattern[done:start] + choice for name in names for choice in choices]
        done = stop
    return [name + pattern[done:] for name in names]


def _next_group(pattern: str, start: int) -> tuple[int, int, list[str]] | None:
    """Where the first pair of braces that expands starts and stops, and what it stands for."""
    marks = [mark for mark in _MARKS.finditer(pattern, start) if len(mark[0]) == 1]
    for index, opening in enumerate(marks):
        if opening[0] == "{" and (parts := _parts(pattern, marks[index:])):
            stop = opening.start() + len(",".join(parts)) + 2
            if len(parts) > 1:
                choices: list[str] = []
                for part in parts:
                    choices += expand_braces(part)
                    _check_count(len(choices))
                return opening.start(), stop, choices
            if numbers := _RANGE.fullmatch(parts[0]):
                return opening.start(), stop, _numbers(numbers[1], numbers[2], int(numbers[3] or 1))
    return None


def _parts(pattern: str, marks: Sequence[re.Match[str]]) -> list[str] | None:
    """What lies between the commas of the brace `marks[0]`; None if it is never closed."""
    parts, depth, start = [], 0, marks[0].end()
    for mark in marks:
        depth += {"{": 1, "}": -1, ",": 0}[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] == ","):
            parts.append(pattern[start : mark.start()])
            start = mark.end()
        if depth == 0:
            return parts
    return None


def _numbers(first: str, last: str, step: int) -> list[str]:
    start, end = int(first), int(last)
    _check_count(abs(end - start) // step + 1)
    padded = any(len(text) > 1 and text.startswith("0") for text in (first, last))
    width = max(len(first), len(last)) if padded else 0
    numbers = range(start, end + 1, step) if start <= end else range(start, end - 1, -step)
    return [str(number).zfill(width) for number in numbers]


def _check_count(count: int) -> None:
    if count > MOST_NAMES:  # the path is not quoted, since a URI may hold credentials
        raise ValueError(
            f"the braces in a path stand for {count:,} names or more, and the limit is {MOST_NAMES:,}; "
            "check the range, or give the folder or a glob"
        )
