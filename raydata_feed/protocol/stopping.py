"""How a feed stops: a state machine with a side for the coordinator and a side for each rank. It does no I/O.

Rules:
1. The coordinator's side owns the `StopState`, and ranks hear copies of it. Ranks answer with their `Progress`.
2. A rank halts before its next step when it asks for a stop or hears of one. Closing a loader asks for one.
3. Once every connected rank has halted or closed, the furthest of their points is the stop. So no rank is told to stop
   at a point that it has passed. The others go on to it, as does a rank that connects later.
4. The first error is kept, even one that comes after a clean stop. Ranks raise it at the stop, or at once if it is
   urgent: a trainer has failed or died, and the others may be waiting for it.
5. Closing the feed is an urgent error, but not for a rank that has had all its steps.
6. A rank has finished when it has had all its steps or has closed. One that never connected has finished if the stop
   comes before the first step.
7. Messages may come late, out of order or twice. Their numbers say which is the newest.
"""

from __future__ import annotations

from dataclasses import dataclass

from raydata_feed.errors import FeedError, TrainerLost, afresh
from raydata_feed.protocol.messages import Point, Progress, StopState


class Stopped(Exception):
    """The feed has stopped before the point that was asked for."""


@dataclass
class RankStatus:
    """What the coordinator knows of a rank."""

    progress: Progress
    connected: bool = False
    closed: bool = False
    seen: int = 0  # the number of the latest state that it has heard

    @property
    def present(self) -> bool:
        return self.connected and not self.closed


class CoordinatorSide:
    """The coordinator tells it each event, and passes `state` on to the ranks whenever that changes."""

    def __init__(self, trainers: int, epoch: int):
        self.state = StopState()
        self.start = Point(0, epoch, 0)
        idle = Progress(-1, Point(0, epoch, -1), False, False, 0, 0.0, 0.0, {}, [])
        self.ranks = [RankStatus(idle) for _ in range(trainers)]
        self._halting: set[int] = set()  # ranks that have yet to say where they halted

    def connect(self, rank: int) -> None:
        if self.ranks[rank].connected:
            raise FeedError(f"rank {rank} has connected to this feed already. Each rank takes one loader, once")
        self.ranks[rank].connected = True
        if self.state.stopping:
            self._halting.add(rank)

    def report(self, rank: int, progress: Progress, seen: int = 0) -> None:
        status = self.ranks[rank]
        status.seen = max(status.seen, seen)
        if progress.number > status.progress.number:
            status.progress = progress
            if progress.halted:
                self._halting.discard(rank)
                self._settle()

    def request(self, error: FeedError | None, urgent: bool) -> None:
        if error is not None and self.state.error is None:
            self._change(self.state._replace(error=error))
        if urgent:
            self.fail(error or FeedError("the feed was stopped"))
        elif not self.state.stopping:
            self._change(self.state._replace(stopping=True))
            self._settle()

    def disconnect(self, rank: int, error: FeedError | None, urgent: bool) -> None:
        self.ranks[rank].closed = True
        self._halting.discard(rank)
        self.request(error, urgent)
        self._settle()

    def lose(self, rank: int) -> None:
        """The rank's process has ended."""
        status = self.ranks[rank]
        if not status.closed and not status.progress.done:
            self.fail(TrainerLost(rank, f"the trainer of rank {rank} died, at epoch {status.progress.point.epoch}"))

    def fail(self, error: FeedError, closed: bool = False) -> None:
        if not self.state.urgent:
            self._change(_failed(self.state, error, closed))

    def close(self) -> None:
        self.fail(FeedError("the feed was closed"), closed=True)

    def unfinished(self) -> list[int]:
        nothing_taken = self.state.stop is not None and self.state.stop <= self.start
        return [
            rank
            for rank, status in enumerate(self.ranks)
            if not (status.closed or status.progress.done or (nothing_taken and not status.connected))
        ]

    def furthest(self) -> Point:
        return max(status.progress.point for status in self.ranks)

    def all_heard(self) -> bool:
        return all(status.seen >= self.state.number for status in self.ranks if status.present)

    def is_over(self, patient: bool) -> bool:
        """Whether a wait for the ranks ends. A `patient` one outlasts an error that they raise at the stop."""
        return self.state.urgent or (self.state.error is not None and not patient) or not self.unfinished()

    def error(self) -> FeedError | None:
        """What that wait then raises."""
        return None if self.state.closed and not self.unfinished() else self.state.error

    def phase(self) -> str:
        if self.is_over(patient=True):
            return "failed" if self.state.error and not self.state.closed else "finished"
        return "stopping" if self.state.stopping else "running"

    def _settle(self) -> None:
        if self.state.stopping and self.state.stop is None and not self._halting:
            self._change(self.state._replace(stop=self.furthest()))

    def _change(self, state: StopState) -> None:
        if state.stopping and not self.state.stopping:
            self._halting = {rank for rank, status in enumerate(self.ranks) if status.present}
        self.state = state._replace(number=state.number + 1)


