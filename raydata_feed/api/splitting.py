"""`split`: decides, where it is written, which of a source's records go to which part.

A split divides records, not what stages make of them. So it goes ahead of every stage but `take` and `skip`, and into
each source of a mixture or concatenation. How it ranks the records follows from the data alone: never from where the
files lie, from `on_error`, or from any later stage.
"""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise, takewhile

import numpy as np

from raydata_feed import checks, hashing, ordering
from raydata_feed.api.members import Concat, concatenated, span
from raydata_feed.api.shared_records import Divided, check_repeats, leaves, records_of
from raydata_feed.columns.buffers import running_total
from raydata_feed.formats.file_source import FileSource
from raydata_feed.formats.source import Source
from raydata_feed.formats.walking import Walker
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.stages.members import ConcatStages, unfolded
from raydata_feed.stages.slices import Slice
from raydata_feed.stages.split import HASHED_RANKS, Ranking, Split
from raydata_feed.stages.stage import Stage
from raydata_feed.storage.base import Ints


def split(pipeline: Pipeline, shares: Iterable[float], seed: int) -> list[Pipeline]:
    exact, seed = _checked(shares), checks.whole("seed", seed)
    if pipeline.live:
        raise ValueError(
            "a generator or a queue cannot be split: its rows may come in another order each time, so the parts would "
            "leak. Use from_items, or write it with write_tfrecord"
        )
    divided: list[list[Divided]] = []
    parts = _parts(pipeline, exact, seed, divided)
    check_repeats(divided)
    return parts


def _checked(shares: Iterable[float]) -> list[Fraction]:
    if not isinstance(shares, Iterable) or isinstance(shares, str | Mapping | Set):
        raise TypeError(f"shares is {shares!r}; it must be a list with each part's share, such as [0.9, 0.1]")
    given = list(shares)
    sound = all(isinstance(each, numbers.Real) and 0 < float(each) < 1 for each in given)
    if not sound or not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(
            f"shares is {given}; it must have two or more positive numbers that sum to 1, as [0.9, 0.1] does"
        )
    exact = [Fraction(str(share)) for share in given]  # by their digits, so that 0.7 of 10 rows is 7
    return [share / sum(exact) for share in exact]


def _parts(pipeline: Pipeline, shares: list[Fraction], seed: int, divided: list[list[Divided]]) -> list[Pipeline]:
    source, stages = pipeline.source, pipeline.stages
    place = max((index + 1 for index, stage in enumerate(stages) if stage.slices or stage.splits), default=0)
    if not place and isinstance(source, Mixture | Concat):
        by_part = zip(*(_parts(each, shares, seed, divided) for each in source.pipelines), strict=True)
        if isinstance(source, Mixture):
            return [replace(pipeline, source=source.with_pipelines(each)) for each in by_part]
        later = tuple(stage for stage in stages if not isinstance(stage, ConcatStages))
        return [
            replace(pipeline, source=each.source, stages=each.stages + later) for each in map(concatenated, by_part)
        ]
    remade = [stage.kind for stage in unfolded(stages[:place]) if not (stage.row_by_row or stage.shuffles)]
    if remade or isinstance(source, Mixture):
        what = "mix" if isinstance(source, Mixture) else remade[0]
        raise ValueError(
            f"split cannot follow take or skip after {what}, whose rows are not fixed records, so the parts could "
            "leak. Split first, and then cut each part"
        )
    before = replace(pipeline, stages=stages[:place]).planned
    splits = [
        replace(each, shares=tuple(map(float, shares)), again=partial(_again, tuple(shares), seed, each.part))
        for each in _splits(source, before, shares, seed)
    ]
    # A cut after a filter or a shuffle does not say which records it leaves.
    cuts = [stage for stage in takewhile(_countable, before) if stage.slices or stage.splits]
    divided.append(records_of(source, [*cuts, splits[0]]))
    return [replace(pipeline, stages=(*stages[:place], each, *stages[place:])) for each in splits]


def _again(shares: Sequence[Fraction], seed: int, part: int, source: Source, before: Sequence[Stage]) -> Split:
    return _splits(source, before, list(shares), seed)[part]


def _countable(stage: Stage) -> bool:
    return stage.slices or stage.splits or (stage.keeps_count and not stage.shuffles)


