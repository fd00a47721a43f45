import importlib.util
import json
import subprocess
import sys

import pytest
from places import ROOT

sys.path.append(str(ROOT))  # benchmarks/ is not installed with the package

import raydata_feed as rf
from benchmarks.digest import WrongRows
from benchmarks.gpu import command, targets
from benchmarks.gpu.settings import Settings

TROUBLED_TRIALS = """
import json, os, threading
from benchmarks.gpu.process import run
trials = [(threading.Event().wait, 0.05), (lambda: 1 / 0, 60), (lambda: os._exit(3), 60), (lambda: {"rate": 2}, 60)]
print(json.dumps([run(trial, limit) for trial, limit in trials]))
"""


def test_a_trial_that_hangs_fails_or_dies_is_reported_and_the_next_one_runs():
    *troubled, last = json.loads(subprocess.check_output([sys.executable, "-c", TROUBLED_TRIALS], cwd=ROOT))
    reasons = ["it was stopped after 0 s", "ZeroDivisionError: division by zero", "its process ended with status 3"]
    assert [result["failed"] for result in troubled] == reasons
    assert last == {"rate": 2}


def test_trials_that_all_hang_end_by_the_deadline():
    allowances, left = [9.0] * 20 + [20.0] * 7, 400.0
    for number in range(len(allowances)):
        left -= command.time_limit(allowances[number:], left)
    assert left == pytest.approx(0, abs=1e-6)


def test_targets_are_judged_against_the_fastest_dali_whose_images_were_right():
    results = {
        "images: GPU path": {"rate": 30, "cores": 3},
        "images: DALI, slow": {"rate": 10, "cores": 9},
        "images: DALI, fast": {"rate": 20, "cores": 4},
        "images: DALI, wrong": {"rate": 99, "cores": 1, "failed": "other pixels"},
        "resnet: GPU path": {"failed": "no memory"},
    }
    lines = targets.tables(results).splitlines()
    assert "| GPU path: rate over that of DALI, fast | 1.500 | 3.0 against 4.0 | at least 1 | met |" in lines
    assert "| GPU path: cores over those of DALI, fast | 0.750 | 3.0 against 4.0 | at most 0.5 | MISSED |" in lines
    assert "| ResNet-18 on the GPU path: share of unfed |  |  | at least 0.9 | not measured |" in lines


@pytest.mark.slow
def test_a_tiny_run_on_the_cpu_passes_every_check_and_measures_every_target(tmp_path):
    if not all(importlib.util.find_spec(name) for name in ("torch", "nvidia", "nvidia.nvimgcodec")):
        pytest.skip("needs torch and nvImageCodec")
    options = ["--device", "cpu", "--cache", tmp_path, "--json", tmp_path / "run.json"]
    subprocess.run([sys.executable, "-m", "benchmarks", "gpu", *options], cwd=ROOT, check=True)
    run = json.loads((tmp_path / "run.json").read_text())
    assert {name.split(":")[0] for name in run["results"]} == set(command.GROUPS)
    for name, result in run["results"].items():
        assert "DALI" in name or (result["note"] if name.startswith("checks") else result["rate"] > 0)
    assert all("DALI" in target["name"] or target["met"] is not None for target in run["targets"])


@pytest.mark.slow
def test_the_check_catches_a_loader_that_reuses_a_kept_batch(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from benchmarks.gpu import checks

    def reusing(loader, count):
        first = None
        for batch in steps(loader, count):
            first = first or batch
            yield {name: first[name].copy_(column) for name, column in batch.items()}

    steps = rf.Loader.steps
    monkeypatch.setattr(rf.Loader, "steps", reusing)
    with pytest.raises(WrongRows, match="batch 0 is wrong when kept"):
        checks.columns_stay_right("cifar", Settings("cpu", tmp_path, scale=128 / 192_000, seconds=1))
