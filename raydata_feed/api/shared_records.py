"""Finds the records that `split` would divide twice, and differently, because a dataset reads them twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from raydata_feed.api.members import span
from raydata_feed.formats.combined.pairs import Pairs
from raydata_feed.formats.file_source import FileSource
from raydata_feed.formats.source import Source
from raydata_feed.stages.slices import Skip, Take
from raydata_feed.stages.split import Split
from raydata_feed.stages.stage import Stage


class Divided(NamedTuple):
    """A source whose records a split has divided."""

    source: Source
    stages: list[Stage]  # those that decide which records the split was given, and then its first part


class _InConcat(Stage):
    """Says that the cuts after it count the rows of a whole concatenation."""

    kind = "concat"

    def __init__(self, source: Source, member: int):
        self._place = id(source), member

    def arguments(self) -> dict[str, object]:
        return {"place": self._place}


def records_of(source: Source, stages: list[Stage]) -> list[Divided]:
    """What `stages` divide, in each source that `zip` and `concat` have made this one of."""
    if not source.members:
        return [Divided(source, stages)]
    if isinstance(source, Pairs):  # its sides may share records, as those of zip(data, data.skip(1)) are meant to
        found, count = [], int(source.row_counts().sum())
        for side in source.sides:
            cuts: list[Stage] = [Skip(side.first)] if side.first else []
            cuts += [Take(count)] if side.first + count < side.index.total else []
            found += records_of(side.index.source, cuts + stages)
        return found
    groups = [records_of(each, [_InConcat(source, number), *stages]) for number, each in enumerate(source.members)]
    check_repeats(groups)
    return list(chain.from_iterable(groups))


def check_repeats(groups: Sequence[list[Divided]]) -> None:
    """Refuses groups that share records and divide them differently, which would put a record into two parts."""
    earlier: list[tuple[Divided, list[object]]] = []
    users: dict[object, list[int]] = {}  # by file, its places in `earlier`
    for group in groups:
        own = [(each, _files(each.source)) for each in group]
        for one, files in own:
            for other, theirs in (earlier[place] for place in {at for file in files for at in users.get(file, ())}):
                if theirs != files or not _agree(other.stages, one.stages):
                    raise ValueError(
                        f"two of the sources that split was given read the same rows of {one.source.kind}, among "
                        "different others, so a row could land in two parts. Split first, and then combine the parts"
                    )
        for place, (_, files) in enumerate(own, len(earlier)):
            for file in files:
                users.setdefault(file, []).append(place)
        earlier += own


def leaves(source: Source) -> Iterator[Source]:
    if not source.members:
        yield source
    for member in source.members:
        yield from leaves(member)


def _agree(ours: list[Stage], theirs: list[Stage]) -> bool:
    """Whether two users of the same files divide them alike, or have no record in common."""
    while ours and theirs and (ours[0].kind, ours[0].arguments()) == (theirs[0].kind, theirs[0].arguments()):
        ours, theirs = ours[1:], theirs[1:]
    if len(ours) < 2 or len(theirs) < 2:
        return not ours and not theirs
    if isinstance(ours[0], Split) and isinstance(theirs[0], Split):
        return ours[0].ranking is theirs[0].ranking
    first, second = span(ours), span(theirs)
    apart = max(first.start, second.start) >= min(first.stop, second.stop)
    return apart and all(stage.slices for stage in ours[:-1] + theirs[:-1])


def _files(source: Source) -> list[object]:
    """What a source reads: paths, or data in memory, whose shards `select` leaves as they are."""
    return list(source.storage.paths) if isinstance(source, FileSource) else [id(source.shards)]
