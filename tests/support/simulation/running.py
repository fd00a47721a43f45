"""Runs one schedule. It plays the driver, and the network between the ranks and the real coordinator."""

import asyncio
import gc
from functools import cache
from random import Random

from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.coordinator import Coordinator, Settings
from raydata_feed.errors import FeedError
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.program import Batching
from raydata_feed.plan.steps import Steps
from raydata_feed.protocol.messages import FeedSpec
from raydata_feed.stages.order import Batch
from simulation.clock import Hang, VirtualLoop
from simulation.ranks import FakeRank
from simulation.readers import Cluster
from simulation.schedules import Pass, Schedule

CONNECT_SECONDS = 20
LATEST_SECONDS = 10  # by when any message has arrived


class Run:
    def __init__(self, schedule):
        self.schedule, self._random, self.loop = schedule, Random(f"timing {schedule.seed}"), VirtualLoop()
        self.cluster = Cluster(schedule, self._random, self.delay, self._tell)
        self.ranks = []
        self._positions = _positions(schedule.data) if any(each.resumed_at for each in schedule.passes) else None
        self.calls = []  # (time, method, arguments), as the coordinator got them
        self.states = []  # of the stop, as the coordinator gave them out
        self.error = self.stats = None  # what `join` raised, and the last figures
        self.tasks_left = []
        self._connected, self._closing = set(), None

    def delay(self):
        """Mostly a few milliseconds, sometimes none, and now and then enough for everything else to overtake."""
        chance = self._random.random()
        if chance < 0.2:
            return 0
        return self._random.random() * (0.01 if chance < 0.96 else 0.1 if chance < 0.998 else 3)

    def call(self, method, *args):
        """Like a link's. If the call runs twice, the answer to the first is lost."""
        answer = self.loop.create_future()
        # Ray's actor answers a repeated `connect` itself.
        if method != "connect" and self._random.random() < self.schedule.repeats:
            self.loop.call_later(self.delay() * 3, self._arrive, self.loop.create_future(), method, args)
        self.loop.call_later(self.delay(), self._arrive, answer, method, args)
        return answer

    def checkpoint(self, epoch, row):
        return Checkpoint(epoch, 0, self._positions[epoch * len(self.schedule.data.rows) + row - 1] if row else None)

    def start(self, work):
        """A task that must not fail."""
        task = self.loop.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def _tell(self, place):
        self.start(self._coordinator.hear(place))

    def _arrive(self, answer, method, args):
        self.calls.append((self.loop.time(), method, args))
        self.start(self._serve(answer, method, args))

    async def _serve(self, answer, method, args):
        try:
            result = await getattr(self._coordinator, method)(*args)
            settle = answer.set_result
        except FeedError as error:
            result, settle = error, answer.set_exception
            answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())
        if method == "connect":
            self._connected.add(args[0])
        elif method == "watch":
            self.states.append(result.state)
        self.loop.call_later(self.delay(), lambda: answer.done() or settle(result))

    async def _drive(self):
        schedule, steps = self.schedule, self.schedule.steps
        batching = Batching(Batch(steps.batch, steps.remainder), ())
        spec = FeedSpec(steps, schedule.epochs, batching, {}, Checkpoint(), None, False, True)
        budget = Budget(steps.trainers, schedule.prefetch, local=schedule.local)
        settings = Settings(schedule.data.graph, spec, schedule.readers, budget, 0.1, CONNECT_SECONDS)
        self._coordinator = Coordinator(settings, self.cluster, self.cluster.ask_shuffler)
        self.ranks = [FakeRank(rank, self) for rank in range(steps.trainers)]
        for fault in schedule.faults:
            self.loop.call_later(0 if fault.kind == "rank_never_connects" else fault.time, self._strike, fault)
        # A rank that loads a checkpoint after its last epoch is at work again, so the first join may end early.
        await asyncio.wait([self.start(self._join()), *(rank.task for rank in self.ranks)])
        await self._join()
        await self._close()
        await asyncio.sleep(LATEST_SECONDS)
        self.stats = await self._coordinator.stats()

    async def _join(self):
        try:
            await self._coordinator.join(None, patient=True)
        except FeedError as error:
            self.error = error

    def _close(self):
        async def close():
            await self._coordinator.end()
            await self._coordinator.close()

        self._closing = self._closing or self.start(close())
        return self._closing

    def _strike(self, fault):
        if self._closing is not None:
            return
        rank = self.ranks[fault.rank]
        match fault.kind:
            case "kill_reader" | "lose_outputs" | "lose_node":
                getattr(self.cluster, fault.kind)()
            case "resize":
                self.call("resize", self._random.randint(1, 4))
            case "driver_stops":
                self.call("request_stop", None, False)
            case "driver_fails":
                self.call("request_stop", FeedError("the driver failed"), True)
            case "rank_stops":
                rank.request_stop()
            case "rank_leaves":
                rank.leave()
            case "rank_fails":
                rank.interruption = FeedError("a trainer failed")
            case "rank_dies" if fault.rank in self._connected:
                rank.end("died")
                self.loop.call_later(self.delay() * 10, self._coordinator.lose, fault.rank)
            case "rank_never_connects":
                rank.end("absent")
            case "feed_closes":
                self._close()


def run(schedule):
    """Goes on until the loop is idle, so that a task which is left then would have waited for ever."""
    this = Run(schedule)
    loop, collecting = this.loop, gc.isenabled()
    gc.disable()  # the pool holds outputs weakly, so a collection could change what happens
    driver = this.start(this._drive())
    try:
        loop.run_forever()
    except Hang as hang:
        this.tasks_left = [task.get_coro().__qualname__ for task in asyncio.all_tasks(loop)]
        if not (driver.done() and hang.idle):
            raise Hang(f"{hang}, with these tasks: {sorted(this.tasks_left)}") from None
    finally:
        loop.abandon()
        if collecting:
            gc.enable()
    return this


@cache
def _positions(data):
    """The position after each row of two epochs, from an undisturbed run."""
    return run(Schedule(0, data, Steps(1, 1, "keep"), 2, (Pass(0), Pass(1)))).ranks[0].positions
