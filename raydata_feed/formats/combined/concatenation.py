"""Sources one after the other, as one source.

1. Its shards are the segments of its members, so a Parquet row group can be a stream beside a CSV file that is not.
   A row's origin has the first segment of its file, and the member's own offset.
2. Members count in bytes, rows or tokens. Each one's unit is scaled to about its decoded bytes, so that a block holds
   about as much of any of them. One that guesses boundaries keeps its bytes, in which those are proved.
3. Where members have stages of their own, their columns may differ until those have run. Rows then have the columns of
   all members, missing where they are another's, and the member's number.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed import ordering
from raydata_feed.columns.added_shards import AddedShards
from raydata_feed.columns.buffers import empty, running_total, wrap
from raydata_feed.columns.joining import join, trimmed
from raydata_feed.columns.loss_masks import masked
from raydata_feed.columns.origin import Rows, origin, visible, with_origin
from raydata_feed.columns.types import conform
from raydata_feed.errors import DataError
from raydata_feed.formats.custom.files import NUMBER_BITS
from raydata_feed.formats.source import Block, Boundaries, Proof, Report, Sample, Shards, Source, Stream, block_table
from raydata_feed.formats.walking import Walker
from raydata_feed.storage.base import Ints

MEMBER = "member"  # the column that says whose a row is, until the members' stages have run
_PROOFS = (Proof.CONFIRM, Proof.TRUST, Proof.SCAN, Proof.NOT_NEEDED)  # each also serves a member that asks for a later


class Member(NamedTuple):
    walker: Walker
    sample: Sample
    lengths: Ints  # how much of each segment is read: less where `take` or `skip` leaves the rest out


class Concatenation(Source):
    kind = "concat"

    def __init__(self, members: Sequence[Member], schema: pa.Schema | None):
        """`schema` is that of all members, or None if stages are still to make their columns agree."""
        self._walkers = [member.walker for member in members]
        self.members = tuple(walker.source for walker in self._walkers)
        self._firsts = running_total([len(member.lengths) for member in members])  # by member, its first shard
        self._scales = [1 if _guesses(each.source) else max(1, round(each.density)) for each in self._walkers]
        self.shards = Shards(
            [
                f"{number}/{walker.source.shards.names[shard]}" + (f":{start}" if start else "")
                for number, walker in enumerate(self._walkers)
                for shard, start, _ in walker.segments.tolist()
            ],
            np.concatenate([member.lengths * scale for member, scale in zip(members, self._scales, strict=True)]),
            np.concatenate([walker.streamed for walker in self._walkers]),
        )
        self._whole = all((each.lengths == np.diff(each.walker.segments[:, 1:]).ravel()).all() for each in members)
        self.proof = min((member.proof for member in self.members), key=_PROOFS.index)
        self.user_code = any(member.user_code for member in self.members)
        self.code = sum(member.code for member in self.members)
        # Members share a column where its name and type are the same.
        fields = dict.fromkeys((field.name, field.type) for member in self.members for field in member.schema)
        self._names = {field: f"{number}:{field[0]}" for number, field in enumerate(fields)}
        self._agree = schema is not None
        every = [(MEMBER, pa.int32()), *((name, type) for (_, type), name in self._names.items())]
        self.schema = pa.schema(every) if schema is None else schema
        self._sample = self._sampled([member.sample for member in members])

    def arguments(self) -> dict[str, object]:
        return {"members": [[each.kind, sorted(each.bound_columns()), each.arguments()] for each in self.members]}

    def bound_columns(self) -> list[str]:
        return []

    def known_count(self) -> int | None:
        counts = [member.known_count() for member in self.members] if self._whole else [None]
        return None if None in counts else sum(filter(None, counts))

    def row_numbers(self, offsets: Ints) -> Ints:
        return offsets % (1 << NUMBER_BITS) if self.code else offsets

    def sample(self) -> Sample:
        return self._sample

    def member_of(self, shard: int) -> int:
        return self._segment(shard)[0]

    def locate(self, shard: int) -> tuple[Source, int]:
        """The member that a shard belongs to, and the number of its file there."""
        number, segment = self._segment(shard)
        return self.members[number], segment.shard

    def error(self, shard: int, offset: int, cause: str) -> DataError:
        member, inner = self.locate(shard)
        return member.error(inner, offset, cause)

    def read(self, blocks: Sequence[Block], report: Report) -> Iterator[Rows]:
        return self.read_proved(blocks, report, {})

    def read_proved(self, blocks: Sequence[Block], report: Report, proved: Boundaries) -> Iterator[Rows]:
        table = block_table(blocks)
        for number, first, own in self._by_member(table):
            member = self.members[number]
            own[:, 1:] = -(-own[:, 1:] // self._scales[number])
            inner = list(map(Block._make, own[own[:, 1] < own[:, 2]].tolist()))
            found = ((block[:2], proved.get((block.shard + first, block.start))) for block in inner if _guesses(member))
            sure = {cut: boundary for cut, boundary in found if boundary is not None}
            said = Report()
            try:
                for rows in member.read_proved(inner, said, sure) if inner else ():
                    self._pass_on(number, said, report)
                    yield self.as_joined(number, rows)
            except Exception:
                self._pass_on(number, said, report)  # the guesses that the error may rest on
                raise
            self._pass_on(number, said, report)

    def guess_boundaries(self, shards: Ints, cuts: Ints) -> Ints:
        # A cut that needs no proof is reported at its shard's end, where nothing waits for a match.
        return np.concatenate(
            [
                self.members[number].guess_boundaries(*own.T.copy()) + np.array([first, 0, 0])
                if _guesses(self.members[number])
                else np.column_stack([own[:, 0] + first, self.shards.sizes[own[:, 0] + first], own[:, 1]])
                for number, first, own in self._by_member(np.column_stack([shards, cuts]))
            ]
        )

    def scan_boundaries(self, shard: int, cuts: Ints, first: int) -> Ints:
        member, inner = self.locate(shard)
        return member.scan_boundaries(inner, cuts, first) if _guesses(member) else cuts

    def stream(self, segment: Block) -> Stream:
        number, inner = self._segment(segment.shard)
        return _MemberStream(self, number, self.members[number].stream(inner), inner.start, self._scales[number])

    def as_joined(self, number: int, rows: Rows) -> Rows:
        """A member's rows, with this source's columns and origin."""
        shards, offsets = origin(rows)
        if self._agree:
            rows = visible(conform(masked(rows, self.schema), self.schema))
        else:
            own = {self._names[field.name, field.type]: rows[field.name] for field in self.members[number].schema}
            own[MEMBER] = wrap(np.full(len(offsets), number, np.int32))
            columns = [
                own[each.name] if each.name in own else pa.nulls(len(offsets), each.type) for each in self.schema
            ]
            rows = pa.RecordBatch.from_arrays(columns, names=self.schema.names)
        return with_origin(rows, self.shards_of(number, shards), offsets)

    def as_member(self, number: int, rows: Rows) -> Rows:
        """The reverse, for rows of one member whose stages are still to run."""
        schema, (shards, offsets) = self.members[number].schema, origin(rows)
        own = rows.select([self._names[field.name, field.type] for field in schema]).rename_columns(schema.names)
        return with_origin(own, self._walkers[number].segments[:, 0][shards - self._firsts[number]], offsets)

    def shards_of(self, number: int, shards: np.typing.NDArray[np.int32]) -> Ints:
        """What a member's shards are called in this source's origins."""
        found: Ints = self._walkers[number].firsts[shards] + self._firsts[number]
        return found

    def added_to(self, number: int, added: AddedShards) -> AddedShards:
        """The files of one member that these shards are the segments of."""
        if not added.runs:
            return added
        edges = np.clip(np.array(added.runs), *self._firsts[number : number + 2]) - self._firsts[number]
        return AddedShards(tuple(self._walkers[number].firsts.searchsorted(edges).tolist()))

    def _segment(self, shard: int) -> tuple[int, Block]:
        number = int(self._firsts.searchsorted(shard, "right")) - 1
        return number, self._walkers[number].segment(shard - int(self._firsts[number]))

    def _by_member(self, table: Ints) -> Iterator[tuple[int, int, Ints]]:
        """Divides rows that start with an ascending shard that is no stream. Gives each member's number, its first
        shard, and its rows with its own numbers for the shards."""
        edges = table[:, 0].searchsorted(self._firsts)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            own, first = table[edges[number] : edges[number + 1]].copy(), int(self._firsts[number])
            own[:, 0] -= first
            yield number, first, own

    def _pass_on(self, number: int, said: Report, report: Report) -> None:
        """Moves what a member has reported into the reader's report."""
        edges = said.all_edges() + np.array([self._firsts[number], 0, 0, 0])
        inner = edges[edges[:, 1] < self.shards.sizes[edges[:, 0]]]
        said.edges = [inner] if _guesses(self.members[number]) and len(inner) else []
        report.add(said)
        said.clear()

    def _sampled(self, samples: Sequence[Sample]) -> Sample:
        parts, size = [], 0.0
        for number, sample in enumerate(samples):
            if count := sample.rows.num_rows:
                fitting = ordering.RECORD_SAMPLE_BYTES / self._walkers[number].row_bytes
                kept = sample.rows.slice(0, max(1, int(min(ordering.RECORD_SAMPLE_ROWS, fitting)) // len(samples)))
                parts.append(self.as_joined(number, kept))
                size += sample.size * self._scales[number] * kept.num_rows / count
        return Sample(
            trimmed(join(parts)) if parts else with_origin(empty(self.schema), 0, np.zeros(0, np.int64)), size
        )


class _MemberStream(Stream):
    def __init__(self, source: Concatenation, number: int, stream: Stream, start: int, scale: int):
        self._source, self._number, self._stream, self._start, self._scale = source, number, stream, start, scale

    def read(self, stop: int, report: Report) -> Iterator[Rows]:
        batches = self._stream.read(self._start - (-stop // self._scale), report)
        return (self._source.as_joined(self._number, rows) for rows in batches if rows.num_rows)

    def skip(self, stop: int) -> None:
        self._stream.skip(self._start - (-stop // self._scale))

    def close(self) -> None:
        self._stream.close()


def _guesses(member: Source) -> bool:
    return member.proof != Proof.NOT_NEEDED
