"""Feeding from Python: items, generators and queues."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest
from feeding import order, run, sequence

import raydata_feed as rf


def counting():
    reused = np.zeros(2, np.int32)
    for id in range(3000):
        reused[:] = id
        yield {"id": id, "pair": reused}


def test_items():
    assert list(rf.from_items([{"a": 1, "b": "x"}, {"b": None, "a": 2}])) == [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
    assert list(rf.from_items(["x", "y"])) == [{"item": "x"}, {"item": "y"}]
    assert list(rf.from_items([]).batch(2)) == []
    with pytest.raises(TypeError, match="Make it a dict"):
        rf.from_items([(1, 2.5)])
    with pytest.raises(TypeError, match="no column names"):
        rf.from_arrays((np.ones(2), np.ones(2)))


def test_a_generator_may_reuse_an_array_within_a_tuple():
    data = rf.from_generator(lambda: ({"id": (row["pair"],)} for row in counting())).take(3)
    assert [row["id"].tolist() for row in data] == [[[id, id]] for id in range(3)]


def test_a_generator_runs_once_an_epoch(mode):
    data = rf.from_generator(counting).skip(1).filter(lambda row: row["id"] % 2).batch(32)
    assert sequence(run(data, "pair", mode=mode, epochs=2, trainers=2, readers=2)) == [
        (epoch, [id, id]) for epoch in range(2) for id in range(1, 3000, 2)
    ]


def test_a_shuffled_generator_has_one_order():
    data = rf.from_generator(counting).shuffle(seed=1, buffer_bytes=8000)
    ids = order(data, epochs=2, readers=1)
    assert ids == order(data, epochs=2, readers=3)
    assert sorted(ids[:3000]) == sorted(ids[3000:]) == list(range(3000)) != ids[:3000] != ids[3000:]


def test_no_row_is_used_up_by_a_sample():
    once = iter(range(100))
    assert order(rf.from_generator(lambda: once).map(lambda row: row), epochs=2, column="item") == list(range(100))


def test_an_endless_generator_is_closed():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    assert order(rf.from_generator(endless).take(3), column="item") == [0, 1, 2]
    assert closed.wait(10)


def test_a_generators_error_comes_after_its_rows():
    def failing():
        yield from range(5)
        raise OSError("the camera is unplugged")

    with rf.load(rf.from_generator(failing).batch(1)) as loader:
        with pytest.raises(rf.FeedError, match=r"(?s)in failing.*unplugged"):
            list(loader)
        assert loader.step == 5


def test_a_queue_gives_each_batch_as_soon_as_it_is_whole(mode):
    queue = rf.FIFOQueue(4)
    with rf.load(rf.from_queue(queue).map(lambda row: row).batch(2), mode=mode, readers=1, timeout=60) as loader:
        batches = iter(loader)
        for first in (0, 2, 4):
            queue.enqueue_many([first, first + 1])
            assert next(batches)["item"].tolist() == [first, first + 1]
        queue.enqueue(6)
        queue.close()
        assert [batch["item"].tolist() for batch in batches] == [[6]]
        assert loader.epoch_complete


def test_what_cannot_be_replayed_says_so():
    data = rf.from_generator(counting).batch(2)
    with rf.load(data) as loader:
        next(iter(loader))
        for resume in (loader.load_state_dict, lambda state: rf.load(data, resume=state)):
            with pytest.raises(ValueError, match="cannot be replayed"):
                resume(loader.state_dict())
    with pytest.raises(ValueError, match="cannot be replayed"):
        rf.from_queue(rf.FIFOQueue(1)).count()


def test_a_generator_whose_reader_dies_is_an_error(ray_cluster):
    with rf.Feed(rf.from_generator(itertools.count).batch(500), mode="ray", readers=1, prefetch_bytes=1) as feed:
        batches = iter(feed.loader())
        next(batches)
        os.kill(feed.stats()["readers"][0]["pid"], signal.SIGKILL)
        with pytest.raises(rf.FeedError, match="cannot be replayed"):
            list(batches)
