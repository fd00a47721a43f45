"""What a checkpoint is bound to, and how two pipelines differ."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any, NamedTuple, TypeAlias

from raydata_feed.plan import revisions
from raydata_feed.plan.added_files import Listing, brief, described_files, described_options, digest
from raydata_feed.plan.outline import Outline, short
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.plan.program import Node, compile_pipeline
from raydata_feed.plan.sizes import Files
from raydata_feed.stages.stage import Stage

LONGEST_NAME = 40  # of a source. A checkpoint has the start of a longer one, and a digest
MOST_ARRANGEMENTS = 32  # that are tried for a checkpoint; enough for every choice among 5 stages that skip
_ASPECTS = ("files", "columns, options or data", "stages or seeds")
_MIXTURE = "mix "  # starts the entry that describes the mixture itself

Description: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    saved: Description
    root: Node
    earlier: list[tuple[Description, Node]]  # the same for the pipeline before stages were given on_error="skip"
    live: bool
    changed: str = ""  # as `Source.changed_since_version_1`
    listings: tuple[Listing, ...] | None = None  # by source, if a checkpoint of a changed dataset is accepted
    outlines: tuple[Outline, ...] = ()  # the same


class Member(NamedTuple):
    """What a checkpoint holds of one source of its mixture."""

    files: Files  # for a mixture, the number of all the shards within it, and for a size a digest of its sources
    options: str
    stages: str
    sources: int  # those of the compiled pipeline that are its own, and the same for chains
    chains: int
    name: str | None

    def label(self, number: int) -> str:
        return f"source {number if self.name is None else repr(self.name)} of its mixture"


def members(description: Description) -> list[Member]:
    found = []
    for digests, more in zip(description["sources"], description["members"], strict=True):
        (files, options, stages), fields = digests.split(), more.split(" ", 4)
        number, size, sources, chains = (int(field, 16) for field in fields[:4])
        name = fields[4] if len(fields) > 4 else None
        found.append(Member(Files(number, size, files), options, stages, sources, chains, name))
    return found


def listings_of(pipeline: Pipeline) -> tuple[Listing, ...]:
    return tuple(Listing.of(part.source) for part in pipeline.parts())


def identify(pipeline: Pipeline, trainers: int = 1, allow_changes: bool = False) -> Identity:
    arrangements = [pipeline, *islice(_before_skipping(pipeline), MOST_ARRANGEMENTS)]
    found = [(_described(each, trainers), compile_pipeline(each, trainers).graph.root) for each in arrangements]
    changed = next(filter(None, (part.source.changed_since_version_1 for part in pipeline.parts())), "")
    saved, root = found[0]
    if isinstance(pipeline.source, Mixture):
        saved = saved | _for_changes(pipeline, pipeline.source)
    identity = Identity(saved, root, found[1:], pipeline.live, changed)
    if not allow_changes:
        return identity
    outlines = tuple(Outline.of(part, trainers, counted=part is pipeline) for part in pipeline.parts())
    return replace(identity, listings=listings_of(pipeline), outlines=outlines)


def bound(description: Description) -> Description:
    """Without what is there only to follow changes. Version 1 lacks that."""
    return {key: value for key, value in description.items() if key not in ("members", "mixture")}


def to_state(description: Description) -> Description:
    """As a checkpoint has it: with the same keys for any pipeline, as torch.distributed.checkpoint loads by key."""
    state = bound(description)
    sources = state.pop("sources", ())
    if "members" in description:
        sources = [*map(" ".join, zip(sources, description["members"], strict=True)), _MIXTURE + description["mixture"]]
    state["files"] = [*state["files"], *sources, *state.pop("revisions", ())]
    return state


def from_state(state: Description) -> Description:
    """Version 1 has a key for a mixture's sources, which now follow its files."""
    description = {key: state[key] for key in ("source", "options", "stages")} | {"files": state["files"][:3]}
    if commits := [entry for entry in state["files"][3:] if str(entry).startswith(revisions.MARK)]:
        description["revisions"] = commits
    if sources := [entry for entry in state["files"][3:] if entry not in commits] or state.get("sources"):
        description["sources"] = sources
        if sources[-1].startswith(_MIXTURE):
            entries = [entry.split(" ", 3) for entry in sources[:-1]]
            description["sources"] = [" ".join(entry[:3]) for entry in entries]
            description |= {"members": [entry[3] for entry in entries], "mixture": sources[-1].removeprefix(_MIXTURE)}
    return description


def as_checkpointed(pipeline: Pipeline, state: Any) -> Pipeline:
    """The pipeline at the commits that a checkpoint reads. Whether it is a sound checkpoint is told later."""
    try:
        saved = from_state(state["pipeline"]).get("revisions", ())
    except (TypeError, KeyError):
        return pipeline
    return revisions.at_commits(pipeline, saved)


def differences(theirs: Identity, ours: Identity) -> Iterable[str]:
    return described_differences(theirs.saved, ours.saved)


def _before_skipping(pipeline: Pipeline) -> Iterator[Pipeline]:
    """The orders that its stages had while some of them did not skip yet: all, then one, then two, and so on."""
    skipping = []
    for part in pipeline.parts():
        own = [stage for stage in part.stages if stage.skips]
        skipping += own if replace(part, raising=tuple(own)).planned != part.planned else []
    for count in [len(skipping), *range(1, len(skipping))] if skipping else ():
        yield from (_raising(pipeline, stages) for stages in combinations(skipping, count))


def _raising(pipeline: Pipeline, stages: Collection[Stage]) -> Pipeline:
    source = pipeline.source
    if isinstance(source, Mixture):
        source = source.with_pipelines([_raising(part, stages) for part in source.pipelines])
    return replace(pipeline, source=source, raising=tuple(stages))


