"""A queue's rules, with no lock, no waiting and no Ray.

- An enqueue's items wait in line under a ticket, and are admitted in order as there is room. Closing stops new
  enqueues, but not those in line.
- A take gets all its items at once or none, so a caller that gives up or dies while it waits holds nothing.
- A take of more than the queue can hold stretches the capacity while it waits.
- A feed borrows items, and settles those that it has used up. The others come back to their old places, even if the
  queue is closed or full. Nothing is admitted while it is over its capacity, so it is over by at most its loans.
- `version` grows with every change that could end a wait.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate, TypeAlias

from raydata_feed.errors import QueueClosed
from raydata_feed.protocol.coordinator import P, T

Method: TypeAlias = Callable[Concatenate["QueueState", P], T]
_Item: TypeAlias = tuple[int, bytes]  # with its place in the order of admission


@dataclass
class _Loan:
    """What one feed has borrowed. Each of its epochs is a round, whose items are numbered from 0."""

    round: int = 0
    count: int = 0
    items: dict[int, _Item] = field(default_factory=dict)  # by number
    kept: list[_Item] = field(default_factory=list)  # from earlier rounds, until the loan ends


class QueueState:
    def __init__(self, capacity: int, keep: int = 0, rng: random.Random | None = None):
        """While open, it holds `keep` items back. With `rng` they leave in random order."""
        self.version = 0
        self._capacity = self._room = capacity
        self._keep, self._rng = keep, rng
        self._items: list[_Item] | deque[_Item] = [] if rng else deque()
        self._admitted = 0
        self._loans: dict[str, _Loan] = {}  # by borrower
        self._line: dict[int, deque[bytes]] = {}
        self._cancelled: dict[int, int] = {}
        self._layout: str | None = None
        self._closed = False

    def size(self) -> int:
        return len(self._items)

    def offer(self, ticket: int, items: list[bytes], layout: str | None) -> bool:
        """Puts items in line, and returns whether all were admitted."""
        if self._closed:
            raise QueueClosed("the queue is closed, so nothing more can be enqueued")
        if not items:
            return True
        if self._layout not in (None, layout):
            raise ValueError(
                f"the item is {layout}, but the queue's first item was {self._layout}. Give every item the same form, "
                "with None for a missing value, and mark the end with close()"
            )
        self._layout = layout
        self._line[ticket] = deque(items)
        self._admit()
        return self.settled(ticket)

    def settled(self, ticket: int) -> bool:
        """Whether an offer has left the line, admitted or cancelled."""
        return ticket not in self._line

    def withdraw(self, ticket: int) -> tuple[int, bool]:
        """Ends an offer. Returns how many of its items were never admitted, and whether closing cancelled them."""
        if ticket in self._cancelled:
            return self._cancelled.pop(ticket), True
        return len(self._line.pop(ticket, ())), False

    def take(self, least: int, most: int, rest: bool) -> list[bytes] | None:
        """Removes `least` to `most` items, or returns None for now. With `rest`, a closed queue may give fewer."""
        taken = self._take(least, most, rest)
        return None if taken is None else [packed for _, packed in taken]

    def open_loan(self, borrower: str) -> None:
        self._loans[borrower] = _Loan()

    def has_loan(self, borrower: str) -> bool:
        return borrower in self._loans

    def lend(self, borrower: str, round: int, most: int) -> list[bytes]:
        """Up to `most` items, or none for now. Raises QueueClosed if no more will come in this round."""
        loan = self._loans.get(borrower)
        if loan is None or loan.round != round:
            raise QueueClosed("the loan has ended")
        taken = self._take(1, most, True) or []
        loan.items.update(enumerate(taken, loan.count))
        loan.count += len(taken)
        return [packed for _, packed in taken]

    def settle(self, borrower: str, numbers: list[int]) -> None:
        """Forgets items of the current round."""
        if (loan := self._loans.get(borrower)) is not None:
            for number in numbers:
                loan.items.pop(number, None)

    def renew_loan(self, borrower: str, keep: list[int]) -> None:
        """Takes back what is not settled, except `keep`, and begins the next round."""
        if (loan := self._loans.get(borrower)) is not None:
            kept = [loan.items.pop(number) for number in keep if number in loan.items]
            self._loans[borrower] = _Loan(loan.round + 1, kept=loan.kept + kept)
            self._put_back(list(loan.items.values()))

    def end_loan(self, borrower: str) -> None:
        """Takes back all that is not settled."""
        if (loan := self._loans.pop(borrower, None)) is not None:
            self._put_back([*loan.kept, *loan.items.values()])

    def relax(self) -> None:
        """Undoes a stretch. Any take that still needs it wakes, and stretches again."""
        if self._room != self._capacity:
            self._room = self._capacity
            self.version += 1

    def close(self, cancel: bool) -> None:
        self._closed = True
        if cancel:
            self._cancelled.update((ticket, len(items)) for ticket, items in self._line.items())
            self._line.clear()
        self.version += 1

    def _put_back(self, items: list[_Item]) -> None:
        self._items = type(self._items)(sorted([*items, *self._items]))
        self.version += 1

    def _take(self, least: int, most: int, rest: bool) -> list[_Item] | None:
        keep = 0 if self._closed else self._keep
        self._room = max(self._room, least + keep)
        self._admit()
        count = min(most, len(self._items) - keep)
        if count < least and not self._closed:
            return None
        self.relax()
        if count < (1 if rest else least):
            left = f"holds {count} of the {least} items asked for. dequeue_up_to takes them" if count else "is empty"
            raise QueueClosed(f"the queue is closed, and {left}")
        taken = [self._pop() for _ in range(count)]
        self._admit()
        return taken

    def _admit(self) -> None:
        while self._line and len(self._items) < self._room:
            ticket, items = next(iter(self._line.items()))
            count = min(len(items), self._room - len(self._items))
            self._items.extend((self._admitted + index, items.popleft()) for index in range(count))
            self._admitted += count
            if not items:
                del self._line[ticket]
            self.version += 1

    def _pop(self) -> _Item:
        items = self._items
        if isinstance(items, deque):
            return items.popleft()
        assert self._rng is not None
        index = self._rng.randrange(len(items))
        items[index], items[-1] = items[-1], items[index]
        return items.pop()
