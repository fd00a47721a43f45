"""The end of a loader, whether it is closed, dropped or still open at exit."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from raydata_feed.errors import portable
from raydata_feed.loader.client import Client
from raydata_feed.protocol.coordinator import Link
from raydata_feed.protocol.stopping import RankSide, is_urgent
from raydata_feed.runtimes.cleanup import fatal_error

if TYPE_CHECKING:
    from raydata_feed.loader.loader import Loader

UNWINDING_SECONDS = 0.5  # for an exception that has dropped a loader to end the script


class Ending:
    """Closes what a loader holds. It stands apart so that it can run after the loader has been dropped."""

    def __init__(self, loader: Loader, link: Link, after: Callable[[bool], None] | None):
        """`after` is told whether the trainer has seen an error."""
        self._loader, self._link, self._rank, self._after = weakref.ref(loader), link, loader.rank, after
        self.stop = RankSide()  # made before the client, since a signal may come while that connects
        self.client: Client | None = None
        self.error: BaseException | None = None
        self.parted = False  # whether the coordinator has had its last figures

    def __call__(self) -> None:
        # An exception in `for batch in load(...)` drops the loader first, and ends the script a moment later.
        dropped_early = self._loader() is None and self.client is not None and self.client.holds_up_others
        error = self.error or fatal_error(UNWINDING_SECONDS if dropped_early else 0.0)
        try:
            if self.client is not None:
                sent = None if error is None else portable(error, f"The trainer of rank {self._rank}")
                self.client.close(sent, is_urgent(error))
        finally:
            self.parted = True
            self._link.close()
            if self._after is not None:
                self._after(error is not None or self.stop.failed)
