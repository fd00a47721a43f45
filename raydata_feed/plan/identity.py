"""What a checkpoint is bound to, and how two pipelines differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any, TypeAlias

from raydata_feed.plan import revisions
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.plan.program import Node, compile_pipeline
from raydata_feed.stages.order import Batch
from raydata_feed.stages.stage import Stage

LONGEST_TEXT = 1000
MOST_ARRANGEMENTS = 32  # that are tried for a checkpoint; enough for every choice among 5 stages that skip
_ASPECTS = ("files", "columns, options or data", "stages or seeds")

Description: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    saved: Description
    root: Node
    earlier: list[tuple[Description, Node]]  # the same for the pipeline before stages were given on_error="skip"
    live: bool
    changed: str = ""  # as `Source.changed_since_version_1`


def identify(pipeline: Pipeline, trainers: int = 1) -> Identity:
    arrangements = [pipeline, *islice(_before_skipping(pipeline), MOST_ARRANGEMENTS)]
    found = [(_described(each, trainers), compile_pipeline(each, trainers).graph.root) for each in arrangements]
    changed = next(filter(None, (part.source.changed_since_version_1 for part in pipeline.parts())), "")
    return Identity(*found[0], found[1:], pipeline.live, changed)


def to_state(description: Description) -> Description:
    """As a checkpoint has it: with the same keys for any pipeline, as torch.distributed.checkpoint loads by key."""
    state = dict(description)
    state["files"] = [*state["files"], *state.pop("sources", ()), *state.pop("revisions", ())]
    return state


def from_state(state: Description) -> Description:
    """Version 1 has a key for a mixture's sources, which now follow its files."""
    description = {key: state[key] for key in ("source", "options", "stages")} | {"files": state["files"][:3]}
    if commits := [entry for entry in state["files"][3:] if str(entry).startswith(revisions.MARK)]:
        description["revisions"] = commits
    if sources := [entry for entry in state["files"][3:] if entry not in commits] or state.get("sources"):
        description["sources"] = sources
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
    listing = _digest("\0".join(shards.names), shards.sizes.astype("<i8").tobytes())
    columns = [] if isinstance(source, Mixture) else sorted(source.bound_columns())
    step_rows = trainers * next((stage.size for stage in pipeline.stages if isinstance(stage, Batch)), 1)
    identity: Description = {
        "source": source.kind,
        "files": [len(shards.names), int(shards.sizes.sum()), listing],
        "options": _digest(json.dumps([columns, source.arguments()], sort_keys=True)),
        "stages": _short(".".join(_call(each, step_rows) for each in pipeline.row_stages if not each.caches)),
    }
    if isinstance(source, Mixture):  # only digests, to keep within a small size for each
        parts = [_described(part) for part in source.pipelines]
        identity["sources"] = [
            " ".join(_digest(json.dumps(part[key]))[:8] for key in ("files", "options", "stages")) for part in parts
        ]
        identity["options"] = _digest(identity["options"], *(str(part.get("sources")) for part in parts))
    if commits := revisions.entries(pipeline):
        identity["revisions"] = commits
    return identity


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
        if len(theirs["sources"]) != len(ours["sources"]):
            yield f"it mixes {len(theirs['sources'])} sources, and this mixes {len(ours['sources'])}"
            return
        for number, pair in enumerate(zip(theirs["sources"], ours["sources"], strict=True)):
            for what, one, other in zip(_ASPECTS, *map(str.split, pair), strict=True):
                if one != other:
                    yield f"source {number} of its mixture had other {what}"
        if theirs["options"] != ours["options"]:
            yield "its mixture had other weights, another until= or other inner mixtures"
    elif theirs["options"] != ours["options"]:
        yield f"its {ours['source']} had other columns, options or data"
    if theirs["stages"] != ours["stages"]:
        yield f"its stages are {theirs['stages'] or 'none'}, and these are {ours['stages'] or 'none'}"


def _call(stage: Stage, step_rows: int) -> str:
    arguments = stage.arguments() | ({"global_batch_size": step_rows} if stage.sorts_steps else {})
    return f"{stage.kind}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _short(text: str) -> str:
    return text if len(json.dumps(text)) <= LONGEST_TEXT else f"{ascii(text)[1 : LONGEST_TEXT // 2]}...{_digest(text)}"


def _digest(*parts: str | bytes) -> str:
    data = b"\0".join(part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
    return hashlib.blake2b(data, digest_size=6).hexdigest()