def _described(pipeline: Pipeline, trainers: int = 1) -> Description:
    """What a checkpoint is bound to. Function bodies, `on_error`, the files' folder and the batch size are left out."""
    source, shards = pipeline.source, pipeline.source.shards
    columns = [] if isinstance(source, Mixture) else sorted(source.bound_columns())
    identity: Description = {
        "source": source.kind,
        "files": described_files(shards.names, shards.sizes),
        "options": described_options(columns, source.arguments()),
        "stages": Outline.of(pipeline, trainers).stages(),
    }
    if isinstance(source, Mixture):  # only digests, to keep within a small size for each
        parts = [_described(part) for part in source.pipelines]
        identity["sources"] = [" ".join(brief(part[key]) for key in ("files", "options", "stages")) for part in parts]
        identity["options"] = digest(identity["options"], *(str(part.get("sources")) for part in parts))
    if commits := revisions.entries(pipeline):
        identity["revisions"] = commits
    return identity


def _for_changes(pipeline: Pipeline, mixture: Mixture) -> Description:
    """What it takes to tell how a mixture has changed, and to carry its checkpoint over."""
    entries = []
    for number, part in enumerate(mixture.pipelines):
        work, shards = compile_pipeline(part).work, part.source.shards
        count = part.source.firsts[-1] if isinstance(part.source, Mixture) else len(shards.names)
        # A mixture has no size, and the digests of a source leave out the sources within it.
        inner = isinstance(part.source, Mixture)
        size = int(brief(_described(part)["sources"]), 16) if inner else int(shards.sizes.sum())
        numbers = (f"{each:x}" for each in (count, size, len(work.sources), len(work.chains)))
        entries.append(" ".join([*numbers, *([short(mixture.names[number], LONGEST_NAME)] if mixture.names else [])]))
    # The keys of the random stages that decide which rows a call after the mixture gives, or in what order.
    chains = [chain for chain in compile_pipeline(pipeline).work.chains if chain.source == 0]
    keyed = [pair for chain in chains for pair in zip(chain.stages, chain.keys, strict=True)]
    while keyed and keyed[-1][0].one_for_one:
        keyed.pop()
    draws = brief([key for _, key in keyed])
    return {"members": entries, "mixture": f"{mixture.until} {draws} {brief(mixture.schedule)}"}


def _mixture_differences(theirs: Description, ours: Description) -> Iterator[str]:
    known, own = members(theirs) if "members" in theirs else None, members(ours)
    old, new = ([each.name for each in side if each.name is not None] for side in (known or [], own))
    if len(theirs["sources"]) != len(ours["sources"]):
        yield f"it mixes {len(theirs['sources'])} sources, and this mixes {len(ours['sources'])}"
    pairs = list(enumerate(range(len(ours["sources"])))) if len(theirs["sources"]) == len(ours["sources"]) else []
    moved = [(old.index(name), number) for number, name in enumerate(new) if name in old]
    # Other names alone are no difference.
    if old and new and (theirs["sources"] != ours["sources"] or any(one != other for one, other in moved)):
        pairs = moved
        yield from (f"source {name!r} was removed" for name in old if name not in new)
        yield from (f"source {name!r} was added" for name in new if name not in old)
        if moved != sorted(moved) or (len(old) == len(new) and any(one != other for one, other in moved)):
            yield f"its sources are in the order {', '.join(map(repr, old))}"
    for one, other in pairs:
        label = known[one].label(one) if known else f"source {one} of its mixture"
        digests = theirs["sources"][one].split(), ours["sources"][other].split()
        for what, was, now in zip(_ASPECTS, *digests, strict=True):
            if was != now and what == "files" and known:
                counts = known[one].files.number, own[other].files.number
                yield f"{label} had other files" + ": {} of them, and now {}".format(*counts) * (counts[0] != counts[1])
            elif was != now:
                yield f"{label} had other {what}"
    if known is None:
        if theirs["options"] != ours["options"] and pairs:
            yield "its mixture had other weights, another until= or other inner mixtures"
        return
    (until, _, weights), (new_until, _, new_weights) = theirs["mixture"].split(), ours["mixture"].split()
    if until != new_until:
        yield f"its mixture had until={until!r}"
    if weights != new_weights and theirs["options"] != ours["options"]:
        yield "its mixture had other weights"
    elif until == new_until and theirs["options"] != ours["options"]:
        yield "its mixture had other inner mixtures"


def described_differences(theirs: Description, ours: Description) -> Iterable[str]:
    if theirs["source"] != ours["source"]:
        yield f"its source is {theirs['source']}, and this one is {ours['source']}"
    elif moved := list(revisions.differences(theirs.get("revisions", ()), ours.get("revisions", ()))):
        yield from moved
    elif theirs["files"][:2] != ours["files"][:2]:
        yield "its data is {} files of total size {}, and this is {} files of total size {}".format(
            *theirs["files"][:2], *ours["files"][:2]
        )
    elif theirs["files"][2] != ours["files"][2]:
        yield "its files have other names or sizes"
    elif "sources" in ours and "sources" not in theirs:
        yield (
            "it does not name its mixture's sources. If version 0.2.0 saved it with torch.distributed.checkpoint, read "
            "all its keys with format_utils.dcp_to_torch_save, and resume from that"
        )
    elif "sources" in ours:
        yield from _mixture_differences(theirs, ours)
    elif theirs["options"] != ours["options"]:
        yield f"its {ours['source']} had other columns, options or data"
    yield from stage_differences(theirs, ours)


def stage_differences(theirs: Description, ours: Description) -> Iterator[str]:
    if theirs["stages"] != ours["stages"]:
        yield f"its stages are {theirs['stages'] or 'none'}, and these are {ours['stages'] or 'none'}"
