"""Rates, shares and the bottleneck sentence, from the counters that ranks and readers report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raydata_feed.protocol.messages import Progress

RECENT_SECONDS = 15.0  # figures cover between one and two of these
WAITING = 0.05  # a rank that waits for less of its time is kept fed
BUSY = 0.6  # a thread that works for less of its time is held up by something else
BEHIND = 0.75  # a rank at less than this share of the fastest one's rate is the slow one

_ADVICE = {
    "from_generator": "make it faster, or move its work into a map after it, as only one reader runs it",
    "from_queue": "add producers, or make them faster",
    "decode_image": "add readers or CPUs, or store smaller images",
    "load_files": "add readers, or pack the files into shards with `raydata-feed convert`",
    "shuffle": "add readers or CPUs, or move stages that enlarge rows after the shuffle",
}
_BY_ROW = ("map", "random_map", "filter")
_FUNCTIONS = (*_BY_ROW, "map_batches")
_LIVE = ("from_generator", "from_queue")


class Snapshot(NamedTuple):
    time: float
    ranks: Sequence[Progress]
    stages: Mapping[str, float]


@dataclass
class Situation:
    """What the sentence depends on, besides the counters."""

    readers: int
    on_threads: bool
    streams: int  # shards that are read as streams, if all are; else 0
    absent: list[int]  # ranks that have not connected
    first_waits: list[float] = field(default_factory=list)  # by rank, the readers' part in the wait for a first batch


class _Pace(NamedTuple):
    """One rank, over the span that the figures cover."""

    rows: int
    elapsed: float
    waited: float
    first_wait: float  # before `elapsed` began; 0 once that has left the span
    unserved: bool  # its first batch is not ready yet

    @property
    def rate(self) -> float:
        return self.rows / self.elapsed if self.elapsed > 0 else 0.0

    @property
    def waiting(self) -> float:
        return min(1.0, self.waited / self.elapsed) if self.elapsed > 0 else float(self.unserved)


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
        ranks, paces, own = [], [], Counter[str]()
        for number, (before, after) in enumerate(zip(then.ranks, now.ranks, strict=True)):
            elapsed, waited = after.elapsed - before.elapsed, after.waited - before.waited
            connected, first = number not in situation.absent, situation.first_waits[number]
            unserved = connected and not (after.rows or after.done or first)
            paces.append(pace := _Pace(after.rows - before.rows, elapsed, waited, first * (not before.rows), unserved))
            ranks.append(
                {
                    "rank": number,
                    "connected": connected,
                    "rows": after.rows,
                    "rows_per_second": pace.rate,
                    "waiting_share": pace.waiting,
                }
            )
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
            "bottleneck": _sentence(paces, own, recent, now.stages, busy, situation),
        }


def _sentence(
    paces: list[_Pace],
    own: Mapping[str, float],
    recent: Mapping[str, float],
    ever: Mapping[str, float],
    busy: float,
    situation: Situation,
) -> str:
    if situation.absent:
        ranks = ", ".join(map(str, situation.absent[:8])) + ", ..." * (len(situation.absent) > 8)
        return f"The feed is waiting for rank(s) {ranks} to connect: start every trainer."
    # A call's time is known only when it ends, so the recent past may hold none of a slow stage's.
    stages = recent if any(recent.values()) else ever
    label = max(stages, key=stages.__getitem__, default="")
    if any(pace.unserved for pace in paces):
        return _no_first_batch(ever)
    if not any(pace.elapsed > 0 for pace in paces):
        return "No trainer has taken a batch yet, and none waits for the feed."
    if min(pace.waiting for pace in paces) < WAITING:
        return _kept_fed(paces, label, busy, situation)
    # A trainer runs its functions after `batch` itself, so their time is part of its waiting.
    if own and own[function := max(own, key=own.__getitem__)] > min(pace.waiting for pace in paces) / 2:
        return (
            f"The bottleneck is {function}, which runs on one thread of each trainer: "
            "make it a map_batches before batch, so that all readers share it."
        )
    kind = label.partition("(")[0]
    # A stream, or a few long calls of a function, can hold up the feed with one reader at work and the rest idle.
    at_work = busy * situation.readers if situation.streams or kind in _FUNCTIONS else busy
    flowing = any(pace.rows for pace in paces)
    if not any(stages.values()) or (flowing and kind not in _LIVE and at_work < BUSY):
        return (
            f"The bottleneck is the handing over of batches, as the readers work only {busy:.0%} of the time: "
            "use larger batches, and a prefetch_bytes that holds many of them."
        )
    share = stages[label] / sum(stages.values())
    return f"The bottleneck is {label}, which takes {share:.0%} of the readers' work: {_advice(label, situation)}."


def _no_first_batch(stages: Mapping[str, float]) -> str:
    if not any(stages.values()):
        return "The first batch is not ready, and the readers are starting or in their first call: ask again soon."
    label = max(stages, key=stages.__getitem__)
    return (
        f"The first batch is not ready, and most of the work counted so far is in {label}: "
        "if a slow stage comes before shuffle, move it after, or lower buffer_bytes."
    )


def _kept_fed(paces: list[_Pace], label: str, busy: float, situation: Situation) -> str:
    """For a feed with a rank that has hardly waited since its first batch."""
    if not any(pace.rows for pace in paces):
        seconds = max(pace.elapsed for pace in paces)
        return (
            f"No rank has taken a batch for {seconds:.0f} s: the trainers are at other work if the buffer holds rows, "
            f"and otherwise they wait for {label}."
        )
    fed = [rank for rank, pace in enumerate(paces) if pace.waiting < WAITING]
    slowest = min(fed, key=lambda rank: paces[rank].rate)
    if len(fed) < len(paces):
        return f"The feed is keeping up, and other ranks wait for rank {slowest}: find what slows that trainer."
    if paces[slowest].rate < BEHIND * max(pace.rate for pace in paces):
        return f"The feed is keeping up, and rank {slowest} is falling behind: find what slows that trainer."
    if all(pace.first_wait > WAITING * (pace.first_wait + pace.elapsed) for pace in paces):
        # Readers that still work flat out may make the ranks wait as long again in the next epoch.
        lead = "The feed is keeping up now, but" if busy < BUSY else f"The readers work {busy:.0%} of the time, and"
        return (
            f"{lead} the first batch took {max(pace.first_wait for pace in paces):.1f} s of work, mostly in {label}: "
            f"{_advice(label, situation)}."
        )
    return "The feed is keeping up, and the trainers are the bottleneck: nothing in the feed needs to change."


def _advice(label: str, situation: Situation) -> str:
    kind = label.partition("(")[0]
    if kind in _BY_ROW:
        more = "use readers_in='processes', since threads take turns" if situation.on_threads else "add readers"
        return f"make it faster, rewrite it with map_batches, or {more}"
    if kind == "map_batches":
        return "make it faster, or add readers or CPUs"
    if kind.startswith("read_") and 0 < situation.streams <= situation.readers:
        more = ", and add readers" * (situation.streams == situation.readers)
        return f"split its {situation.streams} compressed file(s) into more, as each gets only one reader{more}"
    if kind.startswith("read_"):
        return "add readers or CPUs, or read fewer columns"
    return _ADVICE.get(kind, "add readers or CPUs")
