"""Sequences such as PyTorch datasets, and formats that can be split."""

import io
import os
import signal
import time

import numpy as np
import pytest
from feeding import order, run, sequence

import raydata_feed as rf
from raydata_feed.testing import check_source


class Items:
    def __init__(self, count, item=lambda index: {"id": index}):
        self.count, self.item, self.fetched = count, item, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetched.append(index)
        return self.item(index)


class Ranges(rf.Source):
    def __init__(self, first=0, width=1):
        self.first, self.width = first, width

    def shards(self):
        return {"data/a": 700, "data/empty": 0, "data/b": 300}

    def read(self, shard, start, stop):
        ids = np.arange(start, stop) + self.first + 700 * (shard == "data/b")
        return {"id": ids, "wide": ids.repeat(self.width).reshape(-1, self.width)}

    def arguments(self):
        return {"first": self.first}


@pytest.mark.parametrize("source", [Items(1000), Ranges()], ids=["items", "ranges"])
def test_one_order_and_exact_resumes(source, mode):
    data = rf.from_source(source)
    assert order(data) == list(range(1000))
    data = data.shuffle(seed=1, buffer_bytes=3000)
    with rf.load(data.batch(30)) as loader:
        assert len(loader) == 34
    steps = run(data.batch(50), epochs=2, readers=1)
    expected = sequence(steps)
    assert sorted(expected) == [(epoch, id) for epoch in (0, 1) for id in range(1000)]
    resumed = run(data.batch(7), epochs=2, mode=mode, readers=2, trainers=2, resume=steps[10][2])
    assert sequence(resumed) == expected[550:]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "items", "ranges"])
def test_a_killed_reader_changes_no_row(kind, ray_cluster, tmp_path):
    for part in range(4):
        (tmp_path / str(part)).write_bytes(np.arange(part * 250, part * 250 + 250).repeat(1000).tobytes())

    def records(file):
        while record := file.read(8000):
            yield {"id": int.from_bytes(record[:8], "little"), "wide": record}

    data = {
        "files": lambda: rf.from_files(tmp_path, records),
        "items": lambda: rf.from_source(Items(1000, lambda index: {"id": index, "wide": np.full(1000, index)})),
        "ranges": lambda: rf.from_source(Ranges(width=1000)),
    }[kind]().shuffle(buffer_bytes=1 << 20)
    found = []
    with rf.Feed(data.batch(20), mode="ray", readers=2, epochs=3, prefetch_bytes=1 << 20) as feed:
        loader = feed.loader(timeout=120)
        for batch in loader.steps(150):
            found += batch["id"].tolist()
            if loader.step == 10:
                os.kill(feed.stats()["readers"][0]["pid"], signal.SIGKILL)
        assert feed.stats()["readers_lost"] == 1
    assert found == order(data, epochs=3)


def test_pytorch_datasets():
    torch = pytest.importorskip("torch")
    tensors = torch.utils.data.TensorDataset(torch.arange(40.0).reshape(20, 2), torch.arange(20))
    subset = torch.utils.data.Subset(tensors, [7, 3, 11])  # it has __getitems__
    [batch] = rf.from_source(subset).batch(5)
    assert batch["item_0"].dtype == np.float32 and batch["item_0"].tolist() == [[14, 15], [6, 7], [22, 23]]
    assert batch["item_1"].tolist() == [7, 3, 11]
    check_source(tensors)


def test_bare_items_and_none():
    assert order(rf.from_source(["a", "b"]), column="item") == ["a", "b"]
    assert list(rf.from_source([]).shuffle()) == []


def test_getitems_is_used():
    class Many(Items):
        def __getitems__(self, indices):
            return [{"id": index} for index in indices]

    source = Many(500)
    assert sorted(order(rf.from_source(source).shuffle())) == list(range(500))
    assert not source.fetched


def test_the_first_shuffled_batch_needs_few_items_from_anywhere():
    def slow(index):
        time.sleep(0.002)
        return {"id": index}

    source = Items(1_000_000, slow)
    data = rf.from_source(source).skip(10).map(lambda row: row).shuffle().batch(16)
    assert not source.fetched
    with rf.load(data, readers=1, prefetch_bytes=1) as loader:
        ids = next(iter(loader))["id"]
    assert len(source.fetched) < 2000
    assert ids.min() >= 10 and np.ptp(ids) > 500_000


def test_a_split_before_the_shuffle_stays_fixed():
    even = rf.from_source(Items(200)).filter(lambda row: row["id"] % 2 == 0)
    assert sorted(order(even.take(10).shuffle(), epochs=2)) == sorted([*range(0, 20, 2)] * 2)
    source = Items(200)
    assert sorted(order(rf.from_source(source).take(10).shuffle(), epochs=2)) == sorted([*range(10)] * 2)
    assert set(source.fetched) == set(range(10))


def test_threads_take_turns_at_a_shared_file():
    file = io.BytesIO(bytes(range(200)))

    def item(index):
        file.seek(index)
        time.sleep(0.0005)
        return {"id": file.read(1)[0]}

    assert order(rf.from_source(Items(200, item)), readers=4) == list(range(200))
    two = rf.mix([rf.from_source(Items(200, item)) for _ in range(2)], [1, 1], until="first")
    assert sorted(order(two, readers=4)) == sorted([*range(200)] * 2)


def test_errors_name_the_item_or_the_shard(mode):
    with pytest.raises(rf.DataError, match="item 77 of Items: fetching it raised ZeroDivisionError"):
        order(rf.from_source(Items(100, lambda index: {"id": 1 // (index - 77)})).shuffle(), mode=mode, readers=1)
    with pytest.raises(rf.DataError, match="item 77 of Items: column 'id'"):
        order(rf.from_source(Items(100, lambda index: {"id": "text" if index == 77 else 1})))

    class Short(Ranges):
        def read(self, shard, start, stop):
            return super().read(shard, start, min(stop, 600))

    with pytest.raises(rf.DataError, match=r"data/a: Short\.read, for rows .* It must give"):
        order(rf.from_source(Short()))


def test_a_checkpoint_is_bound_to_the_source():
    for source, other in [(Ranges(), Ranges(first=1)), (Items(1000), Items(999)), (Items(9), [{"id": 0}] * 9)]:
        state = run(rf.from_source(source).batch(5), epochs=1)[0][2]
        with pytest.raises(ValueError, match="checkpoint"):
            rf.Feed(rf.from_source(other).batch(5), resume=state)


@pytest.mark.parametrize("source", ["data/*.h5", {"x": [1]}, iter([1]), Items])
def test_other_things_are_refused(source):
    with pytest.raises(TypeError, match="from_source takes"):
        rf.from_source(source)
