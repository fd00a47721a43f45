"""A feed's figures as Ray metrics, which Ray serves to Prometheus under the prefix `ray_raydata_feed_`."""

from __future__ import annotations

from typing import Any

from ray.util.metrics import Gauge

_OF_FEED = {
    "epoch": "The epoch of the furthest rank",
    "rows_delivered": "Rows that trainers have taken",
    "rows_dropped": "Rows left out by remainder='drop', mix(until='first'), skip_steps or a break",
    "rows_skipped": "Bad records passed over",
    "readers_lost": "Readers that died and were replaced",
    "readers_busy_share": "The share of their time that readers work",
    "buffer_bytes": "Finished rows that wait for the slowest rank",
    "prefetch_bytes": "The limit of buffer_bytes",
}
_OF_RANK = {
    "rows_per_second": "The rate at which a rank takes rows",
    "waiting_share": "The share of its time that a rank waits for data",
}


class Metrics:
    def __init__(self, feed: str):
        self._feed = feed
        self._gauges = {
            **{name: _gauge(name, text) for name, text in _OF_FEED.items()},
            **{name: _gauge(name, text, "rank") for name, text in _OF_RANK.items()},
            "readers": _gauge("readers", "Readers that are running"),
            "stage_seconds": _gauge("stage_seconds", "The time spent in a stage so far", "stage"),
        }

    def publish(self, stats: dict[str, Any]) -> None:
        self._set("readers", len(stats["readers"]))
        for name in _OF_FEED:
            self._set(name, stats[name])
        for rank in stats["ranks"]:
            for name in _OF_RANK:
                self._set(name, rank[name], rank=str(rank["rank"]))
        for stage, seconds in stats["stage_seconds"].items():
            self._set("stage_seconds", seconds, stage=stage)

    def _set(self, name: str, value: float, **tags: str) -> None:
        # Ray raises for a label that is not ASCII, as the name of a feed, function or column may be.
        labels = {"feed": self._feed, **tags}
        escaped = {key: text.encode("ascii", "backslashreplace").decode() for key, text in labels.items()}
        self._gauges[name].set(value, escaped)


def _gauge(name: str, description: str, *tags: str) -> Gauge:
    return Gauge(f"raydata_feed_{name}", description, ("feed", *tags))
