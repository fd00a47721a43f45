"""What the other ranks hear when a script ends with a loader that is not in a `with`."""

import subprocess
import sys

import pytest

import raydata_feed as rf

# Open things close last to first at exit, so rank 1 takes its steps after rank 0 has closed, and before the feed does.
SCRIPT = """
import code, sys, raydata_feed as rf
from raydata_feed.runtimes.cleanup import Closer

def other_rank():
    try:
        print("stopped after", len(list(other)))
    except rf.FeedError as error:
        print(str(error).splitlines()[0])

feed = rf.Feed(rf.range(100).batch(2), trainers=2)
other = feed.loader(1)
Closer(feed, other_rank)
"""
BEGIN = "loader = feed.loader(0); next(iter(loader))\n"
CLEAN, FAILED = "stopped after 1", "The trainer of rank 0 raised ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("ending", "heard"),
    [
        (BEGIN + "1 / 0", FAILED),
        (BEGIN + "try: 1 / 0\nfinally: pass", FAILED),
        ("for batch in feed.loader(0): 1 / 0", FAILED),
        (BEGIN + "code.InteractiveInterpreter().runsource('1 / 0')", CLEAN),
        (BEGIN + "try: 1 / 0\nexcept Exception as error: sys.last_value = error\nsys.exit(0)", CLEAN),
    ],
)
def test_only_the_exception_that_ends_a_script_reaches_the_others(ending, heard):
    ended = subprocess.run([sys.executable, "-c", SCRIPT + ending], capture_output=True, text=True, timeout=60)
    assert ended.stdout.strip() == heard, ended.stderr


def test_an_old_exception_does_not_fail_a_loader_that_closes(monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyError("long ago"), raising=False)
    with rf.Feed(rf.range(100).batch(2), trainers=2) as feed:
        other = feed.loader(1)
        with feed.loader(0) as loader:
            list(loader.steps(3))
        assert len(list(other)) == 3
