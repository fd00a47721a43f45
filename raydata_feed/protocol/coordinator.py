"""How a feed and its loaders reach their coordinator."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from raydata_feed.columns.origin import Rows
from raydata_feed.errors import DataError, FeedError
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.protocol.messages import FeedSpec, Lease, Point, Progress, Reply, Span, StopState

P = ParamSpec("P")
T = TypeVar("T")


class Calls(Protocol):
    """What can be asked of a coordinator, in either mode. After an outage, any call may run twice."""

    async def spec(self) -> FeedSpec:
        """What every loader must know."""

    async def functions(self) -> bytes:
        """The pickled functions after `batch`. The feed's creator waits in `functions_wanted` to provide them."""

    async def functions_wanted(self) -> None:
        """Returns once a rank has asked for the functions."""

    async def provide_functions(self, functions: bytes | FeedError) -> None:
        """Answers `functions`."""

    async def connect(self, rank: int) -> StopState:
        """A rank's first call."""

    async def lease(
        self, rank: int, point: Point, lost: list[tuple[int, int]], data_rank: int | None = None
    ) -> Lease | None:
        """The rank's steps from `point` on, or None if it has since asked for later ones.

        Asking says that the rank has fetched every earlier step. `lost` lists the parts, as (first, serial), of a lease
        for this same point that it could not fetch. `data_rank` says whose rows it takes, if not its own.
        """

    async def seek(self, rank: int, generation: int, start: Checkpoint) -> None:
        """Moves a rank to a checkpoint. Reading starts there when all ranks have been moved."""

    async def watch(self, rank: int, progress: Progress, seen: int) -> Reply:
        """Returns when the state of the stop is newer than number `seen`, or after a while."""

    async def report(self, rank: int, progress: Progress) -> Reply:
        """Takes a rank's progress."""

    async def request_stop(self, error: FeedError | None = None, urgent: bool = False) -> None:
        """Stops all ranks at one point. They raise `error` there, or, if it is `urgent`, at once."""

    async def disconnect(self, rank: int, progress: Progress, error: FeedError | None, urgent: bool) -> Reply:
        """A rank's last call. It stops the others too, with `error` as for `request_stop`."""

    async def resize(self, readers: int) -> None:
        """Adds or removes readers."""

    async def hear(self, place: DataError) -> None:
        """Takes the place that a reader has come to, in a task that keeps killing readers."""

    async def stopping(self) -> bool:
        """Whether a stop was requested, the feed has failed, or every rank has finished."""

    async def join(self, timeout: float | None, patient: bool = False) -> None:
        """Waits until every rank has finished, and raises the first error. `patient` waits for them after one too."""

    async def parted(self, timeout: float | None) -> bool:
        """Returns whether every connected rank closes its loader within `timeout` seconds."""

    async def finish_without_absent(self, timeout: float) -> bool:
        """Lets a stopping feed finish without the ranks that never connected, once the others have left.

        Until then they may still come, since the others may be waiting for them in an all-reduce. Returns False if they
        are still waited for after `timeout` seconds.
        """

    async def stats(self, exact: bool = True) -> dict[str, Any]:
        """`exact` waits a moment for readers that are starting, and for the count of an epoch just left."""

    async def end(self) -> tuple[dict[str, Any], FeedError | None]:
        """Fails the ranks that have not finished, and returns the last figures and the first error."""

    async def close(self) -> None:
        """Ends the readers, and lets the ranks hear why."""


Call: TypeAlias = Callable[Concatenate[Calls, P], Awaitable[T]]


class Link(Protocol):
    def call(self, method: Call[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Makes one of the `Calls`, such as `Calls.stats`, without waiting. The future fails only with a FeedError."""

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
