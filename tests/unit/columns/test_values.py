"""The compiled loops between Python's values and columns, beside the plain way to the same result."""

import collections
import json
import random
import sys

import numpy as np
import pyarrow as pa
import pytest

from raydata_feed import _native
from raydata_feed.columns.collecting import RowCollector
from raydata_feed.columns.from_python import from_columns, from_rows
from raydata_feed.columns.nested_gathering import gather_nested
from raydata_feed.columns.to_numpy import to_rows
from raydata_feed.columns.types import SchemaError
from raydata_feed.formats.jsonl.parser import JsonParser
from raydata_feed.formats.jsonl.structs import struct_shape

GRID = np.arange(12, dtype=np.int16).reshape(3, 4)


@pytest.mark.parametrize(
    "values",
    [
        [GRID, GRID + 1],
        [GRID, GRID[:1], GRID[:0], GRID[:, :2].copy()],
        [GRID, GRID[::-1], GRID],
        [np.asfortranarray(GRID), GRID],
        [GRID, None, GRID],
        [None, GRID],
        [GRID, GRID.astype(np.float32)],
        [GRID, GRID.astype(">i2")],
        [GRID, GRID.tolist()],
        [GRID, np.ma.masked_equal(GRID, 5)],
        [np.array([]), GRID],
        [np.array([]), np.array([])],
        [np.array(1.5), np.array(2.5)],
        [GRID > 3, GRID < 3],
        [np.array(["a"]), np.array(["bc"])],
        [np.full(size, size, np.uint8) for size in range(200)],
    ],
)
def test_arrays_give_the_same_column_by_row_as_in_a_list(values):
    assert from_rows([{"x": value} for value in values]).equals(from_columns({"x": values}))


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([1, -(2**63), 2**63 - 1], pa.int64()),
        ([1, 2**63], pa.uint64()),
        ([1, 2.5], pa.float64()),
        ([2.5, 1], pa.float64()),
        ([1, None], pa.int64()),
        ([True, False], pa.bool_()),
        (["", ""], pa.large_string()),
    ],
)
def test_numbers_keep_their_values(values, type):
    column = from_columns({"x": values})["x"]
    assert (column.type, column.to_pylist()) == (type, values)


@pytest.mark.parametrize("width", [2, 40])
def test_rows_may_be_any_mapping_with_the_keys_in_any_order(width):
    row = {f"c{index}": index for index in range(width)}
    assert to_rows(from_rows([collections.UserDict(row), row, dict(reversed(row.items()))])) == [row] * 3
    renamed = dict(list(row.items())[:-1], other=0)
    with pytest.raises(SchemaError, match="in some rows only"):
        from_rows([row, renamed])
    with pytest.raises(SchemaError, match="in some rows only"):
        from_rows([row, collections.defaultdict(int, renamed)])


def test_a_collector_counts_sizes_and_lets_go_of_values():
    text, nested = str(12345), [1]
    before = sys.getrefcount(text), sys.getrefcount(nested)
    collector = RowCollector(1, lambda value: (value, 1000))
    row = {"text": text, "nested": nested, "array": GRID, "small": np.float32(1), "int": 1}
    assert [collector.add(row) for _ in range(3)] == [5 + 1000 + GRID.nbytes + 4] * 3
    assert collector.columns()["nested"] == [nested] * 3
    del collector, row
    assert (sys.getrefcount(text), sys.getrefcount(nested)) == before


def test_short_texts_that_look_alike_stay_apart():
    draw = random.Random(0)
    texts = ["".join(draw.choices("ab\0é", k=draw.randrange(20))) for _ in range(3000)]
    rows = from_columns({"x": texts}).slice(7)
    assert [row["x"] for row in to_rows(rows)] == texts[7:]


@pytest.mark.parametrize("offsets", [[], [-1, 1], [2, 1], [0, 4], [0, 3]])
def test_text_out_of_bounds_or_not_utf8_is_refused(offsets):
    with pytest.raises(ValueError, match=r"offsets|outside|utf-8"):
        _native.make_strings(b"ab\xff", np.array(offsets, np.int64))


@pytest.mark.parametrize("gaps", [0, 0.01, 0.3])
@pytest.mark.parametrize("chunk_rows", [1, 37])
def test_a_nested_gather_equals_take(gaps, chunk_rows):
    draw = random.Random(0)

    def maybe(value):
        return None if draw.random() < gaps else value

    def message():
        count = draw.randrange(5)
        return {"text": maybe("é" * 99 * count), "tags": [b"t" * count] * count, "grid": GRID * count, "n": count}

    whole = from_columns({"x": [maybe([message() for _ in range(draw.randrange(3))]) for _ in range(120)]})["x"]
    pieces = [whole[5:9], whole[9:9], whole[9:70], whole[70:]]
    order = np.random.default_rng(0).permutation(115).astype(np.uint32)
    chunks = gather_nested(pieces, np.split(order, range(chunk_rows, 115, chunk_rows)), True, pa.allocate_buffer)
    for chunk in chunks:
        chunk.validate(full=True)
        assert chunk.type == whole.type
    values = whole[5:].to_pylist()
    assert pa.concat_arrays(chunks).to_pylist() == [values[index] for index in order]


def test_json_text_is_right_whether_or_not_it_fits_the_room_that_the_last_call_suggests():
    draw, parser, results = random.Random(0), JsonParser(struct_shape([{"a": "", "b": ""}])), []

    def text(size):
        return "".join(draw.choices('x\n"\\é😀', [80, 1, 1, 1, 1, 1], k=draw.randrange(size)))

    for sizes in [(900, 900), (900, 900), (1700, 100), (100, 1700), (100, 1700)]:
        objects = [{"a": text(sizes[0]), "b": text(sizes[1])} for _ in range(250)]
        lines = [json.dumps(item, ensure_ascii=False).encode() for item in objects]
        lines[100] = lines[100][:-1]
        del objects[100]
        lengths = np.array(list(map(len, lines)))
        stops = lengths.cumsum()
        results.append((parser.parse(np.frombuffer(b"".join(lines), np.uint8), stops - lengths, stops), objects))
    assert all(parsed.rows.to_pylist() == objects for parsed, objects in results)


@pytest.mark.parametrize(
    "letter", [b"\xc3\xa9", b"\xf0\x9f\x98\x80", b"\xff", b"\xc3", b"\xed\xa0\x80", b"\xc3\xa9\x80"]
)
def test_utf8_is_checked_at_every_place_in_a_long_line(letter):
    data = np.frombuffer(b"x" * 150 + letter + b"x" * 150, np.uint8)
    starts, stops = np.meshgrid(np.arange(151), np.arange(150 + len(letter), len(data) + 1))
    sound = np.empty(starts.size, np.bool_)
    _native.check_utf8(data, starts.ravel(), stops.ravel(), sound)
    assert set(sound.tolist()) == {letter.decode(errors="ignore").encode() == letter}
