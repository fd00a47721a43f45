"""Data and checks for the tests of runs whose mixture, weights or files change."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from feeding import run, sequence

import raydata_feed as rf

IDS = 100_000  # that each source has to itself
QUICK = {"lanes": 3, "window_blocks": 8, "epoch_calls": 8}  # fewer tasks for such small data


def source(number, size, buffer_bytes=600):
    return rf.from_arrays({"id": np.arange(size) + IDS * number}).shuffle(seed=1, buffer_bytes=buffer_bytes)


def same(rows):
    return rows


def take(data, steps, batch=1, column="id", **options):
    """The values of the next steps, and the checkpoint after them."""
    with rf.load(data.batch(batch), **options) as loader:
        values = [value for each in loader.steps(loader.step + steps) for value in each[column].tolist()]
        return values, json.loads(json.dumps(loader.state_dict()))


def ids(steps, epoch=0):
    return [value for at, value in sequence(steps) if at == epoch]


def assert_near(picks, shares, rows=1):
    """`shares` has a line for each row, or one for all."""
    shares = np.broadcast_to(shares / np.sum(shares, axis=-1, keepdims=True), (len(picks), np.shape(shares)[-1]))
    counts = np.cumsum(np.asarray(picks)[:, None] == np.arange(shares.shape[1]), axis=0)
    assert np.abs(counts - np.cumsum(shares, axis=0)).max(initial=0) < rows


def assert_resumes(data, steps, draw, column="id", times=2, **options):
    """Checkpoints of these steps resume exactly, with no word of changes."""
    for taken in {0, *draw.sample(range(len(steps)), min(times, len(steps)))} if steps else ():
        rest = run(data.batch(4), column, resume=steps[taken][2], trainers=2, **options)
        assert sequence(steps[: taken + 1] + rest) == sequence(steps)


def documents(number, size):
    """Sequences of one to five tokens, all of which are the document's id."""
    rows = [{"id": id, "tokens": [id] * (1 + id * 7 % 5)} for id in range(IDS * number + 1, IDS * number + 1 + size)]
    return rf.from_items(rows).shuffle(seed=1, buffer_bytes=2000)


def write(folder, kind, name, first, count):
    folder.mkdir(parents=True, exist_ok=True)
    values = list(range(first, first + count))
    if kind == "parquet":
        pq.write_table(pa.table({"id": values}), folder / f"{name}.parquet", row_group_size=9)
    elif kind == "npy":
        np.save(folder / f"{name}.npy", np.array(values))
    else:
        with rf.TFRecordWriter(folder / f"{name}.tfrecord", compression="gzip" if kind == "gzip" else None) as writer:
            for id in values:
                writer.write({"id": id})


def read(folder, kind):
    if kind == "npy":
        return rf.read_numpy(folder).map(lambda row: {"id": next(iter(row.values()))})
    return rf.read_parquet(folder) if kind == "parquet" else rf.read_tfrecord(folder, {"id": rf.FixedLen("int64")})


def drawn(row, rng):
    return {"id": row["id"] + rng.random() / 2}
