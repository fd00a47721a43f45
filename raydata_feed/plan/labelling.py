"""What `causal_lm` changes in the rest of a pipeline."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace

from raydata_feed.columns.loss_masks import LOSS_MASK
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.stages.members import MemberStages
from raydata_feed.stages.naming import Select
from raydata_feed.stages.stage import RowStage, Stage
from raydata_feed.stages.text.causal_lm import CausalLM
from raydata_feed.stages.text.model_batches import ModelBatches
from raydata_feed.stages.text.pack import Pack


def with_loss_masks(pipeline: Pipeline, mixed: bool = False) -> Pipeline:
    """Has each `pack` keep `loss_mask`, and each function return it. Lost, it would give a loss on every token.

    The sources of a mixture need the same columns, so there each gives one.
    """
    source = pipeline.source
    if isinstance(source, Mixture):
        source = source.with_pipelines([with_loss_masks(part, True) for part in source.pipelines])
    inner = (stage for part in list(pipeline.parts())[1:] for stage in part.stages)
    stages, unasked = [], any(isinstance(stage, Pack) and LOSS_MASK not in stage.columns for stage in inner)
    for stage in pipeline.stages:
        if isinstance(stage, Pack):
            stage, unasked = stage.with_loss_mask(mixed), LOSS_MASK not in stage.columns
        elif isinstance(stage, Select) and unasked:  # whoever wrote it saw no mask to choose
            stage = Select(stage.columns, also=LOSS_MASK)
        elif isinstance(stage, RowStage):
            stage = _held_to_mask(stage, unasked)
        stages.append(stage)
    return replace(pipeline, source=source, stages=tuple(stages))


def _held_to_mask(stage: RowStage, unasked: bool) -> RowStage:
    """A function may turn the mask into `labels`, unless its author had no reason to expect a mask."""
    if not stage.user_code:
        return stage
    stage = copy.copy(stage)
    if isinstance(stage, MemberStages):
        stage.branches = tuple(
            branch._replace(stages=tuple(_held_to_mask(each, unasked) for each in branch.stages))
            for branch in stage.branches
        )
    else:
        stage.mask_holders = (LOSS_MASK,) if unasked else (LOSS_MASK, "labels")
    return stage


def check_not_labelled(pipeline: Pipeline, kind: str) -> None:
    if model_batches(pipeline):
        raise ValueError(f"{kind} cannot follow causal_lm: labels would cross segments. Call causal_lm last")


def model_batches(pipeline: Pipeline) -> ModelBatches | None:
    """None if the pipeline has no `causal_lm`."""
    found = [stage for part in pipeline.parts() for stage in _labelling(part.stages)]
    asked = [stage.cu_seqlens for stage in found if stage.cu_seqlens is not None]
    return ModelBatches(found[0].column or "tokens", any(asked) if asked else None) if found else None


def _labelling(stages: Iterable[Stage]) -> Iterator[CausalLM]:
    for stage in stages:
        yield from [stage] if isinstance(stage, CausalLM) else _labelling(stage.inner)
