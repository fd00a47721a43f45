"""The commits of repositories that a checkpoint is bound to, and a pipeline that reads those commits.

A checkpoint has an entry "@place key commit contents" for each `Revision`. The place says whose it is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import TypeVar

from raydata_feed.plan.combined import Combined
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.stages.members import MemberStages
from raydata_feed.stages.split import Split
from raydata_feed.storage.revisions import Revision, Versioned, pinned

MARK = "@"
T = TypeVar("T")


def entries(pipeline: Pipeline) -> list[str]:
    return [
        " ".join([place, *revision])
        for number, part in enumerate(pipeline.parts())
        for name, each in _with_members(f"{MARK}{number}", part)
        for place, holder in _places(name, each)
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

    def remade(name: str, part: Pipeline) -> Pipeline:
        source, *stages = [moved(place, holder) for place, holder in _places(name, part)]
        if isinstance(source, Mixture):
            source = source.with_pipelines([remade(f"{MARK}{next(numbers)}", each) for each in source.pipelines])
        elif isinstance(source, Combined):
            members = [remade(f"{name}/{number}", each) for number, each in enumerate(source.pipelines)]
            if any(new is not old for new, old in zip(members, source.pipelines, strict=True)):
                made = source.combining(members)
                source = made.source
                stages = [made.stages[0] if isinstance(each, MemberStages) else each for each in stages]
        if all(new is old for new, old in zip([source, *stages], [part.source, *part.stages], strict=True)):
            return part
        return _split_again(replace(part, source=source, stages=tuple(stages)))  # type: ignore[arg-type]

    return remade(f"{MARK}{next(numbers)}", pipeline) if saved else pipeline


def _split_again(pipeline: Pipeline) -> Pipeline:
    """A split fits only the files that it was made for."""
    done = replace(pipeline, stages=())
    for stage in pipeline.stages:
        if isinstance(stage, Split) and stage.again:
            stage = replace(stage.again(done.source, done.planned), shares=stage.shares, again=stage.again)
        done = replace(done, stages=(*done.stages, stage))
    return done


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


def _with_members(name: str, part: Pipeline) -> Iterator[tuple[str, Pipeline]]:
    yield name, part
    for number, member in enumerate(part.source.pipelines if isinstance(part.source, Combined) else ()):
        yield from _with_members(f"{name}/{number}", member)


def _places(name: str, part: Pipeline) -> Iterator[tuple[str, object]]:
    """Only stages that can have revisions are counted, since others, such as `cache`, may come and go."""
    yield name, part.source
    versioned = 0
    for stage in part.stages:
        versioned += isinstance(stage, Versioned)
        yield f"{name}.{versioned}", stage


def _by_place(saved: Sequence[str]) -> dict[str, list[Revision]]:
    found: dict[str, list[Revision]] = {}
    for place, *fields in map(str.split, saved):
        found.setdefault(place, []).append(Revision(*fields))
    return found
