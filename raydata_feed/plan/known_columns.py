"""A pipeline's columns, as far as they can be told without reading a row or calling a user's function."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import empty
from raydata_feed.columns.origin import visible, with_origin
from raydata_feed.formats.source import Report
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.members import MemberStages
from raydata_feed.stages.stage import Context, RowStage, Stage


class KnownColumns(NamedTuple):
    schema: pa.Schema | None  # None if not even the source's are known
    before: Stage | None = None  # the first stage whose result is unknown, if there is one


def known_columns(pipeline: Pipeline) -> KnownColumns:
    """Of the rows, before any batching."""
    schema = pipeline.source.schema
    if pipeline.live or not schema or any(stage.fetches for stage in pipeline.stages):
        return KnownColumns(None)
    for stage in pipeline.row_stages:
        if stage.keeps_columns:
            continue
        try:
            after = _columns_after(stage, schema, pipeline)
        except Exception:  # the feed raises it, at the first batch
            after = None
        if after is None:
            return KnownColumns(None) if isinstance(stage, MemberStages) else KnownColumns(schema, stage)
        schema = after
    return KnownColumns(schema)


def _columns_after(stage: Stage, schema: pa.Schema, pipeline: Pipeline) -> pa.Schema | None:
    if not (stage.typed_by_schema and isinstance(stage, RowStage)):
        return stage.columns_after(schema)
    context = Context(0, None, Report(), pipeline.source.error, {})
    return visible(stage.apply(with_origin(empty(schema), 0, np.zeros(0, np.int64)), context)).schema
