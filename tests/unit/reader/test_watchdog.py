"""A function that never returns is logged with its stage, file and stack."""

import subprocess
import sys
import threading
import time

import pytest
from feeding import with_settings

import raydata_feed as rf

STUCK = """
import sys, time, raydata_feed as rf

def wait_for_ever(row):
    if row["text"] == "1500":
        time.sleep(1000)
    return row

with rf.load(rf.read_text(sys.argv[1]).map(wait_for_ever).batch(10), mode=sys.argv[2]) as loader:
    list(loader)
"""


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{number}\n" for number in range(2000)))
    return tmp_path / "lines.txt"


def test_a_stuck_function_is_logged_once_and_the_feed_goes_on(lines, caplog):
    def wait_until_logged(row):
        while row["text"] == "1500" and "line 1501" not in caplog.text:
            time.sleep(0.01)
        return row

    assert len(list(with_settings(rf.read_text(lines), stall_seconds=0.5).map(wait_until_logged))) == 2000
    [message] = [message for message in caplog.messages if "line 1501" in message]
    assert message.startswith(str(lines)) and "map(wait_until_logged) has not returned for 0.5 s" in message
    assert "in wait_until_logged" in message
    assert not [thread for thread in threading.enumerate() if thread.name == "raydata-feed-watchdog"]


@pytest.mark.slow
def test_it_is_logged_after_a_minute_in_both_modes(lines):
    commands = [[sys.executable, "-c", STUCK, lines, mode] for mode in ("local", "ray")]
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for job in jobs:
            assert any(
                "line 1501" in line and "map(wait_for_ever) has not returned for 60 s" in line for line in job.stderr
            )
            assert any("in wait_for_ever" in line for line in job.stderr)
    finally:
        for job in jobs:
            with job:
                job.kill()
