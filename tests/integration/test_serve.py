"""`serve`, `status` and `stop`, as processes. `serve` runs on the suite's cluster, which cannot import its modules."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile

import pytest

import raydata_feed as rf
from raydata_feed.cli import main

PIPELINE = """
import os, helpers, raydata_feed as rf

def scale(row):
    return {"id": helpers.tenfold(int(row["text"]))}

def make():
    for file in (__file__, helpers.__file__):  # so that no reader can import them
        os.remove(file)
    return rf.read_text("ids.txt").map(scale).batch(2).map(lambda batch: {"id": helpers.tenfold(batch["id"])})

plain = rf.range(10**6).batch(2)
broken = rf.range(9).map(lambda row: {"id": 1 // (7 - int(row["id"]))}).batch(2)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Starts the command in a folder with a pipeline. Only this test's feeds are announced to it."""
    (tmp_path / "pipeline.py").write_text(PIPELINE)
    (tmp_path / "helpers.py").write_text("def tenfold(x): return x * 10")
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(8))))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    started = []

    def start(line, cwd=tmp_path):
        environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        words = [sys.executable, "-P", "-m", "raydata_feed", *line.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(words, cwd=cwd, env=environment, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def serving(process):
    line = process.stderr.readline()
    assert "serving" in line, line + process.stderr.read()
    return process


def ended(process):
    process.wait(60)
    return process.returncode, process.stderr.read().splitlines()


@pytest.mark.slow
def test_a_served_module_feeds_its_ranks_and_shows_in_status(command, ray_cluster, capsys):
    flags = "--readers 1 --epochs 1 --prefetch-bytes 1048576 --reader-resources CPU=0.1"
    serve = serving(command(f"serve pipeline:make --name train --trainers 2 {flags} --address {ray_cluster}"))
    queue = rf.FIFOQueue(2)
    pickle.dumps(queue)  # which gives it an actor
    with rf.connect("train", rank=0) as first:
        assert [batch["id"].tolist() for batch in first] == [[0, 100], [400, 500]]
    assert main(["status"]) == 0
    shown = capsys.readouterr().out
    for part in (f"train at {ray_cluster}", "rows/s, waiting", "not connected", "s in map(scale)", "of 1.0 MiB"):
        assert part in shown
    assert "rank(s) 1 to connect" in shown
    assert "queue" not in shown
    with rf.connect("train", rank=1) as late:
        assert [batch["id"].tolist() for batch in late] == [[200, 300], [600, 700]]
    assert ended(serve) == (0, ["raydata-feed: 'train' has ended, after 8 rows"])


@pytest.mark.slow
def test_sigterm_stops_a_resumed_feed_that_only_one_rank_has_joined(command, ray_cluster, tmp_path):
    with rf.load(rf.range(10**6).batch(2)) as loader:
        list(loader.steps(5))
        (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    flags = f"--trainers 2 --readers 1 --resume {tmp_path}/state.json --address {ray_cluster}"
    serve = serving(command(f"serve {tmp_path}/pipeline.py:plain --name part {flags}", cwd="/"))
    with rf.connect("part", rank=0) as loader:
        batches = iter(loader)
        assert next(batches)["id"].tolist() == [10, 11]
        serve.terminate()
        assert "stopping" in serve.stderr.readline()
        list(batches)
        assert loader.step < 10**6 // 4
    assert ended(serve)[0] == 0


@pytest.mark.slow
def test_a_feed_on_an_embedded_cluster_is_watched_and_stopped(command):
    serve = serving(command("serve pipeline:plain --name alone --trainers 2 --readers 1 --address local"))
    watch = command("status alone --watch --json")
    stats = json.loads(watch.stdout.readline())
    assert (stats["name"], stats["state"]) == ("alone", "running")
    assert [rank["connected"] for rank in stats["ranks"]] == [False, False]
    assert main(["stop", "alone"]) == 0
    assert ended(serve)[0] == 0
    assert ended(watch) == (0, ["raydata-feed: 'alone' has ended"])


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_stop_that_a_trainer_holds_up(command, ray_cluster):
    serve = serving(command(f"serve pipeline:plain --name held --readers 1 --address {ray_cluster}"))
    loader = rf.connect("held")
    next(iter(loader))
    serve.send_signal(signal.SIGINT)
    assert "stopping" in serve.stderr.readline()
    serve.send_signal(signal.SIGINT)
    assert ended(serve) == (130, [])
    loader.close()


def test_a_feed_error_is_one_line(command, ray_cluster):
    serve = serving(command(f"serve pipeline:broken --name bad --readers 1 --address {ray_cluster}"))
    with pytest.raises(rf.FeedError, match="ZeroDivisionError"), rf.connect("bad") as loader:
        list(loader)
    code, [line] = ended(serve)
    assert code == 1
    assert "ZeroDivisionError" in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("status nobody", "no feed named 'nobody'"),
        ("stop nobody", "no feed named 'nobody'"),
        ("serve mistaken --name x", "is not like module:dataset"),
        ("serve absent.py:data --name x", "no file 'absent.py'"),
        ("serve absent:data --name x", "No module named 'absent'"),
        ("serve mistaken:dat --name x", "Its datasets are: data"),
        ("serve mistaken:size --name x", "is of type int"),
        ("serve mistaken:leave --name x", "error: set DATA"),
        ("serve mistaken:fail --name x", "mistaken.py, line 3)"),
        ("serve mistaken:data --name x --resume mistaken.py", "no JSON object"),
    ],
)
def test_mistakes_are_one_line(line, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "mistaken.py").write_text(
        "import sys, raydata_feed as rf\ndata, size = rf.range(3), 4\ndef fail(): 1 / 0\n"
        "def leave(): sys.exit('set DATA')"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(line.split()) == 1
    sys.modules.pop("mistaken", None)
    [said] = capsys.readouterr().err.splitlines()
    assert message in said
