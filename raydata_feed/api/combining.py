"""`concat` and `zip`: datasets one after the other, and side by side."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from raydata_feed.api.dataset import Dataset
from raydata_feed.api.members import Surveyed, concatenated, span, surveyed
from raydata_feed.columns.origin import OFFSET, SHARD
from raydata_feed.formats.combined.pairs import Pairs, Side
from raydata_feed.formats.combined.row_index import RowIndex
from raydata_feed.formats.image_folder import ImageFolderSource
from raydata_feed.plan.combined import Combined
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.flat_map import FlatMap
from raydata_feed.stages.members import Bound, Branch, ZipStages, unfolded

COUNTING_THREADS = 4


def concat(*datasets: Dataset | Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn. They may be of any formats, and their stages must give the same columns.

    Give them one by one or in a list. A `shuffle` after it mixes the rows of all of them.
    """
    pipelines = _pipelines("concat", datasets)
    folders = (each for each in pipelines if not any(stage.user_code for stage in each.stages))
    classes = list({each.source.classes: 0 for each in folders if isinstance(each.source, ImageFolderSource)})
    if len(classes) > 1:
        raise ValueError(
            f"the image folders of concat have different classes, {list(classes[0])!r:.200} and "
            f"{list(classes[1])!r:.200}, so one label would mean two things. Give each read_images the same classes="
        )
    return Dataset(concatenated(pipelines))


def zip(*datasets: Dataset | Iterable[Dataset] | Mapping[str, Dataset], **named: Dataset) -> Dataset:
    """Row i has the columns of row i of every dataset. They must be equally long. Put `shuffle` after it.

    With names, as in `zip(en=a, de=b)` or in a dict, a dataset's only column takes its name, and several columns take
    it as a prefix: `en_text`. Files that do not say how many rows they have are read once, here, to count them.
    """
    if len(datasets) == 1 and isinstance(datasets[0], Mapping) and not named:
        named = dict(datasets[0])
        datasets = ()
    if not all(isinstance(name, str) and name not in ("", SHARD, OFFSET) for name in named):
        raise ValueError(f"zip was given the names {list(named)}; each must be the name of a column, such as 'label'")
    pipelines = _pipelines("zip", (*datasets, *named.values()))
    return Dataset(_zipped(pipelines, [*[None] * (len(pipelines) - len(named)), *named]))


class Zip(Pairs, Combined):
    def combining(self, pipelines: Sequence[Pipeline]) -> Pipeline:
        return _zipped(pipelines, self.names)


def _zipped(pipelines: Sequence[Pipeline], labels: Sequence[str | None]) -> Pipeline:
    found = [surveyed("zip", number, pipeline) for number, pipeline in enumerate(pipelines)]
    branches = [_in_place(number, each.branch) for number, each in enumerate(found)]
    names = _names(found, labels)

    sources = {id(pipeline.source): pipeline.source for pipeline in pipelines}
    with ThreadPoolExecutor(COUNTING_THREADS) as threads:
        indexes = dict(builtins.zip(sources, threads.map(RowIndex, sources.values()), strict=True))
    spans = [span(pipeline.planned, indexes[id(pipeline.source)].total) for pipeline in pipelines]
    if len({len(rows) for rows in spans}) > 1:
        raise ValueError(
            f"the datasets of zip have {' and '.join(f'{len(rows):,}' for rows in spans)} rows; they must be equally "
            "long. Check that they belong together, and for headers and blank lines. To drop the rest, use take"
        )
    staged, sides = any(branch.stages for branch in branches), []
    for number, (branch, rows) in enumerate(builtins.zip(branches, spans, strict=True)):
        # A member's stages get its own columns, and its own origin to place their errors.
        own = [*branch.source.schema.names, *([SHARD, OFFSET] if branch.stages else [])]
        columns = {name: f"{number}:{name}" for name in own} if staged else names[number]
        sides.append(Side(indexes[id(branch.source)], rows.start, columns))
    source = Zip(sides, len(spans[0]))
    source.pipelines, source.names = tuple(pipelines), labels
    schema = pa.schema(
        (own[field.name], field.type)
        for each, own in builtins.zip(found, names, strict=True)
        for field in each.schema or ()
    )
    return Pipeline(source, (ZipStages(source, branches, names, schema),) if staged else ())


def _pipelines(call: str, given: Sequence[object]) -> list[Pipeline]:
    only = given[0] if len(given) == 1 else None
    datasets = list(
        only if isinstance(only, Iterable) and not isinstance(only, Dataset | Mapping | Set | str) else given
    )
    if not datasets:
        raise ValueError(f"{call} was given no datasets; it takes at least one, as in {call}(a, b)")
    for number, dataset in enumerate(datasets):
        if not isinstance(dataset, Dataset):
            raise TypeError(f"dataset {number} of {call} is a {type(dataset).__name__}; it must be a Dataset")
    return [dataset.pipeline for dataset in datasets if isinstance(dataset, Dataset)]


def _in_place(number: int, branch: Branch) -> Branch:
    """A member's stages without `take` and `skip`, which only say where it is read. Refuses one that shifts rows."""
    kept = [index for index, stage in enumerate(branch.stages) if not stage.slices]
    for stage in unfolded(branch.stages[index] for index in kept):
        # Whether a function of several rows keeps them in place shows only when it runs.
        if isinstance(stage, FlatMap) or (stage.row_by_row and not (stage.keeps_count or stage.skips)):
            what = "take or skip within concat" if isinstance(stage, Bound) else stage.kind
            fix = "Zip the pieces, and then concat those" if isinstance(stage, Bound) else f"Put {what} after zip"
            raise ValueError(
                f"dataset {number} of zip has {what}, which changes the rows' places, so they would get wrong "
                f"partners. {fix}"
            )
    stages, schemas = tuple(branch.stages[index] for index in kept), tuple(branch.schemas[index] for index in kept)
    return Branch(branch.source, stages, schemas)


def _names(found: Sequence[Surveyed], labels: Sequence[str | None]) -> list[dict[str, str]]:
    """For each member, what its columns are called in a pair."""
    result, owners = [], dict[str, int]()
    for number, (each, label) in enumerate(builtins.zip(found, labels, strict=True)):
        if each.schema is None:
            raise ValueError(f"dataset {number} of zip has no columns, or its stages gave no row. Put those after zip")
        own = each.schema.names
        result.append({name: name if label is None else f"{label}_{name}" if own[1:] else label for name in own})
        for name in result[-1].values():
            if owners.setdefault(name, number) != number:
                raise ValueError(
                    f"datasets {owners[name]} and {number} of zip both have the column {name!r}. Name them, as in "
                    "zip(source=a, target=b), or rename the column in one"
                )
    return result
