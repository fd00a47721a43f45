"""`mix`: one dataset out of several."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import pyarrow as pa

from raydata_feed.api.dataset import Dataset
from raydata_feed.columns.origin import OFFSET, SHARD
from raydata_feed.plan.pipeline import Mixture, Pipeline, shared_schema
from raydata_feed.plan.shares import Point, Schedule, reduced

MOST_SOURCES = 4096
LEAST_SHARE = 1e-12
MOST_ROWS = 1 << 48  # at a point of a schedule

Weights: TypeAlias = Iterable[float] | Mapping[str, float]
_SHAPES = "mix takes a list of datasets, and a list of as many weights; or a dict of each, with the same names"


def mix(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Weights | Mapping[int, Weights],
    *,
    until: Literal["first", "all"],
    source_column: str | None = None,
) -> Dataset:
    """Blends datasets so that, in every prefix, each one's rows are within one of its share of `weights`.

    Both are lists, or dicts by name. A schedule of weights is a dict from the rows delivered to the weights there, as
    in `{0: [3, 1], 10**6: [1, 1]}`; between two such points the shares move in a straight line.

    Shuffle each dataset first, and pack them first if the weights are to count tokens. With `until="first"`, an epoch
    ends when one runs out. With "all", small ones repeat until every row of every one has been seen. `source_column`
    adds a column with each row's index in `datasets`.
    """
    # A set has no order by which to pair them.
    if isinstance(datasets, Dataset | Set | numbers.Number):
        raise TypeError(_SHAPES)
    names = tuple(datasets) if isinstance(datasets, Mapping) else None
    sources = list(datasets.values() if isinstance(datasets, Mapping) else datasets)
    for name in names or ():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a source of the mixture is named {name!r}; a name must be a string that is not empty")
    schedule = _schedule(weights, names, len(sources))
    if until not in ("first", "all"):
        raise ValueError(f"until is {until!r}; it must be 'first' or 'all'")
    for label, source in zip(names or range(len(sources)), sources, strict=True):
        if not isinstance(source, Dataset):
            raise TypeError(f"source {label!r} of the mixture is a {type(source).__name__}; it must be a dataset")
        if any(stage.batches for stage in source.pipeline.stages):
            raise ValueError(f"source {label!r} of the mixture is in batches, but mix takes rows. Put batch after mix")
        if source.pipeline.scheduled:
            raise ValueError(
                f"source {label!r} of the mixture has a schedule of weights, which counts the rows delivered, so only "
                "the outermost mix may have one. Put all the sources into one mix"
            )
    # A generator or queue shows its columns only when the feed runs.
    schema = shared_schema([None if source.pipeline.live else source.schema or None for source in sources], names)
    if source_column is not None:
        if not isinstance(source_column, str) or source_column in (SHARD, OFFSET, *(schema.names if schema else ())):
            raise ValueError(f"source_column is {source_column!r}; it must be the name of a new column")
        schema = schema and schema.append(pa.field(source_column, pa.int64()))
    pipelines = [source.pipeline for source in sources]
    return Dataset(Pipeline(Mixture(pipelines, schedule, until, source_column, schema or pa.schema([]), names)))


def _schedule(weights: Any, names: tuple[str, ...] | None, count: int) -> Schedule:
    if not (isinstance(weights, Mapping) and weights and all(isinstance(each, Iterable) for each in weights.values())):
        return (Point(0, _weights(weights, names, count)),)
    points = {}
    for key, given in weights.items():
        rows = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON spells it
        if not _is_amount(rows) or rows != int(rows) or rows >= MOST_ROWS or int(rows) in points:
            raise ValueError(
                f"the schedule of weights has a point at {key!r}. Its keys must be different whole numbers of rows, as "
                "in {0: weights, 1_000_000: weights}"
            )
        points[int(rows)] = _weights(given, names, count)
    points.setdefault(0, points[min(points)])
    return tuple(Point(*point) for point in sorted(points.items()))


def _weights(weights: Any, names: tuple[str, ...] | None, count: int) -> tuple[int, ...]:
    if isinstance(weights, Dataset | Set | str) or not isinstance(weights, Iterable):
        raise TypeError(_SHAPES)
    if isinstance(weights, Mapping) != (names is not None):
        raise TypeError(_SHAPES)
    if isinstance(weights, Mapping) and names is not None:
        if set(weights) != set(names):
            raise ValueError(f"the sources are named {list(names)}, but the weights {list(weights)}; give one for each")
        weights = [weights[name] for name in names]
    shares = list(weights)
    if not 0 < count <= MOST_SOURCES or len(shares) != count:
        raise ValueError(
            f"mix was given {count} datasets and {len(shares)} weights; it takes 1 to {MOST_SOURCES} datasets, "
            "and one weight for each"
        )
    if not all(map(_is_amount, shares)) or not any(shares):
        raise ValueError(f"weights is {shares}; each must be a positive number or 0, and not all may be 0")
    # By their digits, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    exact = [Fraction(str(share)) for share in shares]
    if min(filter(None, exact)) / sum(exact) < LEAST_SHARE:
        raise ValueError(f"the weight {min(filter(None, shares))} is less than {LEAST_SHARE} of the sum. Make it 0")
    return reduced(exact)


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
