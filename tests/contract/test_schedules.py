"""A mixture's weights follow their schedule, and its figures count each source's rows."""

import json
import random
from itertools import islice, pairwise

import numpy as np
import pytest
from feeding import run, sequence
from steering import IDS, assert_near, assert_resumes, documents, ids, same, source, take

import raydata_feed as rf
from raydata_feed.plan.shares import Point, Stretch


def shares_over(points, rows):
    """The plain reference: each row's shares."""
    at = sorted(points)
    shares = np.array([points[row] for row in at]) / np.sum([points[row] for row in at], axis=1, keepdims=True)
    return np.column_stack([np.interp(np.arange(rows) + 0.5, at, column) for column in shares.T])


@pytest.mark.parametrize("seed", range(20))
def test_moving_shares_hold_within_one_row_wherever_calls_are_cut(seed):
    draw = random.Random(seed)
    count, length = draw.randint(2, 12), draw.choice([5, 300, 5000])
    ends = [[draw.choice([0, 0, 1, 3, 1000]) for _ in range(count - 1)] + [1] for _ in range(2)]
    start = draw.choice([0, draw.randrange(length)])
    stretch = Stretch.at((Point(0, tuple(ends[0])), Point(length, tuple(ends[1]))), start)
    picks = stretch.picks(length - start)
    assert_near(picks, shares_over({0: ends[0], length: ends[1]}, length)[start:])
    cut = draw.randrange(len(picks))
    assert stretch.after(picks[:cut]).picks(len(picks) - cut).tolist() == picks[cut:].tolist()


def test_a_schedule_runs_on_through_epochs_breaks_and_resumes():
    points = {50: [1, 0, 1], 400: [1, 3, 0], 600: [1, 0, 0]}
    parts = [source(0, 100), source(1, 30), source(2, 20)]
    data = rf.mix(parts, json.loads(json.dumps(points)), until="all").map(same)
    steps = run(data.batch(7), epochs=5)
    picks = [id // IDS for _, id in sequence(steps)]
    starts = sorted({*points, *np.cumsum([0] + [len(ids(steps, epoch)) for epoch in range(5)]).tolist()})
    for start, stop in pairwise(starts):
        assert_near(picks[start:stop], shares_over(points, stop)[start:])
    assert len(picks) > 700 and len(ids(steps)) < 400
    assert_resumes(data, steps, random.Random(0), times=3, epochs=5)
    end = max(index for index, step in enumerate(steps) if step[0] == 0)
    assert sequence(run(data.batch(5), epochs=5, resume=steps[end][2])) == sequence(steps[end + 1 :])

    with rf.load(data.batch(10)) as loader:
        epochs = [[id // IDS for batch in islice(loader, 9) for id in batch["id"]] for _ in range(8)]
    batches = data.batch(10)
    assert epochs[:3] == [[id // IDS for batch in islice(batches, 9) for id in batch["id"]] for _ in range(3)]
    for number, picks in enumerate(epochs):
        assert_near(picks, shares_over(points, 90 * number + 90)[90 * number :], rows=2)


def test_a_schedule_that_is_added_counts_from_the_start_of_the_run():
    parts = {"a": source(0, 60), "b": source(1, 60), "c": source(2, 5000)}
    _, state = take(rf.mix({"a": parts["a"], "b": parts["b"]}, {"a": 1, "b": 1}, until="all"), 31, 10)
    points = {300: {"a": 1, "c": 0}, 500: {"a": 1, "c": 4}}
    data = rf.mix({"a": parts["a"], "c": parts["c"]}, points, until="all")
    values, _ = take(data, 19, 10, resume=state, allow_changes=True)
    assert_near([id // IDS // 2 for id in values], shares_over({300: [1, 0], 500: [1, 4]}, 500)[310:])


def test_stats_give_each_sources_rows_and_passes():
    data = rf.mix({"small": source(0, 10), "large": source(1, 900)}, {"small": 1, "large": 3}, until="all").map(same)
    _, state = take(data, 6)
    with rf.load(data.batch(5), resume=state) as loader:
        given = []
        for step in (7, 30, 300):
            given += [id // IDS for batch in loader.steps(step) for id in batch["id"]]
            figures = loader.stats()["sources"]
            assert [(each["name"], each["rows"]) for each in figures] == [
                ("small", given.count(0)),
                ("large", given.count(1)),
            ]
            if step == 30:
                assert [each["passes"] for each in figures] == [4, 1]
        assert figures[1]["passes"] == 2
    packed = rf.mix([documents(0, 30), documents(1, 30)], [1, 1], until="all").pack("tokens", 8)
    with rf.Feed(packed.batch(4), epochs=2) as feed:
        list(feed.loader().steps(999))
        assert feed.stats()["sources"] == [{"name": None, "rows": 60, "passes": 2}] * 2


def test_a_dropped_remainder_is_no_part_of_the_sources_rows():
    data = rf.mix([source(0, 11), source(1, 11)], [1, 1], until="all").batch(4, remainder="drop")
    with rf.Feed(data, epochs=2) as feed:
        list(feed.loader().steps(999))
        assert [each["rows"] for each in feed.stats()["sources"]] == [20, 20]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: rf.mix({"a": a}, [1], until="all"), "a dict of each"),
        (lambda a: rf.mix([a], {"a": 1}, until="all"), "a dict of each"),
        (lambda a: rf.mix({"a": a}, {"b": 1}, until="all"), r"named \['a'\], but the weights \['b'\]"),
        (lambda a: rf.mix({1: a}, {1: 1}, until="all"), "must be a string"),
        (lambda a: rf.mix({"a": a}, {"a": {0: 1, 9: 2}}, until="all"), "a point at 'a'"),
        (lambda a: rf.mix([a], {-1: [1]}, until="all"), "whole numbers of rows"),
        (lambda a: rf.mix([a], {0: [1], 9: [1, 2]}, until="all"), "one weight for each"),
        (lambda a: rf.mix([a], {0: [1], 9: [2]}, until="all").filter(len), "before the mix"),
        (lambda a: rf.mix([a], {0: [1], 9: [2]}, until="all").flat_map(same), "before the mix"),
        (lambda a: rf.mix([rf.mix([a], {0: [1], 9: [2]}, until="all")], [1], until="all"), "outermost"),
        (lambda a: rf.mix({"a": a, "b": a.cast(id="int8")}, {"a": 1, "b": 1}, until="all"), "in source 'b'"),
    ],
)
def test_bad_names_and_schedules(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(rf.range(5))
