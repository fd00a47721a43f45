import gzip
import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest
from feeding import run, sequence

import raydata_feed as rf

SAMPLE = '{"n": 1, "x": 0.5, "s": "a", "o": {"k": [1]}, "none": null}\n' * 1100


def table(data):
    with rf.Feed(data.batch(1000), epochs=1) as feed:
        return pa.concat_tables(feed.loader(format="arrow"))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.jsonl").write_bytes(content.encode(errors="surrogateescape"))
        return table(rf.read_jsonl(tmp_path / "a.jsonl", **options))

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
    assert table(data).to_pylist() == rows
    assert table(data.shuffle(buffer_bytes=30_000)).sort_by("id").to_pylist() == rows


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
        ("{} null", pa.struct([]), [{}, None]),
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


@pytest.mark.parametrize(
    ("line", "cause", "fix", "expected"),
    [
        ('{"new": 1}', r"key 'new'.*types=.*columns=", {"new": "int32"}, 1),
        ('{"n": 1.5}', r"'n' has 1.5.*int64.*'float64'", {"n": "float64"}, 1.5),
        ('{"n": "2"}', r"'n' has \"2\".*'str'", {"n": "str"}, "2"),
        ('{"n": 9223372036854775808}', r"'n' has 9223372036854775808", {"n": "uint64"}, 2**63),
        ('{"x": 9007199254740993}', r"lose digits.*'str'", {"x": "str"}, "9007199254740993"),
        ('{"x": 1e999}', r"'x' has 1e999", {"x": "str"}, "1e999"),
        ('{"s": true}', r"'s' has true.*strings", {"s": "str"}, "true"),
        ('{"none": 1}', r"'none' has 1.*no values.*types=", {"none": int}, 1),
        ('{"o": {"k": [1, "a"]}}', r"'o'\['k'\]\[...\] has \"a\"", {"o": "str"}, '{"k": [1, "a"]}'),
        ('{"o": {"j": 1}}', r"'o' has the key 'j'", {"o": pa.struct([("j", pa.int8())])}, {"j": 1}),
    ],
)
def test_what_first_appears_after_the_sample(read, line, cause, fix, expected):
    with pytest.raises(rf.DataError, match=rf"a\.jsonl, line 1101.*{cause}"):
        read(SAMPLE + line)
    assert read(SAMPLE + line, types=fix)[next(iter(fix))][-1].as_py() == expected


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
    '{"o": ' + "[" * 100_000 + "}": "limit of 256 levels",
}


def test_bad_lines_are_named_and_cost_no_good_one(read, caplog):
    good = '{"n": 1.0, "s": "a", "o": {"k": [1]}}\n'
    content = SAMPLE + "".join(f"{line}\n{good}" for line in BAD_LINES)
    found = read(content, on_error="skip").select(["n", "s", "o"])
    assert found.to_pylist() == [{"n": 1, "s": "a", "o": {"k": [1]}}] * (1100 + len(BAD_LINES))
    for index, cause in enumerate(BAD_LINES.values()):
        (message,) = [message for message in caplog.messages if f"line {1101 + 2 * index}," in message]
        assert cause in message


@pytest.mark.parametrize("line", list(BAD_LINES), ids=range(len(BAD_LINES)))
def test_a_bad_line_in_the_sample(read, line):
    with pytest.raises(rf.DataError, match="line 3,"):
        read('{"n": 1, "s": "a"}\n' * 2 + line)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps([{"a": 1}, {"a": 2}]), "one JSON array"),
        (json.dumps([{"a": 1}, {"a": 2}], indent=1), "one JSON array"),
        ('[\n{"a": 1},\n{"a": 2}\n]', "one JSON array"),
        (json.dumps({"a": [{}]}, indent=1), "pretty-printed"),
        ("a,b\n1,2\n", "holds a,b, not an object"),
    ],
)
def test_files_of_another_kind(read, content, cause, on_error):
    with pytest.raises(rf.DataError, match=f"line 1,.*{cause}"):
        read(content, on_error=on_error)


def test_deep_and_wide_values_can_be_read_as_text(read):
    deep, wide = "[" * 200 + "]" * 200, json.dumps(dict.fromkeys(range(10_001), 0))
    for value, error, cause in [(deep, rf.DataError, "48 levels"), (wide, ValueError, "limit of 10,000")]:
        with pytest.raises(error, match=cause):
            read(f'{{"v": {value}}}')
        assert read(f'{{"v": {value}}}', types={"v": "str"})["v"].to_pylist() == [value]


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
