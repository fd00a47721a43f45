"""format="jax" on one process and two. The checks are in jax_jobs.py: a process that has started JAX must not fork."""

import importlib.util

import pytest
from launching import run_python
from places import SUPPORT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")]


def test_one_process_gets_a_plain_loops_rows_and_no_value_changes_silently():
    run_python(SUPPORT / "jax_jobs.py", "alone", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


def test_a_global_array_is_the_steps_rows_under_any_layout_and_after_a_resume():
    job = SUPPORT / "two_processes.py", SUPPORT / "jax_jobs.py", "together"
    run_python(*job, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
