"""`origins` through the calls that combine datasets, and the stages that make several rows of one."""

import json
from pathlib import Path

import pytest
from feeding import run
from test_origins import both, documents, found, given, segments

import raydata_feed as rf


def repeated(row):
    return [{"id": row["id"]}] * (row["id"] % 3)


def test_flat_map_select_and_split(tmp_path):
    data = documents(tmp_path / "a").split([0.7, 0.3])[0].select("id").flat_map(repeated).shuffle().batch(20)
    assert found(rf.origins(data, 1, trainers=2)) == given(run(data, trainers=2, epochs=1)[1][1])


@pytest.mark.parametrize("staged", [False, True])
def test_concat(tmp_path, staged):
    a, b = documents(tmp_path / "a"), documents(tmp_path / "b", 1000)
    if staged:
        a, b = a.flat_map(repeated), b.skip(3).map(lambda row: {"id": row["id"]})
    data = rf.concat(a, b).shuffle().batch(50)
    table = rf.origins(data, 1)
    assert found(table) == given(run(data, epochs=1)[1][1])
    assert {(each["source"], Path(each["path"]).parent.name) for each in table.to_pylist()} == {("0", "a"), ("1", "b")}


@pytest.mark.parametrize("staged", [False, True])
def test_zip_has_a_line_for_each_side(tmp_path, staged):
    a, b = documents(tmp_path / "a"), rf.range(120)
    data = rf.zip(a, b=b.map(lambda row: row) if staged else b).shuffle().batch(10)
    expected = [
        line
        for id in run(data, epochs=1)[2][1][0]
        for line in [("0", str(tmp_path / "a" / f"{id // 40}.jsonl"), id % 40), ("1", None, id)]
    ]
    table = rf.origins(data, 2)
    assert [(each["source"], each["path"], each["offset"]) for each in table.to_pylist()] == expected
    assert table["row"].to_pylist() == [row // 2 for row in range(20)]


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_pack_that_loses_tokens_after_a_named_cache(tmp_path, too_long):
    cached = documents(tmp_path / "a").pack("tokens", 16, too_long=too_long).cache(name="packed", folder=tmp_path / "c")
    data = cached.shuffle().batch(10)
    expected = segments(run(data.map(both), epochs=1)[1][1])
    assert found(rf.origins(data, 1)) == expected


def test_causal_lm(tmp_path):
    data = documents(tmp_path / "a").shuffle().pack("tokens", 32)
    assert found(rf.origins(data.causal_lm().batch(8), 1)) == segments(run(data.batch(8).map(both), epochs=1)[1][1])


@pytest.mark.slow
@pytest.mark.parametrize("pack_first", [False, True])
def test_named_sources_after_a_change(tmp_path, pack_first):
    for number, name in enumerate("abc"):
        documents(tmp_path / name, 1000 * number, count=100)

    def mixture(**weights):
        parts = {name: rf.read_jsonl(tmp_path / name).shuffle(buffer_bytes=8000) for name in weights}
        parts = {name: part.pack("tokens", 32) if pack_first else part for name, part in parts.items()}
        data = rf.mix(parts, weights, until="all")
        return (data if pack_first else data.pack("tokens", 32)).batch(16).map(both)

    state = run(mixture(a=1, b=1), epochs=1)[3][2]
    added = (json.dumps({"id": id, "tokens": [id] * 9}) + "\n" for id in range(5000, 5100))
    (tmp_path / "a" / "00.jsonl").write_text("".join(added))  # it sorts among the others
    data, options = mixture(c=1, a=3, b=0), {"resume": state, "allow_changes": True}
    steps = run(data, epochs=2, **options)
    for index in range(0, len(steps), 5):
        table = rf.origins(data, 4 + index, **options)
        assert found(table) == segments(steps[index][1])
        assert all(each["source"] == Path(each["path"]).parent.name for each in table.to_pylist())
        if index:
            assert rf.origins(data, 4 + index, resume=steps[index - 1][2]) == table
