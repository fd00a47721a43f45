import gzip
import json
import math
import random
import re

import numpy as np
import pyarrow as pa
import pytest
from feeding import run, sequence

import raydata_feed as rf
from raydata_feed.columns.buffers import JSON
from raydata_feed.storage.tuning import TunedPaths, Tuning

SAMPLE = '{"n": 1, "x": 0.5, "s": "a", "o": {"k": [1]}, "none": null}\n' * 1100


def values_of(table):
    """Its rows, with the JSON that Arrow gives as text parsed."""
    nested = [field.name for field in table.schema if isinstance(field.type, pa.JsonType)]
    return [row | {name: json.loads(row[name] or "null") for name in nested} for row in table.to_pylist()]


def table(data):
    with rf.Feed(data.batch(1000), epochs=1) as feed:
        return pa.concat_tables(feed.loader(format="arrow"))


@pytest.fixture
def read(tmp_path):
    def read(content, large=False, **options):
        (tmp_path / "a.jsonl").write_bytes(content.encode(errors="surrogateescape"))
        paths = TunedPaths([tmp_path / "a.jsonl"], Tuning(always_scan_bytes=0) if large else Tuning())
        return table(rf.read_jsonl(paths, **options))

    return read


def random_row(rng, id):
    text = "".join(rng.choices('ab "\\/\n\t\0é中😀', k=rng.randrange(20)))
    row = {
        "id": id,
        "text": text,
        "real": rng.choice([rng.random() * 10.0 ** rng.randint(-320, 307), -3, 0.0]),
        "flag": rng.random() < 0.5,
        "grid": [[rng.randint(-(2**63), 2**63 - 1)] * rng.randrange(3) for _ in range(rng.randrange(3))],
        "é": {"parts": [{"name": text, "size": None if id % 3 else 2}, None][: id % 4]},
    }
    return {key: value if key == "id" or rng.random() < 0.8 else None for key, value in row.items()}


def random_line(rng, row):
    items = [(key, value) for key, value in row.items() if value is not None or rng.random() < 0.5]
    rng.shuffle(items)
    return json.dumps(dict(items), ensure_ascii=rng.random() < 0.5, separators=rng.choice([(",", ":"), (" , ", " : ")]))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
def test_random_rows_in_many_blocks(tmp_path, end):
    rng = random.Random(1)
    rows = [random_row(rng, id) for id in range(900)]
    for index, pack in enumerate([bytes, gzip.compress, bytes]):
        lines = [random_line(rng, row) for row in rows[300 * index :][:300]]
        (tmp_path / str(index)).write_bytes(pack(("\ufeff" + end.join(lines) + end * index).encode()))
    data = rf.read_jsonl(tmp_path)
    assert values_of(table(data)) == rows
    assert values_of(table(data.shuffle(buffer_bytes=30_000)).sort_by("id")) == rows


def test_damaged_lines_agree_with_pythons_parser(tmp_path):
    """Each line is either given as Python reads it, or refused because Python refuses it or the types do."""
    rng, lines = random.Random(2), []
    for id in range(1500):
        line = bytearray(random_line(rng, random_row(rng, id)).encode())
        if id % 25 == 24:
            place = rng.randrange(len(line))
            line[place : place + rng.randrange(3)] = rng.choice([b"", b'"', b",", b"]", b"}", b"\\", b"\xff", b"\t"])
        lines.append(bytes(line))
    (tmp_path / "a").write_bytes(b"\n".join(lines))
    expected = []
    for line in lines:
        try:
            row = json.loads(line)
            (row.get("text") or "").encode()
            expected.append({"id": row.get("id"), "text": row.get("text")})
        except ValueError:
            pass
    assert len(expected) < len(lines) - 20
    assert table(rf.read_jsonl(tmp_path, columns=["id", "text"], on_error="skip")).to_pylist() == expected


