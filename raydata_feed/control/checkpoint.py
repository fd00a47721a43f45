"""Checkpoints: a position, the cuts that it points into, and the identity of the pipeline that it belongs to."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from raydata_feed.control.chunks import Position
from raydata_feed.control.pipeline import Mixture, Pipeline
from raydata_feed.control.plan import Layout, Mark
from raydata_feed.control.survey import Cuts
from raydata_feed.stages.bucket import Bucket
from raydata_feed.stages.order import Batch, Cache
from raydata_feed.stages.stage import Stage

VERSION = 1  # of the format, and of the order that it points into
EPOCH_END = "end"  # the position after an epoch's last step
LONGEST_TEXT = 1000
_ASPECTS = ("files", "columns, options or data", "stages or seeds")

Identity: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    epoch: int = 0
    step: int = 0
    position: Position = None
    cuts: Cuts | None = None  # None until a row has been consumed

    def to_dict(self, identity: Identity) -> dict[str, Any]:
        state = {"version": VERSION, "epoch": self.epoch, "step": self.step, "position": self.position}
        result: dict[str, Any] = json.loads(json.dumps({**state, "cuts": self.cuts, "pipeline": identity}))
        return result

    @staticmethod
    def from_dict(state: object, identity: Identity) -> Checkpoint:
        """Raises ValueError, saying what differs, unless `state` is a checkpoint of this pipeline."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a checkpoint is the dict that state_dict() returns, not a {type(state).__name__}")
        if missing := {"version", "epoch", "step", "position", "cuts", "pipeline"} - set(state):
            raise ValueError(f"this is not a checkpoint from state_dict(): it lacks {', '.join(sorted(missing))}")
        if state["version"] != VERSION:
            raise ValueError(
                f"the checkpoint has version {state['version']!r}, and this release reads version {VERSION}. "
                "Resume with the release that wrote it, or a later one"
            )
        position = state["position"]
        try:
            found = list(differences(state["pipeline"], identity))
            cuts = None
            if state["cuts"] is not None:
                cuts = Cuts(tuple(map(_layout, state["cuts"][0])), tuple(state["cuts"][1]))
            sound = _counts([state["epoch"], state["step"], state["cuts"]]) and state["epoch"] + state["step"] >= 0
            if position not in (None, EPOCH_END):
                sound = sound and cuts is not None and len(position) == 2 and _counts(position)
        except (TypeError, KeyError, IndexError, ValueError):
            found, sound = [], False
        if found:
            raise ValueError(f"the checkpoint belongs to another dataset: {'; '.join(found)}")
        if not sound:
            raise ValueError("the checkpoint is damaged: its values are not those that state_dict() returned")
        if identity.get("live") and (state["step"] or position is not None):
            raise ValueError(
                "a generator or a queue cannot be replayed, so it cannot resume from a checkpoint. Start it afresh, or "
                "write its rows to files with write_tfrecord and read those"
            )
        return Checkpoint(state["epoch"], state["step"], copy.deepcopy(position), cuts)


def identify(pipeline: Pipeline, trainers: int = 1) -> Identity:
    """What a checkpoint is bound to. Function bodies, `on_error`, the files' folder and the batch size are left out."""
    source, shards = pipeline.source, pipeline.source.shards
    listing = _digest("\0".join(shards.names), shards.sizes.astype("<i8").tobytes())
    columns = [] if isinstance(source, Mixture) else sorted(source.schema.names)
    step_rows = trainers * next((stage.size for stage in pipeline.stages if isinstance(stage, Batch)), 1)
    identity: Identity = {
        "source": source.kind,
        "files": [len(shards.names), int(shards.sizes.sum()), listing],
        "options": _digest(json.dumps([columns, source.arguments()], sort_keys=True)),
        "stages": _short(
            ".".join(_call(each, step_rows) for each in pipeline.row_stages if not isinstance(each, Cache))
        ),
    }
    if isinstance(source, Mixture):  # only digests, to keep within a small size for each
        parts = [identify(part) for part in source.pipelines]
        identity["sources"] = [
            " ".join(_digest(json.dumps(part[key]))[:8] for key in ("files", "options", "stages")) for part in parts
        ]
        identity["options"] = _digest(identity["options"], *(str(part.get("sources")) for part in parts))
    if pipeline.live:
        identity["live"] = True
    return identity


def differences(theirs: Identity, ours: Identity) -> Iterable[str]:
    if theirs["source"] != ours["source"]:
        yield f"its source is {theirs['source']}, and this one is {ours['source']}"
    elif theirs["files"][:2] != ours["files"][:2]:
        yield "its data is {} files of total size {}, and this is {} files of total size {}".format(
            *theirs["files"][:2], *ours["files"][:2]
        )
    elif theirs["files"][2] != ours["files"][2]:
        yield "its files have other names or sizes"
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


def _layout(numbers: list[Any]) -> Layout:
    block, window, segment, marks = numbers
    return Layout(block, window, segment, tuple(Mark(*mark) for mark in marks))


def _call(stage: Stage, step_rows: int) -> str:
    arguments = stage.arguments() | ({"global_batch_size": step_rows} if isinstance(stage, Bucket) else {})
    return f"{stage.kind}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _short(text: str) -> str:
    return text if len(json.dumps(text)) <= LONGEST_TEXT else f"{ascii(text)[1 : LONGEST_TEXT // 2]}...{_digest(text)}"


def _digest(*parts: str | bytes) -> str:
    data = b"\0".join(part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts)
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def _counts(value: object) -> bool:
    """Whether `value` holds nothing but lists, None and integers that are not negative."""
    if isinstance(value, list | tuple):
        return all(map(_counts, value))
    return value is None or (type(value) is int and value >= 0)
