"""CSV and TSV files as a source.

The first file that has a line is the model: it gives the delimiter and the first columns. Other files' headers may add
columns. Types come from the first rows of a few files, and are widened to fit all of small data. Among very many files,
most are first looked into when one of their blocks is read.
"""

from __future__ import annotations

import codecs
import copy
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from raydata_feed.columns.types import same_sizes
from raydata_feed.errors import DOTS, DataError, Option, message_of
from raydata_feed.formats.csv.decoding import Decoder
from raydata_feed.formats.csv.encoding import Contents
from raydata_feed.formats.csv.framing import CsvFraming, Dialect, Head
from raydata_feed.formats.csv.headers import mismatch, too_late
from raydata_feed.formats.csv.layout import Layout, Unclear
from raydata_feed.formats.csv.options import Options
from raydata_feed.formats.csv.sampling import LaidOut, Refusal, Sampler
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import FAR, Records
from raydata_feed.formats.records.small_data import SmallData
from raydata_feed.formats.records.source import Decoded, RecordSource, decoded_without
from raydata_feed.formats.source import Shards
from raydata_feed.ordering import CSV_SAMPLE_BYTES, CSV_SAMPLE_FILES, CSV_SAMPLE_LINES
from raydata_feed.storage.base import Ints
from raydata_feed.storage.compression import InflateError, spread
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.tuning import tuning_of

_LAYOUT_BYTES, _HEAD_STEP = 16 << 10, 16 << 10
_HEADER_FILES = 256  # up to this many files, all headers are read at the start even if the data is large
_EMPTY_LINES = 2_000_000  # in a head
_NUMBERED_BYTES = 256 << 10  # a skipped record past this offset gets no line number, which would cost a scan each


