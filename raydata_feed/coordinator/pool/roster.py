"""Which readers the pool has: hires them, replaces one that dies, and lets some go."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from raydata_feed.coordinator.pool.jobs import Member
from raydata_feed.coordinator.waiting import Signal, spawn
from raydata_feed.errors import FeedError
from raydata_feed.protocol.reader import Crew, ReaderLost
from raydata_feed.reader.tasks.diagnose import Ping

LATE_SECONDS = 10.0
PULSE_SECONDS = 2.0  # how often an idle reader is asked whether it lives
FAILED_STARTS, FAILED_FIRST_STARTS = 24, 6  # in a row, of one reader: once any has started, and before that


class Roster:
    def __init__(
        self,
        crew: Crew,
        size: int,
        fail: Callable[[FeedError], None],
        patience: float | None,
        ready: Callable[[], None],
    ):
        """`fail` is told if readers cannot be started, or if none has been running for `patience` seconds.

        `ready` is called whenever one has started.
        """
        self._crew, self._fail, self._patience, self._ready = crew, fail, patience, ready
        self._any_started = False
        self._leaving: set[Member] = set()  # they finish the tasks that they have
        self.surveyor: Member | None = None  # the reader that made the survey
        self.lost = 0
        self.changed = Signal()
        self.members = [self._hire(late=False) for _ in range(size)]

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def on_one_node(self) -> bool:
        return len({member.host and member.host.node for member in self.members}) == 1

    def owner(self, lane: int) -> Member:
        owner = self.members[lane % self.size]
        if owner.late and owner.host is None:
            others = [member for member in self.members if member.host is not None]
            return others[lane // self.size % len(others)] if others else owner
        return owner

    async def started(self) -> None:
        """Waits for the readers that are starting, unless they are late."""
        await self.changed.until(lambda: all(each.host or each.late for each in self.members), LATE_SECONDS)

    async def resize(self, size: int) -> None:
        self.members += [self._hire(late=False) for _ in range(size - self.size)]
        # The surveyor stays, since it may hold a live source's tap.
        leaving = [member for member in reversed(self.members) if member is not self.surveyor][: self.size - size]
        for member in leaving:
            self.members.remove(member)
            self._leaving.add(member)
            member.gone = True
            member.release_queue()
            spawn(self._dismiss(member))
        await self.started()

    async def _dismiss(self, member: Member) -> None:
        await self.changed.until(lambda: not member.running)
        member.worker.stop()
        self._leaving.discard(member)

    def close(self) -> None:
        for member in (*self.members, *self._leaving):
            member.gone = True
            member.worker.stop()

    def _hire(self, late: bool, failures: int = 0) -> Member:
        member = Member(self._crew.hire(), late)
        waiting = spawn(self._wait_for(member))
        spawn(self._start(member, failures)).add_done_callback(lambda _: waiting.cancel())
        return member

    async def _wait_for(self, member: Member) -> None:
        """Runs while a reader starts, which may take for ever if others hold the resources that it needs."""
        alone = 0.0
        while not member.gone:
            await asyncio.sleep(pause := min(LATE_SECONDS, self._patience or LATE_SECONDS))
            member.late = True
            if any(other.host for other in self.members):
                alone = 0.0
                member.release_queue()
            elif self._patience is not None and (alone := alone + pause) >= self._patience:
                message = (
                    f"no reader could start within {self._patience:g} s. Others hold the reader_resources that they "
                    "need, or their nodes are gone: see `ray status`, or raise connect_timeout="
                )
                self._fail(FeedError(message))
                return

    async def _start(self, member: Member, failures: int) -> None:
        try:
            member.host = await member.worker.start()
            self._any_started = True
            self.changed.notify()
            self._ready()
            spawn(self._feel_pulse(member))
        except ReaderLost as error:
            if failures + 1 >= (FAILED_STARTS if self._any_started else FAILED_FIRST_STARTS):
                self._fail(FeedError(f"a reader died {failures + 1} times while it started: {error}"))
            elif not member.gone:
                self.replace(member, failures + 1)
        except FeedError as error:
            self._fail(error)

    async def _feel_pulse(self, member: Member) -> None:
        try:
            while not member.gone:
                if not member.running:
                    await member.worker.run(Ping(), [])
                await asyncio.sleep(PULSE_SECONDS)
        except ReaderLost:
            if not member.gone:
                self.replace(member)

    def replace(self, member: Member, failures: int = 0) -> None:
        self.lost += 1
        member.gone = True
        member.worker.stop()
        self.members[self.members.index(member)] = self._hire(late=True, failures=failures)
        member.release_queue()
