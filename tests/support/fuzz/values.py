"""A target for the loops between columns and Python's values, against plain Python that does the same."""

import json
import math
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fuzz.cases import exact
from raydata_feed import _native
from raydata_feed.columns.collecting import RowCollector
from raydata_feed.columns.types import SchemaError

NUMBERS = [0, -1, -(1 << 63), (1 << 63) - 1, 1 << 63, 1 << 200, True, None, 0.5, -math.inf, np.float64(2)]
OTHERS = [*NUMBERS, "", "é", b"\0", [1], {"a": 1}, np.int8(3)]


def check_values(case):
    check_strings(case)
    check_numbers(case)
    check_rows(case)
    check_json(case)


def check_json(case):
    def value(depth):
        if depth > 3 or case.one_in(3):
            return case.choice([*NUMBERS[:-1], text(), 1e22, -0.0])
        items = [value(depth + 1) for _ in range(case.randrange(4))]
        return items if case.one_in(2) else {text(): item for item in items}

    def text():
        return "".join(case.choices('ab"\\\n\0é한😀\ud83d', k=case.choice([0, 1, 2, 24, 70])))

    values = [value(0) for _ in range(4)]
    offsets, data = _native.dump_json(values, lambda _: None)
    offsets = np.frombuffer(offsets, np.int64)
    assert repr([json.loads(data[start:stop] or "null") for start, stop in pairwise(offsets)]) == repr(values)
    assert repr(_native.load_json(exact(data), offsets, json.loads)) == repr(values)
    data = case.mutate(json.dumps(values).encode()) or b" "
    results = []
    for load in (json.loads, lambda data: _native.load_json(exact(data), np.array([0, len(data)]), json.loads)[0]):
        try:
            results.append(repr(load(data)))
        except ValueError:
            results.append(None)
    assert results[0] == results[1]


def check_strings(case):
    texts = ["".join(case.choices("ab\0é😀", k=case.choice([0, 1, 2, 3, 16, 17]))) for _ in range(case.randrange(30))]
    data, offsets = "".join(texts).encode(), np.cumsum([0, *(len(text.encode()) for text in texts)])
    assert _native.make_strings(exact(data), offsets) == texts
    ends = np.empty_like(offsets)
    assert _native.pack_strings(tuple(texts), ends, pa.allocate_buffer).to_pybytes() == data
    assert ends.tolist() == offsets.tolist()
    case.counts.update(strings=len(texts))
    if case.one_in(2):
        data = case.mutate(data)
    else:
        offsets[case.randrange(len(offsets))] = case.choice([-1, 0, 1, len(data) + 1, -(1 << 63), (1 << 63) - 1])
    try:
        found = _native.make_strings(exact(data), offsets)
    except ValueError:
        case.counts.update(refused=1)
    else:
        assert [text.encode() for text in found] == [data[start:stop] for start, stop in pairwise(offsets)]


def check_numbers(case):
    values, floats = case.choices(case.sample(NUMBERS, 2), k=case.randint(1, 4)), case.one_in(2)
    out = np.empty(len(values) + case.choice([0, 0, 0, 1, -1]), float if floats else np.int64)
    fit = [type(each) is float if floats else type(each) is int and each < 1 << 63 for each in values]
    assert _native.pack_numbers(values, floats, out) == (packed := all(fit) and len(out) == len(values))
    assert not packed or out.tolist() == values


def check_rows(case):
    count = case.randint(1, 9)
    columns = {f"c{index}": column(case, count) for index in range(case.choice([1, 2, 16, 17]))}
    rows = _native.make_dicts(columns, count)
    collector = RowCollector(case.choice([0, 1, count, 1000]), case.choice([None, lambda value: (value, 1)]))
    for row in rows:
        collector.add(dict(case.sample(list(row.items()), len(row))))
        if case.one_in(4):
            try:
                collector.add({name.replace("c0", "other"): value for name, value in row.items()})
            except SchemaError:
                case.counts.update(refused=1)
    found = collector.columns()
    assert {name: list(map(described, found[name])) for name in found} == {
        name: list(map(described, values)) for name, values in columns.items()
    }
    case.counts.update(values=count * len(columns))


def column(case, count):
    """Mostly arrays of one dtype and rank, which are copied side by side until another value comes."""

    def array(dtype, rank):
        shape = [case.choice([0, 1, 2, 5]) for _ in range(rank)]
        return (np.arange(math.prod(shape)) + case.randrange(99)).astype(dtype).reshape(shape)

    def kind():
        return case.choice(["u1", "i2", "f4", "i8", ">i4", "?", "O"]), case.randrange(4)

    def odd():
        return case.choice([case.choice(OTHERS), array(*kind()), array(*usual).T, array(usual[0], 1)[::-2]])

    usual = kind()
    return [odd() if case.one_in(8) else array(*usual) for _ in range(count)]


def described(value):
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, np.ndarray) else repr(value)