def _splits(source: Source, before: Sequence[Stage], shares: list[Fraction], seed: int) -> list[Split]:
    """The stage of each part, for the rows that the stages `before` give."""
    cuts = [stage for stage in before if stage.slices or stage.splits]
    earlier = [stage for stage in cuts if isinstance(stage, Split)]
    key = hashing.key("split", seed, len(earlier))
    countable = all(map(_countable, before))
    counts = source.row_counts() if countable and not earlier else None
    within = cuts[-1] if countable and earlier and cuts[-1] is earlier[-1] else None
    if counts is not None and counts.min() >= 0:
        starts = running_total(counts)
        rows = span(cuts, int(starts[-1]))
        ranking = Ranking(key, starts[:-1] - rows.start, source.row_numbers, len(rows))
        sure = source.known_count() is not None or getattr(source, "on_error", None) == "raise"
    elif isinstance(within, Split) and within.ranking.count is not None:
        ranking = replace(within.ranking, key=key, count=within.high - within.low, within=within)
        sure = within.known_rows is not None
    else:
        return _hashed(source, cuts if countable else None, key, shares, seed)
    edges = pairwise(running_total(_sizes(ranking.count or 0, shares)).tolist())
    return [
        Split(ranking, low, high, seed, part, high - low if sure else None) for part, (low, high) in enumerate(edges)
    ]


def _hashed(source: Source, cuts: list[Stage] | None, key: int, shares: list[Fraction], seed: int) -> list[Split]:
    """For a source that does not know its rows. If they are few, they are read, so that the parts get exact sizes."""
    numbered = hashing.scramble(key, np.arange(len(source.shards.sizes))).view(np.int64)
    # How many shards a concatenation makes of a file depends on the columns that are read.
    bases = _named_bases(source) if isinstance(source, Concat) else numbered
    ranking = Ranking(key, bases, source.row_numbers)
    ranks = None if cuts is None else _all_ranks(source, cuts, ranking)
    sizes: Sequence[int | None]
    if ranks is None:
        ranking = replace(ranking, bases=_named_bases(source))  # so that no record changes parts when files are added
        edges, sizes = [int(share * HASHED_RANKS) for share in accumulate(shares)], [None] * len(shares)
    else:
        sizes = exact = _sizes(len(ranks), shares)
        edges = np.append(np.sort(ranks), HASHED_RANKS)[np.cumsum(exact)].tolist()
    return [Split(ranking, *pair, seed, part, sizes[part]) for part, pair in enumerate(pairwise([0, *edges]))]


def _named_bases(source: Source) -> Ints:
    names = [hashing.key(name.encode(errors="surrogateescape").hex()) for name in source.shards.names]
    return np.array(names, np.uint64).view(np.int64)


def _all_ranks(source: Source, cuts: list[Stage], ranking: Ranking) -> Ints | None:
    """The ranks of all the records that the cuts leave, or None if there are too many to read."""
    stored = sum((leaf.storage if isinstance(leaf, FileSource) else leaf.shards).sizes.sum() for leaf in leaves(source))
    if stored > ordering.SPLIT_COUNTED_BYTES and span(cuts).stop > ordering.SPLIT_COUNTED_ROWS:
        return None
    walker = Walker(source, source.sample())
    if isinstance(source, FileSource):  # a bad record is in no part, and is reported when an epoch comes to it
        walker.source = lenient = copy.copy(source)
        lenient.on_error = "skip"
    left = {index: stage.count for index, stage in enumerate(cuts) if isinstance(stage, Slice)}
    found = [np.zeros(0, np.int64)]
    with closing(walker.all_rows()) as runs:
        for rows, _, _ in runs:
            for index, stage in enumerate(cuts):
                if isinstance(stage, Slice):
                    before = min(left[index], rows.num_rows)
                    rows, left[index] = stage.cut(rows, before), left[index] - before
                elif isinstance(stage, Split) and rows.num_rows:
                    rows = stage.kept(rows)
            found += [ranking.of(rows)] if rows.num_rows else []
            if any(not rest and not cuts[index].drops_first for index, rest in left.items()):
                break
            if sum(map(len, found)) > ordering.SPLIT_COUNTED_ROWS:
                return None
    ranks = np.concatenate(found)
    return ranks if len(ranks) <= ordering.SPLIT_COUNTED_ROWS else None


def _sizes(count: int, shares: list[Fraction]) -> list[int]:
    """Each part's rows: its share rounded, and at least one if there are enough."""
    sizes = [int(share * count) for share in shares]
    for _ in range(count - sum(sizes)):
        sizes[max(range(len(sizes)), key=lambda part: (not sizes[part], shares[part] * count - sizes[part]))] += 1
    while 0 in sizes and max(sizes) > 1:
        sizes[sizes.index(max(sizes))] -= 1
        sizes[sizes.index(0)] += 1
    return sizes
