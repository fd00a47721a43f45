"""How far a window is divided, and how many are under way."""

import numpy as np
import pytest
from feeding import on_every_rank

import raydata_feed as rf
from raydata_feed.coordinator.budget import Budget
from raydata_feed.coordinator.sharing import ReadCost


def test_readers_beyond_the_cores_count_only_while_they_wait_for_storage():
    assert ReadCost(1.0, 0.9).useful_readers(16, cores=2) == 2
    assert ReadCost(1.0, 0.9).useful_readers(16, cores=64) == 16
    assert ReadCost(8.0, 0.2).useful_readers(16, cores=2) == 16


def test_readers_that_wait_only_for_each_other_fall_back():
    useful = 64
    for _ in range(5):
        useful = ReadCost(useful / 2, 1.0).useful_readers(64, cores=2)
    assert useful == 2


@pytest.mark.parametrize(
    ("seconds", "readers", "windows", "tasks"), [(5, 16, 16, 1), (5, 16, 4, 8), (0.07, 16, 4, 3), (0.01, 16, 4, 1)]
)
def test_a_window_is_divided_only_for_idle_readers_and_into_tasks_worth_sending(seconds, readers, windows, tasks):
    assert ReadCost(seconds, seconds).tasks(readers, windows) == tasks


def test_more_trainers_get_more_windows_as_far_as_the_store_has_room():
    buffer = 128 << 20
    assert Budget(1).windows(16, buffer, gathers_limit=True) == Budget(8).windows(16, buffer) == 4
    assert Budget(8).windows(16, buffer, gathers_limit=True) == 16
    assert Budget(8, store=2 << 30).windows(16, buffer, gathers_limit=True) == 3


def test_wide_batches_of_several_ranks_are_each_their_own(mode):
    values = np.arange(64 * 20_000, dtype=np.int32).reshape(64, -1)
    data = rf.from_arrays({"x": values.copy()}).shuffle(buffer_bytes=2 << 20).batch(3)

    def spoil_and_keep(loader):
        kept = []
        for _ in loader.epochs():
            for batch in loader:
                kept.append(np.negative(batch["x"], out=batch["x"]))
        return kept

    with rf.Feed(data, mode=mode, trainers=2, readers=2, epochs=3) as feed:
        rows = -np.concatenate([batch for kept in on_every_rank(feed, spoil_and_keep) for batch in kept])
    assert np.array_equal(rows[rows[:, 0].argsort()], values.repeat(3, axis=0))
