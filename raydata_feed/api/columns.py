"""How the stages that choose, rename, stack and hash columns join a pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from raydata_feed import checks
from raydata_feed.plan.known_columns import known_columns
from raydata_feed.plan.labelling import model_batches
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.column_stage import ColumnStage
from raydata_feed.stages.naming import Naming, Rename, Select
from raydata_feed.stages.order import Batch
from raydata_feed.stages.text.causal_lm import MADE


def listed(columns: object) -> list[str]:
    """One name, or a list of them."""
    return checks.column_names("columns", [columns] if isinstance(columns, str) else columns)


def then_checked(pipeline: Pipeline, stage: ColumnStage) -> Pipeline:
    """Refuses a wrong column at once, where the columns are known."""
    longer, (schema, unknown) = pipeline.then(stage), known_columns(pipeline)
    if schema is not None and unknown is None:
        stage.check(schema)
    return longer


def selected(pipeline: Pipeline, columns: tuple[str | Sequence[str], ...]) -> Pipeline:
    stage = Select(listed(columns[0] if len(columns) == 1 else columns))
    if pipeline.stages or pipeline.live or not pipeline.source.schema:
        return _then_named(pipeline, stage)
    stage.check(pipeline.source.schema)
    narrow = replace(pipeline, source=pipeline.source.narrowed(stage.columns))
    # A read with no stage is the quicker one.
    return narrow if narrow.source.schema.names == stage.columns else narrow.then(stage)


def renamed(pipeline: Pipeline, given: Mapping[str, str] | None, keywords: Mapping[str, str]) -> Pipeline:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f'rename was given {given!r}; write rename(old="new") or rename({{"old": "new"}})')
    stage = Rename({**(given or {}), **keywords})
    if not (model_batches(pipeline) and (made := [name for name in MADE if name in stage.new_names])):
        return _then_named(pipeline, stage)
    if not any(each.batches for each in pipeline.stages):
        raise ValueError(
            f"rename names {made[0]!r}, which causal_lm pads and masks by that name. Put rename after batch"
        )
    return pipeline.then(stage.on_batches())


def _then_named(pipeline: Pipeline, stage: Naming) -> Pipeline:
    """Padding and functions after `batch` add columns, so after them the stage works on batches."""
    last = pipeline.planned[-1] if any(each.batches for each in pipeline.stages) else None
    if last is None or (isinstance(last, Batch) and last.padding is None and last.remainder != "pad"):
        return then_checked(pipeline, stage)
    return pipeline.then(stage.on_batches())
