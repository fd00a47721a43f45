"""The Dataset: an immutable description of a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from raydata_feed import checks
from raydata_feed.columns.origin import Rows
from raydata_feed.control.checkpoint import Checkpoint, identify
from raydata_feed.control.program import Pipeline
from raydata_feed.feed import Feed
from raydata_feed.stages.functions import Filter, Map, MapBatches, RandomMap
from raydata_feed.stages.order import BUFFER_BYTES, Batch, Remainder, Shuffle
from raydata_feed.stages.rules import check_order
from raydata_feed.stages.stage import Stage

TABLE_ROWS = 256


class Dataset:
    """A source and its stages. Each method returns a new dataset, and nothing is decoded until one is iterated or fed.

    A row is a dict of column names to values. A class given in place of a function is built once for each reader.
    """

    def __init__(self, pipeline: Pipeline):
        self.pipeline = pipeline
        self._passes = itertools.count()

    def map(self, fn: Callable[..., Any]) -> Dataset:
        """Replaces each row with `fn(row)`. After `batch`, `fn` gets a whole batch, in the trainer's process."""
        return self._then(Map(fn))

    def random_map(self, fn: Callable[..., Any], *, seed: int | None = None) -> Dataset:
        """Replaces each row with `fn(row, rng)`. The numpy Generator depends on the seed, epoch and row alone."""
        return self._then(RandomMap(fn, seed))

    def filter(self, fn: Callable[..., Any]) -> Dataset:
        """Keeps the rows for which `fn(row)` is true."""
        return self._then(Filter(fn))

    def map_batches(self, fn: Callable[..., Any], *, format: str = "numpy") -> Dataset:
        """Replaces runs of rows with `fn(columns)`, which may return any number of rows."""
        return self._then(MapBatches(fn, format))

    def shuffle(self, *, seed: int = 0, buffer_bytes: int = BUFFER_BYTES) -> Dataset:
        """Gives each epoch a new order, mixing about `buffer_bytes` of decoded rows at a time."""
        return self._then(Shuffle(checks.whole("seed", seed), checks.whole("buffer_bytes", buffer_bytes, 1)))

    def batch(self, size: int, *, remainder: Remainder | None = None) -> Dataset:
        """Gives each trainer `size` rows a step.

        An epoch's last rows are spread evenly over the ranks ("keep", the default), dropped ("drop"), or filled up,
        with a boolean column `_valid` in every batch ("pad").
        """
        return self._then(Batch(checks.whole("size", size, 1), remainder))

    def __iter__(self) -> Iterator[Any]:
        """One epoch in local mode, the next on each pass. Without `batch`, it yields rows."""
        epoch = next(self._passes)
        start = Checkpoint(epoch).to_dict(identify(self.pipeline)) if epoch else None
        with Feed(self, epochs=epoch + 1, resume=start) as feed:
            yield from feed.loader()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.pipeline,)

    def __repr__(self) -> str:
        steps = [self.pipeline.source.kind, *(stage.kind for stage in self.pipeline.stages)]
        return f"<Dataset {' -> '.join(steps)}>"

    def _tables(self) -> Generator[Rows, None, None]:
        """The first epoch's rows, in runs of any size."""
        stages = self.pipeline.stages
        if stages and isinstance(stages[-1], Batch):
            stages = stages[:-1]
        if any(isinstance(stage, Batch) for stage in stages):
            raise ValueError("this needs rows, and the dataset has stages after batch. Move them before it")
        rows = Dataset(Pipeline(self.pipeline.source, stages))
        with Feed(rows.batch(TABLE_ROWS), epochs=1) as feed:
            for table in feed.loader(format="arrow"):
                yield from table.to_batches()

    def _then(self, stage: Stage) -> Dataset:
        check_order(self.pipeline.stages, stage)
        return Dataset(Pipeline(self.pipeline.source, (*self.pipeline.stages, stage)))
