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
import json, pathlib, sys
import raydata_feed as rf
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

folder = sys.argv[1]

def train():
    with rf.load(rf.range(101).shuffle().batch(4), readers=1) as loader:
        pathlib.Path(folder, f"{loader.rank}.json").write_text(json.dumps([each["id"].tolist() for each in loader]))

DataParallelTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=folder)).fit()
"""


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_the_tabular_example(tmp_path):
    script = TWO_CPUS + "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    output = run_python("-c", script, EXAMPLES / "train_tabular.py", tmp_path, "--workers=2", **BRISK)
    (metrics,) = (json.loads(line) for line in output.splitlines() if line.startswith('{"epoch"'))
    assert metrics.pop("accuracy") > 0.93
    assert metrics == {"epoch": 2, "step": 3 * 15, "test_rows": 114}


@pytest.mark.slow
def test_ranks_come_from_ray_train_itself(tmp_path):
    run_python("-c", TWO_CPUS + WITHOUT_TORCH, tmp_path, **BRISK)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    ids = [id for first, second in zip(*ranks, strict=True) for id in first + second]
    assert ids == [row["id"] for row in rf.range(101).shuffle()]
