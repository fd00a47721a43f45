"""The real planner, shuffler and coordinator at cluster scale, with simulated readers and trainers.

Everything shares one thread and no call crosses a process, so the CPU figure includes the simulation, and not Ray.
"""

import argparse
import asyncio
import json
import random
import resource
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.formats.source import Shards
from raydata_feed.loader.client import DELIVERIES_AHEAD
from raydata_feed.ordering import RULES
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.program import Batching, Graph, ReadNode
from raydata_feed.plan.shuffler import Shuffler
from raydata_feed.plan.sizes import PlanSizes, Survey
from raydata_feed.plan.steps import Steps
from raydata_feed.plan.windows import Estimate, lay_out
from raydata_feed.protocol.messages import FeedSpec, Point, Progress
from raydata_feed.protocol.reader import Host, Outcome
from raydata_feed.reader.reader import Task
from raydata_feed.reader.tasks.gather import Gather
from raydata_feed.reader.tasks.read import Hold, Piece, Pieces, Read
from raydata_feed.reader.tasks.survey import MakeSurvey
from raydata_feed.stages.order import Batch, Shuffle

BUFFER_BYTES = RULES.buffer_bytes
RECORD, DECODED = 608, 268  # bytes of a clicks row
READER_ROWS_PER_SECOND = 1_500_000
GATHER_ROWS_PER_SECOND = 4_500_000


@dataclass(frozen=True)
class Scale:
    files: int = 100_000
    terabytes: float = 100
    readers: int = 64
    trainers: int = 1024
    batch: int = 256
    steps_per_second: float = 10
    seconds: float = 30


class SimulatedReader:
    """Answers with the counts that a real reader would, after the time that it would take."""

    def __init__(self, survey: Survey, calls: Counter[str]):
        self._survey, self._calls, self._free_at = survey, calls, 0.0

    async def start(self) -> Host:
        return Host(0, f"node of {id(self)}")

    def run(self, task: Task, inputs: Sequence[Any]) -> asyncio.Future[Any]:
        self._calls["reader"] += 1
        counts, seconds = [], 0.0
        value: Any = self._survey if isinstance(task, MakeSurvey) else None
        if isinstance(task, Read | Hold):
            task = task.read if isinstance(task, Hold) else task
            rows = [share.lane.size // RECORD for share in task.shares]
            counts, value = [sum(rows)], Pieces([Piece(count, count * DECODED, False) for count in rows], {})
            seconds = counts[0] / READER_ROWS_PER_SECOND
        elif isinstance(task, Gather):
            counts = [min(task.output_rows, task.rows - row) for row in range(0, task.rows, task.output_rows)]
            seconds = task.rows / GATHER_ROWS_PER_SECOND
        loop = asyncio.get_running_loop()
        answer, outcome = loop.create_future(), Outcome(counts, [count * DECODED for count in counts], value)
        self._free_at = max(self._free_at, loop.time()) + seconds
        loop.call_at(self._free_at, lambda: answer.done() or answer.set_result((outcome, counts)))
        return answer

    def stop(self) -> None:
        pass


class Simulation:
    def __init__(self, scale: Scale):
        self.scale, self.calls = scale, Counter[str]()
        self.steps = self.late = 0
        self.began = time.perf_counter()
        self.planned = 0.0
        sizes = np.random.default_rng(0).uniform(0.5, 1.5, scale.files) * scale.terabytes * 1e12 / scale.files
        shards = Shards([], sizes.astype(np.int64), np.zeros(scale.files, np.bool_))
        layout = lay_out(shards, Estimate(RECORD, DECODED, 0, 0), BUFFER_BYTES, RULES)
        self._survey = Survey(PlanSizes((layout,), (1,)), ((),), None, {}, shards.sizes.sum() / RECORD)
        root = ReadNode(0, 0, Shuffle(0, BUFFER_BYTES), None)
        graph = Graph(root, ((shards.sizes, shards.streamed),), BUFFER_BYTES, False, False, None)
        batching = Batching(Batch(scale.batch, None), ())
        spec = FeedSpec(Steps(scale.batch, scale.trainers, "keep"), None, batching, {}, Checkpoint(), None, False, True)
        self._shuffler = Shuffler(graph.shards)
        settings = Settings(graph, spec, scale.readers, Budget(scale.trainers), 0.1, None)
        self.coordinator = Coordinator(settings, self, self._ask_shuffler)

    def create(self) -> SimulatedReader:
        return SimulatedReader(self._survey, self.calls)

    async def live_nodes(self) -> Collection[str]:
        return {"simulated"}

    async def _ask_shuffler(self, method: Any, *args: Any) -> Any:
        self.calls["shuffler"] += 1
        answer = method(self._shuffler, *args)
        self.planned = self.planned or time.perf_counter() - self.began
        return answer

    async def train(self, rank: int) -> None:
        """Holds as many leases as a loader does, and takes each one's steps at the given rate."""
        point, ends = Point(0, 0, 0), deque[float]()
        while True:
            lease = await self.coordinator.lease(rank, point, [])
            assert lease is not None and lease.rank_rows is not None
            self.calls["lease"] += 1
            point, now = point._replace(step=point.step + lease.rank_rows.count), time.monotonic()
            self.steps += lease.rank_rows.count
            self.late += bool(ends) and now > ends[-1]
            ends.append(max(now, ends[-1] if ends else now) + lease.rank_rows.count / self.scale.steps_per_second)
            if len(ends) >= DELIVERIES_AHEAD:
                await asyncio.sleep(ends.popleft() - now)

    async def watch(self, rank: int) -> None:
        await asyncio.sleep(random.random())
        for number in range(1 << 62):
            self.calls["watch"] += 1
            await self.coordinator.watch(rank, Progress(number, Point(0, 0, 0), False, False, 1, 0, 1, {}, []), 0)

    async def publish(self) -> None:
        while True:
            await asyncio.sleep(2)
            await self.coordinator.stats(exact=False)


async def simulate(scale: Scale) -> dict[str, float]:
    simulation = Simulation(scale)
    while not simulation.planned:
        await asyncio.sleep(0.001)
    figures = {
        "first_window_seconds": simulation.planned,
        "first_window_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    for rank in range(scale.trainers):
        await simulation.coordinator.connect(rank)
    works = [work(rank) for rank in range(scale.trainers) for work in (simulation.train, simulation.watch)]
    tasks = [asyncio.create_task(work) for work in [*works, simulation.publish()]]
    await asyncio.sleep(scale.seconds / 2)  # for the buffers to fill
    simulation.calls.clear()
    simulation.steps = simulation.late = 0
    wall, cpu = time.perf_counter(), time.process_time()
    await asyncio.sleep(scale.seconds)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    for task in tasks:
        task.result() if task.done() else task.cancel()
    return figures | {
        "cores": cpu / wall,
        "steps_per_second": simulation.steps / scale.trainers / wall,
        "late_leases": simulation.late,
        **{f"{kind}_calls_per_second": count / wall for kind, count in simulation.calls.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in vars(Scale()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    figures = asyncio.run(simulate(Scale(**vars(parser.parse_args()))))
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
