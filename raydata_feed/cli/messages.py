"""The library's errors, with each option that they name as a flag that can be typed at the command line."""

from __future__ import annotations

import logging
import re
import shlex

from raydata_feed.cli.flags import flag
from raydata_feed.cli.terminal import remark
from raydata_feed.errors import DOTS, FeedError, Message, Option, Placeholder, message_of

_PLAIN_NAME = re.compile(r"\w[\w /.-]*")  # of a column, which NAME=VALUE can hold


class Remarks(logging.Handler):
    """Shows what the library logs."""

    def emit(self, record: logging.LogRecord) -> None:
        messages = [given for given in record.args or () if isinstance(given, Message)]  # logged as "%s"
        remark(_with_flags(messages[0]) if messages and record.msg == "%s" else record.getMessage())


def describe(error: Exception, *, asides: bool = True) -> str:
    """An aside is an option with a lead, such as the advice to skip a bad record."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = _with_flags(message_of(error), asides).partition("\n\nTraceback")[0]
    expected = isinstance(error, FeedError | ValueError | TypeError | OSError | ImportError)
    return text if expected else f"{type(error).__name__}: {text}"


def _with_flags(message: str, asides: bool = True) -> str:
    parts = (part for part in Message(message).parts if asides or not (isinstance(part, Option) and part.lead))
    return "".join(part.lead + _as_flag(part) if isinstance(part, Option) else part for part in parts)


def _as_flag(option: Option) -> str:
    name, value = option.name, option.value
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    if isinstance(value, Placeholder):
        return flag(name)
    return f"{flag(name)} {shlex.quote(_spelled(value))}"


def _spelled(value: object) -> str:
    """A value as its flag takes it."""
    if value is None:
        return "none"
    if isinstance(value, str):
        return value.replace("\t", "\\t")
    nested = isinstance(value, dict) and any(
        isinstance(each, dict | list) or "," in str(each) for each in value.values()
    )
    if isinstance(value, dict) and not nested and all(map(_PLAIN_NAME.fullmatch, value)):
        return ",".join(f"{name}={each}" for name, each in value.items())
    return "A,B,..." if value == [DOTS] else repr(value)
