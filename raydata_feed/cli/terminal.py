"""Output that is safe to show whatever the files hold, and the progress bar."""

from __future__ import annotations

import shutil
import sys
import time

_ERASE = "\r\x1b[K"
_BAR, _REDRAW_SECONDS = 24, 0.1


def printable(text: str) -> str:
    """One line, with control characters spelled as in Python."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(text: str) -> None:
    """Writes a line of the result."""
    if sys.stdout.isatty():
        _erase()
    print(printable(text))


def remark(text: str) -> None:
    """Writes a line that is no part of the result."""
    _erase()
    print(f"raydata-feed: {printable(text)}", file=sys.stderr)


class Progress:
    """A bar on stderr, if that is a terminal. It is erased at the end of its block."""

    def __init__(self, total: int):
        self._total, self._due, self._shown = max(total, 1), 0.0, sys.stderr.isatty()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        _erase()

    def show(self, done: int, text: str) -> None:
        if not self._shown or time.monotonic() < self._due:
            return
        self._due, share = time.monotonic() + _REDRAW_SECONDS, min(done / self._total, 1)
        line = f"[{'#' * int(share * _BAR):<{_BAR}}] {share:4.0%} {text}"
        print(_ERASE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)


def _erase() -> None:
    if sys.stderr.isatty():
        print(_ERASE, end="", file=sys.stderr, flush=True)
