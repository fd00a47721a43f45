"""Stages stay as written until planning, and a checkpoint carries the rules of its order."""

import pytest
from feeding import run, sequence, with_settings

import raydata_feed as rf
from raydata_feed.plan.passes import planned
from raydata_feed.stages.stage import Stage


def same(row):
    return row


@pytest.mark.parametrize(
    ("data", "written", "plan"),
    [
        (rf.range(9).map(same).cast(id="int8").take(3), "map cast take", "take map cast"),
        (rf.range(9).filter(len).map(same).cache().skip(3), "filter map cache skip", "filter skip map cache"),
        (rf.range(9).shuffle().map(same).take(3), "shuffle map take", "shuffle take map"),
        (rf.range(9).batch(2).cast(id="int8").map(same).take(3), "batch cast map take", "take cast batch map"),
    ],
)
def test_stages_stay_as_written_and_are_moved_by_planning(data, written, plan):
    assert [stage.kind for stage in data.pipeline.stages] == written.split()
    assert [stage.kind for stage in data.pipeline.planned] == plan.split()


def test_passes_go_by_traits_and_not_by_class():
    plain, whole_calls, cut = Stage(), Stage(), Stage()
    whole_calls.row_by_row, cut.slices = False, True
    assert planned([whole_calls, plain, cut]) == (whole_calls, cut, plain)


@pytest.mark.parametrize(
    "rules", [{"lanes": 3}, {"piece_slack": 0.3, "part_slack": 0.4}, {"window_blocks": 7}, {"buffer_bytes": 70_000}]
)
def test_a_checkpoint_resumes_under_other_defaults(rules):
    """`rules` stand for those of another release."""
    source = rf.range(30_000).map(same)
    data = source.shuffle(buffer_bytes=None if "buffer_bytes" in rules else 70_000).batch(3000)
    if "lanes" in rules:
        data = with_settings(data, piece_slack=0.3, part_slack=0.4)  # lanes show in the order once windows have parts
    steps = run(with_settings(data, **rules), epochs=2)
    assert sequence(steps) != sequence(run(data, epochs=2))
    assert run(data, epochs=2, resume=steps[3][2]) == steps[4:]
