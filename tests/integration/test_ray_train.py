"""Ray Train, with as many workers as the cluster has CPUs."""

import importlib.util
import json

import pytest
from launching import EXAMPLES, run_python

import raydata_feed as rf

TWO_CPUS = "import ray; ray.init('local', num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)\n"
# Ray Train takes one report from its workers at each health check, and its watcher of preemptions is one more process.
BRISK = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
WITHOUT_TORCH = """
import importlib, json, pathlib, sys
import raydata_feed as rf
from ray.train import RunConfig, ScalingConfig

folder = sys.argv[1]
DataParallelTrainer = importlib.import_module(sys.argv[2]).DataParallelTrainer

def train():
    with rf.load(rf.range(101).shuffle().batch(4), readers=1) as loader:
        pathlib.Path(folder, f"{loader.rank}.json").write_text(json.dumps([each["id"].tolist() for each in loader]))

DataParallelTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=folder)).fit()
"""
OLDER_API_UNDER_TORCHRUN = """
import ray.train, raydata_feed as rf
try:
    rf.load(rf.range(8).batch(2), trainers=3)
except ValueError as error:
    print(error)
"""
TUNE_TRIAL = """
import sys, raydata_feed as rf
from ray import train, tune

def trial(config):
    with rf.load(rf.range(8).batch(2)) as loader:
        tune.report({"steps": len(list(loader))})

(result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=sys.argv[1], verbose=0)).fit()
assert result.error is None, result.error
print("steps:", result.metrics["steps"])
"""


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
@pytest.mark.slow
def test_the_tabular_example(tmp_path):
    script = TWO_CPUS + "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    output = run_python("-c", script, EXAMPLES / "train_tabular.py", tmp_path, "--workers=2", **BRISK)
    (metrics,) = (json.loads(line) for line in output.splitlines() if line.startswith('{"epoch"'))
    assert metrics.pop("accuracy") > 0.93
    assert metrics == {"epoch": 2, "step": 3 * 15, "test_rows": 114}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("newer", "module"), [("1", "ray.train.v2.api.data_parallel_trainer"), ("0", "ray.train.data_parallel_trainer")]
)
def test_ranks_come_from_ray_train_itself(tmp_path, newer, module):
    cluster = TWO_CPUS if newer == "1" else TWO_CPUS.replace("=2", "=3")  # the older API takes a CPU for itself
    run_python("-c", cluster + WITHOUT_TORCH, tmp_path, module, RAY_TRAIN_V2_ENABLED=newer, **BRISK)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    ids = [id for first, second in zip(*ranks, strict=True) for id in first + second]
    assert ids == [row["id"] for row in rf.range(101).shuffle()]


@pytest.mark.slow
def test_the_older_api_does_not_hide_the_launchers_rank():
    output = run_python("-c", OLDER_API_UNDER_TORCHRUN, RAY_TRAIN_V2_ENABLED="0", RANK="1", WORLD_SIZE="2")
    assert "the world size from the launcher is 2" in output


@pytest.mark.slow
def test_a_tune_trial_is_a_lone_trainer(tmp_path):
    assert "steps: 4" in run_python("-c", TWO_CPUS + TUNE_TRIAL, tmp_path)
