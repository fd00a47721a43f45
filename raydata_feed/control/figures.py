"""Rates, shares and the bottleneck sentence, from the counters that ranks and readers report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raydata_feed.control.messages import Progress

RECENT_SECONDS = 15.0  # figures cover between one and two of these
WAITING = 0.05  # a rank that waits for less of its time is kept fed
BUSY = 0.6  # readers that work for less of theirs are held up by something else

_ADVICE = {
    "from_generator": "one reader runs it, so make it faster, or move its work into a map after it",
    "from_queue": "its producers are too slow, so add more",
    "decode_image": "add readers or CPUs, or store smaller images",
    "load_files": "add readers, or pack the files into shards with `raydata-feed convert`",
    "shuffle": "add readers or CPUs, or move stages that enlarge rows after the shuffle",
}
_BY_ROW = ("map", "random_map", "filter")


class Snapshot(NamedTuple):
    time: float
    ranks: Sequence[Progress]
    stages: Mapping[str, float]


@dataclass
class Situation:
    """What the sentence depends on, besides the counters."""

    readers: int
    local: bool
    streams: int  # shards that are read as streams, if all are; else 0
    absent: list[int]  # ranks that have not connected
    first_waits: list[float] = field(default_factory=list)  # by rank, the readers' part in the wait for a first batch


class History:
    def __init__(self, start: Snapshot):
        self._start = self._older = self._newer = start

    def due(self, now: float) -> bool:
        return now - self._newer.time >= RECENT_SECONDS

    def add(self, snapshot: Snapshot) -> None:
        self._older, self._newer = self._newer, snapshot

    def figures(self, now: Snapshot, situation: Situation) -> dict[str, Any]:
        # After the last step, the recent past says nothing.
        then = self._start if all(rank.done for rank in now.ranks) else self._older
        ranks, waits, own = [], [], Counter[str]()
        for number, (before, after) in enumerate(zip(then.ranks, now.ranks, strict=True)):
            elapsed, waited = after.elapsed - before.elapsed, after.waited - before.waited
            ranks.append(
                {
                    "rank": number,
                    "connected": number not in situation.absent,
                    "rows": after.rows,
                    "rows_per_second": (after.rows - before.rows) / elapsed if elapsed > 0 else 0.0,
                    "waiting_share": min(1.0, waited / elapsed) if elapsed > 0 else 0.0,
                }
            )
            first = 0.0 if before.rows else situation.first_waits[number]
            waits.append((waited + first) / (elapsed + first) if elapsed > 0 else 1.0)
            for label, seconds in after.seconds.items():
                own[label] = max(own[label], (seconds - before.seconds.get(label, 0)) / max(elapsed, 1e-9))  # type: ignore[assignment]
        totals = Counter(now.stages)
        for rank in now.ranks:
            totals.update(rank.seconds)
        recent = {label: seconds - then.stages.get(label, 0) for label, seconds in now.stages.items()}
        span = min(now.time - then.time, max(r.elapsed for r in now.ranks) + max(situation.first_waits) or 1e9)
        busy = min(1.0, sum(recent.values()) / max(span * situation.readers, 1e-9))
        return {
            "ranks": ranks,
            "stage_seconds": dict(totals.most_common()),
            "readers_busy_share": busy,
            "bottleneck": _sentence(waits, own, recent, busy, situation),
        }


def _sentence(
    waits: list[float], own: Mapping[str, float], stages: Mapping[str, float], busy: float, situation: Situation
) -> str:
    if situation.absent:
        ranks = ", ".join(map(str, situation.absent[:8])) + ", ..." * (len(situation.absent) > 8)
        return f"The feed is waiting for rank(s) {ranks} to connect: start every trainer."
    if min(waits) < WAITING:
        if max(waits) >= WAITING:
            slowest = waits.index(min(waits))
            return f"The feed is keeping up, and the other ranks wait for rank {slowest}: find what slows that trainer."
        return "The feed is keeping up, and the trainers are the bottleneck: nothing in the feed needs to change."
    if own and own[label := max(own, key=own.__getitem__)] > BUSY:
        return (
            f"The bottleneck is {label}, which runs on one thread of each trainer: "
            "make it a map_batches before batch, so that all readers share it."
        )
    if not any(stages.values()):
        return "The readers have not finished their first call yet: ask again after the first batch."
    label = max(stages, key=stages.__getitem__)
    kind = label.partition("(")[0]
    advice = _ADVICE.get(kind, "add readers or CPUs")
    if kind in _BY_ROW:
        more = "use mode='ray', since threads take turns with Python code" if situation.local else "add readers"
        advice = f"make it faster, rewrite it with map_batches, or {more}"
    elif kind == "map_batches":
        advice = "make it faster, or add readers or CPUs"
    elif kind.startswith("read_") and 0 < situation.streams < situation.readers:
        advice = f"each of its {situation.streams} compressed file(s) keeps one reader busy, so split them into more"
    elif kind.startswith("read_"):
        advice = "add readers or CPUs, or read fewer columns"
    if kind not in (*_BY_ROW, "map_batches", "from_generator", "from_queue") and busy < 0.2 and not situation.streams:
        return (
            f"The bottleneck is the handing over of batches, as the readers work only {busy:.0%} of the time: "
            "use larger batches, or raise prefetch_bytes."
        )
    share = stages[label] / sum(stages.values())
    return f"The bottleneck is {label}, which takes {share:.0%} of the readers' work: {advice}."
