"""The map workload: small rows and a trivial function, so that all the time is the cost of calling it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import by_hand
from benchmarks.by_hand import BATCH, ROWS
from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Workload

WIDTH = 8


def labelled(row: dict[str, Any]) -> dict[str, Any]:
    return {"id": row["id"], "x": row["x"], "label": row["id"] % 10}


def write_shard(path: Path, ids: range) -> Batch:
    import pyarrow as pa
    from pyarrow import parquet

    id, x = np.array(ids), np.random.default_rng(ids.start).random((len(ids), WIDTH), np.float32)
    parquet.write_table(pa.table({"id": id, "x": pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)}), path)
    return {"id": id, "x": x, "label": id % 10}


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_parquet(data.shards).shuffle(seed=0).map(labelled).batch(BATCH)


def comprehension(path: str, rng: np.random.Generator) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(path).read(use_threads=False)
    order = rng.permutation(table.num_rows)
    ids = table["id"].to_numpy()[order].tolist()
    xs = table["x"].combine_chunks().values.to_numpy().reshape(-1, WIDTH)[order]
    for start in range(0, len(ids), BATCH):
        pairs = zip(ids[start : start + BATCH], xs[start : start + BATCH], strict=True)
        yield {ROWS: [labelled({"id": id, "x": x}) for id, x in pairs]}


MAP = Workload(
    "map",
    1,
    1_000_000,
    write_shard,
    our_sides(pipeline) | {"comprehension": partial(by_hand.epochs, comprehension)},
    ("comprehension",),
    exact=by_hand.as_arrays,
    suffix=".parquet",
)