def test_resume(tmp_path):
    (tmp_path / "a").write_text("".join(f'{{"id": {n}}}\n' for n in range(1000)))
    data = rf.read_jsonl(tmp_path, key_column="key").shuffle(buffer_bytes=6000).batch(100)
    steps = run(data, epochs=1)
    assert sequence(run(data, epochs=1, resume=steps[5][2])) == sequence(steps[6:])


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        ("1 2.5 1e2", pa.float64(), [1.0, 2.5, 100.0]),
        ("9007199254740993 -9223372036854775808", pa.int64(), [2**53 + 1, -(2**63)]),
        ("1 18446744073709551615", pa.uint64(), [1, 2**64 - 1]),
        ("-1 18446744073709551616", pa.large_string(), ["-1", str(2**64)]),
        ('"2024-01-02" "2024-01-02T03:04:05Z"', pa.large_string(), ["2024-01-02", "2024-01-02T03:04:05Z"]),
        ('"007" ""', pa.large_string(), ["007", ""]),
        ("Infinity -Infinity 1.7976931348623157e308", pa.float64(), [math.inf, -math.inf, 1.7976931348623157e308]),
        ("1e-999 0.001e310", pa.float64(), [0.0, 1e307]),
        ("null null", pa.null(), [None, None]),
        ("[] [1,2.5]", pa.large_list(pa.float64()), [[], [1.0, 2.5]]),
        ("{} null", JSON, ["{}", None]),
        ('1 "N/A" NaN', JSON, ["1", '"N/A"', None]),
        ('[1] ["a"]', JSON, ["[1]", '["a"]']),
        ("0.5 9007199254740993", JSON, ["0.5", "9007199254740993"]),
        ('NaN "a"', pa.large_string(), [None, "a"]),
        ("true NaN", pa.bool_(), [True, None]),
        ('NaN ["a"]', pa.large_list(pa.large_string()), [None, ["a"]]),
    ],
)
def test_inferred_types(read, values, type, expected):
    column = read("".join(f'{{"v": {value}}}\n' for value in values.split()))["v"]
    assert (column.type, column.to_pylist()) == (type, expected)


def test_nan_is_not_missing(read):
    first, second = read('{"v": NaN}\n{}\n', defaults={"v": 1})["v"].to_pylist()
    assert math.isnan(first)
    assert second == 1


def test_defaults_columns_and_types(read):
    content = '{"a": 1, "b": [1, 2], "c": {"x": 1, "y": 2}, "d": 1.50, "other": 1}\n{"a": null, "d": {"k": [1]}}\n'
    types = {"b": pa.list_(pa.int8(), 2), "c": pa.struct([("y", pa.float32())]), "d": str}
    defaults = {"a": 0.5, "b": np.zeros(2, int), "later": "none"}
    found = read(content, columns=["d", "a", "b", "c", "later"], types=types, defaults=defaults)
    assert found.column_names == ["d", "a", "b", "c", "later"]
    assert found.schema.field("b").type == types["b"]
    assert found.to_pylist() == [
        {"d": "1.50", "a": 1.0, "b": [1, 2], "c": {"y": 2.0}, "later": "none"},
        {"d": '{"k": [1]}', "a": 0.5, "b": [0, 0], "c": None, "later": "none"},
    ]


def test_nan_for_missing_text_is_missing_in_large_data_and_with_a_type(read):
    assert read(SAMPLE + '{"s": NaN}', large=True)["s"][-1].as_py() is None
    assert read('{"s": NaN}\n{"s": "NaN"}', types={"s": "str"})["s"].to_pylist() == [None, "NaN"]


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ('{"new": 1}', "key 'new'", {"new": "int64"}),
        ('{"new": [[0.5]]}', "key 'new'", {"new": "float64[][]"}),
        ('{"new": [{}]}', "key 'new'", {"new": "json"}),
        ('{"n": 1.5}', "'n' has 1.5.*int64", {"n": "float64"}),
        ('{"n": "2"}', "'n' has \"2\"", {"n": "json"}),
        ('{"n": 9223372036854775808}', "'n' has 9223372036854775808", {"n": "json"}),
        ('{"x": 9007199254740993}', "lose digits", {"x": "json"}),
        ('{"s": ["a"]}', "'s' has .*strings", {"s": "json"}),
        ('{"ids": [1.5]}', "'ids'.* has 1.5", {"ids": "float64[]"}),
        ('{"none": "text"}', None, None),
        ('{"o": {"j": 1, "k": [1, "a"]}}', None, None),
    ],
)
def test_what_first_appears_after_the_sample(read, line, cause, fix):
    content, written = SAMPLE.replace("{", '{"ids": [1], ', 1) + line, json.loads(line).items()
    assert written <= values_of(read(content))[-1].items()
    if fix:
        with pytest.raises(rf.DataError, match=rf"a\.jsonl, line 1101.*{cause}.*{re.escape(f'types={fix}')}"):
            read(content, large=True)
    assert written <= values_of(read(content, large=True, types=fix))[-1].items()


