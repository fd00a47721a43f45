"""Lines, CSV and JSON Lines beside Python's own readers."""

import csv
import datetime
import io
import json
import math
import re
from fractions import Fraction

import numpy as np
import pyarrow as pa

import raydata_feed as rf
from fuzz.cases import exact, pieces
from raydata_feed import _native
from raydata_feed.formats.csv.columns import BYTES, DATE, TEXT, TIME, Column
from raydata_feed.formats.csv.decoding import Decoder
from raydata_feed.formats.csv.encoding import Encoding
from raydata_feed.formats.csv.framing import CsvFraming, Dialect
from raydata_feed.formats.csv.layout import Layout
from raydata_feed.formats.jsonl.arrays import ArrayFraming
from raydata_feed.formats.jsonl.parser import JsonParser, Problem
from raydata_feed.formats.jsonl.shapes import Kind, declare, object_shape
from raydata_feed.formats.jsonl.structs import struct_shape
from raydata_feed.formats.records.framing import Spans, State
from raydata_feed.formats.records.lines import LineFraming
from raydata_feed.storage.tuning import Tuning

MARK = b"\xef\xbb\xbf"
WORDS = (b"\n", b"\r", b"\r\n", b"\0", b" ", MARK, b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xf0\x9f\x98")
NUMBER_WORDS = (b"-", b"+", b".", b"e", b"E-", b"0", b"9" * 19, b"0" * 30, b"e308", b"e38", b"e-45", b"5" * 900)
CSV_WORDS = (*WORDS, *NUMBER_WORDS, b'"', b'""', b'","', b",", b";", b"\t", b"\x1a", b"\xe2\x88\x92", b"Z", b"+01:00")
JSON_WORDS = (*WORDS, *NUMBER_WORDS, *(bytes([mark]) for mark in b'{}[]",:\\'), b"null", b"true", b"NaN", b"[" * 300)
JSON_WORDS += (b"\\u", b"\\ud83d", b"\\ude00", b"\\u0000", b'"a":1,', b"-Infinity", b".0")


def text(case):
    return "".join(case.choices('abc,;"\n\\é€😀', k=case.choice([0, 1, 3, 9, 30])))


def integer(case):
    return case.choice([1, -1]) * (
        2 ** case.choice([0, 7, 8, 31, 53, 63, 64]) - case.choice([0, 1, case.randrange(99)])
    )


def real(case):
    return case.choice(
        [round(case.uniform(-99, 99), 2), case.random(), case.random() * 10.0 ** case.randint(-320, 308)]
    )


def moment(case):
    return datetime.datetime.min + datetime.timedelta(days=case.randrange(3_652_000), seconds=case.random() * 86400)


def is_utf8(data):
    return data.decode(errors="ignore").encode() == data


def check_lines(case):
    original = "\n".join(text(case) * case.choice([1, 1, 1, 300]) for _ in range(6)).encode()
    for _ in range(20):
        data, framing = case.mutate(case.mutate(original, WORDS), WORDS), LineFraming(split_on_cr=case.one_in(2))
        case.save(data)
        records, done = case.frame(framing, data)
        lines = data.splitlines(keepends=True) if framing.split_on_cr else io.BytesIO(data).readlines()
        assert done and pieces(records) == lines
        valid = np.empty(len(lines), np.bool_)
        _native.check_utf8(records.data, records.starts, records.stops, valid)
        assert valid.tolist() == list(map(is_utf8, lines))
        case.counts.update(lines=len(lines), refused=int((~valid).sum()))
    if result := case.read(rf.read_text, split_on_cr=framing.split_on_cr, on_error="skip"):
        assert (len(result[0]), result[1]) == (valid.sum(), (~valid).sum())


def nearest_float32(number):
    """Rounds once, where a double in between would round twice."""
    double = float(number)
    with np.errstate(over="ignore"):
        near = np.float32(double)
        if not np.isfinite(near) or not double or double == float(near):
            return float(near)
        other = np.nextafter(near, np.float32(math.copysign(math.inf, double - float(near))))
    midway = (float(near) + float(other)) / 2 == double and Fraction(number) != double
    return float((max if Fraction(number) > double else min)(near, other) if midway else near)


def iso_moment(field):
    value = datetime.datetime.fromisoformat(field)
    return (
        value.replace(tzinfo=None) - datetime.datetime(1970, 1, 1) - (value.utcoffset() or datetime.timedelta())
    ) // (datetime.timedelta(microseconds=1))


TRUTHS = {
    word: not index % 2 for index, word in enumerate(["true", "false", "1", "0", "yes", "no", "t", "f", "y", "n"])
}
# For each type, what makes a value and what reads one.
CSV_TYPES = {
    BYTES: (text, None),
    TEXT: (text, None),
    pa.int64(): (integer, int),
    pa.uint64(): (integer, int),
    pa.int8(): (lambda case: case.randint(-130, 130), int),
    pa.float64(): (real, float),
    pa.float32(): (lambda case: case.choice([real(case), 2**24 + case.randrange(9)]), nearest_float32),
    pa.bool_(): (lambda case: case.choice(list(TRUTHS)), lambda field: TRUTHS[field.lower()]),
    DATE: (lambda case: moment(case).date(), datetime.date.fromisoformat),
    TIME: (moment, iso_moment),
}


def csv_value(field, type):
    if type in (BYTES, TEXT):
        return field if type == BYTES else field.decode()
    field = field.decode().strip(" \t").replace("\u2212", "-")
    return CSV_TYPES[type][1](field) if field else None


def csv_rows(data, delimiter):
    """Python's rows, or None if it refuses them or has other rules: for a blank before a quote, or a mark."""
    if MARK in data or re.search(rb'[ \t]"', data.replace(delimiter.encode(), b",")):
        return None
    try:
        rows = csv.reader(io.StringIO(data.decode("latin-1"), newline=""), delimiter=delimiter, strict=True)
        return [[field.encode("latin-1") for field in row or [""]] for row in rows]
    except csv.Error:
        return None


def check_csv(case):
    delimiter, types = case.choice(",;\t"), case.choices(list(CSV_TYPES), k=case.randint(1, 4))
    file, names, dialect = io.StringIO(), tuple("abcd"[: len(types)]), Dialect(ord(delimiter), ord('"'))
    writer = csv.writer(file, delimiter=delimiter, quoting=case.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerows([CSV_TYPES[type][0](case) for type in types] for _ in range(4))
    columns = [Column(name, type, Encoding("utf-8"), na_values=()) for name, type in zip(names, types, strict=True)]
    decoder, layout = Decoder(dialect, columns), Layout(names, len(names), 0, b"", False)
    for _ in range(20):
        data = file.getvalue().encode().rstrip(case.choice([b"", b"\r\n"]))
        for _ in range(case.choice([0, 1, 1, 2, 4])):
            data = case.mutate(data, CSV_WORDS)
        case.save(data)
        records, done = case.frame(CsvFraming(dialect, multiline=case.one_in(2)), data)
        lines, expected = pieces(records), csv_rows(data, delimiter)
        assert done and b"".join(lines) == data
        assert expected in (list(map(dialect.split, lines)), None)
        rows, errors, omitted, _ = decoder.decode(records, [layout], np.zeros(len(lines), np.int64))
        rows.validate(full=True)
        plain = [column.cast(pa.int64()) if column.type == TIME else column for column in rows.columns]
        kept = np.delete(
            np.arange(len(lines)), [index for index, _ in errors] + ([] if omitted is None else [*omitted])
        )
        for index, *row in zip(kept, *(column.to_pylist() for column in plain), strict=True):
            if fields := csv_rows(lines[index], delimiter):
                assert repr(row) == repr([csv_value(*pair) for pair in zip(fields[0], types, strict=True)])
        case.counts.update(records=len(lines), refused=len(errors))
    case.save(f"{delimiter.join(names)}\n".encode() + data)
    case.read(rf.read_csv, on_error=case.choice(["raise", "skip"]))


class Number(str):
    """A JSON number as it is written."""


class Pairs(tuple):
    """A JSON object with all its keys, repeated or not."""


def json_maker(case, depth):
    """A type for `types=`, and what makes values of it."""
    kind = case.randrange(5 + 2 * (depth < 3))
    if kind < 5:
        types = [
            [pa.large_string()],
            [pa.int64(), pa.uint64(), pa.int8()],
            [pa.float64()],
            [pa.float32()],
            [pa.bool_()],
        ]
        return case.choice(types[kind]), [text, integer, real, real, lambda case: case.one_in(2)][kind]
    if kind == 5:
        (type, make), size = json_maker(case, depth + 1), case.choice([-1, 2])
        return pa.list_(type, size), lambda case: [make(case) for _ in range(case.randrange(4) if size < 0 else size)]
    return json_object_maker(case, depth + 1)


def json_object_maker(case, depth):
    fields = {key: json_maker(case, depth) for key in case.sample(["a", "b", "", "größe", "a long key"], 3)}
    return pa.struct({key: type for key, (type, _) in fields.items()}), lambda case: {
        key: None if case.one_in(9) else make(case) for key, (_, make) in fields.items() if not case.one_in(9)
    }


def loads(line):
    return json.loads(line, parse_int=Number, parse_float=Number, parse_constant=Number, object_pairs_hook=Pairs)


def assert_same(found, value, shape):
    if value is None:
        assert found is None
    elif shape.kind == Kind.OBJECT:
        keys = [key for key, _ in value if key in shape.children or not shape.declared]
        assert type(value) is Pairs and len(set(keys)) == len(keys) and set(keys) <= set(found)
        for key, child in shape.children.items():
            assert_same(found[key], dict(value).get(key), child)
    elif shape.kind == Kind.LIST:
        assert type(value) is list
        for pair in zip(found, value, strict=True):
            assert_same(*pair, shape.children[""])
    elif shape.kind == Kind.ANYTHING:
        assert (found if type(value) is str else loads(found)) == value
    elif shape.kind in (Kind.FLAG, Kind.STRING):
        assert (type(found), found) == (type(value), value)
    elif shape.kind == Kind.REAL:
        assert type(value) is Number and (math.isfinite(found) or value[-1] in "Ny")
        assert repr(found) == repr(float(value) if shape.type == pa.float64() else nearest_float32(value))
    else:
        assert type(value) is Number and int(found) == Fraction(value)


def check_jsonl(case):
    type, make = json_object_maker(case, 0)
    objects = [make(case) for _ in range(5)]
    declared = object_shape({field.name: declare(field.name, field.type) for field in type}, case.one_in(2))
    root = struct_shape(objects) if case.one_in(2) and any(objects) else declared
    lines, parser = [], JsonParser(root)
    for item in case.choices(objects, k=40):
        lines.append(json.dumps(item, ensure_ascii=case.one_in(2)).encode())
        for _ in range(case.choice([0, 1, 1, 2, 4])):
            lines[-1] = case.mutate(lines[-1], JSON_WORDS)
    case.save(b"\n".join(lines))
    stops = np.cumsum(sizes := np.array(list(map(len, lines)), np.int64))
    parsed = parser.parse(data := exact(b"".join(lines)), stops - sizes, stops)
    parsed.rows.validate(full=True)
    rows = iter(parsed.rows.to_pylist())
    for index, (line, problem) in enumerate(zip(lines, parsed.problems.tolist(), strict=True)):
        assert parser.parse(exact(line), np.zeros(1, np.int64), sizes[index : index + 1]).problems[0] == problem
        try:
            value = loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            value = None
        if problem == Problem.FINE:
            assert value is not None, line
            assert_same(next(rows), value, root)
        elif problem != Problem.BLANK:
            assert value is None or problem not in (Problem.SYNTAX, Problem.TRAILING), line
            assert parser.explain(parsed, index, data, stops[index] - sizes[index], stops[index])
    assert next(rows, None) is None
    case.counts.update(lines=len(lines), refused=int((parsed.problems > Problem.BLANK).sum()))
    case.read(rf.read_jsonl, types={"a": "str"}, on_error=case.choice(["raise", "skip"]))
    check_json_array(case, objects)


def check_json_array(case, objects):
    """An array is read to its end without a fault only if Python reads it too."""
    text = json.dumps(objects, indent=case.choice([None, 1])).encode()
    data = exact(b"[" + (case.mutate(text[1:], JSON_WORDS) if case.one_in(2) else text[1:]))
    frames = ArrayFraming(Tuning()).frame(data, Spans.one(len(data), 0, file_end=len(data)))
    parsed = JsonParser(object_shape({}, True), in_arrays=True).parse(data, frames.starts, frames.stops)
    if frames.state[0] == State.DONE and (parsed.problems <= Problem.BLANK).all():
        assert len(loads(data.tobytes().decode())) == parsed.rows.num_rows
    else:
        assert data.tobytes() != text
