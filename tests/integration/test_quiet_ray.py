"""A healthy run on Ray prints nothing, in a process with a cluster of its own."""

import os
import subprocess
import sys

import pytest

# A feed that stays open keeps the cluster, and so lets what the others' actors print reach the script.
SCRIPT = """
import sys, time
import raydata_feed as rf

data = rf.read_fixed_length(sys.argv[1], "u1").shuffle(buffer_bytes=2000).batch(100)
with rf.Feed(rf.range(1), mode="ray", readers=1):
    for _ in range(3):
        rf.Feed(data, mode="ray", readers=3).close()
    with rf.load(data, mode="ray", readers=2) as loader:
        assert len(list(loader.steps(300))) == 300
    time.sleep(1.5)
rf.Feed(data, mode="ray", readers=2).close()
"""


@pytest.mark.slow
def test_many_files_and_closing_at_any_time_print_nothing(tmp_path):
    for number in range(25_600):  # their sizes are too many to travel within a call
        (tmp_path / str(number)).write_bytes(b"a")
    environment = os.environ | {"RAY_ADDRESS": "local"}
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
