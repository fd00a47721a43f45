"""An event loop with virtual time, on which the same seed always gives the same run."""

import asyncio
import contextlib
import itertools


class Hang(AssertionError):
    """The loop has nothing left to do, or has gone on for too long."""

    def __init__(self, message, idle=False):
        super().__init__(message)
        self.idle = idle


class _Task(asyncio.Task):
    """It hashes by its number, so that a set of tasks has the same order in every run."""

    def __init__(self, coroutine, loop, number):
        self.number = number
        super().__init__(coroutine, loop=loop)

    def __hash__(self):
        return self.number


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector: where a real loop would sleep, it moves its clock."""

    LIMIT_SECONDS = 300  # watches and pings keep a feed that hangs from ever being idle
    LIMIT_TURNS = 50_000  # and one that spins never moves the clock

    def __init__(self):
        super().__init__()
        self._selector, self._now, self._turns = self, 0.0, 0
        self._numbers = itertools.count()
        self._errors = []  # of callbacks and of tasks that nobody awaits, which a loop would only log
        self.set_exception_handler(lambda _, context: self._errors.append(context))

    def time(self):
        return self._now

    def create_task(self, coro, **_):
        return _Task(coro, self, next(self._numbers))

    def select(self, timeout):
        if self._errors:
            raise AssertionError(self._errors[0]["message"]) from self._errors[0].get("exception")
        if timeout is None:
            raise Hang("nothing is left to happen", idle=True)
        self._now, self._turns = self._now + timeout, self._turns + 1
        if self._now > self.LIMIT_SECONDS or self._turns > self.LIMIT_TURNS:
            raise Hang(f"still going after {self._now:.0f} s and {self._turns} turns of the loop")
        return ()

    def abandon(self):
        """Ends whatever is left, which a failed run must not leave to the next."""
        self._now = self._turns = 0
        self._scheduled.clear()
        self.set_exception_handler(lambda *_: None)
        self._errors.clear()
        if tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(AssertionError):
                self.run_forever()
        self.close()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
