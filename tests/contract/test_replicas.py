"""Ranks that hold parts of one model take the same batches."""

import pytest
from feeding import on_every_rank, run, trace

import raydata_feed as rf


def drawn(size):
    data = rf.range(203).shuffle(seed=1, buffer_bytes=400).batch(size)
    return data.random_map(lambda batch, rng: {"id": batch["id"] * 1000 + rng.integers(1000)})


def test_replicas_get_the_batches_of_a_feed_without_them_and_rows_count_once(mode):
    expected = run(drawn(4), trainers=2, epochs=2)
    with rf.Feed(drawn(4), mode=mode, trainers=6, replicas=3, epochs=2, readers=1) as feed:
        found = on_every_rank(feed, lambda loader: (loader.rank, loader.data_rank, loader.world_size, trace(loader)))
        assert (feed.stats()["rows_delivered"], feed.stats()["rows_dropped"]) == (406, 0)
    for number, (rank, data_rank, world_size, steps) in enumerate(found):
        assert (rank, data_rank, world_size) == (number, number // 3, 6)
        assert [values for _, values, _ in steps] == [ranks[data_rank] for _, ranks, _ in expected]


def test_the_data_is_read_once_and_each_replica_has_its_own_copy():
    def calls_of(**options):
        calls = []
        data = rf.range(500).shuffle().map(lambda row: calls.append(1) or row).batch(50)
        with rf.Feed(data, epochs=1, readers_in="threads", **options) as feed:
            for rank in range(feed.trainers):
                ids = []
                for batch in (loader := feed.loader(rank)):
                    ids += batch["id"].tolist()
                    batch["id"][:] = -1
                assert sorted(ids) == list(range(500)) and loader.epoch_complete
        return len(calls)

    assert calls_of(trainers=2, replicas=2) == calls_of()


def test_all_stop_at_one_step_and_the_checkpoint_resumes_under_another_layout():
    def train(loader):
        for _ in loader.steps(10**6):
            if loader.rank == 3 and loader.step == 5:
                loader.request_stop()
        return loader.state_dict()

    data = rf.range(10**6).shuffle(seed=1, buffer_bytes=4000)
    with rf.Feed(data.batch(4), trainers=4, replicas=2) as feed:
        state, *others = on_every_rank(feed, train)
    assert others == [state] * 3
    with rf.load(data.batch(8)) as loader:
        expected = [batch["id"].tolist() for batch in loader.steps(state["step"] + 3)][-3:]
    with rf.Feed(data.batch(8), trainers=3, replicas=3, resume=state) as feed:
        found = on_every_rank(feed, lambda loader: [batch["id"].tolist() for batch in loader.steps(state["step"] + 3)])
    assert found == [expected] * 3


def test_a_queue_gets_back_what_no_replica_was_handed():
    queue = rf.FIFOQueue(100)
    queue.enqueue_many([{"id": id} for id in range(100)])
    with rf.Feed(rf.from_queue(queue).batch(5), trainers=4, replicas=2) as feed:
        on_every_rank(feed, lambda loader: list(loader.steps(2)))
    assert queue.size() == 80 and queue.dequeue()["id"] == 20


def test_replicas_must_divide_the_trainers():
    with pytest.raises(ValueError, match="does not divide the 3 trainer"):
        rf.Feed(rf.range(9).batch(2), trainers=3, replicas=2)
    with pytest.raises(TypeError, match="data-parallel dimension"):
        rf.load(rf.range(9).batch(2), mesh=2)


@pytest.mark.parametrize("variables", [{"RANK": "0", "WORLD_SIZE": "2"}, {"SLURM_NTASKS": "4"}])
def test_a_loop_over_a_batched_dataset_on_several_ranks_is_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rf.FeedError, match=r"all the rows. Loop over rf.load\(data\)"):
        iter(rf.range(9).batch(2))
    assert len(list(rf.range(9))) == 9  # rows are for looking at, or for building a vocabulary on each rank


def test_a_checkpoint_has_the_same_keys_whatever_the_pipeline():
    def keys(value):
        inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        found = {name: keys(each) for name, each in inner}
        return found if isinstance(value, dict) or any(found.values()) else None

    plain, found = rf.range(50), []
    for data in (plain, rf.mix([plain, plain.shuffle()], [1, 2], until="all"), rf.from_generator(lambda: range(9))):
        with rf.load(data.batch(2)) as loader:
            found.append(keys(loader.state_dict()))
            next(iter(loader))
            found.append(keys(loader.state_dict()))
    assert found == found[:1] * 6
