"""Lines of JSON to columns of known shapes, and the cause of each line that does not fit.

pyarrow.json is not used: it stops at the first bad line without saying which, takes two objects on a line for two rows,
rounds long integers and cannot keep a number's digits as text.
"""

from __future__ import annotations

import json
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.columns import buffers
from raydata_feed.errors import OR_SKIP, Option
from raydata_feed.formats.jsonl.shapes import Kind, Shape, infer, type_name
from raydata_feed.storage.base import Bytes, Ints

NESTING_LIMIT = 256  # as in native/lines/json_tokens.h
ONE_A_LINE = "JSON Lines holds one whole object on each line"
ONE_ARRAY = f"{ONE_A_LINE}, or is one JSON array of objects. Such a file among many of lines needs a name in .json"
BOM_OR_SPACE = b"\xef\xbb\xbf \t\r\n"
_EXCERPT = 40
_MUCH_TEXT = 64 << 10


class Problem(IntEnum):
    """As in native/lines/json_tokens.h."""

    FINE = 0
    BLANK = 1
    SYNTAX = 2
    NOT_TEXT = 3
    TOO_DEEP = 4
    TRAILING = 5
    NOT_OBJECT = 6
    REPEATED_KEY = 7
    NEW_KEY = 8
    WRONG_KIND = 9
    OUT_OF_RANGE = 10
    INEXACT = 11
    WRONG_LENGTH = 12


class Parsed(NamedTuple):
    rows: pa.RecordBatch  # for the lines that are FINE
    # One entry a line.
    problems: Ints
    nodes: Ints
    positions: Ints


class _Node(NamedTuple):
    shape: Shape
    path: tuple[str | None, ...]  # the keys that lead to it, with None for a list's items


class JsonParser:
    """It can be pickled, and several threads may call it at once. `in_arrays` is for records of `ArrayFraming`."""

    def __init__(self, root: Shape, in_arrays: bool = False):
        self._in_arrays = in_arrays
        self._nodes, plan, keys = [_Node(root, ())], [], bytearray()
        for shape, path in self._nodes:  # which grows, breadth first
            key = (path[-1] or "").encode() if path else b""
            plan.append(
                (shape.kind, len(self._nodes), len(shape.children), len(keys), len(key), _size(shape), shape.declared)
            )
            keys += key
            for name, child in shape.children.items():
                self._nodes.append(_Node(child, (*path, None if shape.kind == Kind.LIST else name)))
        self._plan, self._keys = np.array(plan, np.int64), bytes(keys)
        self._shares = [0.0] * len(plan)  # of the last call's bytes, that were each node's text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._nodes[0].shape, self._in_arrays)

    def parse(self, data: Bytes, starts: Ints, stops: Ints) -> Parsed:
        outcomes = np.empty((len(starts), 3), np.int64)
        size = int((stops - starts).sum())
        rooms = tuple(_room(share * size) for share in self._shares)
        made = _native.parse_json_lines(self._plan, self._keys, data, starts, stops, outcomes, rooms, self._in_arrays)
        found = [(flags, raw, _text(room, text)) for room, (flags, raw, text) in zip(rooms, made, strict=True)]
        self._shares = [text.size / max(size, 1) for _, _, text in found]
        arrays: dict[int, pa.Array] = {}
        for index, (first, count) in reversed(list(enumerate(self._plan[:, 1:3].tolist()))):
            children = [arrays.pop(child) for child in range(first, first + count)]
            arrays[index] = _array(self._nodes[index].shape, *found.pop(), children)
        return Parsed(pa.RecordBatch.from_struct_array(arrays[0]), *outcomes.T)

    def explain(self, parsed: Parsed, index: int, data: Bytes, start: int, stop: int) -> str:
        """The cause for line number `index` of a call, which is `data[start:stop]`."""
        problem, line = Problem(parsed.problems[index]), data[start:stop].tobytes().rstrip()
        at = int(parsed.positions[index]) - start
        if problem > Problem.NOT_OBJECT:
            return _misfit(problem, self._nodes[parsed.nodes[index]], line[at:].decode(), self.bare(line))
        if self._in_arrays and problem != Problem.NOT_TEXT and line.lstrip(BOM_OR_SPACE).startswith((b"[", b",")):
            return _malformed_element(problem, self.bare(line), line[at:])
        return _malformed(problem, line, at)

    def bare(self, record: bytes) -> bytes:
        """The JSON of a record's object, without the marks of an array around it."""
        record = record.lstrip(BOM_OR_SPACE).rstrip()
        return record[1:].removesuffix(b"]") if self._in_arrays and record.startswith((b"[", b",")) else record


def _room(expected: float) -> Any:
    """Memory for much text, from Arrow's pool. It spares the parser growing a buffer and copying it out."""
    return pa.allocate_buffer(int(expected * 1.1)) if expected >= _MUCH_TEXT else None


def _text(room: Any, made: bytes | int) -> pa.Buffer:
    """Text that fills little of its room is copied, so that it does not hold all of it."""
    if isinstance(made, bytes):
        return pa.py_buffer(made)
    return room.slice(0, made) if made > room.size // 2 else pa.py_buffer(room.slice(0, made).to_pybytes())


def _size(shape: Shape) -> int:
    if shape.kind in (Kind.INTEGER, Kind.REAL):
        return int(shape.type.bit_width) * (-1 if pa.types.is_signed_integer(shape.type) else 1)
    return getattr(shape.type, "list_size", -1)


