"""`mix`: one dataset out of several."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Literal

import pyarrow as pa

from raydata_feed.api.dataset import Dataset
from raydata_feed.columns.origin import OFFSET, SHARD
from raydata_feed.plan.pipeline import Mixture, Pipeline, shared_schema

MOST_SOURCES = 4096
LEAST_SHARE = 1e-12


def mix(
    datasets: Iterable[Dataset],
    weights: Iterable[float],
    *,
    until: Literal["first", "all"],
    source_column: str | None = None,
) -> Dataset:
    """Blends datasets so that, in every prefix, each one's rows are within one of its share of `weights`.

    Shuffle each of them first, and pack them first if the weights are to count tokens. With `until="first"`, an epoch
    ends when one runs out. With "all", small ones repeat until every row of every one has been seen. `source_column`
    adds a column with each row's index in `datasets`.
    """
    # A set has no order by which to pair them.
    if any(isinstance(each, Dataset | Mapping | Set | numbers.Number) for each in (datasets, weights)):
        raise TypeError("mix takes a list of datasets, and a list of as many weights")
    sources, shares = list(datasets), list(weights)
    if not 0 < len(sources) <= MOST_SOURCES or len(shares) != len(sources):
        raise ValueError(
            f"mix was given {len(sources)} datasets and {len(shares)} weights; it takes 1 to {MOST_SOURCES} datasets, "
            "and one weight for each"
        )
    if not all(_positive(share) for share in shares):
        raise ValueError(f"weights is {shares}; each must be a positive number. Leave out a dataset that has no share")
    # By their digits, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    exact = [Fraction(str(share)) for share in shares]
    if min(exact) / sum(exact) < LEAST_SHARE:
        raise ValueError(f"the weight {min(shares)} is less than {LEAST_SHARE} of the sum. Leave its dataset out")
    if until not in ("first", "all"):
        raise ValueError(f"until is {until!r}; it must be 'first' or 'all'")
    for number, source in enumerate(sources):
        if not isinstance(source, Dataset):
            raise TypeError(f"source {number} of the mixture is a {type(source).__name__}; it must be a dataset")
        if any(stage.batches for stage in source.pipeline.stages):
            raise ValueError(f"source {number} of the mixture is in batches, but mix takes rows. Put batch after mix")
    # A generator or queue shows its columns only when the feed runs.
    schema = shared_schema([None if source.pipeline.live else source.schema or None for source in sources])
    if source_column is not None:
        if not isinstance(source_column, str) or source_column in (SHARD, OFFSET, *(schema.names if schema else ())):
            raise ValueError(f"source_column is {source_column!r}; it must be the name of a new column")
        schema = schema and schema.append(pa.field(source_column, pa.int64()))
    pipelines = [source.pipeline for source in sources]
    return Dataset(Pipeline(Mixture(pipelines, exact, until, source_column, schema or pa.schema([]))))


def _positive(weight: object) -> bool:
    return isinstance(weight, numbers.Real) and not isinstance(weight, bool) and 0 < float(weight) < math.inf
