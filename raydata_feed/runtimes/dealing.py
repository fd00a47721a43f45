"""Sends a trainer its own rows alone, where trainers are on several nodes.

A chunk holds rows of many ranks, so fetching it whole would send it across the network once for each of their nodes. A
dealer on the node that has the chunk cuts out one rank's rows. It is only a saving: any chunk can be fetched whole.
"""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import ray

from raydata_feed.columns.joining import alike
from raydata_feed.columns.origin import Rows
from raydata_feed.control.messages import Span
from raydata_feed.runtimes.stored import storable

DEAL_SECONDS = 30.0


@ray.remote(num_cpus=0, memory=1, max_concurrency=4, enable_task_events=False)  # type: ignore[call-overload]
class FeedDealer:
    def deal(self, cuts: list[tuple[int, int, int]], *chunks: Rows) -> Any:
        return storable(pa.concat_batches(alike([chunks[chunk].slice(start, rows) for chunk, start, rows in cuts])))


class Dealers:
    """A trainer's side."""

    def __init__(self, coordinator: Any):
        self._coordinator, self._here = coordinator, ray.get_runtime_context().get_node_id()
        self._dealers: dict[str, Any] = {}

    def fetch(self, spans: Sequence[Span], wanted: Callable[[], bool]) -> dict[int, Rows]:
        """By their index, the rows of those spans that lie on other nodes and could be dealt."""
        by_node: defaultdict[str, list[int]] = defaultdict(list)
        for index, span in enumerate(spans):
            if span.part.node != self._here:
                by_node[span.part.node].append(index)
        found: dict[int, Rows] = {}
        deadline = time.monotonic() + DEAL_SECONDS
        with contextlib.suppress(ray.exceptions.RayError):
            asked = [(self._ask(node, [spans[i] for i in indices]), indices) for node, indices in by_node.items()]
            for ref, indices in asked:
                while not ray.wait([ref], timeout=1)[0]:
                    if not wanted() or time.monotonic() > deadline:
                        return found
                rows, first = ray.get(ref, timeout=DEAL_SECONDS), 0
                for index in indices:
                    found[index] = rows.slice(first, spans[index].rows)
                    first += spans[index].rows
        return found

    def _ask(self, node: str, spans: list[Span]) -> Any:
        if node not in self._dealers:
            self._dealers[node] = ray.get(self._coordinator.dealer.remote(node), timeout=DEAL_SECONDS)
        refs = {ref: number for number, ref in enumerate(dict.fromkeys(span.part.ref for span in spans))}
        return self._dealers[node].deal.remote([(refs[span.part.ref], span.start, span.rows) for span in spans], *refs)
