"""How many tasks a window is read in. This follows the machine and the timing, and never shapes the order.

Every task costs the coordinator a call, and a window of several tasks has to be stored for its gather. So a window is
divided only as far as it takes to keep the cores busy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

TASKS_A_READER = 2  # under way at once, so that one slow task leaves no reader idle
LEAST_TASK_SECONDS = 0.02  # a shorter read costs about as much to send and store as to run


class ReadCost(NamedTuple):
    """What the reading of a window took, summed over its tasks."""

    seconds: float = 0
    cpu_seconds: float = 0  # on a core, or in the queue for one

    def useful_readers(self, readers: int, cores: float) -> int:
        """One for each core, and more where they wait for storage.

        Threads that wait only for the GIL would count too. Halving makes their number fall back.
        """
        if not self.cpu_seconds:
            return math.ceil(min(readers, cores))
        return math.ceil(min(readers, cores * max(1, self.seconds / self.cpu_seconds / 2)))

    def tasks(self, readers: int, windows: int) -> int:
        """For a window like this one, where `readers` are to be kept busy by `windows` of them at once."""
        if readers <= windows:
            return 1
        tasks = math.ceil(TASKS_A_READER * readers / windows)
        return max(1, min(tasks, int(self.seconds / LEAST_TASK_SECONDS)))