class CsvSource(RecordSource):
    kind = "read_csv"
    _strict: Decoder | None = None  # what it refuses is skipped too

    def __init__(self, paths: Paths, options: Options, *, on_error: OnError = "raise", key_column: str | None = None):
        self._options, self._rules = options, options.rules()
        self._dialect = Dialect(ord(options.delimiter or ","), self._rules.quote)
        self._layouts: dict[int, Layout] = {}
        framing = CsvFraming(self._dialect, tuning=tuning_of(paths))
        super().__init__(paths, framing, on_error=on_error, key_column=key_column, scan=options.scan)
        small = SmallData.of(self)
        whole = None if small is None else partial(map, self._laid_out, small)
        try:
            sampled, self._decoder = self._sampler.decoders(self._sample, whole)
        except Refusal as refusal:
            raise self._error_with_line(*refusal.args) from None
        del self._sample  # which readers have no use for
        self.set_columns(self._decoder.schema)
        then, now = sampled.schema, self._decoder.schema
        if then != now and (on_error == "skip" or not same_sizes(then, now)):
            self.changed_since_version_1 = "its types now fit all its rows, and not only the first"

    def prepare(self) -> None:
        if self._rules.encoding.streamed:
            self.shards = Shards(self.names, self.storage.sizes, self.storage.sizes > 0)
        filled = np.flatnonzero(self.storage.sizes)
        chosen = spread(filled, CSV_SAMPLE_FILES).tolist()
        size = CSV_SAMPLE_BYTES // max(len(chosen), 1)
        first, head, self._model = self._find_model(filled.tolist(), size)
        # A file that starts with the same bytes has the same layout.
        start = head.data[: self._model.body]
        self._start = start if self._model.header and start.endswith(b"\n") else None
        heads = {first: head} if head.data else {}
        heads |= {shard: self._read_head(shard, size) for shard in chosen if shard != first}
        self._layouts = {shard: self._layout(shard, head) for shard, head in heads.items()}
        self._find_columns(filled, heads)
        sample = self._sample_records(heads)
        self._sampler = Sampler(self._options, self._dialect, self._rules.encoding, self._selected, self._found)
        self._sample = self._laid_out(sample)
        ended = np.isin(sample.data[sample.stops - 1], list(b"\r\n"))
        multiline = _line_ends(sample.data.tobytes()) > int(ended.sum())
        self.framing = CsvFraming(self._dialect, multiline, self.storage.tuning)

    def arguments(self) -> dict[str, object]:
        encoding = codecs.lookup(self._options.encoding).name
        return {"dialect": list(self._dialect), "body": self._model.body, "encoding": encoding}

    def skipping_as_version_1(self) -> CsvSource:
        """That is, a row with 17.0 among integers too."""
        if self.on_error != "skip":
            return self
        source = copy.copy(self)
        columns = [replace(column, inferred=False) for column in self._decoder.columns.values()]
        source._strict = Decoder(self._dialect, columns)
        return source

    def decode(self, records: Records) -> Decoded:
        if self._strict is None:
            return self._decode(records)
        errors = self._strict.decode(records, *self._layouts_of(records.shards)).errors
        return decoded_without(errors, records, self._decode)

    def _decode(self, records: Records) -> Decoded:
        return self._decoder.decode(records, *self._layouts_of(records.shards))

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        if self.on_error == "skip" and offset > _NUMBERED_BYTES:
            return super().error(shard, offset, cause)
        return self._error_with_line(shard, cause, offset)

    def contents(self, shard: int) -> Contents:
        return Contents(self.storage, shard, self.compressions[shard], self._rules.encoding)

    def _parts(self, shard: int, step: int) -> Iterator[bytes]:
        """A file's contents as the parser sees them. Raises InflateError."""
        with closing(self.contents(shard)) as contents:
            for stop in range(step, int(self.storage.sizes[shard]) + step, step):
                yield from contents.inflate(stop)

    def _error_with_line(self, shard: int, cause: str, offset: int) -> DataError:
        return DataError(cause, self.storage.paths[shard], offset, self._line(shard, offset))

    def _line(self, shard: int, offset: int) -> int:
        line, last = 1, b""
        parts = self._parts(shard, min(max(offset, 1 << 10), 1 << 20))
        try:
            while offset > 0 and (part := next(parts, None)) is not None:
                part = part[:offset]
                line += _line_ends(part) - (last + part[:1] == b"\r\n")
                offset, last = offset - len(part), part[-1:] or last
        except InflateError:
            pass  # the offset is that of the damage itself
        return line

    def _read_head(self, shard: int, size: int) -> Head:
        """At least `size` bytes of a file, and more if they hold too few lines to go by."""
        data, parts, whole = bytearray(), self._parts(shard, _HEAD_STEP), False
        lines = CSV_SAMPLE_LINES + (self._rules.skip_rows or 0)
        try:
            while True:
                while len(data) <= size and not whole:
                    part = next(parts, None)
                    data += part or b""
                    whole = part is None
                head = Head(bytes(data[:size]), whole and len(data) <= size)
                self._check_text(shard, head.data)
                if head.whole or size > self.framing.limit or (filled := head.filled(self._dialect)) > lines:
                    return head
                if len(head.frame(self._dialect)[0]) - filled > _EMPTY_LINES:  # each costs memory to frame
                    if filled:
                        return head
                    cause = f"the file starts with more empty lines than the limit of {_EMPTY_LINES:,}; remove them"
                    raise DataError(cause, self.storage.paths[shard])
                size = min(size * 4, self.framing.limit + 1)
        except InflateError as error:
            head = Head(bytes(data), False)
            if self.on_error == "raise" and not len(head.frame(self._dialect)[0]):
                raise DataError(message_of(error), self.storage.paths[shard]) from None
            return head  # the damage is reported when it is reached

    def _check_text(self, shard: int, data: bytes) -> None:
        encoding = self._rules.encoding
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause: str = "the file starts with the byte order mark of UTF-16; pass " + Option("encoding", "utf-16")
        elif encoding.code_page and data.startswith(codecs.BOM_UTF8):
            cause = "the file starts with the byte order mark of UTF-8, but " + Option("encoding")
            cause += f" is {encoding.name!r}; leave it out"
        elif b"\0" in data[:8]:
            cause = f"the file starts with {data[:16]!r}, which is not {encoding.name} text; pass its "
            cause += Option("encoding") + ", such as 'utf-16-le', or, if it is a workbook or an archive, "
            cause += "save it as CSV, plain or compressed"
        else:
            return
        raise DataError(cause, self.storage.paths[shard])

    def _find_model(self, shards: Sequence[int], size: int) -> tuple[int, Head, Layout]:
        for shard in shards:
            head = self._read_head(shard, size)
            try:
                if self._options.delimiter is None:
                    self._dialect = self._dialect._replace(delimiter=self._rules.delimiter(head))
                if layout := self._rules.layout(head, self._dialect, None):
                    return shard, head, layout
            except Unclear as unclear:
                raise self._error_with_line(shard, *unclear.args) from None
            self._check_line_limit(shard, head)
        if self._rules.names is None:
            cause = "the file is empty, so its columns are unknown; pass " + Option("names", [DOTS])
            raise DataError(cause, self.storage.paths[0])
        return -1, Head(b"", True), Layout(self._rules.names, len(self._rules.names), FAR, b"", False)

    def _check_line_limit(self, shard: int, head: Head) -> None:
        """For a head that shows no line: either the file is blank, or its first line is too long."""
        if len(head.data) > self.framing.limit:
            raise DataError(self.framing.explain(head.data, 0, 0), self.storage.paths[shard])

    def _layout(self, shard: int, head: Head) -> Layout:
        if self._start and head.data.startswith(self._start):
            return self._model
        try:
            layout = self._rules.layout(head, self._dialect, self._model)
        except Unclear as unclear:
            raise self._error_with_line(shard, *unclear.args) from None
        if layout is None:
            self._check_line_limit(shard, head)
            return self._model._replace(body=len(head.data))
        return self._model if layout == self._model else layout

    def _find_columns(self, filled: Ints, heads: dict[int, Head]) -> None:
        """Takes the columns from all headers, if the files are few. A file that adds a column joins `heads`."""
        if len(filled) <= _HEADER_FILES or self.storage.small:
            self.compressions.check(filled)
            for shard in self._unlike_model(filled):
                with suppress(DataError):  # it is raised when the file is read
                    self._layouts[shard] = self._layout(shard, self._read_head(shard, _LAYOUT_BYTES))
        found = dict.fromkeys(self._model.names)
        others = {shard: layout for shard, layout in sorted(self._layouts.items()) if layout is not self._model}
        for shard, layout in others.items():
            if shard not in heads and not found.keys() >= set(layout.names):
                heads[shard] = self._read_head(shard, _LAYOUT_BYTES)
            found |= dict.fromkeys(layout.names)
        self._found = list(found)
        self._selected = self._options.select(self._found, self._rules.encoding, len(self._layouts) >= len(filled))
        for shard, layout in others.items():
            self._check_columns(shard, layout)

    def _check_columns(self, shard: int, layout: Layout) -> None:
        """A file whose columns differ is whole, so that is an error even where damage is skipped."""
        cause = mismatch(layout.names, self._model.names, self._selected, self._options.columns)
        found = set(self._found) if self._options.columns is None else set(layout.names)
        late = [name for name in layout.names if name not in found]
        if late and not cause:
            records = self._sample_records({shard: self._read_head(shard, _LAYOUT_BYTES)})
            texts = self._sampler.texts([(records, [layout], np.zeros_like(records.shards))], late)
            cause = too_late(self._sampler.type_names(texts), self._selected)
        if cause:
            raise self._error_with_line(shard, cause, max(layout.body - len(layout.header) - 1, 0))

    def _layouts_of(self, shards: Ints) -> tuple[list[Layout], Ints]:
        """The distinct layouts of these records' files, and which each record has."""
        firsts = np.flatnonzero(np.diff(shards, prepend=-1))
        runs = shards[firsts].tolist()
        if unknown := [shard for shard in runs if shard not in self._layouts]:
            self._look_into(np.array(unknown, np.int64))
        distinct: dict[int, tuple[int, Layout]] = {}
        layouts = map(self._layouts.__getitem__, runs)
        numbers = [distinct.setdefault(id(layout), (len(distinct), layout))[0] for layout in layouts]
        which = np.repeat(np.array(numbers, np.int64), np.diff(firsts, append=len(shards)))
        return [layout for _, layout in distinct.values()], which

    def _look_into(self, shards: Ints) -> None:
        self.compressions.check(shards)
        for shard in self._unlike_model(shards):
            layout = self._layout(shard, self._read_head(shard, _LAYOUT_BYTES))
            self._check_columns(shard, layout)
            self._layouts[shard] = layout

    def _unlike_model(self, shards: Ints) -> Iterator[int]:
        """Gives the model's layout to the files that start as it does, and yields the others that have none yet."""
        shards = np.array([shard for shard in shards.tolist() if shard not in self._layouts], np.int64)
        if self._start and len(plain := shards[~self.shards.streamed[shards]]):
            same = self.storage.read_heads(plain, len(self._start)) == np.frombuffer(self._start, np.uint8)
            self._layouts.update(dict.fromkeys(plain[same.all(axis=1)].tolist(), self._model))
        rest = np.array([shard for shard in shards.tolist() if shard not in self._layouts], np.int64)
        for start in range(0, len(rest), _HEADER_FILES):
            group = rest[start : start + _HEADER_FILES]
            with self.storage.holding(group, np.zeros_like(group), np.full_like(group, 2 * _HEAD_STEP)):
                yield from group.tolist()

    def _sample_records(self, heads: dict[int, Head]) -> Records:
        parts, columns, base = [], [np.zeros((4, 0), np.int64)], 0
        for shard, head in heads.items():
            starts, stops = head.frame(self._dialect)
            parts.append(head.data[: stops[-1] if len(stops) else 0])
            columns.append(np.array([starts + base, stops + base, np.full_like(starts, shard), starts]))
            base += len(parts[-1])
        starts, stops, shards, offsets = np.concatenate(columns, axis=1)
        data = np.frombuffer(b"".join(parts), np.uint8)
        return Records(data, starts, stops, np.zeros(len(starts), np.bool_), shards, offsets)

    def _laid_out(self, records: Records) -> LaidOut:
        return records, *self._layouts_of(records.shards)


def _line_ends(data: bytes) -> int:
    returns = data.count(b"\r")
    return data.count(b"\n") + (returns and returns - data.count(b"\r\n"))
