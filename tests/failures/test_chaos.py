"""Seeded kills on a cluster of three nodes. chaos.py compares every batch and checkpoint with an undisturbed run's."""

import json
import re
import tempfile

import pytest
from launching import run_python
from mishaps import write_data
from places import SUPPORT


def chaos(folder, kills, seed=0, quick=True, timeout=170):
    settings = json.dumps({"kills": kills, "seed": seed, "quick": quick})
    # A folder of its own, or other tests would find the cluster's address; under /tmp, for short socket paths.
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp", ignore_cleanup_errors=True) as own:
        output = run_python(SUPPORT / "chaos.py", folder, settings, timeout=timeout, RAY_TMPDIR=own)
    result = json.loads(re.search(r"^result (.*)", output, re.MULTILINE)[1])
    print(result)
    assert result["kills"] == kills
    assert result["readers_lost"] >= kills["node"] and result["epochs"] >= 2


@pytest.mark.slow
def test_a_few_kills_of_each_kind_change_nothing(tmp_path):
    chaos(write_data(tmp_path), {"reader": 2, "shuffler": 1, "node": 1})


@pytest.mark.slow
def test_trainers_on_several_nodes_are_dealt_their_own_rows():
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp", ignore_cleanup_errors=True) as own:
        assert "the same order" in run_python(SUPPORT / "several_nodes.py", RAY_TMPDIR=own)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_hundred_kills_change_nothing(tmp_path):
    chaos(write_data(tmp_path), {"reader": 55, "shuffler": 25, "node": 20}, seed=1, timeout=1700)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_nodes_lost_under_gzip_shards_with_rays_own_health_checks(tmp_path):
    chaos(write_data(tmp_path, "gzip"), {"reader": 2, "shuffler": 1, "node": 3}, seed=2, quick=False, timeout=550)
