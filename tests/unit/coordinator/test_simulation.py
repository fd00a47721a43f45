"""The real coordinator keeps its promises under thousands of drawn schedules. See tests/support/simulation/.

SIMULATION_SEEDS=123 replays one schedule, and SIMULATION_SEEDS=2000:100000 tries more of them.
"""

import os
from collections import Counter
from dataclasses import replace

import pytest
from simulation import promises
from simulation.clock import Hang
from simulation.running import run
from simulation.schedules import FAILURES, HARMLESS, STOPS, Fault, draw

from raydata_feed.coordinator.coordinator import Coordinator

FIRST, _, STOP = os.environ.get("SIMULATION_SEEDS", "0:2000").partition(":")
SEEDS = range(int(FIRST), int(STOP) if STOP else int(FIRST) + 1)
SEEDS_A_TEST = 250


@pytest.mark.parametrize("first", SEEDS[::SEEDS_A_TEST])
def test_the_promises_hold_whatever_the_schedule(first):
    for seed in range(first, min(first + SEEDS_A_TEST, SEEDS.stop)):
        try:
            promises.check(run(draw(seed)))
        except Exception as error:
            error.add_note(f"Replay it with SIMULATION_SEEDS={seed}\n{draw(seed)}")
            raise


def test_a_seed_replays_the_same_calls_at_the_same_times():
    def calls(seed):
        return repr(run(draw(seed)).calls)

    first = [calls(seed) for seed in range(150)]
    assert [calls(seed) for seed in reversed(range(150))] == first[::-1]
    assert len(set(first)) == 150


def test_the_schedules_reach_every_fault_and_every_ending():
    runs = [run(draw(seed)) for seed in range(250)]
    assert {fault.kind for each in runs for fault in each.schedule.faults} == {*HARMLESS, *STOPS, *FAILURES}
    endings = {rank.ending for each in runs for rank in each.ranks}
    names = {ending if isinstance(ending, str) else type(ending).__name__ for ending in endings}
    assert names == {"finished", "stopped", "left", "died", "absent", "FeedError", "DataError", "TrainerLost"}
    calls = Counter(
        "lost rows" if method == "lease" and args[2] else method for each in runs for _, method, args in each.calls
    )
    assert min(calls[name] for name in ("lost rows", "seek", "resize", "request_stop")) >= 10
    assert sum(each.stats["readers_lost"] for each in runs) >= 100


def test_a_stop_that_is_never_announced_is_a_hang(monkeypatch):
    async def ignore(self, error, urgent):
        pass

    monkeypatch.setattr(Coordinator, "request_stop", ignore)
    schedule = draw(0)
    with pytest.raises(Hang, match=r"FakeRank\._live"):
        run(replace(schedule, steps=replace(schedule.steps, trainers=1), faults=(Fault(0, "rank_stops", 0),)))