class RankSide:
    """A rank asks it before it passes a point, and then sets `point`. Threads that share it hold a lock."""

    def __init__(self) -> None:
        self.state = StopState()
        self.seen = 0  # the number of the latest state that it has heard, even if an urgent one made that moot
        self.point = Point(0, 0, -1)
        self.halted = False  # while this is false, every point may be passed
        self.done = False  # it has reached the epoch limit or the stop
        self.closed = False
        self.failed = False  # it has raised an error

    def connect(self, state: StopState, epoch: int) -> None:
        self.point, self.seen = Point(0, epoch, -1), state.number
        self._adopt(state)

    def halt(self) -> None:
        """Someone here has asked for a stop. This needs no lock, and so is safe in a signal handler."""
        self.halted = True

    def hear(self, state: StopState) -> None:
        self.seen = max(self.seen, state.number)
        if self.state.urgent or state.number < self.seen:
            return
        if state.closed and (self.done or (state.stop is not None and self.point >= state.stop)):
            state = state._replace(stop=self.point, error=None, urgent=False)
        self._adopt(state)

    def lose(self, error: FeedError) -> None:
        """The coordinator is gone."""
        self.hear(_failed(self.state, error, closed=True))

    def seek(self, point: Point) -> None:
        self.point, self.done = point, False

    def finish(self) -> None:
        self.done = True

    def close(self) -> None:
        self.closed = self.halted = True

    def is_settled(self) -> bool:
        """False while the rank must wait to hear where the stop is."""
        return not self.halted or self.closed or self.state.urgent or self.state.stop is not None

    def at_stop(self) -> bool:
        return self.closed or self.state.urgent or (self.state.stop is not None and self.point >= self.state.stop)

    def may_pass(self, point: Point) -> bool:
        """Whether the rank may pass `point` now. If it never may, this raises the feed's error, or Stopped."""
        state = self.state
        if not self.halted:
            return True
        if self.closed or state.urgent or (state.stop is not None and point > state.stop):
            raise Stopped if state.error is None else self.raising(state.error)
        return state.stop is not None

    def raising(self, error: FeedError) -> FeedError:
        """The copy to raise of an error that the other ranks come to by themselves."""
        error = afresh(error)
        error._reaches_all = self.failed = True
        return error

    def _adopt(self, state: StopState) -> None:
        self.state = state
        if state.stopping:  # `|=` could undo a `halt` that a signal handler makes between its read and its write
            self.halted = True


def is_urgent(error: BaseException | None) -> bool:
    """Whether the error that a trainer ends with must reach the other ranks at once."""
    return error is not None and not (isinstance(error, FeedError) and error._reaches_all)


def _failed(state: StopState, error: FeedError, closed: bool) -> StopState:
    return state._replace(stopping=True, error=state.error or error, urgent=True, closed=closed and state.error is None)
