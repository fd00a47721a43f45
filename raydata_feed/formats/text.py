"""Text files as a source: a row for each line."""

from __future__ import annotations

import codecs
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed import _native
from raydata_feed.checks import whole
from raydata_feed.columns.buffers import offsets_of
from raydata_feed.errors import OR_SKIP, Option
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import FAR, Records, binary_column
from raydata_feed.formats.records.lines import LineFraming, LineSource, offsets_in
from raydata_feed.formats.records.source import Decoded
from raydata_feed.formats.side_files import suffix_of
from raydata_feed.formats.signatures import WEB_PAGE, Signature
from raydata_feed.storage.base import Bytes, Ints
from raydata_feed.storage.listing import Paths
from raydata_feed.storage.tuning import tuning_of

_SCHEMA = pa.schema([("text", pa.large_string())])
_ERROR_PAGE_BYTES = 256 << 10
_LF, _CR = b"\n\r"
_LINE_ENDS = "pass " + Option("split_on_cr", True) + " to end a line at every CR, or "
_LINE_ENDS += Option("split_on_cr", False) + " to keep a lone CR in its line"


class TextSource(LineSource):
    """Unless `split_on_cr` is given, a lone CR ends a line only where the sample has no LF."""

    kind = "read_text"

    def __init__(
        self,
        paths: Paths,
        *,
        skip_header_lines: int = 0,
        encoding: str = "utf-8",
        split_on_cr: bool | None = None,
        on_error: OnError = "raise",
        key_column: str | None = None,
    ):
        if split_on_cr is not None and not isinstance(split_on_cr, bool):
            raise TypeError(f"split_on_cr is {split_on_cr!r}; it must be True, False or None")
        self._header_lines = whole("skip_header_lines", skip_header_lines, 0)
        self._encoding, self._ends_inferred = _checked_encoding(encoding), split_on_cr is None
        self._header_ends: dict[int, int] = {}
        framing = LineFraming(split_on_cr is not False, tuning_of(paths))
        super().__init__(paths, framing, on_error=on_error, key_column=key_column)
        if self._ends_inferred:
            ends = self.heads.records.data[self.heads.records.stops - 1]
            self.framing.split_on_cr = _CR in ends and _LF not in ends
            if _CR in ends and _LF in ends:
                del self.heads  # it was cut at every CR
        self.set_columns(_SCHEMA)

    def accepts(self, signature: Signature, shard: int, head: bytes) -> bool:
        """Web pages are text, if they are named as such or are too large for a server's error page."""
        named = suffix_of(self.storage.paths[shard]) in ("html", "htm", "xhtml", "xml")
        return signature is WEB_PAGE and bool(named or self.storage.sizes[shard] > _ERROR_PAGE_BYTES)

    def arguments(self) -> dict[str, object]:
        return {"skip_header_lines": self._header_lines, "split_on_cr": self.framing.split_on_cr}

    def decode(self, records: Records) -> Decoded:
        self.refuse_utf16(records)
        if self._ends_inferred:
            self._check_line_ends(records)
        data, starts, stops = records.data, records.starts.copy(), records.stops
        wanted = self._past_header(records)
        firsts = np.flatnonzero((records.offsets == 0) & (stops - starts >= len(codecs.BOM_UTF8)))
        for place, byte in enumerate(codecs.BOM_UTF8):
            firsts = firsts[data[starts[firsts] + place] == byte]
        starts[firsts] += len(codecs.BOM_UTF8)
        wanted &= starts < stops  # a file that is only a BOM has no line
        indices = np.flatnonzero(wanted)
        starts, stops = starts[indices], stops[indices]
        for end in (_LF, _CR):
            stops -= (data[stops - 1] == end) & (starts < stops)
        if self._encoding != "utf-8":
            data, starts, stops = _as_utf8(binary_column(data, starts, stops), self._encoding)

        sound = np.empty(len(starts), np.bool_)
        _native.check_utf8(data, starts, stops, sound)
        errors = [(index, self._explain(records, index)) for index in indices[~sound].tolist()]
        if errors:
            starts, stops = starts[sound], stops[sound]
        rows = pa.RecordBatch.from_arrays([binary_column(data, starts, stops).view(pa.large_string())], schema=_SCHEMA)
        return Decoded(rows, errors, None if wanted.all() else np.flatnonzero(~wanted))

    def _past_header(self, records: Records) -> NDArray[np.bool_]:
        if self._header_lines <= 1:
            return records.offsets >= self._header_lines
        shards, which = np.unique(records.shards, return_inverse=True)
        ends: Ints = np.array([self._header_end(shard) for shard in shards.tolist()], np.int64)
        return records.offsets >= ends[which]

    def _header_end(self, shard: int) -> int:
        if shard not in self._header_ends:
            left, end = self._header_lines, FAR
            with closing(self.scan(shard)) as scan:
                for offsets in map(offsets_in, scan):
                    if left < len(offsets):
                        end = int(offsets[left])
                        break
                    left -= len(offsets)
            self._header_ends[shard] = end
        return self._header_ends[shard]

    def _check_line_ends(self, records: Records) -> None:
        """A file that differs from the sample is not damaged, so this is an error even where damage is skipped."""
        has_lf = records.data[records.stops - 1] == _LF
        if self.framing.split_on_cr:
            for index in np.flatnonzero(has_lf)[:1].tolist():
                cause = "this line ends in LF, but the first lines end in a lone CR; " + _LINE_ENDS
                raise self.error(int(records.shards[index]), int(records.offsets[index]), cause)
            return
        for index in np.flatnonzero(~has_lf & (records.offsets == 0)).tolist():
            if _CR in records.data[records.starts[index] : records.stops[index] - 1]:
                cause = "this file's lines end in a lone CR, but those of other files do not; " + _LINE_ENDS
                raise self.error(int(records.shards[index]), 0, cause)

    def _explain(self, records: Records, index: int) -> str:
        found = "it"
        try:
            records.data[records.starts[index] : records.stops[index]].tobytes().decode(self._encoding)
        except UnicodeDecodeError as error:
            found = f"{error.object[error.start : error.end]!r}, at byte {error.start + 1} of the line,"
        fix = "name the file's encoding, as in " + Option("encoding", "cp1252") + OR_SKIP
        return f"{found} is not {self._encoding}; " + fix


def _checked_encoding(encoding: str) -> str:
    """The codec's own name, if lines can be found in its bytes and decoded apart."""
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f"encoding is {encoding!r}, which Python does not know; name one such as 'cp1252'") from None
    probe = b"\\n+-~{\x1b$B\r\n"  # the escapes of codecs that keep a state or make line ends of their own
    with suppress(LookupError, UnicodeError):
        if probe.decode(name) == probe.decode():
            return name
    raise ValueError(f"encoding is {encoding!r}, which does not store ASCII as it is; save the files as UTF-8")


def _as_utf8(lines: pa.Array, encoding: str) -> tuple[Bytes, Ints, Ints]:
    """The lines in UTF-8, with one call of the codec. One that does not decode comes out as invalid UTF-8."""
    joined = np.insert(np.frombuffer(lines.buffers()[2], np.uint8), offsets_of(lines)[1:], _LF)
    text = joined.tobytes().decode(encoding, "surrogateescape")
    data = np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)
    stops = np.flatnonzero(data == _LF)
    return data, np.concatenate([[0], stops + 1])[:-1], stops
