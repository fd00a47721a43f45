import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raydata_feed as rf


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def drain(queue):
    items = []
    with pytest.raises(rf.QueueClosed):
        while True:
            items.append(queue.dequeue(timeout=60))
    return items


def stacked(items):
    queue = rf.FIFOQueue(len(items))
    queue.enqueue_many(items)
    return queue.dequeue_many(len(items))


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def test_time_outs_and_closing_lose_nothing(mode, threads):
    original = rf.FIFOQueue(3)
    queue = pickle.loads(pickle.dumps(original)) if mode == "ray" else original
    with pytest.raises(rf.FeedTimeout, match="first 3 of 5") as caught:
        queue.enqueue_many(range(5), timeout=0.01)
    assert caught.value.enqueued == pickle.loads(pickle.dumps(caught.value)).enqueued == 3
    with pytest.raises(rf.FeedTimeout):
        queue.dequeue_many(4, timeout=0.01)
    with pytest.raises(rf.FeedTimeout, match="not enqueued"):
        queue.enqueue(99, timeout=0)
    with pytest.raises(ValueError, match="first item was a bare value"):
        queue.enqueue({"x": 1})
    assert queue.dequeue_many(2).tolist() == [0, 1]

    pending = threads.submit(queue.enqueue_many, range(3, 9), timeout=60)
    eventually(lambda: queue.size() == 3)
    queue.close()
    with pytest.raises(rf.QueueClosed):
        queue.enqueue(99)
    assert queue.dequeue_many(5).tolist() == [2, 3, 4, 5, 6]
    pending.result()
    with pytest.raises(rf.QueueClosed, match="2 of the 3"):
        queue.dequeue_many(3)
    assert queue.dequeue_up_to(3).tolist() == [7, 8]
    with pytest.raises(rf.QueueClosed, match="empty"):
        queue.dequeue_up_to(3)


def test_closing_can_cancel_pending_enqueues(threads):
    queue = rf.FIFOQueue(2)
    pending = threads.submit(queue.enqueue_many, range(5), timeout=60)
    eventually(lambda: queue.size() == 2)
    queue.close(cancel_pending_enqueues=True)
    assert type(pending.exception()) is rf.QueueClosed and pending.exception().enqueued == 2
    assert drain(queue) == [0, 1]


@pytest.mark.parametrize("make", [lambda: rf.FIFOQueue(4), lambda: rf.RandomShuffleQueue(4, 3)])
def test_many_threads_get_every_item_once_in_batches_of_any_size(make, threads):
    queue = make()

    def produce(first):
        for item in range(first, 600, 3):
            queue.enqueue(item, timeout=60)

    def consume(n):
        items = []
        with pytest.raises(rf.QueueClosed):
            while True:
                items += queue.dequeue_up_to(n, timeout=60).tolist()
        return items

    consumers = [threads.submit(consume, n) for n in (1, 7, 50)]
    list(threads.map(produce, range(3)))
    queue.close()
    assert sorted(item for consumer in consumers for item in consumer.result()) == list(range(600))


def test_a_shuffle_queue_holds_items_back_until_closed_and_follows_its_seed():
    def order(seed):
        queue = rf.RandomShuffleQueue(50, 20, seed)
        queue.enqueue_many(range(50))
        first = queue.dequeue_many(30).tolist()
        with pytest.raises(rf.FeedTimeout):
            queue.dequeue(timeout=0)
        queue.close()
        return first + drain(queue)

    assert order(0) == order(0) != order(1)
    assert sorted(order(0)) == list(range(50)) != order(0)


def test_polling_gives_what_is_ready():
    queue = rf.RandomShuffleQueue(9, 2)
    queue.enqueue_many([{"x": 1}] * 6)
    loan = queue._open_loan()
    assert [len(loan.borrow(0, 3, 0.01)) for _ in range(3)] == [3, 1, 0]
    queue.close()
    assert loan.borrow(0, 3, 0) == [{"x": 1}] * 2
    assert loan.borrow(0, 3, 0) is None


def test_items_are_copied_and_rows_are_stacked():
    queue, buffer = rf.FIFOQueue(4), np.zeros((2, 3), np.uint8)
    queue.enqueue_many({"x": buffer, "name": [b"a\0", b"b"], "y": np.float32([1, 2])})
    buffer += 1
    queue.enqueue({"name": b"c", "y": 3.0, "x": np.broadcast_to(buffer[0], 3)})
    buffer += 1
    batch = queue.dequeue_many(3)
    assert {name: (column.tolist(), column.dtype) for name, column in batch.items()} == {
        "x": ([[0, 0, 0], [0, 0, 0], [1, 1, 1]], np.uint8),
        "name": ([b"a\0", b"b", b"c"], object),
        "y": ([1, 2, 3], np.float32),
    }
    assert all(column.flags.writeable for column in batch.values())


