"""The commits of repositories that a checkpoint is bound to, and a pipeline that reads those commits.

A checkpoint has an entry "@place key commit contents" for each `Revision`. The place says whose it is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import TypeVar

from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.storage.revisions import Revision, Versioned, pinned

MARK = "@"
T = TypeVar("T")


def entries(pipeline: Pipeline) -> list[str]:
    return [
        " ".join([place, *revision])
        for number, part in enumerate(pipeline.parts())
        for place, holder in _places(number, part)
        if isinstance(holder, Versioned)
        for revision in holder.revisions
    ]


def at_commits(pipeline: Pipeline, saved: Sequence[str]) -> Pipeline:
    """The pipeline, with whatever reads another commit than the saved one made again."""
    wanted, numbers = _by_place(saved), count()

    def moved(place: str, holder: T) -> T:
        # A mixture's source may have moved to another place.
        known = [*chain.from_iterable(wanted.values()), *wanted.get(place, ())]
        commits = {revision.key: revision.commit for revision in known}
        if isinstance(holder, Versioned) and any(commits.get(key, own) != own for key, own, _ in holder.revisions):
            with pinned([*holder.revisions, *known]):
                return holder.remade()
        return holder

    def remade(part: Pipeline) -> Pipeline:
        source, *stages = [moved(place, holder) for place, holder in _places(next(numbers), part)]
        if isinstance(source, Mixture):
            source = source.with_pipelines(list(map(remade, source.pipelines)))
        return replace(part, source=source, stages=tuple(stages))  # type: ignore[arg-type]

    return remade(pipeline) if saved else pipeline


def differences(theirs: Sequence[str], ours: Sequence[str]) -> Iterator[str]:
    """Files that are the same at two commits are no difference, and nor are copies of them elsewhere."""
    own = _by_place(ours)
    for place, saved in _by_place(theirs).items():
        if place in own and [each.contents for each in saved] != [each.contents for each in own[place]]:
            was, now = (", ".join(each.commit for each in side) for side in (saved, own[place]))
            yield (
                f"it reads its repository at commit {was}, and this reads other files at {now}. Pass the checkpoint "
                f"as resume= when the feed is made, or name the commit: hf://datasets/OWNER/NAME@{saved[0].commit}/..."
            )


def renumbered(saved: Sequence[str], numbers: Mapping[int, int]) -> list[str]:
    """The entries of these sources, as those of the sources that they have become."""
    found = (re.fullmatch(f"{MARK}([0-9]+)(.*)", entry) for entry in saved)
    return [f"{MARK}{numbers[int(each[1])]}{each[2]}" for each in found if each and int(each[1]) in numbers]


def _places(number: int, part: Pipeline) -> Iterator[tuple[str, object]]:
    """Only stages that can have revisions are counted, since others, such as `cache`, may come and go."""
    yield f"{MARK}{number}", part.source
    versioned = 0
    for stage in part.stages:
        versioned += isinstance(stage, Versioned)
        yield f"{MARK}{number}.{versioned}", stage


def _by_place(saved: Sequence[str]) -> dict[str, list[Revision]]:
    found: dict[str, list[Revision]] = {}
    for place, *fields in map(str.split, saved):
        found.setdefault(place, []).append(Revision(*fields))
    return found
