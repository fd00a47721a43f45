"""Slow links, outages and lost hosts, on a cluster of four hosts with Ray's own settings. The last test ruins it."""

import contextlib
import json
import tempfile
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hosts import PORT, network
from mishaps import wait_for
from places import SUPPORT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

NOTICE_SECONDS = 70
PROMPT_SECONDS = 8  # less than any wait that gives up, and than the transfer that is under way
ENDLESS = (1000, 16_000, 50)  # the rows of an epoch, the bytes of a row and the batch size


@pytest.fixture(scope="module")
def hosts():
    names = ["head", "reader", "spare", "trainer"]
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as folder, network(Path(folder), names) as found:
        head, reader, spare, trainer = found
        head.start_ray("--head", f"--port={PORT}", "--num-cpus=0", "--include-dashboard=false")
        # One at a time: a raylet gives up if its agents are slow to start.
        for host, has in {reader: {"reader": 1, "either": 1}, spare: {"either": 1}, trainer: {"trainer": 1}}.items():
            host.start_ray(f"--address={head.ip}:{PORT}", "--num-cpus=1", f"--resources={json.dumps(has)}")
        yield SimpleNamespace(folder=Path(folder), **dict(zip(names, found, strict=True)))


class Job:
    """A driver. On the head it has the RAY_ADDRESS that KubeRay sets, which is of no use to its trainers elsewhere."""

    def __init__(self, hosts, shape, on=None, readers_on="reader", **options):
        self._path, self._shape = str(hosts.folder / uuid.uuid4().hex), shape
        options = {"readers": 1, "reader_resources": {readers_on: 0.01}, **options}
        address = f"{hosts.head.ip if on else '127.0.0.1'}:{PORT}"
        self.driver = run(on or hosts.head, "drive", self._path, shape, options, RAY_ADDRESS=address)
        self._started = False

    def train(self, host, rank=0, pause=0.0):
        self._started = self._started or self.driver.hear()
        return run(host, "train", self._path, rank, self._shape, pause)


def run(host, role, *arguments, **variables):
    return host.python(SUPPORT / "host_job.py", role, json.dumps(arguments), **variables)


def last_word(program, seconds=120):
    while "error" not in (said := program.hear(seconds)):
        pass
    return said


@pytest.mark.parametrize(
    ("megabits", "shape", "trainer_hosts"),
    [
        (100, (10_000, 16_000, 100), ["trainer"]),
        (10, (2000, 16_000, 50), ["trainer"]),
        (10, (1, 20_000_000, 1), ["trainer"]),
        (10, (2000, 16_000, 50), ["trainer", "spare"]),
    ],
    ids=["100 Mbit", "10 Mbit", "one huge row", "two trainers' hosts"],
)
def test_rows_cross_a_slow_link_once(hosts, megabits, shape, trainer_hosts):
    rows = shape[0] // len(trainer_hosts)
    with hosts.trainer.slowed(megabits):
        job, before = Job(hosts, shape, epochs=1, trainers=len(trainer_hosts)), hosts.trainer.received()
        for trainer in [job.train(getattr(hosts, name), rank) for rank, name in enumerate(trainer_hosts)]:
            end = last_word(trainer)
            assert (end["error"], end["rows"], end["repeats"], trainer.end()) == (None, rows, 0, 0)
        time.sleep(1)  # for bytes that are still being sent
        ratio = (hosts.trainer.received() - before) / (rows * shape[1])
    print(f"the link carried {ratio:.3f} times the rows' bytes")
    assert 1 <= ratio <= 1.3
    assert last_word(job.driver) == {"error": None, "readers_lost": 0} and job.driver.end() == 0


def test_rows_go_on_when_a_fast_link_turns_slow(hosts):
    """By then the trainer fetches chunks whole, and one takes many seconds."""
    job, before = Job(hosts, (4000, 16_000, 100), epochs=5), hosts.trainer.received()
    trainer = job.train(hosts.trainer, pause=0.05)
    wait_for(lambda: hosts.trainer.received() - before > 100_000_000, 120)
    with hosts.trainer.slowed(100):
        end = last_word(trainer)
    ratio = (hosts.trainer.received() - before) / (20_000 * 16_000)
    print(f"the link carried {ratio:.3f} times the rows' bytes")
    assert (end["error"], end["rows"], end["repeats"]) == (None, 20_000, 0) and ratio <= 1.3
    assert last_word(job.driver)["error"] is None and job.driver.end() == trainer.end() == 0


