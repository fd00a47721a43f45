"""Tells the coordinator of lost nodes.

Ray declares a silent node dead after a minute, but leaves the calls that were under way to it open for five more.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from raydata_feed.coordinator.waiting import spawn
from raydata_feed.errors import FeedError
from raydata_feed.runtimes.ray.silence import Silence, join_address

POLL_SECONDS = 1.0


class NodeLost(Exception):
    """Ray has declared the node dead."""


class NodeWatch:
    """It runs on the coordinator's event loop."""

    def __init__(self) -> None:
        self._deaths: defaultdict[str | None, asyncio.Future[None]] = defaultdict(asyncio.Future)  # by node

    def is_lost(self, node: str) -> bool:
        return self._deaths[node].done()

    async def unless_lost(self, work: Coroutine[Any, Any, None], node: str) -> None:
        """Does the work, and ends it at once if the node is lost."""
        task = spawn(work)
        await asyncio.wait([task, self._deaths[node]], return_when=asyncio.FIRST_COMPLETED)
        task.cancel()

    async def result(self, ref: Any, node: str | None) -> Any:
        """Awaits an object that depends on a node, if that is known. Raises NodeLost."""
        reply = asyncio.wrap_future(ref.future())
        try:
            await asyncio.wait([reply, self._deaths[node]], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                raise NodeLost(f"its node, {node}, was lost")
            return reply.result()
        finally:
            reply.cancel()

    async def run(self, fail: Callable[[FeedError], None]) -> None:
        """`fail` is told if the head is lost, without which no reader or row can be replaced."""
        head = ray.get_runtime_context().gcs_address
        while True:
            nodes, silence = spawn(asyncio.to_thread(ray.nodes)), Silence()
            while not (await asyncio.wait([nodes], timeout=1))[0]:
                if reason := await asyncio.to_thread(silence.check, [head]):
                    message = "the head of the Ray cluster is gone. Start the feed again with resume= and a checkpoint"
                    fail(FeedError(f"{message}.\n{reason}"))
                    return
            for node in [] if nodes.exception() else nodes.result():
                if not node["Alive"] and not self.is_lost(node["NodeID"]):
                    self._deaths[node["NodeID"]].set_result(None)
            await asyncio.sleep(POLL_SECONDS)


def raylet_address() -> str:
    """Where the raylet of this process's node listens."""
    here = ray.get_runtime_context().get_node_id()
    (node,) = [node for node in ray.nodes() if node["NodeID"] == here]  # type: ignore[no-untyped-call]
    return join_address(node["NodeManagerAddress"], node["NodeManagerPort"])
