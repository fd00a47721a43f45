"""Checks a source of your own against the promises of a feed."""

from __future__ import annotations

import json
import pickle
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.api.dataset import Dataset
from raydata_feed.api.extending import from_source
from raydata_feed.api.feed import Feed
from raydata_feed.columns.joining import join
from raydata_feed.columns.row_hashes import row_hashes
from raydata_feed.columns.sizes import total_size
from raydata_feed.loader.loader import Loader
from raydata_feed.plan.pipeline import Mixture

__all__ = ["check_source"]

_FIRST_BATCH_ROWS = 32
_WINDOWS = 4  # into which the shuffle cuts the data, so that it is read from other places and in another order


class _Batch(NamedTuple):
    hashes: list[int]  # of its rows
    size: int
    schema: pa.Schema


def check_source(source: Any) -> None:
    """Raises AssertionError, naming the promise that broke, unless the source keeps them all.

    `source` is a dataset, or what `from_source` takes. It is read about ten times in local mode, so keep it small.
    """
    data = (source if isinstance(source, Dataset) else from_source(source))._rows()
    if data.pipeline.live:
        raise ValueError("a generator or a queue cannot be read twice, so it cannot be checked. Use from_files")
    with _promise("every row can be read, and a column has one dtype"):
        batches = _batches(data, _FIRST_BATCH_ROWS, readers=1)
        for batch in batches:
            if not batch.schema.equals(batches[0].schema):
                raise AssertionError(f"one batch has {_types(batches[0].schema)}, and another {_types(batch.schema)}")
    rows = _hashes(batches)
    size = max(len(rows) // 7, 1)
    with _promise("the same values when read twice"):
        _compare(rows, _hashes(_batches(data, _FIRST_BATCH_ROWS, readers=1)))
    with _promise("the same values after pickling, as on Ray"):
        from ray import cloudpickle

        copy = pickle.loads(cloudpickle.dumps(data))  # type: ignore[no-untyped-call, unused-ignore]
        _compare(rows, _hashes(_batches(copy, _FIRST_BATCH_ROWS, readers=1)))
    _check_order(data, rows, size)
    if _can_shuffle(data):
        data = data.shuffle(buffer_bytes=max(sum(batch.size for batch in batches) // _WINDOWS, 1))
        with _promise("every row once, wherever the data is cut"):
            shuffled = _hashes(_batches(data, size, readers=1))
            if (lost := Counter(rows) - Counter(shuffled)) or len(shuffled) != len(rows):
                raise AssertionError(
                    f"a shuffled epoch has {len(shuffled)} rows, and lacks {lost.total()} of the {len(rows)} that "
                    "come in file order"
                )
        _check_order(data, shuffled, size)


def _check_order(data: Dataset, rows: list[int], size: int) -> None:
    with _promise("one order for any readers, trainers and batch size"):
        _compare(rows, _hashes(_batches(data, size + 1, readers=3, trainers=2)))
    with _promise("a resume is exact"):
        with Feed(data.batch(size), epochs=1, readers=1) as feed:
            loader = feed.loader(format="arrow")
            before = [_batch(table) for table in islice(loader, 4)]
            state = json.loads(json.dumps(loader.state_dict()))
        _compare(rows, _hashes(before + _batches(data, size + 2, readers=2, resume=state)))


@contextmanager
def _promise(promise: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f'the source breaks the promise "{promise}": {error}') from error


def _can_shuffle(data: Dataset) -> bool:
    """Whether a shuffle can be added, and would leave the same rows."""
    try:
        data.shuffle()
    except ValueError:
        return False
    mixed = isinstance(data.pipeline.source, Mixture)
    return not mixed and all(stage.row_by_row or stage.slices for stage in data.pipeline.stages)


def _batches(data: Dataset, size: int, **options: Any) -> list[_Batch]:
    """The first epoch, step after step and rank after rank."""

    def train(loader: Loader) -> list[_Batch]:
        return [_batch(table) for _ in loader.epochs() for table in loader]

    with ThreadPoolExecutor() as threads, Feed(data.batch(size, remainder="keep"), epochs=1, **options) as feed:
        ranks = threads.map(train, [feed.loader(rank, format="arrow") for rank in range(feed.trainers)])
        return [batch for step in zip(*ranks, strict=True) for batch in step if batch.hashes]


def _batch(table: pa.Table) -> _Batch:
    rows = join(table.to_batches())
    return _Batch(row_hashes(rows).tolist() if rows.num_rows else [], total_size(rows), table.schema)


def _hashes(batches: list[_Batch]) -> list[int]:
    return list(chain.from_iterable(batch.hashes for batch in batches))


def _compare(expected: list[int], found: list[int]) -> None:
    if len(found) != len(expected):
        raise AssertionError(f"it gave {len(expected)} rows at first, and now {len(found)}")
    if found != expected:
        row = next(index for index, pair in enumerate(zip(expected, found, strict=True)) if pair[0] != pair[1])
        what = "the same rows in another order" if sorted(found) == sorted(expected) else "other values"
        raise AssertionError(f"from row {row} of the epoch on, it gave {what}")


def _types(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name}: {field.type}" for field in schema)