def _array(shape: Shape, flags: bytes, raw: bytes, text: pa.Buffer, children: list[pa.Array]) -> pa.Array:
    count, values = len(flags), np.frombuffer(raw, np.int64)
    valid: NDArray[np.bool_] | None = np.frombuffer(flags, np.bool_) if b"\0" in flags else None
    if shape.kind == Kind.NOTHING:
        return pa.nulls(count)
    if shape.kind in (Kind.FLAG, Kind.INTEGER):
        return buffers.wrap(values.astype(buffers.number_dtype(shape.type), copy=False), valid)
    parts = [buffers.bitmap(valid)]
    if shape.kind != Kind.OBJECT and not pa.types.is_fixed_size_list(shape.type):
        parts.append(pa.py_buffer(np.concatenate([[0], values])))
    if shape.kind in (Kind.LIST, Kind.OBJECT):
        return pa.Array.from_buffers(shape.type, count, parts, children=children)
    strings = pa.Array.from_buffers(pa.large_string(), count, [*parts, text])
    if shape.kind == Kind.JSON:
        return pa.ExtensionArray.from_storage(shape.type, strings)
    return strings.cast(shape.type) if shape.kind == Kind.REAL else strings


def _excerpt(text: str) -> str:
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:_EXCERPT])
    return shown + "..." * (len(text) > _EXCERPT)


def _malformed_element(problem: Problem, element: bytes, rest: bytes) -> str:
    start, place = (_excerpt(" ".join(text[:1000].decode(errors="replace").split())) for text in (element, rest))
    if problem == Problem.TOO_DEEP:
        fault = f"is nested deeper than the limit of {NESTING_LIMIT} levels"
    else:
        fault = "is not an object" if problem == Problem.NOT_OBJECT else f"is not valid JSON at {place or 'its end'}"
    return f"the array's element {start or 'after the comma'} {fault}; mend it" + OR_SKIP


def _malformed(problem: Problem, line: bytes, at: int) -> str:
    mend = "mend the line" + OR_SKIP
    if problem == Problem.TOO_DEEP:
        return f"the line is nested deeper than the limit of {NESTING_LIMIT} levels; flatten it" + OR_SKIP
    try:
        whole = line.decode().lstrip("\ufeff \t")
    except UnicodeDecodeError as error:
        found = line[error.start : error.end]
        return f"{found!r}, at byte {error.start + 1} of the line, is not UTF-8; save the file as UTF-8"
    if problem == Problem.NOT_TEXT:
        return f"a \\u escape before byte {at + 1} of the line is half of a surrogate pair, which is no text; " + mend
    rest = _excerpt(line[at : at + 8 * _EXCERPT].decode(errors="replace"))
    if whole.startswith("["):
        return f"the line holds an array, {_excerpt(whole)}, not an object. {ONE_ARRAY}"
    if problem == Problem.TRAILING and whole.startswith("{"):
        if rest == ",":
            return f"a comma follows the line's object. {ONE_ARRAY}"
        return f"{rest} follows the line's object, at byte {at + 1}. {ONE_A_LINE}, and nothing else; " + mend
    if not whole.startswith("{"):
        return f"the line holds {_excerpt(whole)}, not an object. {ONE_A_LINE}; " + mend
    if not rest:
        return (
            f"the line {_excerpt(whole)} ends before its object does. {ONE_A_LINE}: if the file is pretty-printed, "
            f"convert it with jq -c .; if it was cut short, " + mend
        )
    return f"the line is not valid JSON from byte {at + 1}, at {rest}; " + mend


def _misfit(problem: Problem, node: _Node, rest: str, line: bytes) -> str:
    """`rest` is the line from the key or value at fault."""
    shape, path = node
    value, end = json.JSONDecoder(parse_int=str).raw_decode(rest)
    if problem == Problem.NEW_KEY and not path:
        return (
            f"the key {_excerpt(value)!r} is not in the first lines, from which the columns were inferred; add it with "
            + Option("types", {_excerpt(value): type_name(infer([_value_of(value, line)]))})
            + ", or name the keys to read in "
            + Option("columns")
        )
    column, found = path[0], _excerpt(rest[:end])
    place = f"column {column!r}" + "".join("[...]" if key is None else f"[{key!r}]" for key in path[1:])
    if problem == Problem.REPEATED_KEY:
        return f"the key of {place} appears twice in one object; keep one" + OR_SKIP
    if problem == Problem.NEW_KEY:
        return f"{place} has the key {_excerpt(value)!r}, which is not in the first lines"
    if problem == Problem.WRONG_LENGTH:
        return (
            f"{place} has {len(value)} items, but is declared with {shape.type.list_size}; declare a list of any size"
        )
    as_text = Option("types", {column: "str"}) + " to keep the values as text"
    if shape.kind == Kind.JSON:
        return f"{place} has {found}, with an integer that is too long for Python; pass " + as_text
    names = {Kind.NOTHING: "no values", Kind.STRING: "strings", Kind.DIGITS: "integers"}
    held = (names | {Kind.LIST: "lists", Kind.OBJECT: "objects"}).get(shape.kind, str(shape.type))
    held = {"double": "float64", "float": "float32"}.get(held, held)
    rule = f"it is declared to hold {held}" if shape.declared else f"the first lines show it to hold {held}"
    if problem == Problem.INEXACT:
        rule += ", which would lose digits"
    cause = f"{place} has {found}, but {rule}; pass "
    as_written = Option("types", {column: "json"}) + " to take each value as it is"
    fractional = problem == Problem.WRONG_KIND and shape.kind == Kind.INTEGER and rest[0] in "-0123456789NI"
    if fractional and not any(path[1:]):
        return cause + Option("types", {column: "float64" + "[]" * len(path[1:])}) + ", or " + as_written
    return cause + as_written + ", or " + as_text


def _value_of(key: str, line: bytes) -> Any:
    try:
        return json.loads(line)[key]
    except ValueError:  # Python refuses an integer of thousands of digits
        return ""
