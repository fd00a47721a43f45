"""A run goes on exactly after its mixture's weights or sources have changed."""

import json
import random

import numpy as np
import pytest
from feeding import order, run, seeds, with_settings
from steering import IDS, QUICK, assert_near, assert_resumes, documents, ids, same, source, take

import raydata_feed as rf


@pytest.mark.parametrize(("mode", "seed"), seeds(8, quick=2, on_ray=2), indirect=["mode"])
def test_each_source_goes_on_where_it_was_and_the_new_shares_hold(mode, seed):
    draw = random.Random(seed)
    until, named = ("all", "first")[seed % 3 == 1], seed % 2 == 0
    sizes = [draw.choice([7, 40, 100] if until == "all" else [150, 300]) for _ in range(7)]
    parts = [source(number, size) for number, size in enumerate(sizes)]
    parts[1] = parts[1].filter(lambda row: row["id"] % 5)
    parts[2] = rf.mix([parts[2], source(2, 5).map(lambda row: {"id": row["id"] + 5000})], [9, 1], until="all")
    after = draw.choice([lambda data: data, lambda data: data.map(same), lambda data: data.cast(id="int64").take(999)])
    chosen, new, given, state = [0, 1, 2], iter(range(3, 7)), [], None
    for change in range(4):
        action = draw.choice(["add", "remove", "both" if named else "add", "none"]) if change else "none"
        if action in ("remove", "both") and len(chosen) > 1:
            chosen.remove(draw.choice(chosen))
        chosen += [next(new)] * (action in ("add", "both"))
        draw.shuffle(chosen)
        weights = [draw.choice([1, 2, 0.7, 5]) for _ in chosen]
        datasets, shares = (
            {f"s{n}": parts[n] for n in chosen},
            {f"s{n}": w for n, w in zip(chosen, weights, strict=True)},
        )
        data = after(
            rf.mix(datasets, shares, until=until) if named else rf.mix(datasets.values(), weights, until=until)
        )
        data = with_settings(data, **QUICK)
        options = {"resume": state, "allow_changes": True, "epochs": 1}
        if change < 3:
            values, state = take(data, draw.choice([0, 1, 5, 30]) if change else 11, **options)
        else:
            steps = run(data.batch(9), mode=mode, trainers=draw.randint(1, 3), **options)
            values = ids(steps)
            assert_resumes(data, steps, draw, epochs=1)
        assert_near([chosen.index(value // IDS) for value in values], np.array(weights))
        given += values
    for number in {value // IDS for value in given}:
        own = [value for value in given if value // IDS == number]
        # It gives its rows as in a mixture that never changes, turn after turn.
        steady = rf.mix([parts[number], rf.range(len(own))], [1, 1], until="all")
        assert own == order(with_settings(steady, **QUICK))[: 2 * len(own) : 2]
    if until == "all" and len(given) < 999:
        assert all(len({value for value in given if value // IDS == n}) >= sizes[n] * 0.7 for n in chosen)


def coin(row, rng):
    return {**row, "coin": rng.random()}


AFTER = {
    "pack": lambda data: data.pack("tokens", 8),
    "filter": lambda data: data.filter(lambda row: row["id"] % 4),
    "map_batches": lambda data: data.map_batches(lambda batch: batch),
    "filter and pack": lambda data: data.filter(lambda row: row["id"] % 4).pack("tokens", 8).take(10**6).map(same),
    "random and pack": lambda data: data.random_map(coin).filter(lambda row: row["coin"] < 2).pack("tokens", 8),
}


@pytest.mark.parametrize("seed", seeds(10, quick=4))
def test_every_row_comes_once_through_the_stages_after_a_changed_mixture(seed):
    draw, kind = random.Random(seed), list(AFTER)[seed % 5]
    column = "tokens" if "pack" in kind else "id"
    parts, given, state = {name: documents(n, 150) for n, name in enumerate("abcd")}, [], None
    for change, names in enumerate(["ab", "cba", draw.choice(["bac", "cbad"]), "dabc"]):
        mixed = rf.mix({name: parts[name] for name in names}, {name: draw.randint(1, 3) for name in names}, until="all")
        data = with_settings(AFTER[kind](mixed), pack_rows=8, least_pack_rows=8, least_pack_tokens=1, **QUICK)
        options = {"resume": state, "allow_changes": True, "epochs": 1}
        if change < 3:
            values, state = take(data, draw.choice([0, 1, 3, 20]) if change else 5, column=column, **options)
        else:
            steps = run(data.batch(3), column, **options)
            values = ids(steps)
            assert_resumes(data, steps, draw, column, epochs=1)
        given += [id for row in values for id in set(np.ravel(row).tolist()) if id]
    for number in range(4):
        wanted = [id for id in range(IDS * number + 1, IDS * number + 151) if id % 4 or "filter" not in kind]
        counts = np.array([given.count(id) for id in wanted])
        assert counts.min() >= 1 and counts.max() - counts.min() <= 1
    assert min(len([id for id in given if id // IDS == number]) for number in range(4)) <= 150


def test_a_source_leaves_a_packed_mixture_by_way_of_weight_zero():
    def build(**weights):
        parts = {name: documents("ab".index(name), 3000) for name in weights}
        return with_settings(rf.mix(parts, weights, until="first").pack("tokens", 8), least_pack_tokens=1, pack_rows=16)

    first, state = take(build(a=1, b=1), 5, column="tokens")
    with pytest.raises(ValueError, match=r"source 'b' .* weight 0"):
        rf.load(build(a=1).batch(1), resume=state, allow_changes=True)
    second, state = take(build(a=1, b=0), 60, column="tokens", resume=state, allow_changes=True)
    rest = order(build(a=1), column="tokens", resume=state, allow_changes=True)
    assert np.max(rest) < IDS
    given = [id for row in first + second + rest for id in set(row) if id]
    assert len(set(given)) == len(given) and sorted(given)[:3000] == list(range(1, 3001))


def test_a_change_within_an_epochs_last_group_waits_for_the_next_epoch():
    def build(count):
        return rf.mix([documents(number, 20) for number in range(count)], [1] * count, until="all").pack("tokens", 8)

    before = run(build(2).batch(2), "tokens", epochs=1)
    after = run(build(3).batch(2), "tokens", epochs=2, resume=before[1][2], allow_changes=True)
    assert ids(after) == ids(before[2:]) and np.max(ids(after, 1)) > 2 * IDS
    assert_resumes(build(3), after, random.Random(0), "tokens", times=0, epochs=2)


def test_a_change_is_refused_where_the_rows_under_way_pass_a_point_of_the_schedule():
    def build(weights):
        return rf.mix([documents(0, 90), documents(1, 90)], weights, until="all").bucket_by_length("tokens", 5)

    state = run(build({0: [1, 1], 50: [1, 2]}), epochs=1)[0][2]
    with pytest.raises(rf.FeedError, match="pass a point of its old schedule"):
        run(build([1, 1]), epochs=1, resume=state, allow_changes=True)


def test_the_checkpoint_stays_small_through_changes():
    def build(count):
        parts = {f"a source with the number {n}": rf.range(10**9 + n).shuffle(buffer_bytes=999) for n in range(count)}
        weights = {name: 0.123456 * (count + len(name) * number) for number, name in enumerate(parts)}
        return with_settings(rf.mix(parts, weights, until="all").filter(len), call_rows=200, **QUICK)

    state = None
    for changes, count in enumerate((20, 21, 22)):
        _, state = take(build(count), 3, resume=state, allow_changes=True)
        assert len(json.dumps(state)) < 2048 + 200 * (count + changes)


def test_an_edit_that_moves_rows_is_still_refused_when_the_mixture_changes():
    def build(names, divisor, inner=7):
        parts = {name: source("abc".index(name), 9000, 10**6).filter(lambda row: row["id"] % inner) for name in names}
        return rf.mix(parts, dict.fromkeys(names, 1), until="all").filter(lambda row: row["id"] % divisor)

    _, state = take(build("ab", 3), 30)
    assert len(take(build("cba", 3), 1, resume=state, allow_changes=True)[0]) == 1
    for data in (build("cba", 2), build("cba", 3, inner=2)):
        with pytest.raises(rf.FeedError, match="losing or repeating rows"):
            take(data, 1, resume=state, allow_changes=True)


@pytest.mark.slow
def test_buckets_under_way_are_finished_as_they_began():
    def build(names, **others):
        parts = {name: documents("abc".index(name), 5000) for name in names} | others
        return rf.mix(parts, dict.fromkeys(names, 1), until="first").bucket_by_length("tokens", 100)

    before = run(build("ab"), epochs=1)
    after = ids(run(build("cab"), epochs=1, resume=before[2][2], allow_changes=True))
    given = ids(before[:3]) + after
    assert after[:100] == before[3][1][0] and len(set(given)) == len(given) and max(given) > 2 * IDS
    assert sum(id < IDS for id in given) == 5000
    with pytest.raises(ValueError, match="would draw otherwise"):
        rf.load(
            build("cab", c=documents(2, 9).random_map(lambda row, rng: row)), resume=before[2][2], allow_changes=True
        )


def test_the_refusals_say_what_changed():
    def build(until="all", **parts):
        return rf.mix(parts, dict.fromkeys(parts, 1), until=until)

    a, b, c = (source(number, 20) for number in range(3))
    inner = rf.mix([b, c], [1, 1], until="all")
    _, state = take(build(a=a, b=b, c=inner), 3)
    with pytest.raises(
        ValueError, match=r"'b' was removed; source 'd' was added; .* order 'a', 'b', 'c'.*allow_changes"
    ):
        take(build(c=inner, a=a, d=c), 1, resume=state)
    for data, message in [
        (build(a=a, b=b, c=inner, until="first"), "until='all'"),
        (build(a=a.map(same), b=b), "source 'a' of its mixture had other stages"),
        (build(a=source(0, 21), b=b), "source 'a' of its mixture had other"),
        (build(c=rf.mix([b, c], [1, 2], until="all")), "'c' of its mixture is a mixture that has changed"),
        (build(c=rf.mix([b, a], [1, 1], until="all")), "'c' of its mixture is a mixture that has changed"),
        (build(a=a, b=b).map(same), "its stages are none"),
        (a, "its source is mix"),
    ]:
        with pytest.raises(ValueError, match=message):
            take(data, 1, resume=state, allow_changes=True)


def test_names_tell_apart_sources_that_differ_only_in_a_function():
    parts = {
        "even": rf.range(40).filter(lambda row: row["id"] % 2 == 0),
        "odd": rf.range(40).filter(lambda row: row["id"] % 2),
    }
    weights = {"even": 1, "odd": 1}
    first, state = take(rf.mix(parts, weights, until="first"), 5)
    swapped = rf.mix(dict(reversed(parts.items())), weights, until="all")
    with pytest.raises(ValueError, match="in the order 'even', 'odd'"):
        take(swapped, 1, resume=state)
    swapped = rf.mix(dict(reversed(parts.items())), weights, until="first")
    assert sorted(first + order(swapped, resume=state, allow_changes=True)) == list(range(40))
    renamed = rf.mix(dict(zip("xy", parts.values(), strict=True)), {"x": 1, "y": 1}, until="first")
    assert first + order(renamed, resume=state) == list(range(40))
