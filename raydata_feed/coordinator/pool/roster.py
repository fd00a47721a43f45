"""Which readers the pool has: starts them, replaces one that dies, and lets some go."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from raydata_feed.coordinator.pool.jobs import ReaderSlot, release
from raydata_feed.coordinator.waiting import Signal, spawn
from raydata_feed.errors import FeedError
from raydata_feed.protocol.reader import ReaderFactory, ReaderLost
from raydata_feed.reader.tasks.diagnose import Ping

LATE_SECONDS = 10.0
PING_SECONDS = 2.0  # how often an idle reader is asked whether it lives
FAILED_STARTS, FAILED_FIRST_STARTS = 24, 6  # in a row, of one reader: once any has started, and before that


class Roster:
    def __init__(
        self,
        factory: ReaderFactory,
        size: int,
        fail: Callable[[FeedError], None],
        patience: float | None,
        ready: Callable[[], None],
    ):
        """`fail` is told if readers cannot be started, or if none has been running for `patience` seconds.

        `ready` is called whenever one has started.
        """
        self._factory, self._fail, self._patience, self._ready = factory, fail, patience, ready
        self._any_started = False
        self._leaving: set[ReaderSlot] = set()  # they finish the tasks that they have
        self.surveyor: ReaderSlot | None = None  # the reader that made the survey
        self.reserved: list[ReaderSlot] = []  # they run only the tasks that are sent to them by name
        self.lost = 0
        self.changed = Signal()
        self.slots = [self._create(late=False) for _ in range(size)]

    @property
    def size(self) -> int:
        return len(self.slots)

    @property
    def on_one_node(self) -> bool:
        return len({slot.host and slot.host.node for slot in self.slots}) == 1

    def owner(self, lane: int) -> ReaderSlot:
        owner = self.slots[lane % self.size]
        if owner.late and owner.host is None:
            others = [slot for slot in self.slots if slot.host is not None]
            return others[lane // self.size % len(others)] if others else owner
        return owner

    async def started(self) -> None:
        """Waits for the readers that are starting, unless they are late."""
        await self.changed.until(lambda: all(each.host or each.late for each in self.slots), LATE_SECONDS)

    async def resize(self, size: int) -> None:
        self.slots += [self._create(late=False) for _ in range(size - self.size)]
        # The surveyor stays, since it may hold a live source's tap.
        leaving = [slot for slot in reversed(self.slots) if slot is not self.surveyor][: self.size - size]
        for slot in leaving:
            self.slots.remove(slot)
            self._leaving.add(slot)
            slot.gone = True
            release(slot.queue)
            spawn(self._dismiss(slot))
        await self.started()

    def renew(self, size: int) -> None:
        """Replaces all readers at once. The old ones are reserved until they are let go."""
        old, self.slots = self.slots, [self._create(late=False) for _ in range(size)]
        self.reserved += old
        for slot in old:
            release(slot.queue)

    def let_go(self, slot: ReaderSlot) -> None:
        """Of a reserved reader that has been stopped. Others run its unfinished tasks."""
        self.reserved.remove(slot)
        slot.gone = True
        release(slot.queue)

    async def _dismiss(self, slot: ReaderSlot) -> None:
        await self.changed.until(lambda: not slot.running)
        slot.handle.stop()
        self._leaving.discard(slot)

    def close(self) -> None:
        for slot in (*self.slots, *self.reserved, *self._leaving):
            slot.gone = True
            slot.handle.stop()

    def _create(self, late: bool, failures: int = 0) -> ReaderSlot:
        slot = ReaderSlot(self._factory.create(), late)
        waiting = spawn(self._wait_for(slot))
        spawn(self._start(slot, failures)).add_done_callback(lambda _: waiting.cancel())
        return slot

    async def _wait_for(self, slot: ReaderSlot) -> None:
        """Runs while a reader starts, which may take for ever if others hold the resources that it needs."""
        alone = 0.0
        while not slot.gone:
            await asyncio.sleep(pause := min(LATE_SECONDS, self._patience or LATE_SECONDS))
            slot.late = True
            if any(other.host for other in self.slots):
                alone = 0.0
                release(slot.queue)
            elif self._patience is not None and (alone := alone + pause) >= self._patience:
                message = (
                    f"no reader could start within {self._patience:g} s. Others hold the reader_resources that they "
                    "need, or their nodes are gone: see `ray status`, or raise connect_timeout="
                )
                self._fail(FeedError(message))
                return

    async def _start(self, slot: ReaderSlot, failures: int) -> None:
        try:
            slot.host = await slot.handle.start()
            self._any_started = True
            self.changed.notify()
            self._ready()
            spawn(self._ping_while_idle(slot))
        except ReaderLost as error:
            if failures + 1 >= (FAILED_STARTS if self._any_started else FAILED_FIRST_STARTS):
                self._fail(FeedError(f"a reader died {failures + 1} times while it started: {error}"))
            elif not slot.gone:
                self.replace(slot, failures + 1)
        except FeedError as error:
            self._fail(error)

    async def _ping_while_idle(self, slot: ReaderSlot) -> None:
        try:
            while not slot.gone:
                if not slot.running:
                    await slot.handle.run(Ping(), [])
                await asyncio.sleep(PING_SECONDS)
        except ReaderLost:
            if not slot.gone:
                self.replace(slot)

    def replace(self, slot: ReaderSlot, failures: int = 0) -> None:
        self.lost += 1
        slot.gone = True
        slot.handle.stop()
        self.slots[self.slots.index(slot)] = self._create(late=True, failures=failures)
        release(slot.queue)