def test_a_stop_does_not_wait_for_a_transfer(hosts):
    with hosts.trainer.slowed(10):
        job, before = Job(hosts, (4000, 16_000, 2000)), hosts.trainer.received()
        trainer = job.train(hosts.trainer)
        wait_for(lambda: hosts.trainer.received() - before > 3_000_000, 120)
        asked = time.monotonic()
        job.driver.tell()
        end = last_word(trainer) | trainer.hear()
    print(f"the loop ended after {end['at'] - asked:.1f} s, and the loader closed after {end['closed'] - asked:.1f} s")
    assert (end["error"], end["rows"]) == (None, 0) and end["closed"] - asked < PROMPT_SECONDS
    assert last_word(job.driver)["error"] is None and job.driver.end() == trainer.end() == 0


def test_an_outage_that_ray_outlasts_changes_nothing(hosts):
    """Ray's connections break after 20 s. A few seconds more, and it goes on to declare the nodes dead.

    The worst moment is when calls have arrived but have no answer yet, since their callers have nothing to send again.
    So actors are frozen until the links are down. That leaves open a call to a dealer, one to a reader, a node's report
    of the rows that it holds, and the trainers' calls to their coordinators.
    """
    jobs = [Job(hosts, ENDLESS, epochs=12, readers_on=place) for place in ("reader", "reader", "trainer")]
    (of_dealer, of_reader, of_report), trainers = jobs, []

    def train(job, host):
        trainers.append(job.train(host, pause=0.02))
        assert trainers[-1].hear() == "training"

    with contextlib.ExitStack() as until_the_cut:
        with hosts.spare.slowed(100):  # so that it goes on asking its dealer
            train(of_dealer, hosts.spare)
            until_the_cut.enter_context(hosts.reader.frozen("FeedDealer"))
        train(of_reader, hosts.trainer)
        until_the_cut.enter_context(hosts.reader.frozen("FeedReader"))
        train(of_report, hosts.spare)
        with hosts.trainer.frozen("FeedReader"):
            time.sleep(1.5)  # for tasks to be sent to it
            for host in (hosts.trainer, hosts.reader):
                until_the_cut.enter_context(host.frozen("FeedDealer"))
            time.sleep(0.5)  # for their last pulls to end
            until_the_cut.enter_context(hosts.head.frozen("FeedCoordinator"))
        time.sleep(4)  # for the trainers to ask why it is silent
        for host in (hosts.trainer, hosts.reader):
            host.cut()
    time.sleep(24)
    for host in (hosts.trainer, hosts.reader):
        host.mend()
    for job, trainer in zip(jobs, trainers, strict=True):
        assert trainer.hear() == "resumed"
        end = last_word(trainer)
        assert (end["error"], end["rows"], end["repeats"]) == (None, 12_000, 0)
        assert last_word(job.driver)["error"] is None and job.driver.end() == trainer.end() == 0


def test_lost_hosts_are_noticed(hosts):
    """Four jobs share the minute that this takes."""
    of_reader = Job(hosts, ENDLESS, readers_on="either", readers=2)
    of_trainer = Job(hosts, ENDLESS, readers_on="either")
    of_coordinator = Job(hosts, ENDLESS, on=hosts.trainer, readers_on="trainer")
    of_head = Job(hosts, ENDLESS, on=hosts.trainer, readers_on="trainer")
    places = {of_reader: hosts.head, of_trainer: hosts.trainer, of_coordinator: hosts.spare, of_head: hosts.trainer}
    trainers = {job: job.train(host, pause=0.1) for job, host in places.items()}
    assert [trainer.hear() for trainer in trainers.values()] == ["training"] * 4
    hosts.reader.cut()
    hosts.trainer.cut()
    cut = time.monotonic()

    noticed = {"a reader's host": of_reader.driver.hear(90)["lost a reader"] - cut}
    for case, program, cause in [
        ("a trainer's host", of_trainer.driver, "TrainerLost: the trainer of rank 0 died"),
        ("the head, with the coordinator", trainers[of_trainer], "is gone"),
        ("the coordinator's host", trainers[of_coordinator], "is gone"),
        ("the head alone", trainers[of_head], "is gone"),
    ]:
        end = last_word(program, 60)
        assert cause in end["error"]  # Ray or the loader may be the first to notice
        noticed[case] = end["at"] - cut
    print({case: round(seconds, 1) for case, seconds in noticed.items()})
    assert max(noticed.values()) <= NOTICE_SECONDS

    assert trainers[of_reader].hear() == "resumed"
    of_reader.driver.tell()
    end = last_word(trainers[of_reader])
    assert (end["error"], end["repeats"]) == (None, 0)
