"""What the feed and the adapters need of a Loader. As methods, these would be part of the public API."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from raydata_feed.loader.ending import Ending
from raydata_feed.loader.loader import Loader, Phase
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.steps import RankRows
from raydata_feed.protocol.messages import FeedSpec


def connected(loader: Loader) -> Loader:
    """Connects at once, where a loader would wait for its first use. A failure closes it."""
    try:
        loader._client  # noqa: B018
    except BaseException:
        loader._closer()
        raise
    return loader


def dismiss(loader: Loader) -> None:
    """Closes it without first connecting, for a feed that is ending."""
    loader._closer()


def halt(loader: Loader) -> None:
    """Has it take no more steps until a stop, which the caller requests, is settled. Safe in a signal handler."""
    loader._ending.stop.halt()


def ending_of(loader: Loader) -> Ending:
    return loader._ending


def spec_of(loader: Loader) -> FeedSpec:
    return loader._spec


def next_pass_start(loader: Loader) -> Checkpoint:
    """Where the next pass would begin."""
    return loader._checkpoint(leave=loader._phase in (Phase.PASSING, Phase.LEFT))


def latest_rows(loader: Loader) -> RankRows:
    """Of the step just taken: `size` counts the rows of this rank, and `stride` those of all data ranks."""
    _, delivery = loader._taken
    assert delivery is not None and delivery.lease.rank_rows is not None
    return delivery.lease.rank_rows


def lazy_state(loader: Loader) -> Callable[[], dict[str, Any]]:
    """What `state_dict` gives now, made when it is called. It is cheap enough to take at every step."""
    return partial(loader._checkpoint(leave=loader._phase is Phase.LEFT).to_dict, loader._spec.identity)
