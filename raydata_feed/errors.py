"""The errors that a running feed raises. Wrong arguments raise ValueError or TypeError where they are written."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class Placeholder(str):
    """Stands in an option's value for something that the user must fill in. It is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


DOTS = Placeholder("...")


@dataclass(frozen=True)
class Option:
    """An argument that a message names: `name=value` in Python, and a flag in the command's output."""

    name: str
    value: object = Placeholder("")
    lead: str = field(default="", compare=False, repr=False)  # words before it that are left out if it is

    def __str__(self) -> str:
        return f"{self.lead}{self.name}={self.value!r}"

    def __add__(self, other: str | Option) -> Message:
        return Message(self, other)

    def __radd__(self, other: str) -> Message:
        return Message(other, self)


class Message(str):
    """Text that keeps the options in it as data. Build on it with `+`, since an f-string would make it plain text."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Message:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(each for part in parts for each in (part.parts if isinstance(part, Message) else [part]))
        return message

    def __add__(self, other: str | Option) -> Message:
        return Message(self, other) if isinstance(other, str | Option) else NotImplemented

    def __radd__(self, other: str) -> Message:
        return Message(other, self) if isinstance(other, str) else NotImplemented


OR_SKIP = Option("on_error", "skip", lead=", or pass ")


def message_of(error: BaseException) -> str:
    """`str(error)`, with the options that it names."""
    return error.args[0] if len(error.args) == 1 and isinstance(error.args[0], Message) else str(error)


class FeedError(Exception):
    """Base of every error that a feed raises."""

    _reaches_all = False  # set where a loader raises an error that the other ranks come to by themselves
    _guesses: Sequence[Any] = ()  # the record boundaries that a failed read had taken for granted

    @property
    def fixes(self) -> list[Option]:
        """The options that the message names, each with its `name` and `value`."""
        return [part for part in Message(message_of(self)).parts if isinstance(part, Option)]


class DataError(FeedError):
    """A record or file that cannot be read. `path`, `offset` (in bytes) and `line` are None where unknown."""

    def __init__(self, cause: str, path: str | None = None, offset: int | None = None, line: int | None = None):
        self.cause, self.path, self.offset, self.line = cause, path, offset, line
        parts = [path, None if line is None else f"line {line}", None if offset is None else f"offset {offset}"]
        place = ", ".join(part for part in parts if part)
        super().__init__(f"{place}: " + cause if place else cause)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.path, self.offset, self.line), self.__dict__


class TrainerLost(FeedError):
    """The trainer of `rank` died, or never connected."""

    def __init__(self, rank: int, message: str):
        self.rank = rank
        super().__init__(message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, str(self))


class EpochLimitReached(FeedError):
    """A pass was started after the feed's last epoch."""


class FeedTimeout(FeedError, TimeoutError):
    """A wait outlasted the time-out that the caller set. The feed goes on."""

    enqueued = 0  # how many items an enqueue_many had added


class QueueClosed(FeedError):
    """A queue was closed: it takes no more items, or has too few left to give."""

    enqueued = 0  # how many items a cancelled enqueue_many had added


def portable(error: BaseException, where: str) -> FeedError:
    """Returns `error` as a FeedError that any process can unpickle, with the original traceback in its text."""
    if not isinstance(error, BaseException):
        raise TypeError(f"error is {error!r}; it must be an exception, such as RuntimeError({error!r})")
    if type(error) in (FeedError, DataError, TrainerLost, FeedTimeout):
        assert isinstance(error, FeedError)
        return afresh(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    for given in error.args:  # not str(error), which can fail for a user's own class
        if isinstance(given, Message) and summary.endswith(given):
            summary = summary.removesuffix(given) + given  # the same text, with its options
    return FeedError(f"{where} raised " + summary + "\n\n" + "".join(traceback.format_exception(error)).rstrip())


def afresh(error: FeedError) -> FeedError:
    """A copy with no traceback. An error that is both kept and raised would keep every frame on its way alive."""
    return copy.copy(error)
