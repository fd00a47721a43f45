"""Processes that die, hang or end without closing. Lost nodes are in test_chaos.py."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest
from feeding import order
from mishaps import Training, actors, kill, pids, pipeline, steps, undisturbed, wait_for, write_data
from places import SUPPORT

import raydata_feed as rf
from raydata_feed.runtimes.ray.announcements import announced

PROMISED_SECONDS = 30
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_data(tmp_path_factory.mktemp("data")))


@pytest.fixture
def name():
    return uuid.uuid4().hex


class Job(subprocess.Popen):
    """One function of failing_job.py, in a process group of its own, as a shell would start it."""

    def __init__(self, role, *arguments, address=None):
        command = [sys.executable, str(SUPPORT / "failing_job.py"), role, json.dumps(arguments)]
        environment = os.environ | ({"RAY_ADDRESS": address} if address else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        super().__init__(command, env=environment, text=True, process_group=0, **pipes)
        self.printed = ""

    def hear(self):
        for line in self.stdout:
            if line.startswith("said "):
                return json.loads(line.removeprefix("said "))
            self.printed += line
        pytest.fail(f"the job ended with {self.wait()}:\n{self.printed}")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


@pytest.fixture
def earlier(ray_cluster):
    """The actors that other tests have left."""
    return [actor["Pid"] for actor in actors()]


def processes(earlier):
    return [psutil.Process(pid) for pid in pids("Feed", earlier)]


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def stored_bytes(address):
    from ray._private import internal_api

    reply = internal_api.get_memory_info_reply(internal_api.get_state_from_address(address))
    return reply.store_stats.object_store_bytes_used


def readers(feed):
    return {reader["pid"] for reader in feed.stats()["readers"]}


@contextlib.contextmanager
def in_time():
    began = time.monotonic()
    yield
    print(f"it took {time.monotonic() - began:.1f} s")
    assert time.monotonic() - began < PROMISED_SECONDS


@pytest.mark.parametrize(
    ("compression", "kills"), [pytest.param(None, 15, marks=slow), pytest.param("gzip", 15, marks=slow)]
)
def test_killed_readers_and_shufflers_change_no_batch(tmp_path, earlier, compression, kills):
    chance, dead = random.Random(kills), [*earlier]
    with rf.Feed(pipeline(write_data(tmp_path, compression)), mode="ray", trainers=2) as feed, Training(feed) as run:
        for kind in itertools.islice(itertools.cycle(["FeedReader", "FeedShuffler", "FeedReader"]), kills):
            run.advance(chance.randrange(1, 40))
            dead.append(chance.choice(wait_for(lambda kind=kind: pids(kind, dead))))
            assert kill(dead[-1])
        run.advance(100)
    assert run.taken == undisturbed(tmp_path, len(run.taken[0]), trainers=2)


def test_a_reference_that_never_resolves_is_asked_for_again(ray_cluster, monkeypatch):
    """Ray does this only rarely, on a busy machine, so here it is made to."""
    import ray

    get, stuck = ray.get, []

    def forgetful(refs, **options):
        stuck.extend(refs[:1] if not stuck else [])
        if any(ref is stuck[0] for ref in refs):
            raise ray.exceptions.GetTimeoutError
        return get(refs, **options)

    with rf.Feed(rf.range(100).batch(50), mode="ray", readers=1) as feed:
        monkeypatch.setattr(ray, "get", forgetful)
        assert [batch["id"][0] for batch in feed.loader(timeout=60)] == [0, 50]
    assert stuck


def dawdle(row):
    time.sleep(0.3)
    return row


@slow
def test_a_storm_of_kills_blames_no_record(ray_cluster):
    """The one reader is killed ten times, always at the same moment of the same call."""
    data, dead = rf.range(6).map(dawdle), set()
    with rf.Feed(data.batch(6), mode="ray", readers=1, epochs=1) as feed:
        for _ in range(10):
            (pid,) = wait_for(lambda: readers(feed) - dead)
            time.sleep(0.4)
            dead.add(pid)
            kill(pid)
        assert [batch["id"].tolist() for batch in feed.loader()] == [list(range(6))]
        wait_for(lambda: not readers(feed) & dead)  # the last kill may have found it idle
        assert feed.stats()["readers_lost"] == 10


class SlowToLoad:
    """A function that, while the file `hold` exists, keeps a reader from starting."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, row):
        return row

    def __setstate__(self, state):
        self.folder = state["folder"]
        (self.folder / str(os.getpid())).touch()
        wait_for(lambda: not (self.folder / "hold").exists())


