"""JSON Lines files and JSON arrays as a source: a row for each object, and a column for each key."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed import ordering
from raydata_feed.checks import column_names
from raydata_feed.errors import DOTS, DataError, Option
from raydata_feed.formats.declarations import by_column, with_default
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.jsonl.arrays import MORE_FOLLOWS, ArrayFraming, opens_array
from raydata_feed.formats.jsonl.parser import BOM_OR_SPACE, ONE_ARRAY, JsonParser, Problem
from raydata_feed.formats.jsonl.shapes import Kind, Shape, by_key, declare, infer, object_shape
from raydata_feed.formats.jsonl.structs import Structs, struct_shape
from raydata_feed.formats.records.framing import Records
from raydata_feed.formats.records.lines import LineFraming, LineSource
from raydata_feed.formats.records.small_data import SmallData
from raydata_feed.formats.records.source import Decoded, decoded_without
from raydata_feed.storage.base import Ints
from raydata_feed.storage.compression import head_of, spread
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.remote.requests import side_by_side
from raydata_feed.storage.tuning import tuning_of

KEY_LIMIT = 10_000  # inferred columns: every row has room for each
_HEAD_BYTES = 4096  # that tell an array from lines
_JSON_NAME = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)
_OPEN_TYPES = (pa.null(), pa.large_list(pa.null()))
_NAN = re.compile(rb"NaN(?=\s*[],}])")
_MISFITS = 256  # lines that are made Python objects at a time, to widen the columns


class _JsonFraming(LineFraming):
    def explain(self, head: bytes, offset: int, remaining: int) -> str:
        cause = super().explain(head, offset, remaining)
        return f"{cause}. {ONE_ARRAY}" if head.lstrip(b"\xef\xbb\xbf \t").startswith(b"[") else cause


class JsonlSource(LineSource):
    """Types that are not given are inferred from all of small data, and otherwise from the sample."""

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
        self._sampled = columns or list(found | declared)
        filled = {name: [json.loads(text)] for name, text in fills.items()}
        structs = {
            name: declared.get(name) or struct_shape(found.get(name, []) + filled.get(name, []))
            for name in self._sampled
        }
        small = SmallData.of(self)
        whole = small is not None and self._look_at_all(small, found, columns, declared)
        shapes = _shapes(found, columns, declared, whole)
        for name in list(shapes):
            if name in filled and name not in declared:
                # A default may settle or widen a type, but one of another kind is a mistake.
                wider = infer(found.get(name, []) + filled[name], whole)
                if wider.kind != Kind.JSON or infer(found.get(name, [])).type in _OPEN_TYPES:
                    shapes[name] = wider
            # A default is proof enough that a selected name is meant.
            if objects and name not in found and name not in declared and name not in fills:
                raise _unknown_key("columns", name, found)
        for name in fills:
            if name not in shapes:
                raise _unknown_key("defaults", name, found)
        if objects and not shapes:
            raise ValueError(
                "the first lines are all {}, so there is no column; declare the columns in " + Option("types")
            )
        root = object_shape(shapes, declared=columns is not None)
        self._parser = JsonParser(root, self._in_arrays)
        self._defaults = {name: _default(name, text, shapes[name]) for name, text in fills.items()}
        self.structs, self._struct_root = Structs(structs, shapes), object_shape(structs, root.declared)
        self._struct_parser: JsonParser | None = None
        if self._in_arrays:
            self.changed_since_version_1 = "its JSON arrays are now read"
        self.set_columns(pa.schema(list(root.type)))  # given the type itself, Arrow cuts a name at a zero byte

    def prepare(self) -> None:
        filled = np.flatnonzero(self.storage.sizes)
        named = np.array([shard for shard in filled.tolist() if _JSON_NAME.search(self.names[shard])], np.int64)
        chosen = {shard for some in (filled, named) for shard in spread(some, ordering.RECORD_SAMPLE_FILES).tolist()}
        shards = filled.tolist() if self.storage.small else sorted(chosen)
        self._in_arrays = any((map if self.storage.local else side_by_side)(self._opens_array, shards))
        if self._in_arrays:
            self.framing = ArrayFraming(self.storage.tuning)

    def bound_columns(self) -> list[str]:
        """Those of the sample. The files decide the others."""
        return [*self._sampled, *filter(None, [self.key_column])]

    def skipping_as_version_1(self) -> JsonlSource:
        """That is, the lines that do not fit `structs`, in which NaN is a float and never a missing value."""
        if self.on_error != "skip":
            return self
        source = copy.copy(self)
        source._struct_parser = JsonParser(self._struct_root)
        return source

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        if self._in_arrays:  # whose records are no lines
            return DataError(cause, self.storage.paths[shard], offset)
        return super().error(shard, offset, cause)

    def decode(self, records: Records) -> Decoded:
        self.refuse_utf16(records)
        if self._struct_parser is None:
            return self._decode(self._parser, records, self._defaults)
        floats = np.frombuffer(_NAN.sub(b"0.5", records.data.tobytes()), np.uint8)
        errors = self._decode(self._struct_parser, records._replace(data=floats), {}).errors
        return decoded_without(errors, records, lambda rest: self._decode(self._parser, rest, self._defaults))

    def _decode(self, parser: JsonParser, records: Records, defaults: Mapping[str, pa.Array]) -> Decoded:
        parsed = parser.parse(records.data, records.starts, records.stops)
        rows = parsed.rows
        for name, default in defaults.items():
            if (column := rows.column(name)).null_count:
                rows = rows.set_column(rows.schema.get_field_index(name), name, with_default(column, default))
        errors = [
            (index, parser.explain(parsed, index, records.data, records.starts[index], records.stops[index]))
            for index in np.flatnonzero(parsed.problems > Problem.BLANK).tolist()
        ]
        blank = np.flatnonzero(parsed.problems == Problem.BLANK)
        return Decoded(rows, errors, blank if len(blank) else None)

    def _opens_array(self, shard: int) -> bool:
        return opens_array(head_of(self.storage, shard, self.compressions[shard], _HEAD_BYTES))

    def _look_at_all(
        self, small: SmallData, found: dict[str, list[Any]], columns: list[str] | None, declared: dict[str, Shape]
    ) -> bool:
        """Adds to `found` the values that need another column or a wider one. False if the data proves large."""
        if columns is not None and all(name in declared for name in columns):
            return True
        shapes, before = _shapes(found, columns, declared, True), None
        # A wider type may not hold what the narrower one did, as with floats and long integers.
        while shapes != before and small.whole:
            before = shapes
            parser = JsonParser(object_shape(shapes, columns is not None), self._in_arrays)
            for records in small:
                left = _misfits(parser, records, np.arange(len(records.starts)))
                while len(left):
                    more, left = by_key(_objects(parser, records.select(left[:_MISFITS]))), left[_MISFITS:]
                    wider = found | {name: [*found.get(name, ()), *values] for name, values in more.items()}
                    if (widened := _shapes(wider, columns, declared, True)) != shapes:
                        found.update(wider)
                        shapes = widened
                        parser = JsonParser(object_shape(shapes, columns is not None), self._in_arrays)
                        left = _misfits(parser, records, left)
        return small.whole

    def _sampled_objects(self) -> list[dict[str, Any]]:
        records = self.first_records()
        if (damage := self.heads.damage) and damage.cause == MORE_FOLLOWS:  # its elements may not be meant as rows
            raise damage
        checker = JsonParser(object_shape({}, declared=True), self._in_arrays)
        parsed = checker.parse(records.data, records.starts, records.stops)
        fine = parsed.problems == Problem.FINE
        # Skipping its way through a JSON document would pick out the few lines that happen to be objects.
        for shard in dict.fromkeys(records.shards.tolist()):
            lines = np.flatnonzero((records.shards == shard) & (parsed.problems != Problem.BLANK))
            if not len(lines) or fine[lines[0]]:
                continue
            first, start, stop = int(lines[0]), records.starts[lines[0]], records.stops[lines[0]]
            opens = records.data[start:stop].tobytes().strip(BOM_OR_SPACE)
            document = (opens == b"{" or opens.startswith(b"[")) and 2 * fine[lines].sum() < len(lines)
            if document or not fine.any():
                cause = checker.explain(parsed, first, records.data, start, stop)
                raise self.error(shard, int(records.offsets[first]), cause)
        return _objects(checker, records.select(fine))


def _shapes(
    found: dict[str, list[Any]], columns: list[str] | None, declared: dict[str, Shape], whole: bool
) -> dict[str, Shape]:
    names = columns or list(found | declared)
    if columns is None and len(found) > KEY_LIMIT:
        cause = f"the objects have {len(found):,} different keys, over the limit of {KEY_LIMIT:,}; "
        raise ValueError(cause + "name those to read in " + Option("columns"))
    return {name: declared.get(name) or infer(found.get(name, []), whole) for name in names}


def _misfits(parser: JsonParser, records: Records, among: Ints) -> Ints:
    """The records that are sound JSON, but do not fit the parser's columns."""
    return among[parser.parse(records.data, records.starts[among], records.stops[among]).problems >= Problem.NEW_KEY]


def _objects(parser: JsonParser, records: Records) -> list[dict[str, Any]]:
    objects = []
    for start, stop in zip(records.starts.tolist(), records.stops.tolist(), strict=True):
        # Python refuses an integer of thousands of digits, and Arrow a key with half a surrogate pair.
        with suppress(ValueError):
            objects.append(_with_text_keys(json.loads(parser.bare(records.data[start:stop].tobytes()))))
    return objects


def _with_text_keys(item: dict[str, Any]) -> dict[str, Any]:
    """Raises UnicodeEncodeError, a ValueError, for a key that UTF-8 cannot hold."""
    "".join(item).encode()
    return item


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
