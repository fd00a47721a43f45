"""`skip_steps` leaves a loader where taking those steps would have, on every rank."""

import random

import pytest
from feeding import on_every_rank, run, seeds, with_settings

import raydata_feed as rf
from raydata_feed.loader.batches import Batcher


def ids(batch):
    return batch["id"].tolist()


@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_any_skips_give_the_same_steps_and_checkpoints(seed):
    rows = rf.range(301).map(lambda row: {**row, "text": "x" * 9}) if seed % 2 else rf.range(301)
    data = with_settings(rows.shuffle(buffer_bytes=800).batch(5), delivery_bytes=200)
    expected = run(data, trainers=2, epochs=5)

    def train(loader):
        rng, skipped = random.Random(seed), loader.skip_steps(seed)
        for batch in loader.steps(140):
            assert (loader.epoch, ids(batch)) == (
                expected[loader.step - 1][0],
                expected[loader.step - 1][1][loader.rank],
            )
            assert loader.state_dict() == expected[loader.step - 1][2]
            if rng.random() < 0.3 and loader.step < 100:
                skipped += loader.skip_steps(rng.choice([1, 2, 7, 40]))
                assert loader.epoch_complete or loader.state_dict() == expected[loader.step - 1][2]
        assert loader.step == 140
        return skipped

    with rf.Feed(data, trainers=2, prefetch_bytes=1 if seed % 3 else None) as feed:
        first, second = on_every_rank(feed, train)
        assert feed.stats()["steps_skipped"] == first == second > 0


def test_it_is_counted_and_a_resume_goes_on_after_it(mode):
    data = rf.range(100).shuffle().batch(10)
    expected = [ranks[0] for _, ranks, _ in run(data, epochs=3)]
    with rf.load(data, epochs=3, mode=mode, readers=1) as loader:
        assert loader.skip_steps(13) == 13 and (loader.step, loader.epoch) == (13, 1)
        state = loader.state_dict()
        assert list(map(ids, loader)) == expected[13:20]
        assert loader.skip_steps(50) == 10 and loader.should_stop()
        stats = loader.stats()
    assert (stats["steps_skipped"], stats["rows_delivered"], stats["rows_dropped"]) == (23, 70, 230)
    with rf.load(data, resume=state) as loader:
        assert list(map(ids, loader.steps(30))) == expected[13:]


def test_within_a_loop_over_epochs():
    taken = []
    with rf.load(rf.range(4).batch(1), epochs=4) as loader:
        for epoch in loader.epochs():
            for batch in loader:
                taken.append((epoch, *ids(batch)))
                loader.skip_steps({1: 1, 4: 2, 7: 1, 10: 3}.get(loader.step, 0))
    assert taken == [(0, 0), (0, 2), (0, 3), (1, 2), (2, 0), (2, 1), (3, 1), (3, 2), (3, 3)]


def test_skipped_steps_are_not_made_into_batches(monkeypatch):
    made, called, deliver = [], [], Batcher._deliver

    def counting(self, lease, rank_rows, own):
        made.append(rank_rows.count)
        return deliver(self, lease, rank_rows, own)

    monkeypatch.setattr(Batcher, "_deliver", counting)
    data = rf.range(100_000).batch(2).map(lambda batch: called.append(1) or batch)
    with rf.load(data, epochs=1) as loader:
        loader.skip_steps(49_999)
        assert list(map(ids, loader)) == [[99_998, 99_999]]
    assert len(called) == 1 and sum(made) < 5000  # at most what was prefetched before the call


def test_a_stop_ends_all_ranks_at_one_step():
    with rf.Feed(rf.range(1000).batch(5), trainers=2) as feed:
        ahead, behind = feed.loader(0, timeout=60), feed.loader(1, timeout=60)
        ahead.skip_steps(30)
        feed.request_stop()
        assert (behind.skip_steps(70), ahead.skip_steps(40)) == (30, 0)
        assert ahead.state_dict() == behind.state_dict()


def test_a_rank_that_does_not_skip_fails_the_feed():
    with rf.Feed(rf.range(1000).batch(5), trainers=2) as feed:
        one, other = feed.loader(0, timeout=60), feed.loader(1, timeout=60)
        one.skip_steps(3)
        list(other.steps(3))
        assert feed.stats()["state"] == "failed"
        with pytest.raises(rf.FeedError, match=r"rank 0 has skipped 3 step\(s\), and rank 1 .* skipped 0"):
            feed.join(60)


def test_a_skip_that_times_out_loses_no_step():
    queue = rf.FIFOQueue(100)
    queue.enqueue_many([{"id": id} for id in range(4)])
    with rf.load(rf.from_queue(queue).batch(2), epochs=1, timeout=60) as loader:
        steps = loader.steps(9)
        assert ids(next(steps)) == [0, 1]
        patient = loader._options
        loader._options = type(patient)("numpy", 0.05)
        with pytest.raises(rf.FeedTimeout):
            loader.skip_steps(3)
        loader._options = patient
        queue.enqueue_many([{"id": id} for id in range(4, 12)])
        loader.skip_steps(3 - loader.step)
        assert ids(next(steps)) == [6, 7]
    assert [row["id"] for row in (queue.dequeue(timeout=60) for _ in range(queue.size()))] == [8, 9, 10, 11]


def test_an_error_in_a_stage_is_raised():
    def failing(row):
        return {"id": 1 // (int(row["id"]) - 5000)}

    with (
        pytest.raises(rf.FeedError, match="ZeroDivisionError"),
        rf.load(rf.range(9000).map(failing).batch(9)) as loader,
    ):
        loader.skip_steps(900)


def test_a_wrong_count_is_refused():
    with rf.load(rf.range(10).batch(2)) as loader, pytest.raises(ValueError, match="n is -1"):
        loader.skip_steps(-1)


def test_skipped_rows_count_for_a_schedule_and_for_the_sources():
    parts = [rf.range(30).shuffle(), rf.from_arrays({"id": list(range(100, 110))}).shuffle()]
    data = rf.mix(parts, {0: [1, 0], 150: [1, 1]}, until="all").batch(10)
    expected = run(data, epochs=4)
    with rf.load(data) as loader:
        loader.skip_steps(8)
        assert list(map(ids, loader.steps(10))) == [ranks[0] for _, ranks, _ in expected[8:10]]
        assert loader.state_dict() == expected[9][2]
        second = sum(id >= 100 for _, ranks, _ in expected[:10] for id in ranks[0])
        rows = sum(len(ranks[0]) for _, ranks, _ in expected[:10])
        assert [each["rows"] for each in loader.stats()["sources"]] == [rows - second, second]
