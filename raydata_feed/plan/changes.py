"""Carries a checkpoint over to a dataset that has changed: in a mixture's weights or sources, or by added files.

A source that has gained files finishes the epoch without them, in its old layout (`PlanSizes.earlier`). A mixture
finishes the rows that were under way by its old weights, which the position holds, and then begins a new stretch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.plan import revisions
from raydata_feed.plan.added_files import Listing, brief, gaps
from raydata_feed.plan.identity import Description, Identity, Member, members, stage_differences
from raydata_feed.plan.outer_mixture import below, mixture_row, outer_mixture
from raydata_feed.plan.positions import Position, digest_in, with_digest, without_digest
from raydata_feed.plan.program import ChainNode, MixNode, Node, SliceNode
from raydata_feed.plan.shares import Course, Label, Stretch
from raydata_feed.plan.sizes import UNSURVEYED, Earlier, Files, PlanSizes
from raydata_feed.plan.windows import Ints, Layout

_ONLY_ADDED = "Files may be added, but not changed, renamed or removed"
_MOVES_PARTS = (
    ", or the added files would move records between the parts of its split. Leave them out. In a mixture, they can be "
    "a source of their own"
)
_COMBINED = (
    "zip takes no added files, and concat only those that leave the others divided as they were. In a mixture, new "
    "files can be a source of their own"
)


class Refused(Exception):
    """A change that cannot be carried over exactly."""


class Kept(NamedTuple):
    """A source of the checkpoint that the dataset still has."""

    old: int  # its place in the checkpoint's mixture
    files: Ints | None = None  # if files were added, the places of the old ones


class Change:
    """How a dataset differs from a checkpoint's. Raises Refused unless a resume can follow that."""

    def __init__(self, theirs: Description, identity: Identity):
        ours, self._identity = identity.saved, identity
        assert identity.listings is not None
        self._listings = identity.listings
        if theirs["source"] != ours["source"]:
            raise Refused(f"its source is {theirs['source']}, and this one is {ours['source']}")
        self._mix, self._outlines = outer_mixture(identity.root), identity.outlines
        if theirs["files"] == ours["files"] or not self._outlines[0].splits:  # or else its text follows the files
            for difference in stage_differences(theirs, ours):
                raise Refused(difference)
        if self._mix is None:
            files = Files(theirs["files"][0], theirs["files"][1], brief(theirs["files"]))
            self._old = [Member(files, brief(theirs["options"]), brief(theirs["stages"]), 1, 0, None)]
            self._firsts, self._kept = [0, 1], {0: Kept(0, self._old_files(self._old[0], 0, "the dataset"))}
        else:
            if "members" not in theirs:
                raise Refused(_OLD_RELEASE)
            until, draws, weights = theirs["mixture"].split()
            new_until, new_draws, new_weights = ours["mixture"].split()
            if until != new_until:
                raise Refused(f"its mixture has until={until!r}, which cannot change")
            self._redraws = draws != new_draws
            self._old, self._new = members(theirs), members(ours)
            self._firsts = list(accumulate((each.sources for each in self._new), initial=1))
            self._kept = self._matched()
            in_place = all(new in self._kept and self._kept[new].old == new for new in range(len(self._new)))
            self._same_shares = in_place and weights == new_weights
        self._old_firsts = list(accumulate((each.sources for each in self._old), initial=self._firsts[0]))
        self._sources = {
            self._old_firsts[old] + inner: self._firsts[new] + inner
            for new, (old, _) in self._kept.items()
            for inner in range(self._old[old].sources)
        }
        grown = {self._firsts[new] for new, kept in self._kept.items() if kept.files is not None}
        same = {old: new for old, new in self._sources.items() if new not in grown}
        saved = revisions.renumbered(theirs.get("revisions", ()), {0: 0} | same if self._mix else same)
        for difference in revisions.differences(saved, ours.get("revisions", ())):
            raise Refused(difference)

    def _old_files(self, old: Member, source: int, label: str) -> Ints:
        listing = self._listings[source]
        kept = listing.find(old.files)
        if "members" in listing.arguments and (kept is None or brief(listing.options(kept)) != old.options):
            raise Refused(f"{label} had other files or options. {_COMBINED}")
        if kept is None and len(listing.names) > old.files.number:
            raise Refused(
                f"{label} had {old.files.number} files, which were not found unchanged among its {len(listing.names)}. "
                f"{_ONLY_ADDED}. New files must be later than the old ones, or have names that sort together"
            )
        if kept is None and (len(listing.names) < old.files.number or old.options == brief(listing.options(_ALL))):
            raise Refused(f"{label} had other files: {old.files.number} of total size {old.files.size}. {_ONLY_ADDED}")
        if kept is None or brief(listing.options(kept)) != old.options:
            raise Refused(f"{label} had other columns, options or data")
        if brief(self._outlines[source].stages(kept)) != old.stages:
            raise Refused(f"{label} had other stages or seeds" + _MOVES_PARTS * self._outlines[source].splits)
        return kept

    def _same(self, old: int, new: int) -> Kept:
        """Raises Refused unless the two are one source."""
        theirs, ours, label = self._old[old], self._new[new], self._old[old].label(old)
        if theirs.stages != ours.stages and (theirs.files == ours.files or max(theirs.sources, ours.sources) > 1):
            raise Refused(f"{label} had other stages or seeds")
        if theirs[:3] == ours[:3]:
            return Kept(old)
        if max(theirs.sources, ours.sources) > 1:
            raise Refused(f"{label} is a mixture that has changed. Only the outermost mixture and its sources may")
        return Kept(old, self._old_files(theirs, self._firsts[new], label))

    def _matched(self) -> dict[int, Kept]:
        """By name, and then by content, so that a source is not read again for having been given another name."""
        named = {each.name: old for old, each in enumerate(self._old) if each.name is not None}
        kept = {new: self._same(named[each.name], new) for new, each in enumerate(self._new) if each.name in named}
        left = sorted(set(range(len(self._old))) - {each.old for each in kept.values()})
        for grown in (False, True):
            for new, ours in enumerate(self._new):
                alike = (old for old in left if (self._old[old][:3] != ours[:3]) == grown)
                if new not in kept and (found := next(self._each_same(alike, new), None)):
                    kept[new] = found
                    left.remove(found.old)
        if left and len(kept) < len(self._new) and None in (self._old[0].name, self._new[0].name):
            new = next(new for new in range(len(self._new)) if new not in kept)
            try:
                self._same(left[0], new)
            except Refused as cause:
                raise Refused(f"{cause}. To put one source in another's place, name the sources first") from None
        return kept

    def _each_same(self, olds: Iterator[int], new: int) -> Iterator[Kept]:
        for old in olds:
            try:
                yield self._same(old, new)
            except Refused:
                continue

    def sizes(self, saved: PlanSizes, epoch: int) -> PlanSizes:
        """The cuts, with those of new sources and new files left for the survey to find."""
        layouts = [UNSURVEYED] * self._firsts[-1]
        for old, new in self._sources.items():
            layouts[new] = saved.layouts[old]
        earlier = {self._sources[each.source]: each for each in saved.earlier if each.source in self._sources}
        for new, (old, files) in self._kept.items():
            source, count = self._firsts[new], len(self._listings[self._firsts[new]].names)
            if files is not None and (source in earlier or layouts[source] != UNSURVEYED):
                rows = self._outlines[source].rows(files)
                before = earlier.get(source) or Earlier(epoch, source, self._old[old].files, layouts[source], rows)
                earlier[source] = before._replace(layout=_among(before.layout, files, count, source in earlier))
                layouts[source] = UNSURVEYED
        chain_rows = list(saved.chain_rows)
        if self._mix is not None:
            layouts[0], chain_rows = saved.layouts[0], []
            starts = list(accumulate((each.chains for each in self._old), initial=0))
            for new, member in enumerate(self._new):
                start = starts[self._kept[new].old] if new in self._kept else None
                chain_rows += [0] * member.chains if start is None else saved.chain_rows[start : start + member.chains]
            chain_rows += saved.chain_rows[starts[-1] :]
        moved = tuple(each._replace(source=source) for source, each in sorted(earlier.items()))
        return PlanSizes(tuple(layouts), tuple(chain_rows), saved.rules, moved)

    def position(self, position: Position, delivered: int) -> Position:
        """The position within an epoch, after `delivered` rows in all."""
        if self._mix is None:
            return position
        return self._carried(
            self._identity.root, position, True, delivered - mixture_row(self._identity.root, position)
        )

    def _carried(self, node: Node, position: Position, exact: bool, clock: int) -> Position:
        """`exact` says that no later stage has a call under way, so that nothing past `position` has been used."""
        (restart, skip), digest = position, digest_in(position[0])
        restart = without_digest(restart)
        match node:
            case MixNode():
                return self._mixed(node, restart, digest, skip, exact, clock)
            case SliceNode(take=False):
                return self._carried(node.input, position, exact, clock)
            case SliceNode():
                return [[self._carried(node.input, below(node, position), exact, clock), restart[1] + skip], 0]
            case ChainNode() if exact and (not skip or (digest is None and not node.selects)):
                return [self._carried(node.input, below(node, position), True, clock), 0]
        assert isinstance(node, ChainNode)
        if self._redraws:
            raise Refused(
                "a random stage after the mixture, such as bucket_by_length, would draw otherwise for the rows that "
                "are under way. Keep the first source's seed, and the number of random stages in the sources"
            )
        return [with_digest(self._carried(node.input, restart, False, clock), digest), skip]

    def _mixed(
        self, node: MixNode, restart: list[Any], digest: int | None, skip: int, exact: bool, clock: int
    ) -> Position:
        if len(restart) == len(self._old):
            raise Refused(_OLD_RELEASE)
        if exact and self._same_shares:
            return [with_digest(restart, digest), skip]
        *entries, saved = restart
        course = Course.loaded(saved, [rows for _, _, rows in entries])
        places = {kept.old: new for new, kept in self._kept.items()}
        if exact:
            course = course.cut(skip)
            if course.stretches and not set(course.stretches[0].inputs) <= set(places):
                # The rows are only passed over, so it is enough that each kept source gives as many.
                owed = np.bincount(course.stretches[0].picks(skip), minlength=len(entries))
                inputs = [old for old in sorted(places) if owed[old]]
                clock, skip = clock + skip - int(owed[inputs].sum()), int(owed[inputs].sum())
                course = Course(0, [Stretch(owed[inputs].tolist(), [0] * len(inputs), inputs, skip)] * bool(skip))
                digest = None
        stretches = [self._restretched(each, places, exact) for each in course.stretches]
        moved = [entries[self._kept[new].old] if new in self._kept else [0, None, 0] for new in range(len(self._new))]
        counts: list[Any] = [rows for _, _, rows in moved]
        clock += sum(rows for _, _, rows in entries) - sum(counts)
        course = Course(max(0, clock) if len(node.schedule) > 1 else 0, stretches, not exact)
        return [with_digest([*moved, course.saved(counts)], digest if skip or not exact else None), skip]

    def _restretched(self, stretch: Stretch, places: dict[int, int], exact: bool) -> Stretch:
        for old in stretch.inputs:
            if old not in places:
                raise Refused(
                    f"{self._old[old].label(old)} is gone, but a stage after the mixture, such as pack or filter, "
                    "needs it for the rows under way. Give it the weight 0, and remove it at a later checkpoint"
                )
        labels, new_labels = _labels(self._old), _labels(self._new)
        moved = any(labels[old] != new_labels[places[old]] for old in stretch.inputs)
        if moved and not exact and stretch.labels is None:  # origins key the digests and the draws of those stages
            stretch = stretch._replace(labels=[list(labels[old]) for old in stretch.inputs])
        return stretch._replace(inputs=[places[old] for old in stretch.inputs])


