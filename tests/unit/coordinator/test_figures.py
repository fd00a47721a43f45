"""What a feed says about its own speed."""

import json
import threading
import time

import pytest
from feeding import on_every_rank

import raydata_feed as rf
from raydata_feed.coordinator.figures import History, Situation, Snapshot
from raydata_feed.loader.accessors import connected
from raydata_feed.protocol.messages import Point, Progress
from raydata_feed.runtimes.ray.placement import emptiest, reader_count, sites


def dawdle(row):
    time.sleep(0.002)
    return row


def stats_of(data, pause=0, steps=30, **options):
    def train(loader):
        with loader:
            for _ in loader.steps(steps):
                time.sleep(pause)

    with rf.Feed(data, readers=1, **options) as feed:
        on_every_rank(feed, train)
        return json.loads(json.dumps(feed.stats()))


def test_a_slow_map_is_named(mode):
    stats = stats_of(rf.range(2000).shuffle().cast(id="int32").map(dawdle).batch(16), mode=mode)
    assert "bottleneck is map(dawdle)" in stats["bottleneck"]
    assert next(iter(stats["stage_seconds"])) == "map(dawdle)"
    assert stats["ranks"][0]["waiting_share"] > 0.5
    assert 0 < stats["ranks"][0]["rows_per_second"] < 1000


def test_a_slow_map_is_named_though_it_ends_before_the_first_batch():
    assert "map(dawdle)" in stats_of(rf.range(300).map(dawdle).shuffle().batch(10), epochs=1)["bottleneck"]


def test_a_slow_function_after_batch_is_named():
    assert "map(dawdle) after batch" in stats_of(rf.range(999).batch(2).map(dawdle), steps=200)["bottleneck"]


def test_a_slow_trainer_is_told_that_the_feed_keeps_up(mode):
    stats = stats_of(rf.range(2000).shuffle().batch(16), 0.04, mode=mode, trainers=2)
    assert "keeping up" in stats["bottleneck"]
    assert [rank["rows"] for rank in stats["ranks"]] == [480, 480]
    assert 0 < stats["buffer_bytes"] < stats["prefetch_bytes"]


def test_an_absent_rank_is_named():
    with rf.Feed(rf.range(9).batch(2), trainers=2) as feed:
        loader = feed.loader(0)
        next(iter(loader))
        assert "rank(s) 1 to connect" in feed.stats()["bottleneck"]


def test_a_rank_that_has_no_first_batch_yet_is_waiting():
    gate = threading.Event()
    data = rf.range(99).map(lambda row: gate.wait() and row).shuffle().batch(2)
    with rf.Feed(data) as feed, connected(feed.loader(0)):
        stats = feed.stats()
        gate.set()
    assert stats["ranks"][0]["waiting_share"] == 1
    assert "first batch is not ready" in stats["bottleneck"]


@pytest.mark.parametrize(
    ("ranks", "stages", "facts", "expected"),
    [
        ([(900, 0), (100, 0)], {"range": 1}, {}, "rank 1 is falling behind"),
        ([(200, 8), (100, 0)], {"range": 1}, {}, "wait for rank 1"),
        ([(100, 0), (99, 0)], {"range": 1}, {}, "nothing in the feed needs to change"),
        ([(100, 0)], {"map(f)": 19}, {"first": 5}, "and the first batch took 5.0 s of work, mostly in map(f)"),
        ([(100, 0)], {"map(f)": 2}, {"first": 1}, "keeping up now, but the first batch"),
        ([(0, 0)], {"map(f)": 19}, {}, "No rank has taken a batch for 10 s"),
        ([(100, 6)], {"range": 9}, {}, "handing over"),
        ([(100, 6)], {"map_batches(f)": 1}, {}, "handing over"),
        ([(100, 6)], {"read_csv": 1}, {"streams": 1}, "handing over"),
        ([(100, 6)], {}, {}, "handing over"),
        ([(100, 9)], {"map(f)": 9}, {"readers": 16}, "bottleneck is map(f)"),
        ([(100, 9)], {"from_generator": 4}, {"readers": 16}, "bottleneck is from_generator"),
        ([(100, 9)], {"read_csv": 9}, {"readers": 16, "streams": 1}, "split its 1 compressed"),
        ([(100, 9)], {"read_csv": 9}, {"readers": 1, "streams": 1}, "split its 1 compressed"),
        ([(100, 9)], {"decode_image": 18, "read_images": 1}, {}, "bottleneck is decode_image"),
    ],
)
def test_the_sentence_for_ten_seconds_of_rows_and_waits(ranks, stages, facts, expected):
    idle = Progress(0, Point(0, 0, 0), False, False, 0, 0.0, 0.0, {}, [])
    now = Snapshot(10, [idle._replace(rows=rows, waited=waited, elapsed=10) for rows, waited in ranks], stages)
    first_waits = [facts.get("first", 0.001)] * len(ranks)
    situation = Situation(facts.get("readers", 2), False, facts.get("streams", 0), [], first_waits)
    assert expected in History(Snapshot(0, [idle] * len(ranks), {})).figures(now, situation)["bottleneck"]


def test_readers_are_spread_over_the_nodes_that_suit_them():
    has = {"head": {}, "small": {"CPU": 2, "reader": 9}, "large": {"CPU": 6, "reader": 9}, "gpu": {"CPU": 4, "GPU": 1}}
    nodes = [{"NodeID": name, "Alive": True, "Resources": resources} for name, resources in has.items()]

    def placed(resources, asked=None):
        places, counts = sites([*nodes, {"NodeID": "dead", "Alive": False, "Resources": {"CPU": 8}}], resources), {}
        for _ in range(reader_count(places, resources, asked)):
            node = emptiest(places, counts)
            counts[node] = counts.get(node, 0) + 1
        return counts

    assert placed({}) == {"small": 2, "large": 5, "gpu": 4}  # the trainer is left a CPU
    assert placed({"reader": 1}) == {"small": 2, "large": 5}
    assert placed({"reader": 1}, 2) == {"small": 1, "large": 1}
    assert placed({"CPU": 3}) == {"large": 2, "gpu": 1}
    with pytest.raises(ValueError, match="room for 3"):
        placed({"CPU": 3}, 4)


@pytest.mark.slow
def test_readers_hold_only_the_resources_asked_for(ray_cluster):
    import ray

    data = rf.range(9).batch(2)
    with pytest.raises(ValueError, match="can never start"):
        rf.Feed(data, mode="ray", reader_resources={"no such thing": 1})
    cpus = ray.cluster_resources()["CPU"]
    with rf.load(data, mode="ray", readers=1) as free:
        next(iter(free))
        with rf.load(data, mode="ray", reader_resources={"CPU": cpus}) as greedy:
            next(iter(greedy))
            with (
                pytest.raises(rf.FeedError, match="no reader could start"),
                rf.load(data, mode="ray", reader_resources={"CPU": 1}, connect_timeout=1) as starved,
            ):
                next(iter(starved))


def test_a_loader_gives_the_figures_of_its_feed():
    with rf.load(rf.range(1000).batch(64, remainder="drop"), epochs=1) as loader:
        assert loader.stats()["rows_delivered"] == 0
        assert len(list(loader)) == 15
        assert (loader.stats()["rows_delivered"], loader.stats()["rows_dropped"]) == (960, 40)
    with pytest.raises(rf.FeedError, match="closed"):
        loader.stats()
