"""How much work a feed keeps under way. None of this shapes the order, so it may follow the machine."""

from __future__ import annotations

from dataclasses import dataclass

from raydata_feed.ordering import RULES
from raydata_feed.plan.tuning import TUNING

PREFETCH_BYTES = 128 << 20
PREFETCH_BYTES_A_RANK = 8 << 20
WINDOWS_A_RANK = 2
STORE_SHARE = 0.7  # Ray starts to spill when its store is 80% full


@dataclass(frozen=True)
class Budget:
    trainers: int
    asked: int | None = None  # prefetch_bytes
    store: float = float("inf")  # the bytes of the object stores that readers fill
    local: bool = False
    cores: float = float("inf")  # of the machines that readers run on

    @property
    def prefetch(self) -> int:
        usual = max(PREFETCH_BYTES, PREFETCH_BYTES_A_RANK * self.trainers)
        return self.asked or int(min(usual, self.store / 8))

    @property
    def output_bytes(self) -> int:
        """The chunks that one output of a gather may hold. Ray spends milliseconds on each stored object."""
        # In local mode a batch is a view of its output, and keeps all of it alive.
        return min(self.prefetch // 2, RULES.chunk_bytes if self.local else 4 * RULES.chunk_bytes)

    @property
    def lease_bytes(self) -> int:
        """One rank's rows in a lease."""
        return min(max(TUNING.delivery_bytes, self.prefetch // (2 * self.trainers)), 4 * TUNING.delivery_bytes)

    def windows(self, readers: int, buffers: int, gathers_limit: bool = False) -> int:
        """Windows under way at once for each source, where `buffers` is the sum of their `buffer_bytes`.

        While a window is mixed, it is in memory twice. One reader mixes it, so where that limits the rate, many
        trainers need many windows.
        """
        wanted = max(2 + readers // 8, min(readers, WINDOWS_A_RANK * self.trainers) if gathers_limit else 0)
        return int(max(1, min(wanted, self._room * 0.75 / (2 * buffers))))

    def calls(self, readers: int, share: float = 1) -> int:
        """Calls under way at once for a stage, or for a source that is not shuffled, with this share of memory."""
        return int(max(1, min(max(2, 3 * readers * share), self._room * 0.25 / RULES.call_bytes)))

    def blends(self, readers: int, share: float, call_bytes: int) -> int:
        """Calls under way at once for a mixture, whose latest has `call_bytes`. Large rows make that several calls'."""
        calls = self.calls(readers, share)
        return min(calls, max(2, readers)) if self.local and call_bytes > 2 * RULES.call_bytes else calls

    def calls_a_task(self, readers: int, call_bytes: float, share: float = 1) -> int:
        """The most calls of a stage that share a task, and so one stored object, if each makes `call_bytes`."""
        most = min(4, 16 * share)  # each of a mixture's many sources holds two tasks' rows, however small its share
        if self.local:  # no store bounds the memory, so a task makes no more than one full call does
            return int(max(1, min(most, RULES.call_bytes / call_bytes)))
        return int(max(1, min(most, self._room * 0.25 / (RULES.call_bytes * self.calls(readers)))))

    @property
    def _room(self) -> float:
        return self.store * STORE_SHARE - self.prefetch
