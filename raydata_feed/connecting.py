"""The two short ways to a loader: `load` starts a feed for it, and `connect` joins one that runs."""

from __future__ import annotations

from typing import Any

from raydata_feed import checks
from raydata_feed.dataset import Dataset
from raydata_feed.feed import CONNECT_TIMEOUT, Feed
from raydata_feed.loading.batches import Format
from raydata_feed.loading.loader import Loader
from raydata_feed.runtimes.on_ray import find


def connect(
    name: str,
    *,
    rank: int | None = None,
    address: str | None = None,
    format: Format = "numpy",
    timeout: float | None = None,
    connect_timeout: float | None = CONNECT_TIMEOUT,
) -> Loader:
    """The loader of one rank of the Ray feed called `name`."""
    link = find(name, address, checks.seconds("connect_timeout", connect_timeout) if timeout is None else timeout)
    loader = Loader(link, rank or 0, format, timeout)
    loader._client  # noqa: B018
    return loader


def load(dataset: Dataset, *, format: Format = "numpy", timeout: float | None = None, **options: Any) -> Loader:
    """A loader with a feed of its own, which closes with it."""
    feed = Feed(dataset, **options)
    return feed._loader(0, format, timeout, feed.close)
