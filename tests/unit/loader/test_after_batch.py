"""Functions after `batch`: they stay in the trainer's process, and run as if the trainer called them."""

import pickle
import threading
import time

import pytest
from feeding import on_every_rank

import raydata_feed as rf


class Model:
    """Counts how often it is pickled."""

    def __init__(self):
        self.pickles = 0

    def __call__(self, batch):
        return {"id": batch["id"] * 10}

    def __reduce__(self):
        self.pickles += 1
        return Model, ()


def ids(batches):
    return [id for batch in batches for id in batch["id"].tolist()]


def test_a_function_is_pickled_only_for_a_rank_that_needs_a_copy(ray_cluster):
    model = Model()
    data = rf.range(6).batch(2).map(lambda batch: model(batch))
    with rf.Feed(data, mode="ray", name="lazy", trainers=3, readers=1, epochs=1) as feed:
        assert (ids(feed.loader(0)), model.pickles) == ([0, 10], 0)
        with pickle.loads(pickle.dumps(feed.loader(1))) as sent:
            assert (ids(sent), model.pickles) == ([20, 30], 1)
        with rf.connect("lazy", rank=2) as connected:
            assert (ids(connected), model.pickles) == ([40, 50], 2)


def test_a_function_that_cannot_be_pickled_serves_its_own_process(ray_cluster):
    lock = threading.Lock()

    def guarded(batch):
        with lock:
            return batch

    with rf.Feed(rf.range(4).batch(2).map(guarded), mode="ray", name="locked", readers=1) as feed:
        with pytest.raises(rf.FeedError, match=r"map\(guarded\) after batch cannot be pickled.*lock"):
            rf.connect("locked")
        loader = feed.loader()
        with pytest.raises(TypeError, match=r"map\(guarded\) after batch cannot be pickled"):
            pickle.dumps(loader)
        assert ids(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("format", ["numpy", "arrow"])
def test_a_function_runs_on_the_trainers_thread_at_its_step(format):
    calls = []
    data = rf.range(8).batch(2).map(lambda batch: calls.append((threading.get_ident(), loader.step)) or batch)
    with rf.load(data, format=format) as loader:
        assert [len(calls) for _ in loader] == [1, 2, 3, 4]
    assert calls == [(threading.get_ident(), step) for step in range(4)]


@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_a_function_sees_the_trainers_torch_state(device):
    torch = pytest.importorskip("torch")
    weight = torch.zeros(1, requires_grad=True)

    def look(batch):
        modes = (weight * 2).requires_grad, torch.is_autocast_enabled("cpu"), torch.empty(0).device.type
        return batch["id"], modes, weight.item(), torch.rand(1, device="cpu").item()

    torch.manual_seed(0)
    draws = [torch.rand(1).item() for _ in range(6)]
    torch.manual_seed(0)
    data = rf.range(6).batch(2).map(look)
    with rf.load(data, format="torch", device=device) as loader, torch.no_grad(), torch.autocast("cpu"):  # noqa: SIM117
        with torch.device("meta"):
            for step, (id, modes, seen, draw) in enumerate(loader):
                assert (id.device.type, modes, seen) == (device or "cpu", (False, True, "meta"), step)
                assert [draw, torch.rand(1, device="cpu").item()] == draws[2 * step : 2 * step + 2]
                weight += 1
    assert loader.step == 3


def test_the_batch_of_a_function_that_raises_was_not_delivered():
    def train(loader):
        with pytest.raises(rf.FeedError, match="ZeroDivisionError"):
            list(loader)
        return loader.step, loader.state_dict()

    data = rf.range(100).batch(2)
    with rf.Feed(data.map(lambda batch: 1 // (3 - int(batch["id"][0]) // 4)), trainers=2) as feed:
        first, second = on_every_rank(feed, train)
        assert feed.stats()["rows_delivered"] == 12
    assert first == second
    assert first[0] == 3
    with rf.load(data, resume=first[1]) as loader:
        assert ids(loader) == list(range(12, 100))


def test_one_ranks_error_stops_the_others_before_its_step():
    with rf.Feed(rf.range(100).batch(2).map(lambda batch: 1 // (12 - int(batch["id"][0]))), trainers=2) as feed:
        for loader in [feed.loader(0), feed.loader(1)]:
            with pytest.raises(rf.FeedError, match="ZeroDivisionError"):
                list(loader)
            assert loader.step == 3


def test_a_stop_during_a_function_comes_after_its_batch():
    with rf.load(rf.range(100).batch(2).map(lambda batch: loader.request_stop() or batch)) as loader:
        assert ids(loader) == [0, 1]


def test_an_interrupted_function_skips_no_batch():
    def interrupted(batch):
        if batch["id"][0] == 2:
            raise KeyboardInterrupt
        return batch

    with rf.load(rf.range(100).batch(2).map(interrupted)) as loader:
        with pytest.raises(KeyboardInterrupt):
            list(loader.steps(9))
        with pytest.raises(rf.FeedError, match="KeyboardInterrupt"):
            list(loader.steps(9))
        assert loader.step == 1


def test_time_in_a_function_counts_as_waiting():
    with rf.load(rf.range(100).batch(2).map(lambda batch: time.sleep(0.01) or batch)) as loader:
        for _ in loader.steps(20):
            time.sleep(0.01)
        stats = loader.stats()
    assert stats["stage_seconds"]["map(<lambda>) after batch"] >= 0.2
    assert "map(<lambda>) after batch" in stats["bottleneck"]
