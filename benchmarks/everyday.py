"""Times the everyday calls beside the plainest fast way to do the same: `python -m benchmarks.everyday`.

A figure is the other way's time over ours, so above 1 we are faster. Both give the same values, which is checked.
"""

import functools
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.utils import murmurhash3_32

import raydata_feed as rf
from raydata_feed.columns.origin import visible, with_origin
from raydata_feed.formats.source import Report
from raydata_feed.loader.outputs.output import output_of
from raydata_feed.stages.stage import Context

rng = np.random.default_rng(0)


def one_call(table, add_stage):
    """The last stage alone, as a reader calls it."""
    data = add_stage(rf.from_arrays(table).shuffle())
    rows = with_origin(table.combine_chunks().to_batches()[0], 0, np.arange(len(table)))
    context = Context(0, None, Report(), data.pipeline.source.error, {})
    return lambda: visible(data.pipeline.stages[-1].apply(rows, context))


def numbers(count, width):
    return pa.table({f"n{place}": rng.integers(1000, size=count) for place in range(width)})


def stack(count):
    table = numbers(count, 26)
    ours = one_call(table, lambda data: data.stack(table.column_names, "x", dtype="float32"))
    return (
        lambda: ours().column(0).values.to_numpy(),
        lambda: np.stack([column.to_numpy() for column in table.columns], 1, dtype="float32").ravel(),
    )


def hash(count):
    table = pa.table({"c": pa.array([f"{value:08x}" for value in rng.integers(1 << 32, size=count)], "large_string")})
    ours = one_call(table, lambda data: data.hash("c", 1000))
    return (
        lambda: ours().column(0).to_numpy(),
        lambda: 1 + np.array([murmurhash3_32(value, 0, True) for value in table["c"].to_pylist()]) % 999,
    )


def flat_map(count):
    def halves(row):
        return [{"id": row["n0"], "half": half} for half in (0, 1)]

    table = numbers(count, 1)
    ours = one_call(table, lambda data: data.flat_map(halves))
    return (
        lambda: ours()["id"].to_numpy(),
        lambda: pa.RecordBatch.from_pylist([new for row in table.to_pylist() for new in halves(row)])["id"].to_numpy(),
    )


def rename(count):
    table = numbers(count, 40)
    ours = one_call(table, lambda data: data.rename(n0="x"))
    return lambda: ours()["x"].to_numpy(), lambda: table.rename_columns({"n0": "x"})["x"].to_numpy()


def bags(count):
    offsets = np.append(0, rng.integers(20, size=count).cumsum())
    return pa.record_batch({"x": pa.LargeListArray.from_arrays(offsets, np.arange(offsets[-1]))})


def offsets(count):
    rows, output = bags(count), output_of("numpy", None, "offsets")

    def by_hand():
        slices = (rows["x"].slice(first, 256) for first in range(0, count, 256))
        return [(each.flatten().to_numpy(), (edges := each.offsets.to_numpy()) - edges[0]) for each in slices][-1][0]

    return lambda: output.batches(rows, count // 256)[-1]["x"].values, by_hand


def offsets_beside_objects(count):
    rows, output, objects = bags(count), output_of("numpy", None, "offsets"), output_of("numpy")
    return (
        lambda: output.batches(rows, count // 256)[-1]["x"].values,
        lambda: [np.concatenate(each["x"]) for each in objects.batches(rows, count // 256)][-1],
    )


def parquet(count):
    pq.write_table(numbers(count * 4, 40), path := Path(FOLDER.name, f"{count}.parquet"), row_group_size=65_536)
    return path


def total(data):
    return sum(batch["n0"].sum() for batch in data.batch(4096))


def select(count):
    path = parquet(count)
    return (
        lambda: total(rf.read_parquet(path).select("n0", "n1")),
        lambda: total(rf.read_parquet(path, columns=["n0", "n1"])),
    )


def select_beside_a_function(count):
    data = rf.read_parquet(parquet(count))
    late = data.map_batches(lambda table: table.select(["n0", "n1"]), format="arrow")
    return lambda: total(data.select("n0", "n1")), lambda: total(late)


def reduce(count):
    def add(sum, row):
        return sum + row["id"]

    return lambda: rf.range(count).reduce(0, add), lambda: functools.reduce(add, rf.range(count), 0)


def head(count):
    data = rf.read_parquet(parquet(count))
    return lambda: [row["n0"] for row in data.head()], lambda: [row["n0"] for row in islice(data, 5)]


def seconds(side):
    began, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < 0.02 or not calls:
        side()
        calls += 1
    return spent / calls


CASES = stack, hash, flat_map, rename, offsets, offsets_beside_objects, select, select_beside_a_function, reduce, head
FOLDER = tempfile.TemporaryDirectory()

if __name__ == "__main__":
    with FOLDER:
        for case in CASES:
            for count in (256, 65_536):
                sides = case(count)
                assert np.array_equal(*(side() for side in sides)), case.__name__
                ours, theirs = np.min([[seconds(side) for side in sides] for _ in range(5)], axis=0)
                print(
                    f"{case.__name__:25}{count:7} rows {ours * 1e3:9.3f} ms {theirs * 1e3:9.3f} ms {theirs / ours:7.2f}"
                )