def test_stacking_refuses_nothing():
    assert stacked([[1, 2], [3, 4]]).shape == (2, 2)
    assert [row.tolist() for row in stacked([np.arange(1), np.arange(2)])] == [[0], [0, 1]]
    assert stacked([1, None]).tolist() == [1, None]
    assert stacked([1, "a", {2}, 1 << 80]).tolist() == [1, "a", {2}, 1 << 80]
    images, labels = stacked([(np.ones((2, 2)), 0), (np.ones((2, 2)), 1)])
    assert images.shape == (2, 2, 2) and labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: rf.FIFOQueue(0), ValueError, "capacity is 0"),
        (lambda _: rf.RandomShuffleQueue(5, 5), ValueError, "less than the capacity"),
        (lambda queue: queue.dequeue_many(0), ValueError, "n is 0"),
        (lambda queue: queue.enqueue(1, timeout=-1), ValueError, "timeout"),
        (lambda queue: queue.enqueue_many("abc"), TypeError, "list of items"),
        (lambda queue: queue.enqueue_many(([1], [2])), TypeError, "items or columns"),
        (lambda queue: queue.enqueue_many({"x": 1}), TypeError, "column 'x'"),
        (lambda queue: queue.enqueue_many({"x": [1], "y": []}), ValueError, "numbers of rows"),
        (lambda queue: queue.enqueue_many([{"x": 1}, {"y": 1}]), ValueError, "same form"),
        (lambda queue: queue.enqueue_many([1, threading.Lock()]), TypeError, "cannot be copied"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    queue = rf.FIFOQueue(3)
    with pytest.raises(error, match=message):
        call(queue)
    assert queue.size() == 0


def test_threads_need_no_ray_and_a_forked_child_is_refused():
    script = """
import copy, os, sys, raydata_feed as rf
queue = rf.FIFOQueue(2)
copy.deepcopy(queue).enqueue(1)
if not os.fork():
    queue.enqueue(2)
os.wait()
print(queue.dequeue_many(1), queue.size(), "ray" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "[1] 0 False\n"
    assert "FeedError: this process was forked" in done.stderr


def test_it_moves_to_ray_under_blocked_threads_and_ends_with_the_original(ray_cluster, threads):
    import ray

    queue = rf.FIFOQueue(2)
    producer = threads.submit(queue.enqueue_many, range(6), timeout=60)
    eventually(lambda: queue.size() == 2)  # noqa: F821

    @ray.remote(num_cpus=0)
    def take(parcel):
        return ray.get(parcel[0]), parcel[1].dequeue_many(5).tolist()

    assert ray.get(take.remote([ray.put("beside"), queue])) == ("beside", [0, 1, 2, 3, 4])
    producer.result()
    assert copy.copy(queue).dequeue() == 5

    pickled = pickle.dumps(queue)
    used = pickle.loads(pickled)
    assert used.size() == 0
    blocked = threads.submit(used.dequeue, timeout=60)
    del queue
    assert type(blocked.exception()) is rf.FeedError and "queue is gone" in str(blocked.exception())
    with pytest.raises(rf.FeedError, match="queue is gone"):
        pickle.loads(pickled).size()


def fill(queue):
    queue.enqueue_many({"pid": [os.getpid()] * 5})
    queue.close()


def test_a_spawned_child_wakes_a_blocked_thread(ray_cluster, threads):
    queue = rf.FIFOQueue(2)
    consumer = threads.submit(drain, queue)
    child = multiprocessing.get_context("spawn").Process(target=fill, args=(queue,), daemon=True)
    child.start()
    assert consumer.result() == [{"pid": child.pid}] * 5
    child.join()
    assert child.exitcode == 0


CREATOR = """
import os, pickle, subprocess, sys, raydata_feed as rf
queue = rf.FIFOQueue(100)
data = rf.range(3).map(lambda row: queue.enqueue(row) or row).batch(3)
with rf.Feed(data, mode="ray", readers=1, epochs=1) as feed:
    list(feed.loader())
queue.enqueue({"id": 3})
print(sorted(set(queue.dequeue_many(queue.size())["id"].tolist())), flush=True)
subprocess.Popen([sys.executable, "-c", sys.argv[1], pickle.dumps(queue).hex()])
queue.dequeue()
"""
ORPHAN = """
import pickle, sys, raydata_feed as rf
queue = pickle.loads(bytes.fromhex(sys.argv[1]))
try:
    queue.enqueue_many({"id": range(1000)})
except rf.FeedError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_it_outlives_a_feed_but_not_its_creator(ending):
    command = [sys.executable, "-c", CREATOR + ending, ORPHAN]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("[0, 1, 2, 3]\nthe queue is gone"), done.stderr
