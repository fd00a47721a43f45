"""Brings a trainer its rows from other nodes, so that they cross the network once.

A dealer on the node that has a chunk cuts out one rank's rows, and sends them in pieces. Fetching the chunk whole saves
the dealer's copies, but sends it too often in two cases:
- Trainers are on several nodes. A chunk holds rows of many ranks, and would go to the node of each.
- The link is slow. Ray sends an object again if it has not arrived within 10 s, and again 20 s later. So a trainer asks
  for about as much as the link has lately carried in a second.

A dealer is only a saving: any chunk can be fetched whole.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError
from ray.experimental import get_local_object_locations

from raydata_feed.columns.joining import alike
from raydata_feed.columns.origin import Rows
from raydata_feed.protocol.messages import ChunkRef, Span
from raydata_feed.runtimes.ray.silence import OUTAGE_SECONDS
from raydata_feed.runtimes.ray.stored import storable

# In bytes a second.
LEAST_RATE = 512 << 10  # assumed at first. At 10 Mbit/s, twenty ranks' first pieces arrive within Ray's 10 s
FAST_RATE = 64 << 20  # at which the whole chunks of the largest lease arrive within SLOW_SECONDS

MOST_GROWTH = 8  # of the rate in one step, since a slow link may let a burst through
SLOW_SECONDS = 4.0
NUDGE_SECONDS = 4
STALL_SECONDS = 2 * OUTAGE_SECONDS  # after an outage, TCP may pause for as long again


@ray.remote(num_cpus=0, memory=1, max_concurrency=4, enable_task_events=False)  # type: ignore[call-overload]
class FeedDealer:
    def deal(self, refs: list[Any], cuts: list[tuple[int, int, int]], start: int, size: int) -> Any:
        """The rows, if `size` bytes hold them. Or else that much of them as an Arrow stream, and the stream's length.

        None says to ask for the lease again, as in `RayLink.fetch`.
        """
        try:
            chunks = ray.get(refs, timeout=5)
        except GetTimeoutError:
            return None
        rows = pa.concat_batches(alike([chunks[chunk].slice(first, count) for chunk, first, count in cuts]))
        if not start and rows.nbytes <= size:
            return storable(rows)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write(rows)
        stream = sink.getvalue()
        return stream[start : start + size], stream.size

    def pull(self, refs: list[Any]) -> None:
        ray.wait(refs, timeout=1)


def nudge(dealers: Collection[Any]) -> None:
    """Makes Ray notice if an outage has closed the connections between this process and the dealers' nodes.

    One carries calls to a dealer. On the other, its node says which of this process's objects it holds, one report at a
    time. While a report has no answer, no other node can find the newer objects. Pulling an object uses it too.
    """
    if dealers:
        refs = [ray.put(None)]
        for dealer in dealers:
            dealer.pull.remote(refs)


class _Hand:
    """The spans that one dealer has for a trainer, and as much of their rows as has arrived."""

    def __init__(self, spans: dict[int, Span]):
        self._spans = spans  # by their index in the lease
        self._pieces: list[pa.Buffer] = []

    def ask(self, dealer: Any, size: int) -> Any:
        spans = self._spans.values()
        refs = {ref: number for number, ref in enumerate(dict.fromkeys(span.part.ref for span in spans))}
        cuts = [(refs[span.part.ref], span.start, span.rows) for span in spans]
        return dealer.deal.remote(list(refs), cuts, sum(map(len, self._pieces)), size)

    def take(self, answer: Rows | tuple[pa.Buffer, int]) -> dict[int, Rows]:
        """Each span's rows, once all have arrived."""
        if isinstance(answer, tuple):
            piece, length = answer
            self._pieces.append(piece)
            if sum(map(len, self._pieces)) < length:
                return {}
            answer = pa.ipc.open_stream(b"".join(self._pieces)).read_next_batch()
        found, first = {}, 0
        for index, span in self._spans.items():
            found[index] = answer.slice(first, span.rows)
            first += span.rows
        return found


