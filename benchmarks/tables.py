"""The csv and parquet workloads: the clicks rows, as pyarrow writes them by default."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import bare, clicks, data_loader, ray_data
from benchmarks.clicks import BATCH, DTYPES
from benchmarks.digest import Batch
from benchmarks.sides import our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload


def write_shard(path: Path, ids: range) -> Batch:
    from pyarrow import csv, parquet, table

    values = clicks.columns(ids)
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(table(values), path)
    return values


def source(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_csv(data.shards, types=DTYPES) if data.shards[0].endswith(".csv") else rf.read_parquet(data.shards)


def pipeline(data: Data) -> Any:
    return source(data).shuffle(seed=0).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    required = [tf.constant([], dtype) for dtype in DTYPES.values()]
    return tf_data_epochs(
        data,
        lambda path: tf.data.TextLineDataset(path).skip(1),
        lambda lines: dict(zip(DTYPES, tf.io.decode_csv(lines, required, use_quote_delim=False), strict=True)),
        BATCH,
        parallel_reads=parallel_reads,
    )


def on_ray_data(data: Data) -> Epochs:
    from pyarrow import csv

    if data.shards[0].endswith(".csv"):
        read = partial(ray_data.read, "csv", data, convert_options=csv.ConvertOptions(column_types=DTYPES))
    else:
        read = partial(ray_data.read, "parquet", data)
    return ray_data.epochs(lambda: ray_data.shuffled(read()), BATCH, clicks.typed)


def read_shard(path: str) -> Batch:
    from pyarrow import csv, parquet

    if path.endswith(".csv"):
        table = csv.read_csv(path, convert_options=csv.ConvertOptions(column_types=DTYPES))
    else:
        table = parquet.ParquetFile(path).read()
    return {name: table[name].to_numpy() for name in DTYPES}


def bare_parquet(data: Data) -> Iterator[int]:
    from pyarrow import parquet

    for path in itertools.cycle(data.shards):
        yield parquet.ParquetFile(path, memory_map=True).read(use_threads=False).num_rows


SIDES = our_sides(pipeline) | {"ray-data": on_ray_data} | data_loader.whole_shard_sides(read_shard, BATCH)
CSV = Workload(
    "csv",
    1,
    clicks.CLICKS.rows,
    write_shard,
    SIDES | tf_data_sides(tf_data),
    ("tf.data", "dataloader-serial"),
    partial(bare.records, source),
    suffix=".csv",
)
PARQUET = Workload(
    "parquet", 1, CSV.rows, write_shard, SIDES, ("ray-data", "dataloader-serial"), bare_parquet, suffix=".parquet"
)
