"""Checkpoints of release 0.2.0 over nested JSON keep their order, though rows now have other sizes and columns."""

import json

import pytest
from released import nested

import raydata_feed as rf

RECORDED = json.loads(nested.RECORDED.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    nested.write(folder := tmp_path_factory.mktemp("nested"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", nested.CASES)
def test_resumes(name, folder):
    before = nested.steps(name, folder, 3, RECORDED[name]["checkpoint"])
    after = nested.steps(name, folder, nested.STEPS - 3, before[-1][1])
    assert [ids[0] for ids, _ in before + after] == RECORDED[name]["then"]


def test_a_resume_reads_the_line_at_which_that_release_stopped(folder):
    with rf.Feed(nested.CASES["late_key"](folder), epochs=1, resume=RECORDED["late_key"]["checkpoint"]) as feed:
        last = list(feed.loader())[-1]
    assert (last["messages"], last["note"], last["system"]) == ([{"role": 1}], "text", "be brief")
