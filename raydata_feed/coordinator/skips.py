"""Checks that all ranks skip the same steps. One that did not would leave the others waiting at the epoch's end."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from operator import itemgetter

from raydata_feed.errors import FeedError
from raydata_feed.protocol.messages import Point, Progress

MOST_MARKS = 1000


class Skips:
    def __init__(self) -> None:
        self.steps = 0  # the most that a rank has skipped
        self._marks: deque[tuple[Point, int, int]] = deque(maxlen=MOST_MARKS)  # a point, the skips up to it, and whose

    def note(self, rank: int, progress: Progress) -> FeedError | None:
        """The error, if the rank has come to a point with fewer skips than another rank had there."""
        if progress.skipped_steps > self.steps:
            self.steps = progress.skipped_steps
            self._marks.append((progress.point, self.steps, rank))
        elif progress.skipped_steps < self.steps:
            passed = bisect_right(self._marks, progress.point, key=itemgetter(0))
            if passed and progress.skipped_steps < self._marks[passed - 1][1]:
                _, steps, other = self._marks[passed - 1]
                return FeedError(
                    f"rank {other} has skipped {steps} step(s), and rank {rank} has come as far and skipped "
                    f"{progress.skipped_steps}. Every rank must call skip_steps at the same step, with the same number"
                )
        return None
