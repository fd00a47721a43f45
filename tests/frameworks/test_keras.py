"""Keras's fit, evaluate and predict. A process has one backend, so the scenarios are in keras_jobs.py."""

import importlib.util
import json

import pytest
from launching import run_python, torchrun
from places import SUPPORT

pytestmark = pytest.mark.slow
JOB = SUPPORT / "keras_jobs.py"


def variables(backend):
    for name in ("keras", backend):  # not importorskip: importing Keras here would take seconds, and choose a backend
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    return {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])
def test_the_model_sees_a_plain_loops_steps_or_there_is_an_error(tmp_path, backend):
    run_python(JOB, "alone", tmp_path, **variables(backend))


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_two_ranks_share_each_step_once(tmp_path, backend):
    if backend == "jax":
        run_python(SUPPORT / "two_processes.py", JOB, "together", tmp_path, **variables(backend))
    else:
        torchrun(JOB, "together", tmp_path, **variables(backend))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name, done in [("unbroken", 0), ("7", 7), ("10", 10)]:
        if backend == "jax":
            assert first[name] == second[name] == first["plain"][done:]
        else:
            steps = zip(first[name], second[name], strict=True)
            assert [[epoch, sorted(ids + more)] for (epoch, ids), (_, more) in steps] == first["plain"][done:]
    assert first["states"] == second["states"] == first["plain states"]
    assert first["mae"] == second["mae"] == pytest.approx([18.5 * 7 / 8] * 2)
    assert first["predicted"] == second["predicted"] == list(range(36 if backend == "jax" else 37))
    assert first["replicas"] == second["replicas"] == first["plain"]
