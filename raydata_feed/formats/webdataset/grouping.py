"""Which members of a tar form samples, and whether those of one sample lie side by side.

A tar that was packed by extension, or in the file system's own order, would give a row for each part of a sample.
Small data is searched whole for a key that comes again with other extensions. Large data is judged by its first
samples, and if those look like parts, one file is searched until that is settled. Each reader also searches the first
file in which it meets a sample that has no extension of the first samples.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from raydata_feed.errors import DataError, Option
from raydata_feed.formats.records.framing import Records, binary_column
from raydata_feed.formats.records.small_data import SmallData
from raydata_feed.formats.records.source import RecordSource
from raydata_feed.formats.side_files import ABOUT_NAME
from raydata_feed.formats.webdataset.tar import Members
from raydata_feed.storage.base import Ints

_INFO_MEMBER = r"(info|meta|metadata|manifest|stats)\.json"
_SIDE_MEMBER = rf"(?is)^(\./)?{_INFO_MEMBER}$|^(.*/)?({ABOUT_NAME}|thumbs\.db|desktop\.ini|@eaDir/.*)$"
_SORT = "the members of a sample must lie side by side; pack the files again with `tar --sort=name`"
_MOST_KEYS = 500_000  # that a search remembers


class _Sample(NamedTuple):
    shard: int
    offset: int
    key: bytes
    extensions: frozenset[str]


def sample_members(records: Records) -> tuple[Members, Ints]:
    """The members that belong to samples, and the records that hold nothing but a side file, such as a README."""
    import pyarrow.compute as pc

    members = Members.of(records)
    alone = np.flatnonzero(np.bincount(members.records)[members.records] == 1)
    if not len(alone):
        return members, alone
    names = binary_column(members.names, members.name_starts[alone], members.name_stops[alone])
    side = alone[np.array(pc.indices_nonzero(pc.match_substring_regex(names, _SIDE_MEMBER)).to_pylist(), np.int64)]
    return (members.without(side) if len(side) else members), members.records[side]


class Look(NamedTuple):
    """What the samples that were looked at have."""

    extensions: set[str]
    side_files: list[int]  # the records that hold nothing else, by their files


def check_grouping(source: RecordSource, first: Records, wanted: Sequence[str] | None) -> Look:
    """Raises if samples are in parts. `first` has the first records of a few files, and `wanted` the chosen columns."""
    look = Look(set(), [])
    samples = list(_samples([first], look))
    _refuse_repeated_keys(source, samples)
    _refuse_parts_in_other_files(source, samples)
    if small := SmallData.of(source):
        _refuse_repeated_keys(source, _joined_up(source, _samples(small, look)))
    else:
        _search_before_partial_start(source, samples)

    counts = Counter(extension for sample in samples for extension in sample.extensions)
    usual = [name for name, count in counts.items() if count >= counts.total() / 5]
    alone = len(samples) >= 0.95 * counts.total() and len(usual) > 1
    if wanted is None and alone and len(samples) >= 32 and {"cls", "txt", "json"} & set(usual):
        cause = f"the members {usual} hardly ever share a sample, but {_SORT}. If that is meant, pass "
        raise source.error(samples[0].shard, 0, cause + Option("columns"))
    unseen = set(wanted or ()) - set(counts)
    if samples and not small and alone:
        search_file(source, samples[0].shard)
    elif samples and not small and unseen:
        _refuse_repeated_keys(source, _until_in_company(_scan(source, samples[0].shard), unseen))
    return look


def search_file(source: RecordSource, shard: int) -> None:
    """Raises if this file's samples are in parts."""
    _refuse_repeated_keys(source, _scan(source, shard))


