"""An item of a queue is handed to a trainer once, or it is in the queue when the feed is over."""

import itertools
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
from feeding import on_every_rank

import raydata_feed as rf


def filled(count=1000, closed=False, queue=None):
    queue = queue or rf.FIFOQueue(count)
    queue.enqueue_many(range(count))
    if closed:
        queue.close()
    return queue


def rest(queue):
    return np.ravel(queue.dequeue_many(queue.size()) if queue.size() else []).tolist()


def items(batches):
    return [item for batch in batches for item in batch["item"].tolist()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_what_was_read_ahead_goes_back_in_order(mode):
    queue = filled()
    with rf.load(rf.from_queue(queue).batch(5), mode=mode, readers=1) as loader:
        assert items(loader.steps(2)) == list(range(10))
    assert rest(queue) == list(range(10, 1000))


def test_a_break_gives_back_and_the_next_pass_goes_on():
    queue = filled(closed=True)
    data = rf.from_queue(queue)
    for first in (0, 3):
        assert [row["item"] for row in itertools.islice(data, 3)] == [first, first + 1, first + 2]
    assert rest(queue) == list(range(6, 1000))


@pytest.mark.parametrize("ending", ["stop", "close", "limit"])
def test_items_are_back_as_soon_as_the_ranks_have_finished(ending):
    queue = filled()
    with rf.Feed(rf.from_queue(queue).batch(5).take(2 if ending == "limit" else 99), epochs=1) as feed:
        loader = feed.loader()
        assert items(loader.steps(2)) == list(range(10))
        if ending == "close":
            loader.close()
        else:
            if ending == "stop":
                loader.request_stop()
            queue.close()
            assert not list(loader.steps(9))
        assert rest(queue) == list(range(10, 1000))


def test_each_epoch_goes_on_where_the_last_was_left(mode):
    queue = filled()
    with rf.load(rf.from_queue(queue).take(7).batch(5), mode=mode, readers=2) as loader:
        assert items(loader) == list(range(7))
        assert items([next(iter(loader))]) == list(range(7, 12))
        assert items(loader) == list(range(12, 19))
        assert loader.stats()["rows_dropped"] == 0
    assert rest(queue) == list(range(19, 1000))


@pytest.mark.parametrize(("remainder", "left"), [("drop", [12]), ("keep", []), ("pad", [])])
def test_the_end_of_a_closed_queue_on_several_ranks(remainder, left):
    queue = filled(13, closed=True)
    with rf.Feed(rf.from_queue(queue).batch(2, remainder=remainder), trainers=3, epochs=1) as feed:
        handed = set(itertools.chain(*on_every_rank(feed, items)))
    assert (sorted(handed) + left, rest(queue)) == (list(range(13)), left)


def test_ranks_that_end_at_different_steps(mode):
    queue = filled(100)
    with rf.Feed(rf.from_queue(queue).batch(2), mode=mode, trainers=2, readers=1) as feed:
        first, second = feed.loader(0), feed.loader(1)
        assert (items(first.steps(3)), items(second.steps(1))) == ([0, 1, 4, 5, 8, 9], [2, 3])
    assert rest(queue) == [6, 7, *range(10, 100)]


def fussy(row):
    assert 700 not in np.ravel(row["item"])
    return row


@pytest.mark.parametrize("build", [lambda data: data.map(fussy).batch(5), lambda data: data.batch(5).map(fussy)])
def test_an_error_loses_nothing(build):
    queue, handed = filled(), []
    with pytest.raises(rf.FeedError, match="fussy"), rf.load(build(rf.from_queue(queue))) as loader:
        for batch in loader:
            handed += items([batch])
    assert handed + rest(queue) == list(range(1000))


def test_a_refilled_queue_takes_its_items_back_and_admits_none_until_there_is_room():
    queue = filled(10)
    with rf.load(rf.from_queue(queue).batch(2), prefetch_bytes=1) as loader:
        assert items(loader.steps(1)) == [0, 1]
        with pytest.raises(rf.FeedTimeout) as full:
            queue.enqueue_many(range(10, 50_000), timeout=0.5)
    with pytest.raises(rf.FeedTimeout):
        queue.enqueue(-1, timeout=0)
    assert rest(queue) == list(range(2, 10 + full.value.enqueued))


def test_two_feeds_give_back_to_one_order():
    queue = filled(10, queue=rf.FIFOQueue(99))
    data = rf.from_queue(queue).batch(2)
    with rf.load(data.take(1), epochs=1) as first:
        assert items(first) == [0, 1]
        with rf.load(data) as second:
            assert items(second.steps(1)) == [2, 3]
    assert rest(queue) == list(range(4, 10))


def test_a_shuffle_queue_keeps_the_rest():
    queue = filled(queue=rf.RandomShuffleQueue(1000, 100, seed=1))
    with rf.load(rf.from_queue(queue).batch(5)) as loader:
        handed = items(loader.steps(2))
    queue.close()
    assert sorted(handed + rest(queue)) == list(range(1000))


def odd(row):
    return row["item"] % 2


def backwards(batch):
    return {"item": batch["item"][::-1]}


def with_files(data):
    others = rf.range(10**6).map(lambda row: {"item": -1})
    return rf.mix([others, data], [1, 2], until="first")


# Each with the items that it leaves out on purpose.
STAGES = {
    "map": (lambda data: data.map(lambda row: row), []),
    "filter": (lambda data: data.filter(odd), range(0, 1000, 2)),
    "shuffle": (lambda data: data.shuffle(buffer_bytes=2000), []),
    "map_batches": (lambda data: data.map_batches(backwards), []),
    "mix": (with_files, []),
    "all": (lambda data: with_files(data.filter(odd).shuffle(buffer_bytes=2000)).filter(len), range(0, 1000, 2)),
}


def check_stages(name, mode, steps):
    build, left_out = STAGES[name]
    queue = filled(closed=True)

    def train(loader):
        return items(itertools.islice(loader, steps)) + items(itertools.islice(loader, steps))

    with rf.Feed(build(rf.from_queue(queue)).batch(7), mode=mode, trainers=2, readers=2) as feed:
        handed = [item for item in itertools.chain(*on_every_rank(feed, train)) if item >= 0]
    left = rest(queue)
    assert handed
    assert left == sorted(left)
    assert sorted(handed + [item for item in left if item not in left_out]) == sorted({*range(1000)} - {*left_out})
    assert steps or not left


@pytest.mark.parametrize("steps", [1, 11, None])
@pytest.mark.parametrize("name", STAGES)
def test_items_are_followed_through_stages(name, steps):
    check_stages(name, "local", steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["map_batches", "all"])
def test_items_are_followed_through_stages_on_ray(ray_cluster, name):
    check_stages(name, "ray", 11)


def test_skip_uses_items_up_only_in_an_epoch_that_is_taken():
    queue = filled()
    with rf.load(rf.from_queue(queue).skip(3).take(4).batch(2)) as loader:
        assert items(loader) == [3, 4, 5, 6]
        wait_until(lambda: loader.stats()["buffer_bytes"])  # the next epoch has been read ahead
    assert rest(queue) == list(range(7, 1000))


def test_two_queues_in_a_mixture():
    queues = [filled(), filled()]
    data = rf.mix(map(rf.from_queue, queues), [1, 3], until="first").batch(8)
    for queue in queues:
        queue.close()
    with rf.load(data) as loader:
        list(loader.steps(5))
    assert list(map(rest, queues)) == [list(range(10, 1000)), list(range(30, 1000))]


@pytest.mark.parametrize(("remainder", "left"), [("keep", []), ("drop", list(range(20)))])
def test_a_packed_group_goes_back_whole_unless_all_of_it_was_handed(remainder, left):
    queue = filled(20, closed=True)
    data = rf.from_queue(queue).map(lambda row: {"item": [row["item"]]}).pack("item", 4).batch(2, remainder=remainder)
    with rf.load(data) as loader:
        assert len(list(loader)) == (2 if left else 3)
        assert not list(loader)
    assert rest(queue) == left


@pytest.mark.parametrize("keep", [1, 50])
def test_the_loan_is_bounded_however_little_of_an_item_reaches_the_trainer(keep):
    queue, lent = rf.FIFOQueue(4), []

    def produce():
        with pytest.raises(rf.QueueClosed):
            for item in itertools.count():
                queue.enqueue({"item": item, "blob": bytes(1 << 18)})

    data = rf.from_queue(queue).filter(lambda row: row["item"] % keep == 0).map(lambda row: {"item": row["item"]})
    producer = threading.Thread(target=produce)
    producer.start()
    with rf.load(data.batch(1), readers=1, prefetch_bytes=1 << 20) as loader:
        for _ in loader.steps(2000 // keep):
            lent += [len(loan.items) for loan in queue._home._place._loans.values()]
    queue.close(cancel_pending_enqueues=True)
    producer.join()
    assert max(lent) < 1000


def take_and_die(queue):
    loader = rf.load(rf.from_queue(queue).batch(5))
    list(loader.steps(2))
    loader.stats()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_shared_queue_takes_back_from_a_process_that_died(ray_cluster):
    queue = filled()
    process = multiprocessing.get_context("spawn").Process(target=take_and_die, args=[queue])
    process.start()
    process.join()
    wait_until(lambda: queue.size() == 990)
    assert rest(queue) == list(range(10, 1000))


@pytest.mark.slow
def test_a_dead_reader_loses_no_item(ray_cluster):
    queue, handed = filled(), []
    with rf.Feed(rf.from_queue(queue).batch(5), mode="ray", readers=1) as feed:
        loader = feed.loader()
        handed += items(loader.steps(2))
        os.kill(feed.stats()["readers"][0]["pid"], signal.SIGKILL)
        with pytest.raises(rf.FeedError, match="cannot be replayed"):
            for batch in loader.steps(999):
                handed += items([batch])
    assert handed + rest(queue) == list(range(1000))
