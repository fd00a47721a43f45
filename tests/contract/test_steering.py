"""A run goes on exactly after its mixture or its files have changed, and weights follow their schedule."""

import json
import os
import random
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import order, run, seeds, sequence, with_settings

import raydata_feed as rf
from raydata_feed.plan.shares import Point, Stretch

IDS = 100_000  # that each source has to itself
QUICK = {"lanes": 3, "window_blocks": 8, "epoch_calls": 8}  # fewer tasks for such small data


def source(number, size, buffer_bytes=600):
    return rf.from_arrays({"id": np.arange(size) + IDS * number}).shuffle(seed=1, buffer_bytes=buffer_bytes)


def same(rows):
    return rows


def take(data, steps, batch=1, column="id", **options):
    """The values of the next steps, and the checkpoint after them."""
    with rf.load(data.batch(batch), **options) as loader:
        values = [value for each in loader.steps(loader.step + steps) for value in each[column].tolist()]
        return values, json.loads(json.dumps(loader.state_dict()))


def ids(steps, epoch=0):
    return [value for at, value in sequence(steps) if at == epoch]


def assert_near(picks, shares, rows=1):
    """`shares` has a line for each row, or one for all."""
    shares = np.broadcast_to(shares / np.sum(shares, axis=-1, keepdims=True), (len(picks), np.shape(shares)[-1]))
    counts = np.cumsum(np.asarray(picks)[:, None] == np.arange(shares.shape[1]), axis=0)
    assert np.abs(counts - np.cumsum(shares, axis=0)).max(initial=0) < rows


def assert_resumes(data, steps, draw, column="id", times=2, **options):
    """Checkpoints of these steps resume exactly, with no word of changes."""
    for taken in {0, *draw.sample(range(len(steps)), min(times, len(steps)))} if steps else ():
        rest = run(data.batch(4), column, resume=steps[taken][2], trainers=2, **options)
        assert sequence(steps[: taken + 1] + rest) == sequence(steps)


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


def documents(number, size):
    """Sequences of one to five tokens, all of which are the document's id."""
    rows = [{"id": id, "tokens": [id] * (1 + id * 7 % 5)} for id in range(IDS * number + 1, IDS * number + 1 + size)]
    return rf.from_items(rows).shuffle(seed=1, buffer_bytes=2000)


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


def write(folder, kind, name, first, count):
    folder.mkdir(parents=True, exist_ok=True)
    values = list(range(first, first + count))
    if kind == "parquet":
        pq.write_table(pa.table({"id": values}), folder / f"{name}.parquet", row_group_size=9)
    elif kind == "npy":
        np.save(folder / f"{name}.npy", np.array(values))
    else:
        with rf.TFRecordWriter(folder / f"{name}.tfrecord", compression="gzip" if kind == "gzip" else None) as writer:
            for id in values:
                writer.write({"id": id})


def read(folder, kind):
    if kind == "npy":
        return rf.read_numpy(folder).map(lambda row: {"id": next(iter(row.values()))})
    return rf.read_parquet(folder) if kind == "parquet" else rf.read_tfrecord(folder, {"id": rf.FixedLen("int64")})


def drawn(row, rng):
    return {"id": row["id"] + rng.random() / 2}


STAGES = [
    lambda data: data.shuffle(buffer_bytes=600).random_map(drawn),
    lambda data: data.random_map(drawn).filter(lambda row: row["id"] >= 0).shuffle(buffer_bytes=600),
    lambda data: data.filter(lambda row: row["id"] >= 0),
    lambda data: data.map_batches(same).shuffle(buffer_bytes=600).filter(lambda row: row["id"] >= 0),
    lambda data: data.skip(45).cache().shuffle(buffer_bytes=600),
]


