"""How a feed and its loaders reach their coordinator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from raydata_feed.columns.origin import Rows
from raydata_feed.protocol.messages import Span


class Link(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Calls a coroutine of the coordinator, without waiting for it. The future fails only with a FeedError."""

    def fetch(self, spans: Sequence[Span], dealt: bool, wanted: Callable[[], bool]) -> Sequence[Rows] | None:
        """Each span's rows. None says to ask for the lease again. Raises InputLost if one is gone."""

    def close(self) -> None: ...


class Runtime(Protocol):
    """A running coordinator with its readers."""

    link: Link

    def new_link(self) -> Link:
        """A link for one loader."""

    def check_room(self, readers: int) -> None:
        """Raises ValueError if that many readers can never run."""

    def close(self) -> None:
        """Ends everything that the runtime started, and waits until it has ended."""