def _samples(steps: Iterable[Records], look: Look) -> Iterator[_Sample]:
    for records in steps:
        members, side_files = sample_members(records)
        look.side_files.extend(np.unique(records.shards[side_files]).tolist())
        names, codes = members.extensions()
        keys = binary_column(members.names, members.name_starts, members.key_stops).to_pylist()
        shards, offsets, problems = records.shards.tolist(), records.offsets.tolist(), members.problems.tolist()
        rows = zip(members.records.tolist(), keys, codes.tolist(), strict=True)
        for (record, key), own in groupby(rows, itemgetter(0, 1)):
            if not problems[record]:
                look.extensions.update(extensions := frozenset(names[code] for _, _, code in own))
                yield _Sample(shards[record], offsets[record], key, extensions)


def _scan(source: RecordSource, shard: int) -> Iterator[_Sample]:
    """Damage is passed over here, and reported when it is read."""
    with closing(source.scan(shard)) as scan:
        steps = (found.select(~found.damaged) for found in scan if isinstance(found, Records))
        yield from _samples(steps, Look(set(), []))


def _until_in_company(samples: Iterable[_Sample], extensions: set[str]) -> Iterator[_Sample]:
    """Ends once each of these extensions has been seen beside one of the others, as an optional member is."""
    waiting = set(extensions)
    for sample in samples:
        yield sample
        if not sample.extensions <= extensions:
            waiting -= sample.extensions
        if not waiting:
            return


def _refuse_repeated_keys(source: RecordSource, samples: Iterable[_Sample]) -> None:
    """A key that comes again with an extension that it had before starts another sample, as in joined archives."""
    seen: dict[tuple[int, bytes], frozenset[str]] = {}
    shared: dict[frozenset[str], frozenset[str]] = {}  # one object for equal sets
    parted, first = 0, None
    for sample in samples:
        earlier = seen.get((sample.shard, sample.key))
        if earlier is None and len(seen) < _MOST_KEYS:
            seen[sample.shard, sample.key] = shared.setdefault(sample.extensions, sample.extensions)
        elif earlier is not None and earlier.isdisjoint(sample.extensions):
            parted, first = parted + 1, first or sample
            if source.on_error == "raise":
                break
    # A long name has no checksum, so damage to one can part a sample too.
    if first and parted > (len(seen) // 4 if source.on_error == "skip" else 0):
        cause = f"the key {first.key.decode(errors='replace')!r} comes again after other keys, but {_SORT}"
        raise source.error(first.shard, first.offset, cause)


def _joined_up(source: RecordSource, samples: Iterable[_Sample]) -> Iterator[_Sample]:
    """Raises for a sample that goes on in the next file, as where shards were cut by a count of members."""
    last = None
    for sample in samples:
        if (
            last
            and last.shard != sample.shard
            and last.key == sample.key
            and last.extensions.isdisjoint(sample.extensions)
        ):
            raise _in_two_files(source, sample, last.shard)
        yield (last := sample)


def _search_before_partial_start(source: RecordSource, samples: Sequence[_Sample]) -> None:
    """If a file's first sample lacks a member that all its next ones have, looks at the end of the file before it."""
    for shard, own in groupby(samples, attrgetter("shard")):
        first, *rest = own
        if shard and rest and all(first.extensions < sample.extensions for sample in rest):
            deque(_joined_up(source, chain(_scan(source, shard - 1), [first])), 0)
            return


def _in_two_files(source: RecordSource, sample: _Sample, home: int) -> DataError:
    key, other = sample.key.decode(errors="replace"), source.names[home]
    return source.error(sample.shard, sample.offset, f"the key {key!r} has other members in {other!r}, but {_SORT}")


def _refuse_parts_in_other_files(source: RecordSource, samples: Sequence[_Sample]) -> None:
    """As with images.tar and labels.tar: two files that share keys, but no extension."""
    extensions: dict[int, set[str]] = {}
    for sample in samples:
        extensions.setdefault(sample.shard, set()).update(sample.extensions)
    homes: dict[bytes, int] = {}
    for sample in samples:
        home = homes.setdefault(sample.key, sample.shard)
        if extensions[home].isdisjoint(extensions[sample.shard]):
            raise _in_two_files(source, sample, home)
