"""Paths that are read with other sizes, limits or pauses than the defaults."""

from raydata_feed.storage.tuning import TunedPaths, Tuning


def tuned(paths, **changes):
    """For any reader's `paths`. The names are those of `Tuning`."""
    return TunedPaths(paths if isinstance(paths, list) else [paths], Tuning(**changes))


def as_if_large(paths, **changes):
    """Record boundaries are guessed, and nothing from a store is kept in memory."""
    return tuned(paths, always_scan_bytes=-1, kept_bytes=0, **changes)
