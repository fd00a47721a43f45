"""WebDataset tar files as a source: a row for each sample, with its key and a column for each extension."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.checks import boolean, column_names
from raydata_feed.columns.buffers import bitmap, empty
from raydata_feed.columns.origin import Rows, origin
from raydata_feed.errors import Option
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.records.framing import Records, binary_column
from raydata_feed.formats.records.source import Decoded, RecordSource
from raydata_feed.formats.source import Block, Boundaries, Report, Sample, Stream, block_table
from raydata_feed.formats.webdataset.grouping import check_grouping, sample_members, search_file
from raydata_feed.formats.webdataset.tar import PROBLEMS, Kind, Members, TarFraming, move_cuts
from raydata_feed.formats.webdataset.tar_gaps import Gaps
from raydata_feed.formats.webdataset.values import KEY, Values
from raydata_feed.storage.base import Bytes, Ints
from raydata_feed.storage.listing import Paths

_HELD_SAMPLE_BYTES = 128 << 10  # with larger samples, too much would be downloaded only to be passed over
_LATE_EXTENSIONS = 64  # with more, the keys hold dots, and each sample would add a column
_HEADER_BYTES = 8 << 10


class WebDatasetSource(RecordSource):
    """`decode` gives every member as bytes. They are converted afterwards, since one may inflate to any size."""

    kind, placed = "read_webdataset", False

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        raw: bool = False,
        *,
        on_error: OnError = "raise",
        key_column: str | None = None,
        scan: bool = True,
    ):
        chosen = None if columns is None else column_names("columns", columns)
        boolean("raw", raw)
        framing = TarFraming(holds_tars=any(name.lower().endswith("tar") for name in chosen or ()))
        super().__init__(paths, framing, on_error=on_error, key_column=key_column, scan=scan)
        self._gaps = Gaps()
        records = self.first_records()
        seen, _ = sample_members(records)[0].extensions()
        look = check_grouping(
            self, records, None if chosen is None else [name.lower() for name in chosen if name != KEY]
        )
        self._first_extensions, self._searched = set(seen), False
        if len(late := sorted(look.extensions.difference(seen))) <= _LATE_EXTENSIONS:
            seen = [*seen, *late]
        if look.side_files:
            self.changed_since_version_1 = f"the side files in {self.names[look.side_files[0]]!r} are now no rows"
        self._all, self._columns = chosen is None, chosen or [KEY, *sorted(set(seen) - {KEY})]
        wanted = [name.lower() for name in self._columns if name != KEY]
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"columns is {chosen}, but letter case does not tell extensions apart; name each once")
        if seen and wanted and not set(wanted) & set(seen):
            raise ValueError(f"columns is {chosen}, but the first samples have {sorted(seen)}; name extensions so")
        self._sample_bytes = int((records.stops - records.starts).sum()) // max(len(records.starts), 1)
        self._holds_tars = framing.misleads(records)
        self._values = Values(self._columns, raw)
        self.set_columns(self._values.schema)

    def decode(self, records: Records) -> Decoded:
        (members, side_files), count = sample_members(records), len(records.starts)
        seen, codes = members.extensions()
        self._search_if_apart(
            records, members, np.array([name in self._first_extensions for name in seen], bool)[codes]
        )
        errors = {index: PROBLEMS[members.problems[index]] for index in np.flatnonzero(members.problems).tolist()}
        errors |= self._gaps.errors(records, members, self.scan)

        def fault(which: Ints, cause: str) -> None:
            for member in which.tolist():
                name = members.names[members.name_starts[member] : members.name_stops[member]].tobytes()
                errors.setdefault(int(members.records[member]), f"{name.decode(errors='replace')!r} " + cause)

        places = {name.lower(): index for index, name in enumerate(self._columns) if name != KEY}
        columns = np.array([places.get(name, -1) for name in seen], np.int64)[codes]
        if self._all:
            unknown = "has an extension that the first samples lack; name the extensions to read in "
            fault(np.flatnonzero(columns < 0), unknown + Option("columns"))
        taken = np.flatnonzero(columns >= 0)
        cause = "is a link or a sparse file; pack it with `tar --dereference --hard-dereference`, without --sparse"
        fault(taken[members.kinds[taken] == Kind.NO_DATA], cause)
        table = np.full((len(self._columns), count), -1)  # the member in each cell
        table[columns[taken], members.records[taken]] = taken
        cause = "is in this sample twice; give each sample its own key, which ends at the first dot of the base name"
        fault(taken[table[columns[taken], members.records[taken]] != taken], cause)

        any_member = np.full(count, -1)
        any_member[members.records] = np.arange(len(members.records))
        any_member[list(errors)] = -1
        kept = any_member >= 0
        arrays = [
            _column(members.names, members.name_starts, members.key_stops, any_member[kept])
            if name == KEY
            else _column(records.data, members.starts, members.stops, cells[kept])
            for name, cells in zip(self._columns, table, strict=True)
        ]
        kept[list(errors)] = True
        ignored = side_files[~kept[side_files]]
        omitted = None if kept.all() else np.flatnonzero(~kept)
        return Decoded(pa.RecordBatch.from_arrays(arrays, self._columns), sorted(errors.items()), omitted, ignored)

    def finish(self, rows: Rows, shards: Ints, offsets: Ints) -> Rows:
        return super().finish(rows, shards, self._gaps.past_padding(shards, offsets))

    def sample(self) -> Sample:
        stored, none = super().sample(), np.zeros(0, np.int64)
        for rows, _ in self._values.convert(stored.rows):
            if rows.num_rows:
                return Sample(rows, stored.size * rows.num_rows / stored.rows.num_rows)
        return Sample(self.finish(empty(self._values.schema), none, none), 0)

    def move_cuts(self, shards: Ints, cuts: Ints) -> Ints:
        # A cut inside an inner tar would move less far than one before it, and the blocks would overlap.
        if self._holds_tars:
            return cuts
        fresh = (np.diff(shards, prepend=-1) != 0) | (np.diff(cuts, prepend=-1) != 0)
        moved: Ints = move_cuts(self.storage, shards[fresh], cuts[fresh], self._sample_bytes)[np.cumsum(fresh) - 1]
        return moved

    def read_proved(self, blocks: Sequence[Block], report: Report, proved: Boundaries) -> Iterator[Rows]:
        # Moving a cut takes several small reads, one after another. On a store, one request for the block serves them.
        shards, starts, stops = block_table(blocks).T
        past = 3 * self._sample_bytes + np.minimum((stops - starts) // 16, 3 * self._sample_bytes) + _HEADER_BYTES
        held = self._sample_bytes <= _HELD_SAMPLE_BYTES
        with self.storage.holding(shards, starts, stops + past) if held else nullcontext():
            yield from self.convert(super().read_proved(blocks, report, proved), report)

    def stream(self, segment: Block) -> Stream:
        return _Converted(self, super().stream(segment))

    def convert(self, batches: Iterable[Rows], report: Report) -> Iterator[Rows]:
        for stored in batches:
            shards, offsets = origin(stored)
            for rows, errors in self._values.convert(stored):
                for index, cause in errors:
                    self.reject(int(shards[index]), int(offsets[index]), cause, report)
                if rows.num_rows:
                    yield rows

    def _search_if_apart(self, records: Records, members: Members, usual: NDArray[np.bool_]) -> None:
        """A sample with no `usual` member may be the rest of an earlier one."""
        if not self._searched and not usual.all():
            for record in np.setdiff1d(members.records, members.records[usual])[:1].tolist():
                search_file(self, int(records.shards[record]))
                self._searched = True


class _Converted(Stream):
    def __init__(self, source: WebDatasetSource, stream: Stream):
        self._source, self._stream = source, stream

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        return self._source.convert(self._stream.read(stop, report), report)

    def skip(self, stop: int) -> None:
        self._stream.skip(stop)

    def close(self) -> None:
        self._stream.close()


def _column(data: Bytes, starts: Ints, stops: Ints, members: Ints) -> pa.Array:
    """The bytes of these members, with a null for -1."""
    valid = members >= 0
    array = binary_column(data, starts[members] * valid, stops[members] * valid)
    if valid.all():
        return array
    return pa.Array.from_buffers(array.type, len(array), [bitmap(valid), *array.buffers()[1:]])
