"""Real ranks under torchrun. A launch is slow, so each serves several tests; torchrun_ranks.py has the ranks' side."""

import gzip
import importlib.util
import json
import re
import socket
import threading
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torchrun_ranks
from feeding import on_every_rank
from launching import EXAMPLES, run_python, torchrun
from torchrun_ranks import KILLED_AT, SAVE_EVERY

import raydata_feed as rf
from raydata_feed.runtimes import launchers

needs_torch = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
RANKS = Path(torchrun_ranks.__file__)
TRAIN_ROWS, TEST_ROWS, EPOCHS, EPOCH_STEPS = 1437, 360, 8, 23
SAVED_AT = KILLED_AT // SAVE_EVERY * SAVE_EVERY


def notes(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-?.json"))]


def in_order(ranks):
    """The ids of each rank's batches, as one sequence."""
    return [id for step in zip(*ranks, strict=True) for id in chain(*step)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An unbroken run; one whose rank 0 is killed, and that torchrun restarts; and a stop by each rank."""
    folder = tmp_path_factory.mktemp("job")
    return folder, torchrun("--max-restarts=1", RANKS, "killed_and_restarted", folder)


@needs_torch
@pytest.mark.slow
def test_two_ranks_on_uneven_files_learn_the_digits(job):
    folder, output = job
    sizes = [path.stat().st_size for path in (folder / "unbroken" / "train").iterdir()]
    assert max(sizes) > 10 * min(sizes)
    assert float(re.search(rf"epoch {EPOCHS - 1}: accuracy (\S+) on {TEST_ROWS} test", output)[1]) > 0.95


@needs_torch
@pytest.mark.parametrize(("split", "rows"), [("train", TRAIN_ROWS), ("test", TEST_ROWS)])
@pytest.mark.slow
def test_every_row_comes_once_an_epoch(job, split, rows):
    ids = in_order([rank[split] for rank in notes(job[0], "unbroken")])
    assert np.sort(np.reshape(ids, (EPOCHS, rows))).tolist() == [list(range(rows))] * EPOCHS


@needs_torch
@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_weights(job):
    import torch

    folder, output = job
    assert SAVED_AT % EPOCH_STEPS and f"resuming after step {SAVED_AT}\n" in output
    unbroken, broken = (torch.load(folder / name / "checkpoint.pt") for name in ("unbroken", "broken"))
    assert broken["feed"] == unbroken["feed"]
    for name, weights in unbroken["model"].items():
        assert broken["model"][name].numpy().tobytes() == weights.numpy().tobytes()
    assert [rank["train"] for rank in notes(folder, "broken")] == [
        rank["train"][SAVED_AT:] for rank in notes(folder, "unbroken")
    ]


@needs_torch
@pytest.mark.slow
def test_one_rank_with_twice_the_batch_resumes_the_same_rows_until_sigterm(job):
    folder, _ = job
    (folder / "alone").mkdir()
    (folder / "alone" / "checkpoint.pt").write_bytes((folder / "at-kill.pt").read_bytes())
    assert f"saved step {SAVED_AT + 40} " in run_python(RANKS, "alone", folder)
    (alone,) = notes(folder, "alone")
    expected = in_order([rank["train"][SAVED_AT : SAVED_AT + 40] for rank in notes(folder, "unbroken")])
    assert list(chain(*alone["train"])) == expected


def check_stops(folder, rounds):
    first, second = notes(folder, "stops")
    assert first == second
    assert len(first) == rounds
    assert all(state["step"] >= 9 + number for number, state in enumerate(first))


@needs_torch
@pytest.mark.slow
def test_ranks_leave_an_all_reduce_loop_together(job):
    check_stops(job[0], 2)


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ranks_leave_an_all_reduce_loop_together_50_times(tmp_path):
    torchrun(RANKS, "stops", tmp_path, 50, timeout=880)
    check_stops(tmp_path, 50)


@pytest.mark.parametrize("trainers", [2, 4])
@pytest.mark.slow
def test_threads_leave_a_barrier_loop_together_50_times(trainers):
    for number in range(50):
        barrier = threading.Barrier(trainers, timeout=30)

        def train(loader, number=number, barrier=barrier):
            for _ in loader.steps(10**9):
                barrier.wait()
                if loader.rank == number % trainers and loader.step == 1 + number:
                    loader.request_stop()
            return loader.step

        with rf.Feed(rf.range(40).shuffle().batch(2), trainers=trainers, readers=1) as feed:
            (end,) = set(on_every_rank(feed, train))
        assert end > number


@needs_torch
@pytest.mark.slow
def test_a_careless_script_with_no_process_group(tmp_path):
    output = torchrun(RANKS, "careless", tmp_path)
    assert [line for line in output.splitlines() if "[c10d]" not in line] == []
    first, second = notes(tmp_path, "error")
    assert first.startswith("FeedError") and "rank 1" in first and "a trainer's own fault" in first
    assert second.startswith("KeyError")
    assert in_order(notes(tmp_path, "ids")) == [row["id"] for row in rf.range(101).shuffle()]
    assert notes(tmp_path, "outlived") == [[13, True]]


def test_the_job_key_is_shared_by_one_attempt_of_one_job(monkeypatch):
    def key(host, restarts, here):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": here}
        for name, value in {**variables, "TORCHELASTIC_RESTART_COUNT": restarts}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return launchers.job_key()

    assert len({key("a", 0, here=2), key("a", 1, here=2), key("b", 0, here=2)}) == 3
    assert key("a", 1, here=1) == key("b", 0, here=1)  # only the machine whose rank failed counts the restart


@needs_torch
@pytest.mark.slow
def test_the_example_reads_idx_files_with_plain_python(tmp_path):
    labels = np.arange(200, dtype="u1") % 10
    images = np.zeros((200, 28, 28), "u1")
    for image, label in zip(images, labels, strict=True):
        image[: 2 * label + 2] = 255
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(bytes(16) + images[7:37].tobytes())
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(bytes(8) + labels[7:37].tobytes())
    output = run_python(EXAMPLES / "classify_images.py", tmp_path / "run", "--mnist", tmp_path)
    assert float(re.search(r"epoch 7: accuracy (\S+) on 30 test", output)[1]) > 0.5
