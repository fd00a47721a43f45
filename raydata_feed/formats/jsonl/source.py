"""JSON Lines files as a source: a row for each object, and a column for each key."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.checks import column_names
from raydata_feed.errors import DOTS, Option
from raydata_feed.formats.declarations import by_column, with_default
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.jsonl.parser import ONE_ARRAY, JsonParser, Problem
from raydata_feed.formats.jsonl.shapes import Shape, by_key, declare, infer, object_shape
from raydata_feed.formats.records.framing import Records
from raydata_feed.formats.records.lines import LineFraming, LineSource
from raydata_feed.formats.records.source import Decoded
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.tuning import tuning_of

KEY_LIMIT = 10_000  # in all of an inferred schema: every row has room for each


class _JsonFraming(LineFraming):
    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        cause = super().explain(head, offset, remaining)
        return f"{cause}. {ONE_ARRAY}" if head.lstrip(b"\xef\xbb\xbf \t").startswith(b"[") else cause


class JsonlSource(LineSource):
    """Types that are not given are inferred from the sample. With `columns`, other keys are passed over."""

    kind = "read_jsonl"

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, Any] | Sequence[Any] | None = None,
        defaults: Mapping[str, Any] | Sequence[Any] | None = None,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        columns = None if columns is None else column_names("columns", columns)
        declared = {name: declare(name, type) for name, type in _by_column("types", types, columns).items()}
        fills = {name: _as_json(name, value) for name, value in _by_column("defaults", defaults, columns).items()}
        # A CR cannot stand inside a JSON string, so it always ends a line.
        framing = _JsonFraming(split_on_cr=True, tuning=tuning_of(paths))
        super().__init__(paths, framing, on_error=on_error, key_column=key_column)
        objects = self._sampled_objects()
        found = by_key(objects)
        names = columns or list(found | declared)
        for name in names:
            # A default is proof enough that a selected name is meant, and tells its type.
            if objects and name not in found and name not in declared and name not in fills:
                raise _unknown_key("columns", name, found)
        for name in fills:
            if name not in names:
                raise _unknown_key("defaults", name, found)
        shapes = {
            name: declared.get(name) or infer([*found.get(name, ()), json.loads(fills.get(name, "null"))])
            for name in names
        }
        self._check_keys(shapes, bool(objects))
        root = object_shape(shapes, declared=columns is not None)
        self._parser = JsonParser(root)
        self._defaults = {name: _default(name, text, shapes[name]) for name, text in fills.items()}
        self.set_columns(pa.schema(list(root.type)))  # given the type itself, Arrow cuts a name at a zero byte

    def decode(self, records: Records) -> Decoded:
        self.refuse_utf16(records)
        parsed = self._parser.parse(records.data, records.starts, records.stops)
        rows = parsed.rows
        for name, default in self._defaults.items():
            if (column := rows.column(name)).null_count:
                rows = rows.set_column(rows.schema.get_field_index(name), name, with_default(column, default))
        errors = [
            (index, self._parser.explain(parsed, index, records.data, records.starts[index], records.stops[index]))
            for index in np.flatnonzero(parsed.problems > Problem.BLANK).tolist()
        ]
        blank = np.flatnonzero(parsed.problems == Problem.BLANK)
        return Decoded(rows, errors, blank if len(blank) else None)

    def _sampled_objects(self) -> list[dict[str, Any]]:
        records = self.first_records()
        checker = JsonParser(object_shape({}, declared=True))
        parsed = checker.parse(records.data, records.starts, records.stops)
        fine = parsed.problems == Problem.FINE
        # Skipping its way through a JSON document would pick out the few lines that happen to be objects.
        for shard in dict.fromkeys(records.shards.tolist()):
            lines = np.flatnonzero((records.shards == shard) & (parsed.problems != Problem.BLANK))
            if not len(lines) or fine[lines[0]]:
                continue
            first, start, stop = int(lines[0]), records.starts[lines[0]], records.stops[lines[0]]
            opens = records.data[start:stop].tobytes().strip(b"\xef\xbb\xbf \t\r\n")
            document = (opens == b"{" or opens.startswith(b"[")) and 2 * fine[lines].sum() < len(lines)
            if document or not fine.any():
                cause = checker.explain(parsed, first, records.data, start, stop)
                raise self.error(shard, int(records.offsets[first]), cause)
        objects = []
        for start, stop in zip(records.starts[fine].tolist(), records.stops[fine].tolist(), strict=True):
            # Python refuses an integer of thousands of digits, and Arrow a key with half a surrogate pair.
            with suppress(ValueError):
                objects.append(json.loads(records.data[start:stop].tobytes(), object_hook=_with_text_keys))
        return objects

    def _check_keys(self, shapes: dict[str, Shape], has_rows: bool) -> None:
        if has_rows and not shapes:
            raise ValueError(
                "the first lines are all {}, so there is no column; declare the columns in " + Option("types")
            )
        counts = {name: 1 + _inferred_keys(shape) for name, shape in shapes.items()}
        if (total := sum(counts.values())) > KEY_LIMIT:
            widest = max(counts, key=counts.__getitem__)
            cause = f"the first lines have {total:,} different keys, over the limit of {KEY_LIMIT:,}; "
            fix = "name those to read in " + Option("columns") + ", or keep an object whose keys vary as text, as in "
            raise ValueError(cause + fix + Option("types", {widest: "str"}))


def _with_text_keys(item: dict[str, Any]) -> dict[str, Any]:
    """Raises UnicodeEncodeError, a ValueError, for a key that UTF-8 cannot hold."""
    "".join(item).encode()
    return item


def _inferred_keys(shape: Shape) -> int:
    return 0 if shape.declared else sum(1 + _inferred_keys(child) for child in shape.children.values())


def _by_column(option: str, values: object, columns: list[str] | None) -> Mapping[str, Any]:
    given = by_column(option, values, columns)
    if not all(isinstance(name, str) for name in given):
        raise TypeError(f"{option} is {given!r}; it must be a dict whose keys are column names")
    for name in given:
        if columns is not None and name not in columns:
            cause = f"{option} names {name!r}, which is not in " + Option("columns", columns)
            raise ValueError(cause + "; add it there or leave it out")
    return given


def _unknown_key(option: str, name: str, found: Mapping[str, Any]) -> ValueError:
    return ValueError(
        f"{option} names {name!r}, but the first lines have only the keys {list(found)[:50]}; "
        "correct the name or, if the key comes later, add " + Option("types", {name: DOTS})
    )


def _as_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError):
        raise TypeError(f"defaults[{name!r}] is {value!r}; it must be a value that JSON can hold") from None


def _default(name: str, text: str, shape: Shape) -> pa.Array:
    """A default is parsed as a value in a file is, so the same values fit."""
    line = np.frombuffer(f'{{"": {text}}}'.encode(), np.uint8)
    rows = JsonParser(object_shape({"": shape}, False)).parse(line, np.array([0]), np.array([len(line)])).rows
    if not rows.num_rows:
        raise ValueError(
            f"defaults[{name!r}] is {text}, but the column is {shape.type}; change it, or the column's type"
        )
    return rows.column(0)
