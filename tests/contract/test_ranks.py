"""How `load` and `connect` learn a process's rank."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from feeding import on_every_rank

import raydata_feed as rf
from raydata_feed.runtimes.ray import runtime as on_ray

DATA = rf.range(20).shuffle().batch(2)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_SIZE": "8"},
        {"PMIX_RANK": "3"},
        {"WORLD_SIZE": "2"},
    ],
)
def test_several_processes_with_no_rank_get_no_data(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for call in (lambda: rf.load(DATA), lambda: rf.load(DATA, rank=0), lambda: rf.connect("train")):
        with pytest.raises(ValueError, match=f"{next(iter(variables))}=.*rank="):
            call()
    with rf.load(DATA, rank=0, trainers=1) as alone:
        assert len(list(alone)) == 10


def test_several_machines_need_a_cluster():
    script = "import raydata_feed as rf; rf.load(rf.range(9).batch(2))"
    variables = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "first", "MASTER_PORT": "1"}
    ended = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert "ray start --head" in ended.stderr
    assert "ray start --address=first:6379" in ended.stderr


def test_connect_checks_rank_and_world_size(ray_cluster, monkeypatch):
    with rf.Feed(DATA, mode="ray", name="checked", trainers=2, readers=1, epochs=1):
        with pytest.raises(ValueError, match="Pass rank="):
            rf.connect("checked")
        with pytest.raises(ValueError, match="0 to 1"):
            rf.connect("checked", rank=2)
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "3")
        with pytest.raises(ValueError, match=r"world size here is 3.*serves 2"):
            rf.connect("checked")
        monkeypatch.setenv("WORLD_SIZE", "2")
        with rf.connect("checked") as loader:
            with pytest.raises(rf.FeedError, match="rank 1 has connected"):
                rf.connect("checked")
            assert (loader.rank, len(loader), len(list(loader))) == (1, 5, 5)
            assert [rank["rows"] > 0 for rank in loader.stats()["ranks"]] == [False, True]
        with monkeypatch.context() as brief, pytest.raises(ValueError, match="already runs"):
            brief.setattr(on_ray, "NAME_SECONDS", 0.2)  # the wait for a dead feed's name to be freed
            rf.Feed(DATA, mode="ray", name="checked")
    with pytest.raises(TimeoutError, match="'checked'"):
        rf.connect("checked", connect_timeout=0.2)


def test_load_refuses_ranks_that_differ(ray_cluster):
    def train(rank):
        data = rf.range(20).shuffle(seed=rank).batch(2)
        with pytest.raises((ValueError, rf.FeedError), match="same seed"):  # noqa: SIM117
            with rf.load(data, rank=rank, trainers=2, name="differs", readers=1) as loader:
                list(loader.steps(1000))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, range(2)))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("data", "fix"), [(rf.range(9), r"End it with \.batch"), (rf.range(9).batch(1), "remainder=")])
def test_every_rank_refuses_steps_that_cannot_be_shared_without_waiting_for_the_feed(rank, data, fix):
    with pytest.raises(ValueError, match=fix):
        rf.load(data, rank=rank, trainers=2, name="refused", connect_timeout=0.1)


def test_load_state_dict_on_every_rank_moves_the_feed(mode):
    def train(loader):
        list(loader.steps(3))
        state = loader.state_dict()
        first = [batch["id"].tolist() for batch in loader.steps(12)]
        loader.load_state_dict(state)
        assert (loader.epoch, loader.step) == (0, 3)
        return first, [batch["id"].tolist() for batch in loader.steps(12)]

    with rf.Feed(DATA, mode=mode, trainers=2, readers=1) as feed:
        for first, again in on_every_rank(feed, train):
            assert first == again


def test_len_is_given_wherever_it_can_be_known():
    with rf.load(rf.range(25).skip(2).shuffle().map(lambda row: row).batch(4, remainder="drop")) as loader:
        assert len(loader) == 5
    with rf.load(rf.range(25).filter(lambda row: row["id"] % 2).shuffle().batch(5)) as loader:
        assert loader
        with pytest.raises(TypeError, match=r"dataset\.count"):
            len(loader)
        assert len(list(loader)) == len(loader) == 3
    with rf.load(rf.range(25).random_map(lambda row, rng: row).filter(len).batch(5)) as loader:
        list(loader)
        with pytest.raises(TypeError, match="may differ"):
            len(loader)