class Dealers:
    """A trainer's side."""

    def __init__(self, coordinator: Any):
        self._coordinator, self._here = coordinator, ray.get_runtime_context().get_node_id()
        self._dealers: dict[str, Any] = {}  # by node; None for one that has stalled
        self._rate = LEAST_RATE

    def fetch(self, spans: Sequence[Span], dealt: bool, wanted: Callable[[], bool]) -> dict[int, Rows] | None:
        """By their index, the rows of the spans that were dealt. It has waited for the other spans' chunks to arrive.

        `dealt` says that trainers are on several nodes. None says to ask for the lease again.
        """
        far = self._far([span.part for span in spans])
        found: dict[int, Rows] = {}
        if far and (dealt or self._rate < FAST_RATE):
            by_node: defaultdict[str, dict[int, Span]] = defaultdict(dict)
            for index, span in enumerate(spans):
                if span.part.ref in far:
                    by_node[span.part.node][index] = span
            try:
                if not self._deal({node: _Hand(each) for node, each in by_node.items()}, found, wanted):
                    return None
            except ActorUnavailableError:  # an outage, or a death that Ray has yet to confirm
                time.sleep(0.5)
                return None
            except RayError:
                pass
        parts = [span.part for index, span in enumerate(spans) if span.part.ref in far and index not in found]
        if parts:
            began = time.monotonic()
            self._wait({part.ref for part in parts}, {part.node for part in parts}, wanted, made=True)
            if time.monotonic() - began > SLOW_SECONDS:
                self._rate = LEAST_RATE
        return found if wanted() else None

    def _far(self, parts: list[ChunkRef]) -> set[Any]:
        """The references whose rows have yet to cross the network. A small object is on no node: it came with them."""
        refs = {part.ref for part in parts if part.node != self._here}
        places = get_local_object_locations(list(refs)) if refs else {}
        return {ref for ref in refs if ref not in places or places[ref]["node_ids"]}

    def _deal(self, hands: dict[str, _Hand], found: dict[int, Rows], wanted: Callable[[], bool]) -> bool:
        """Adds to `found` what the dealers send. Returns False if the lease is to be asked for again."""
        if new := [node for node in hands if node not in self._dealers]:
            asked = self._coordinator.dealers.remote(new)
            if not self._wait([asked], [], wanted):
                return False
            self._dealers.update(ray.get(asked))
        hands = {node: hand for node, hand in hands.items() if self._dealers[node] is not None}
        while hands:
            began, size, received = time.monotonic(), self._rate // len(hands), 0
            refs = {node: hand.ask(self._dealers[node], size) for node, hand in hands.items()}
            if not self._wait(refs.values(), refs, wanted, dealers=[self._dealers[node] for node in refs]):
                if time.monotonic() - began >= STALL_SECONDS:
                    self._dealers.update(dict.fromkeys(refs))
                return True
            for node, answer in zip(refs, ray.get(list(refs.values()), timeout=STALL_SECONDS), strict=True):
                if answer is None:
                    return False
                received += len(answer[0]) if isinstance(answer, tuple) else answer.nbytes
                if rows := hands[node].take(answer):
                    found.update(rows)
                    del hands[node]
            seconds = time.monotonic() - began
            if received >= LEAST_RATE // 2 or seconds > 1:  # less says more about the delay than the rate
                self._rate = max(LEAST_RATE, min(int(received / seconds), MOST_GROWTH * self._rate))
            if hands and not wanted():
                return False
        return True

    def _wait(
        self,
        refs: Collection[Any],
        nodes: Collection[str],
        wanted: Callable[[], bool],
        made: bool = False,
        dealers: Collection[Any] = (),
    ) -> bool:
        """Returns whether the objects arrive, before they stall, one of their nodes is lost or they are not wanted.

        `made` says that they exist, so that Ray has forgotten one which it does not know to be ready. A transfer goes
        on when `ray.wait` times out, where after `ray.get` it would start again from nothing.

        `dealers` are those that are making them.
        """

        def ready(timeout: float, here: bool) -> bool:
            return (
                bool(wanted()) and not ray.wait(list(refs), num_returns=len(refs), timeout=timeout, fetch_local=here)[1]
            )

        lost = None  # the coordinator's answer
        for seconds in range(1, STALL_SECONDS + 1):
            if ready(1, here=True):
                return True
            if not wanted() or (made and not ready(0, here=False)):
                break
            if seconds % NUDGE_SECONDS == 0:
                nudge(dealers)
            lost = lost or self._coordinator.has_lost.remote(list(nodes))
            try:
                if ray.get(lost, timeout=0.1):
                    break
            except GetTimeoutError:
                continue
            except ActorUnavailableError:
                pass
            lost = None
        return False