@pytest.mark.parametrize("seed", seeds(15, quick=3))
def test_added_files_leave_the_epoch_as_it_was_and_are_in_the_next(tmp_path, seed):
    draw = random.Random(seed)
    kind = ["tfrecord", "gzip", "tracks", "parquet", "npy"][(seed + seed // 5) % 5]
    names = draw.sample(range(100), 14)

    def build():
        data = STAGES[seed % 5](read(tmp_path, kind))
        if seed % 2:
            data = rf.mix([source(1, 50).cast(id=data.schema.field("id").type), data], [1, 4], until="all")
        data = with_settings(data, **QUICK)
        return with_settings(data, tracked_bytes=0, tracked_files=2) if kind == "tracks" else data

    for name in names[:9]:
        write(tmp_path, kind, f"part-{name:02}", name * 100, draw.randint(20, 40))
    expected = run(build().batch(10), epochs=1)
    taken = draw.randrange(len(expected) - 4)
    given, state = ids(expected[: taken + 1]), expected[taken][2]
    for added in (names[9:12], names[12:]):
        for name in added:
            write(tmp_path, kind, f"part-{name:02}", name * 100, 20)
        with pytest.raises(ValueError, match=r"files.*allow_changes=True"):
            rf.load(build().batch(1), resume=state)
        steps = run(build().batch(10), epochs=2, resume=state, allow_changes=True)
        assert given + ids(steps) == ids(expected)
        given, state = given + ids(steps[:2]), steps[1][2]
    new, fresh = (sorted({int(id) for id in values}) for values in (ids(steps, 1), order(build())))
    assert new == fresh and (seed % 2 or len(ids(steps, 1)) == len(fresh))
    assert_resumes(build(), steps, draw, times=1, epochs=2)


def test_rows_under_way_in_a_pack_after_the_mixture_survive_added_files(tmp_path):
    def build():
        rows = read(tmp_path, "tfrecord").shuffle().map(lambda row: {"id": row["id"], "tokens": [row["id"]] * 3})
        mixed = rf.mix({"files": rows, "other": documents(1, 400)}, {"files": 1, "other": 1}, until="first")
        return with_settings(mixed.pack("tokens", 8), least_pack_tokens=1, pack_rows=16)

    given, state = [], None
    for name, count in ((5, 100), (7, 100), (3, 9), (6, 9)):
        write(tmp_path, "tfrecord", name, name * 1000, count)
        if name != 5:
            values, state = take(
                build(), 999 if name == 6 else 9, 1, "tokens", resume=state, allow_changes=True, epochs=1
            )
            given += [id for row in values for id in set(row) if 0 < id < IDS]
    assert sorted(given) == [*range(5000, 5100), *range(7000, 7100)]


def test_an_error_names_its_file_after_files_were_added(tmp_path):
    def build(mixed, bad):
        data = read(tmp_path, "tfrecord").shuffle(buffer_bytes=200)
        data = rf.mix([rf.range(50), data], [1, 1], until="all") if mixed else data
        return data.map(lambda row: {"id": row["id"] // (row["id"] != bad or 1 // 0)})

    for name in "bd":
        write(tmp_path, "tfrecord", name, ord(name) * 1000, 200)
    last = [id for id in order(build(False, -1)) if id >= 100_000][-1]
    states = [take(build(mixed, -1), 3)[1] for mixed in (False, True)]
    write(tmp_path, "tfrecord", "a", 0, 5)
    for mixed, state in enumerate(states):
        with pytest.raises(rf.FeedError, match=r"d\.tfrecord"):
            order(build(mixed, last), resume=state, allow_changes=True)


def test_scattered_files_are_told_by_their_times_and_keep_the_checkpoint_small(tmp_path):
    def build():
        return read(tmp_path, "tfrecord").skip(5).shuffle(buffer_bytes=100)

    for name in range(0, 80, 2):
        write(tmp_path, "tfrecord", f"{name:02}", name * 10, 3)
        os.utime(tmp_path / f"{name:02}.tfrecord", (1000, 1000))
    expected, (first, state) = order(build()), take(build(), 10)
    for name in range(1, 80, 2):
        write(tmp_path, "tfrecord", f"{name:02}", name * 10, 3)
    second, later = take(build(), 10, resume=state, allow_changes=True)
    assert len(json.dumps(later)) < len(json.dumps(state)) + 200
    assert first + second + order(build(), resume=later) == expected
    os.utime(tmp_path / "00.tfrecord", (2**32, 2**32))
    with pytest.raises(ValueError, match="their times no longer"):
        order(build(), resume=later)


def test_a_new_folder_beside_the_old_one_with_files_of_the_same_names_and_sizes(tmp_path):
    write(tmp_path / "2024", "tfrecord", "a", 0, 5)
    first, state = take(read(tmp_path, "tfrecord"), 2)
    write(tmp_path / "2023", "tfrecord", "a", 5, 5)
    for file in tmp_path.glob("*/*"):
        os.utime(file, (1000, 1000))
    with pytest.raises(ValueError, match="must be later than the old ones"):
        take(read(tmp_path, "tfrecord"), 1, resume=state, allow_changes=True)
    os.utime(tmp_path / "2023" / "a.tfrecord", (2000, 2000))
    with rf.load(read(tmp_path, "tfrecord").batch(99), allow_changes=True) as loader:
        loader.load_state_dict(state)
        epochs = [next(iter(loader))["id"].tolist() for _ in range(2)]
    assert [first, *epochs] == [[0, 1], [2, 3, 4], [5, 6, 7, 8, 9, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "tokens", "images"])
def test_more_formats_take_added_files(tmp_path, kind):
    def add(number):
        values = range(10 * number, 10 * number + 5)
        if kind == "tokens":
            np.array(values, np.uint16).tofile(tmp_path / f"{number}.bin")
        elif kind == "images":
            (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / "ab"[number % 2] / f"{number}.png"), np.full((2, 2), number, np.uint8))
        else:
            lines = [json.dumps({"id": id}) for id in values] if kind == "jsonl" else ["id", *map(str, values)]
            (tmp_path / f"{number}.{kind}").write_text("\n".join(lines))

    def build():
        options = {"dtype": "uint16", "length": 1} if kind == "tokens" else {}
        return getattr(rf, f"read_{kind}")(tmp_path, **options).shuffle()

    cv2 = pytest.importorskip("cv2") if kind == "images" else None
    column = {"tokens": "tokens", "images": "path"}.get(kind, "id")
    for number in (1, 2, 5, 6):
        add(number)
    expected, (first, state) = order(build(), column=column), take(build(), 2, column=column)
    add(3), add(4)
    steps = run(build().batch(9), column, epochs=2, resume=state, allow_changes=True)
    assert first + ids(steps) == expected
    assert ids(steps, 1) == ids(run(build().batch(9), column, epochs=2), 1)


@pytest.mark.parametrize("harm", ["changed", "removed", "replaced"])
@pytest.mark.parametrize("shape", ["plain", "named", "unnamed"])
def test_changed_or_removed_files_stay_refused(tmp_path, harm, shape):
    def build():
        data = read(tmp_path, "tfrecord")
        if shape == "named":
            return rf.mix({"a": data, "b": rf.range(9)}, {"a": 1, "b": 1}, until="all")
        return data if shape == "plain" else rf.mix([data, rf.range(9)], [1, 1], until="all")

    for name in "abc":
        write(tmp_path, "tfrecord", name, 0, 5)
    _, state = take(build(), 2)
    (tmp_path / "b.tfrecord").unlink()
    for name in {"changed": "b", "removed": "", "replaced": "de"}[harm]:
        write(tmp_path, "tfrecord", name, 0, 5 + (harm == "changed"))
    with pytest.raises(ValueError, match="not changed, renamed or removed"):
        rf.load(build().batch(1), resume=state, allow_changes=True)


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