_ALL: Any = slice(None)
_OLD_RELEASE = (
    "an earlier release saved it, without its mixture's weights. Resume the mixture as it was, take a step, and change "
    "it from a new checkpoint"
)


def _labels(sources: Sequence[Member]) -> list[Label]:
    counts = [each.files.number or 1 for each in sources]
    firsts = list(accumulate(counts, initial=0))
    return [Label(number, firsts[number], count, firsts[-1]) for number, count in enumerate(counts)]


def _among(layout: Layout, files: Ints, count: int, again: bool) -> Layout:
    """A layout of the files that are now at these places in a list of `count`."""
    if again and not layout.absent:  # `located` finds them
        return layout
    places = np.append(files, count)  # a mark may lie past the last file
    marks = tuple(mark._replace(shard=int(places[mark.shard])) for mark in layout.marks)
    return layout._replace(marks=marks, absent=gaps(files[layout.present(len(files))], count))


def located(earlier: Earlier, listings: Sequence[Listing] | None) -> Earlier:
    """With the files that it leaves out, where they were too scattered for its checkpoint to list."""
    if earlier.layout.absent:
        return earlier
    if listings is None:
        raise Refused("many files were added in its epoch. Make the feed with allow_changes=True, or with resume=")
    listing = listings[earlier.source]
    kept = listing.find(earlier.files)
    if kept is None:
        raise Refused(
            "many files were added in its epoch, and their times no longer tell them from the old ones. Copy the "
            "files with their times, as cp -p does"
        )
    layout = _among(earlier.layout, kept, len(listing.names), False)
    return earlier._replace(layout=layout)
