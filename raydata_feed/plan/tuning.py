"""Numbers that a feed's speed or logging follows, and its order does not. Tests pass others with the pipeline."""

from __future__ import annotations

from typing import NamedTuple


class Tuning(NamedTuple):
    scan_bytes: int = 16 << 20  # in one task of a scan for record boundaries
    progress_seconds: float = 5.0  # between the lines that a long scan logs
    stall_seconds: float = 60.0  # after which a stage that has not moved is logged
    task_seconds: float = 0.25  # quicker calls may share a task
    calls_a_task: int | None = None  # the most that do; None follows the mode and the object store
    thread_seconds: float = 2.0  # of CPU on a local feed's reader threads, after which processes take over
    python_thread_seconds: float = 0.5  # the same, where the pipeline runs a user's code
    thread_columns: int = 1024  # with more, processes take twice the memory: each holds every column's metadata
    large_row_bytes: int = 768 << 10  # a local feed takes care to hold such rows only once
    delivery_bytes: int = 16 << 20  # of one rank's rows that its loader copies at once, unless one batch is larger


TUNING = Tuning()