def test_small_data_is_looked_at_whole(tmp_path):
    rows = [{"id": id, "n": 2**60 if id == 7 else 1} for id in range(40)]
    rows[21] |= {"n": 0.5, "note": "late"}  # which would make n a float, but for the long integer
    for id, row in enumerate(rows):
        (tmp_path / f"{id:02}.jsonl").write_bytes((gzip.compress if id % 2 else bytes)(json.dumps(row).encode()))
    assert repr(list(rf.read_jsonl(tmp_path))) == repr([row | {"note": row.get("note")} for row in rows])
    assert [row["note"] for row in rf.read_jsonl(tmp_path, columns=["note"])][20:22] == [None, "late"]
    assert [row["note"] for row in rf.read_jsonl(tmp_path, defaults={"note": ""})][20:22] == ["", "late"]


BAD_LINES = {
    '{"n": 1} {"n": 2}': "follows the line's object",
    '{"n": 1},': "comma follows",
    "[1]": "holds an array",
    "null": "holds null, not an object",
    '{"o": {"k": [1, 2': "ends before its object does",
    "{'n': 1}": "not valid JSON from byte 2",
    '{"n": 01}': "not valid JSON",
    '{"s": "b", "n": 1, "n": 2}': "'n' appears twice",
    '{"s": "caf\udce9"}': "is not UTF-8",
    '{"s": "\\ud83d"}': "surrogate",
    '{"\\ud83d": 1}': "surrogate",
    '{"n": ' + "9" * 5000 + "}": "999...",
    '{"o": [' + "9" * 5000 + "]}": "999...",
    '{"o": ' + "[" * 100_000 + "}": "limit of 256 levels",
}


def test_bad_lines_are_named_and_cost_no_good_one(read, caplog):
    good = '{"n": 1.0, "s": "a", "o": {"k": [1]}}\n'
    content = SAMPLE + "".join(f"{line}\n{good}" for line in BAD_LINES)
    found = read(content, on_error="skip").select(["n", "s", "o"])
    assert values_of(found) == [{"n": 1, "s": "a", "o": {"k": [1]}}] * (1100 + len(BAD_LINES))
    for index, cause in enumerate(BAD_LINES.values()):
        (message,) = [message for message in caplog.messages if f"line {1101 + 2 * index}," in message]
        assert cause in message


@pytest.mark.parametrize("line", list(BAD_LINES), ids=range(len(BAD_LINES)))
def test_a_bad_line_in_the_sample(read, line):
    with pytest.raises(rf.DataError, match="line 3,"):
        read('{"n": 1, "s": "a", "o": {}}\n' * 2 + line)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1, 2]", "holds an array"),
        ('[{"a": 1}, {"a": 2}]\n[{"a": 3}]', "holds an array"),
        (json.dumps({"a": [{}]}, indent=1), "pretty-printed"),
        ("a,b\n1,2\n", "holds a,b, not an object"),
    ],
)
def test_files_of_another_kind(read, content, cause, on_error):
    with pytest.raises(rf.DataError, match=f"line 1,.*{cause}"):
        read(content, on_error=on_error)


def test_deep_and_wide_values(read):
    deep, wide = "[" * 200 + "]" * 200, json.dumps(dict.fromkeys(range(10_001), 0))
    for value in (deep, wide):
        assert values_of(read(f'{{"v": {value}}}')) == [{"v": json.loads(value)}]
        assert read(f'{{"v": {value}}}', types={"v": "str"})["v"].to_pylist() == [value]
    with pytest.raises(ValueError, match="limit of 10,000"):
        read(wide)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"columns": "a"}, TypeError, "list of column names"),
        ({"columns": ["b"]}, ValueError, r"only the keys \['a'\]"),
        ({"defaults": {"b": 1}}, ValueError, "defaults names 'b'"),
        ({"defaults": {"a": "x"}}, ValueError, "the column is int64"),
        ({"defaults": {"a": b"x"}}, TypeError, "JSON can hold"),
        ({"types": {"a": "datetime64[s]"}}, ValueError, r"types\['a'\]"),
        ({"types": {"a": "int8"}}, rf.DataError, "has 128.*int8"),
        ({"types": {"a": "float32"}, "defaults": {"a": 1e39}}, ValueError, "the column is float"),
    ],
)
def test_wrong_options(read, options, error, cause):
    with pytest.raises(error, match=cause):
        read('{"a": 128}', **options)


def test_an_empty_file(tmp_path):
    (tmp_path / "a").write_text("\n")
    assert list(rf.read_jsonl(tmp_path)) == []


def test_a_real_file(samples):
    path = samples / "jsonl/table.jsonl"
    assert list(rf.read_jsonl(path)) == [json.loads(line) for line in path.read_bytes().splitlines()]