@slow
def test_readers_killed_while_they_start_are_replaced(ray_cluster, tmp_path):
    data = rf.range(100).map(SlowToLoad(tmp_path)).batch(10)
    with rf.Feed(data, mode="ray", readers=1) as feed, feed.loader() as loader:
        assert len(list(loader)) == 10
        (tmp_path / "hold").touch()
        dead = {os.getpid(), *readers(feed)}
        kill(*readers(feed))
        for _ in range(7):
            dead.add(pid := wait_for(lambda: {int(path.name) for path in tmp_path.glob("[0-9]*")} - dead).pop())
            kill(pid)
        (tmp_path / "hold").unlink()
        assert [batch["id"][0] for batch in loader.steps(50)] == list(range(0, 100, 10)) * 4


@pytest.mark.slow
def test_an_idle_feed_replaces_a_dead_reader(ray_cluster):
    with rf.Feed(rf.range(100).batch(10), mode="ray", readers=1, epochs=1) as feed:
        assert len(list(feed.loader())) == 10
        kill(pid := readers(feed).pop())
        wait_for(lambda: pid not in readers(feed), PROMISED_SECONDS)
        assert feed.stats()["readers_lost"] == 1


@slow
def test_a_generator_is_not_replayed_after_its_reader_dies(ray_cluster):
    data = rf.from_generator(lambda: ({"id": id} for id in itertools.count())).batch(100)
    ids = []
    with rf.Feed(data, mode="ray", readers=1) as feed, pytest.raises(rf.FeedError, match="cannot be replayed"):
        for batch in feed.loader():
            if not ids:
                kill(*readers(feed))
            ids += batch["id"].tolist()
    assert ids == list(range(len(ids)))


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=slow)])
def test_a_killed_trainer_is_named_to_the_others(ray_cluster, name, forks):
    feed = rf.Feed(rf.range(1000).batch(10), mode="ray", name=name, trainers=2, readers=1)
    with feed, Job("idle", name, 1, forks, address=ray_cluster) as trainer:
        assert trainer.hear() == "training"
        trainer.kill()
        with in_time(), pytest.raises(rf.TrainerLost, match="rank 1 died") as caught:
            for _ in feed.loader(0).steps(4000):
                time.sleep(0.01)
        assert caught.value.rank == 1
        with pytest.raises(rf.TrainerLost):
            feed.join()


@slow
def test_a_process_can_be_looked_for_on_its_node(ray_cluster):
    """The call that a coordinator makes for a silent trainer on another node."""
    import ray

    from raydata_feed.runtimes.ray import actors, liveness

    def has_died(process):
        return ray.get(actors._ask_node.options(scheduling_strategy=actors.on_this_node()).remote(process))

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        process = liveness.this_process()._replace(pid=child.pid)
        assert not has_died(process)
        child.kill()
        wait_for(lambda: has_died(process))  # as a zombie
    assert has_died(process)
    assert not has_died(process._replace(namespace="another container's"))


@slow
@pytest.mark.timeout(400)
def test_a_trainer_that_holds_the_gil_for_minutes_is_not_taken_for_dead(ray_cluster, folder, name):
    feed = rf.Feed(pipeline(folder), mode="ray", name=name, trainers=2, readers=1)
    with feed, Job("hog", name, 1, 130, 400, address=ray_cluster) as trainer:
        with feed.loader(0) as loader:
            taken = [list(steps(loader, 400)), trainer.hear()]
        feed.join()
        assert trainer.wait() == 0
    assert taken == undisturbed(folder, 400, trainers=2)


@pytest.mark.parametrize(("mode", "seconds"), [("local", 0.5), pytest.param("ray", 20, marks=slow)], indirect=["mode"])
def test_a_rank_that_never_connects_is_named(mode, seconds):
    with rf.Feed(rf.range(1000).batch(10), mode=mode, trainers=2, readers=1, connect_timeout=seconds) as feed:
        with pytest.raises(rf.TrainerLost, match=f"rank 1 of 2 did not connect within {seconds} s") as caught:
            list(feed.loader(0).steps(1 << 60))
        assert caught.value.rank == 1


