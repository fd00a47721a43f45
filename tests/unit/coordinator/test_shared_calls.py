"""Reads, gathers and calls share tasks to save time. None of that may show in the rows, the counts or an error."""

import numpy as np
import pyarrow as pa
import pytest
from feeding import FEATURES, on_every_rank, order, run, with_settings, write_shards
from mishaps import wait_for
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.coordinator import waiting
from raydata_feed.reader.tasks import read as reading
from raydata_feed.reader.tasks import transform as tasks

MANY_READERS = 32  # each lane then has a call of its own


def traced(data, **options):
    with rf.Feed(data, epochs=3, **options) as feed:
        loader = feed.loader()
        steps = [(batch["id"].tolist(), loader.state_dict()) for _ in loader.epochs() for batch in loader]
        return steps, feed.stats()["rows_skipped"]


@pytest.fixture
def uneven(tmp_path):
    """Numbers whose later ones take ten times the room once decoded, so that their lanes come in several pieces."""
    with rf.TFRecordWriter(tmp_path / "a") as writer:
        for id in range(6000):
            row = {"id": id, "items": [1] * 90} if 3000 < id < 4000 else {"id": id, "items": [-1] * 9}
            writer.write(row if id % 701 else {"items": [0]})
    features = {"id": rf.FixedLen("int64"), "items": rf.VarLen("int64")}
    source = rf.read_tfrecord(as_if_large(tmp_path), features, on_error="skip")
    return source.shuffle(buffer_bytes=120_000).batch(500)


@pytest.mark.parametrize("readers", [1, 2, 3])
def test_lanes_read_together_give_what_they_give_alone(uneven, readers):
    steps, skipped = traced(uneven, readers=readers)
    assert (steps, skipped) == traced(uneven, readers=MANY_READERS)
    assert skipped == 3 * 9
    assert any(state["position"][0][1] for _, state in steps if state["position"] != "end"), "a window has parts"


def test_a_window_that_is_no_longer_held_is_read_again(uneven, monkeypatch):
    expected, hold, lost = traced(uneven, readers=MANY_READERS), reading.Hold.run, []

    def forgetful(task, reader, inputs):
        result = hold(task, reader, inputs)
        lost.append(reader.held.popitem())
        return result

    monkeypatch.setattr(reading.Hold, "run", forgetful)
    assert traced(uneven, readers=2) == expected
    assert lost


def fussy(batch):
    """Its rows tell where its calls were cut, and some calls give none."""
    count = len(batch["id"]) * bool(batch["id"][0] % 5)
    return {"id": batch["id"][:count] * 10_000 + batch["id"][0]}


def sharing(data):
    """Lets local calls share a task, as those on Ray do."""
    return with_settings(data, calls_a_task=4, task_seconds=1e9)


def test_calls_that_share_a_task_keep_their_rows_and_checkpoints(tmp_path):
    data = rf.read_tfrecord(write_shards(tmp_path, [5000]), FEATURES).shuffle(buffer_bytes=70_000).map_batches(fussy)
    expected = run(data.batch(37), epochs=2, trainers=2)
    data = sharing(data)
    assert run(data.batch(37), epochs=2, trainers=2, readers=1) == expected
    assert run(data.batch(37), epochs=2, trainers=2, readers=1, resume=expected[20][2]) == expected[21:]


def test_groups_that_share_a_task_keep_their_rows_and_checkpoints(monkeypatch):
    ids = np.arange(60_000)
    rows = rf.from_arrays({"id": ids, "t": pa.array([[1] * (id % 7) for id in ids])})
    data = rows.shuffle(buffer_bytes=1 << 20).bucket_by_length("t", 50)
    expected, transform, shared = run(data, epochs=2), tasks.Transform.run, []

    def counting(task, reader, inputs):
        shared.append(len(task.calls))
        return transform(task, reader, inputs)

    monkeypatch.setattr(tasks.Transform, "run", counting)
    data = sharing(data)
    assert run(data, epochs=2, readers=1) == expected
    assert max(shared) > 1
    assert run(data, epochs=2, readers=1, resume=expected[700][2]) == expected[701:]


@pytest.mark.parametrize("place", [3000, 3100, 3200, 3300])
@pytest.mark.parametrize("fault", ["raises", "changes type"])
def test_a_fault_in_a_shared_task_comes_at_its_own_step(place, fault):
    shuffled = rf.range(6400).shuffle()
    bad = order(shuffled)[place]

    def stage(batch):
        hit = bad in batch["id"] and len(batch["id"]) == 100  # a call, and not the sample
        if hit and fault == "raises":
            raise KeyError("unlucky")
        return {**batch, "late": [1.5 if hit else None] * len(batch["id"])}

    def until_the_error(shuffled):
        steps, data = [], shuffled.map_batches(stage).batch(100)
        with rf.load(data, readers=1) as loader, pytest.raises(rf.FeedError, match=r"unlucky|one type") as caught:
            steps.extend(batch["id"].tolist() for batch in loader)
        # The loader finds a change of type, when it takes several steps in hand.
        return len(steps) if fault == "raises" else None, str(caught.value).partition("\n")[0]

    assert until_the_error(sharing(shuffled)) == until_the_error(shuffled)


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize("trainers", [1, 3])
def test_a_lease_may_be_made_into_batches_a_little_at_a_time(trainers, remainder):
    data = rf.from_arrays({"id": np.arange(2003)}).shuffle(buffer_bytes=6000).batch(8, remainder=remainder)
    expected = run(data, epochs=2, trainers=trainers)
    data = with_settings(data, delivery_bytes=200)
    assert run(data, epochs=2, trainers=trainers) == expected
    with rf.Feed(data, epochs=1, trainers=trainers) as feed:
        assert {len(batches) for batches in on_every_rank(feed, list)} == {len(expected) // 2}


def test_leaving_the_last_epoch_lets_go_of_leases_and_held_windows():
    before = pa.total_allocated_bytes()
    data = rf.range(40_000_000).shuffle(buffer_bytes=40 << 20).batch(100_000)
    with rf.load(data, epochs=1, readers=2) as loader:
        for _ in loader.epochs():
            next(iter(loader))
        wait_for(lambda: pa.total_allocated_bytes() - before < 1 << 20)


def test_closing_in_mid_window_leaves_no_task_behind():
    """One that starts while the event loop shuts down is never run, and asyncio then prints a complaint."""
    sources = [
        rf.from_items([{"t": [1] * (1 + row % 20)} for row in range(rows)]).shuffle().pack("t", 128)
        for rows in (600, 100)
    ]
    for _ in range(30):
        with rf.load(rf.mix(sources, [3, 1], until="all").batch(16)) as loader:
            next(iter(loader))
    assert not [task for task in list(waiting._running) if task.get_loop().is_closed() and not task.done()]
