"""Nested JSON arrives as json.loads gives it. Values are compared by repr, which shows key order and 1 against 1.0."""

import json

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.cli.json_rows import json_lines
from raydata_feed.columns.from_python import from_rows

CALLS = [{"city": "Oslo\n", "when": "noon"}, {"when": 1200, "city": None}, {"when": 0.5, "big": 2**70}, {}]


def chat(id):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é\ud83d"}] if id % 3 else 'say "hi"'},
        {"tool_calls": [{"arguments": CALLS[id % 4]}], "role": "assistant"},
    ]
    answer = [1, "one", [1, 2], 2.5, None, {"n": 1}, True][id % 7]
    return {"id": id, "messages": messages[: id % 5], "meta": CALLS[id % 4], "answer": answer, "tags": ["a"] * (id % 3)}


CHATS = [chat(id) for id in range(150)]


def shown(rows):
    return [repr(row) for row in sorted(rows, key=lambda row: row["id"])]


def same(value):
    return value


def lines_of(file):
    return map(json.loads, file)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CHATS))
    return tmp_path / "a.jsonl"


SOURCES = {
    "jsonl": rf.read_jsonl,
    "items": lambda _: rf.from_items(CHATS),
    "generator": lambda _: rf.from_generator(lambda: iter(CHATS)),
    "files": lambda path: rf.from_files(path, lines_of),
    "map": lambda _: rf.range(150).map(lambda row: chat(row["id"])),
    "passed_on": lambda path: rf.read_jsonl(path).map(same).cache(),
    "map_batches": lambda path: rf.read_jsonl(path).map_batches(same),
    "map_tables": lambda path: rf.read_jsonl(path).map_batches(same, format="arrow"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_rows_from_any_source(source, path):
    assert shown(SOURCES[source](path).shuffle()) == shown(CHATS)


def test_a_mixture(path):
    mixed = rf.mix([rf.read_jsonl(path).take(75), rf.from_items(CHATS[75:]).shuffle()], [1, 1], until="all")
    assert shown(mixed) == shown(CHATS)


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_batches(path, format):
    pytest.importorskip(format)
    with rf.Feed(rf.read_jsonl(path).batch(50), epochs=1) as feed:
        batches = list(feed.loader(format=format))
    for name in ("messages", "meta", "answer", "tags"):
        assert repr([value for batch in batches for value in batch[name]]) == repr([row[name] for row in CHATS])


def test_in_every_mode(path, mode):
    with rf.Feed(rf.read_jsonl(path).shuffle().map(same), epochs=1, mode=mode) as feed:
        assert shown(feed.loader()) == shown(CHATS)


def test_arrow_has_each_values_json(path):
    with rf.Feed(rf.read_jsonl(path).batch(150), epochs=1) as feed:
        (table,) = feed.loader(format="arrow")
    assert isinstance(table["meta"].type, pa.JsonType)
    assert repr(list(map(json.loads, table["meta"].to_pylist()))) == repr([row["meta"] for row in CHATS])


def test_parquet_and_back(path, tmp_path):
    rf.write_parquet(rf.read_jsonl(path).map(lambda row: row | {"empty": {}}), tmp_path / "out", shards=2)
    assert shown(rf.read_parquet(tmp_path / "out").shuffle()) == shown(row | {"empty": {}} for row in CHATS)


def test_the_command_shows_the_values():
    lines = [line.encode() for line in json_lines(from_rows(CHATS))]
    assert shown(map(json.loads, lines)) == shown(CHATS)
    assert list(json_lines(from_rows([{"x": {"y": np.inf}}]))) == ['{"x": {"y": "Infinity"}}']


def test_a_map_may_return_other_keys_and_kinds_after_the_sample():
    def make(row):
        return {"x": {"a": 1} if row["id"] != 2999 else [{"b": 1.0}, "c"]}

    assert repr([row["x"] for row in rf.range(3000).map(make)][-2:]) == repr([{"a": 1}, [{"b": 1.0}, "c"]])


def test_what_a_map_makes_of_json_gets_its_own_type(path):
    def change(row):
        return {"messages": [len(row["messages"]), 7], "meta": str(row["meta"]), "answer": {"x": np.zeros(2, "f4")}}

    with rf.Feed(rf.read_jsonl(path).map(change).padded_batch(150), epochs=1) as feed:
        (batch,) = feed.loader()
    assert batch["messages"][:2].tolist() == [[0, 7], [1, 7]]
    assert batch["meta"][3] == "{}"
    assert batch["answer"][0]["x"].dtype == np.float32


def test_lists_of_numbers_are_arrays(tmp_path):
    (tmp_path / "a").write_text('{"ids": [1, 2], "grid": [[0.5], [1.5]], "inner": {"ids": [3]}}')
    (row,) = rf.read_jsonl(tmp_path).map(same)
    assert (row["ids"].dtype, row["grid"].shape, repr(row["inner"])) == (np.int64, (2, 1), "{'ids': [3]}")


def test_structs_mix_with_json_and_lose_the_keys_that_a_map_drops():
    structs = rf.from_arrays(pa.table({"id": [0], "m": [[{"a": 1, "b": None}]]}))
    mixed = rf.mix([structs, rf.from_items([{"id": 1, "m": [{"c": "x"}]}])], [1, 1], until="all")
    assert [row["m"] for row in mixed] == [[{"a": 1, "b": None}], [{"c": "x"}]]
    assert list(structs.map(lambda row: {"m": [{"a": row["m"][0]["a"]}]})) == [{"m": [{"a": 1}]}]


def test_a_row_may_be_filled_again():
    def rows():
        value = ["text", {"n": 0}]
        for value[1]["n"] in range(3):
            yield {"x": value}

    assert [row["x"][1]["n"] for row in rf.from_generator(rows)] == [0, 1, 2]


@pytest.mark.parametrize("missing", [None, "[]"])
def test_a_function_may_turn_rare_text_into_a_list(missing):
    texts = [missing] * 255 + ['[{"a": 1}]']
    data = rf.from_arrays(pa.table({"x": texts})).map(lambda row: {"x": row["x"] and json.loads(row["x"])})
    assert [row["x"] for row in data] == [text and json.loads(text) for text in texts]


CONTENTS = ["text"] * 1234 + [[{"type": "text"}, 1], None, ["a"], 7] + ["more"] * 300


def content_of(row):
    return {"id": row["id"], "content": row["message"]["content"]}


def contents_of(rows):
    return {"id": rows["id"], "content": [message["content"] for message in rows["message"]]}


TAKEN_OUT = {
    "map": lambda data: data.map(content_of),
    "flat_map": lambda data: data.flat_map(lambda row: [content_of(row)]),
    "map_batches": lambda data: data.map_batches(contents_of),
    "shuffle": lambda data: data.map(content_of).cache().shuffle().map(same).filter(len),
    "mix": lambda data: rf.mix([data.map(content_of)], [1], until="all"),
    "concat": lambda data: rf.concat(data.map(content_of)),
}


@pytest.fixture
def messages(tmp_path):
    lines = (json.dumps({"id": id, "message": {"content": content}}) for id, content in enumerate(CONTENTS))
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    return rf.read_jsonl(tmp_path)


@pytest.mark.parametrize("way", TAKEN_OUT)
def test_text_out_of_a_nested_value_may_be_another_value_for_a_later_function(messages, way):
    data = TAKEN_OUT[way](messages)
    assert data.schema.field("content").type == pa.large_string()
    rows = data.map(lambda row: {"id": row["id"], "content": repr(row["content"])})
    assert shown(rows) == shown({"id": id, "content": repr(content)} for id, content in enumerate(CONTENTS))


def test_text_that_is_put_into_lists_may_be_followed_by_other_lists(messages):
    def listed(row):
        content = row["message"]["content"]
        return {"content": content if isinstance(content, list) else [content]}

    found = [row["content"] for row in messages.map(listed).map(lambda row: {"content": repr(row["content"])})]
    assert found == [repr(each if isinstance(each, list) else [each]) for each in CONTENTS]


def test_text_out_of_a_nested_value_stays_text_if_a_filter_leaves_nothing_else(messages):
    data = messages.map(content_of).filter(lambda row: isinstance(row["content"], str))
    with rf.load(data.batch(2000), format="arrow", epochs=1) as loader:
        [table] = loader
    assert table["content"].to_pylist() == [content for content in CONTENTS if isinstance(content, str)]