@pytest.mark.slow
def test_a_killed_coordinator_is_an_error_and_the_checkpoint_resumes(earlier, folder, name):
    with rf.Feed(pipeline(folder), mode="ray", name=name, readers=1) as feed, feed.loader() as loader:
        taken, started = list(steps(loader, 30)), processes(earlier)
        kill(*pids("FeedCoordinator", earlier))
        with in_time(), pytest.raises(rf.FeedError, match=r"coordinator .* is gone"):
            for step in steps(loader):
                taken.append(step)
        checkpoint = loader.state_dict()
    with rf.load(pipeline(folder), mode="ray", name=name, readers=1, resume=checkpoint) as loader:
        taken += steps(loader, len(taken) + 100)
    assert [taken] == undisturbed(folder, len(taken))
    wait_for(lambda: not living(started))


@slow
def test_a_coordinator_that_falls_silent_is_an_error(earlier):
    with rf.Feed(rf.range(1000).batch(10), mode="ray", readers=1) as feed, feed.loader() as loader:
        list(loader)
        os.kill(*pids("FeedCoordinator", earlier), signal.SIGSTOP)
        with in_time(), pytest.raises(rf.FeedError, match="has not answered"):
            list(loader.steps(1 << 60))


@pytest.mark.parametrize("cluster", [pytest.param("embedded", marks=slow), "shared", pytest.param("head", marks=slow)])
@pytest.mark.slow
def test_a_killed_driver_is_an_error_and_the_checkpoint_resumes(request, folder, name, cluster):
    """With "head", the cluster's control store dies first, and the trainer must outlast Ray's 60 s of patience."""
    address = request.getfixturevalue("ray_cluster") if cluster == "shared" else None
    earlier = [actor["Pid"] for actor in actors()] if address else []
    linger = 75 if cluster == "head" else 0
    with Job("drive", folder, name, address=address) as driver, Job("train", name, linger, address=address) as trainer:
        assert trainer.hear() == "training"
        started = processes(earlier) if address else driver.descendants()
        if cluster == "head":
            next(process for process in started if process.name() == "gcs_server").kill()
        driver.kill()
        with in_time():
            last = trainer.hear()
        assert "is gone" in last["error"]
        assert trainer.wait(linger + PROMISED_SECONDS) == 0, trainer.stdout.read()
    wait_for(lambda: not living(started))
    count = len(last["steps"]) + 100
    (rest,) = undisturbed(folder, count, resume=last["checkpoint"])
    assert [last["steps"] + rest] == undisturbed(folder, count)


@pytest.mark.parametrize(
    ("ending", "cluster"),
    [
        pytest.param(*case, marks=() if case == ("ctrl-c", "shared") else slow)
        for case in itertools.product(["ctrl-c", "exception", "no close"], ["embedded", "shared"])
    ],
)
@pytest.mark.slow
def test_a_script_that_ends_leaves_nothing_and_frees_its_name(request, name, ending, cluster):
    address = request.getfixturevalue("ray_cluster") if cluster == "shared" else None
    earlier = [actor["Pid"] for actor in actors()] if address else []
    with Job("end", name, ending, address=address) as job:
        assert job.hear() == "training"
        started = processes(earlier) if address else job.descendants()
        print(file=job.stdin, flush=True)
        if ending == "ctrl-c":
            assert job.hear() == "in its loop"
            os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == {"ctrl-c": -signal.SIGINT, "exception": 1, "no close": 0}[ending], job.stdout.read()
    assert len(started) >= 3
    wait_for(lambda: not living(started), PROMISED_SECONDS)
    if address:
        assert order(rf.range(5), mode="ray", name=name, readers=1) == list(range(5))
    else:
        assert announced(name) is None


def test_no_actor_thread_or_stored_object_outlives_a_closed_feed(ray_cluster, earlier, folder):
    before, threads = stored_bytes(ray_cluster), set(threading.enumerate())
    with rf.Feed(pipeline(folder), mode="ray", readers=1) as feed:
        loader = feed.loader()
        batch, started = next(iter(loader)), processes(earlier)
        assert len(started) == 3 and stored_bytes(ray_cluster) > before
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("raydata-feed")]
    wait_for(lambda: not living(started) and not pids("Feed", earlier), PROMISED_SECONDS)
    wait_for(lambda: stored_bytes(ray_cluster) <= before, PROMISED_SECONDS)
    assert len(batch["blob"][0]) >= 3000
