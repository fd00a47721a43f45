"""Ways to make data and to run trainers that many tests share."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import raydata_feed as rf
from raydata_feed.ordering import Rules

FEATURES = {"id": rf.FixedLen("int64"), "blob": rf.FixedLen("bytes")}


def with_settings(data, **numbers):
    """The dataset with other rules of order, or other tuning, by the names of their fields."""
    rules = {name: numbers.pop(name) for name in list(numbers) if name in Rules._fields}
    pipeline = data.pipeline
    return rf.Dataset(
        replace(pipeline, rules=pipeline.rules._replace(**rules), tuning=pipeline.tuning._replace(**numbers))
    )


def write_shards(folder, counts, compression=None):
    """TFRecord shards of these row counts, whose ids count up and whose records differ in size."""
    folder.mkdir(parents=True, exist_ok=True)
    first = 0
    for index, count in enumerate(counts):
        with rf.TFRecordWriter(folder / f"shard-{index:03}", compression=compression) as writer:
            for id in range(first, first + count):
                writer.write({"id": id, "blob": bytes([id % 251]) * (id * 7 % 23)})
        first += count
    return folder


def on_every_rank(feed, train, **options):
    """The results of `train(loader)`, run on a thread for each rank."""
    loaders = [feed.loader(rank, timeout=60, **options) for rank in range(feed.trainers)]
    with ThreadPoolExecutor(len(loaders)) as threads:
        return list(threads.map(train, loaders))


def trace(loader, column="id"):
    """(epoch, values, checkpoint) for each step to the end."""
    return [
        (epoch, batch[column].tolist(), json.dumps(loader.state_dict()))
        for epoch in loader.epochs()
        for batch in loader
    ]


def run(data, column="id", **options):
    """(epoch, each rank's values, checkpoint) for each step of a feed. It checks that the ranks agree."""
    with rf.Feed(data, **options) as feed:
        traces = on_every_rank(feed, lambda loader: trace(loader, column))
    steps = []
    for step in zip(*traces, strict=True):
        epochs, values, states = zip(*step, strict=True)
        assert len(set(epochs)) == len(set(states)) == 1
        assert len(states[0]) < 2048 + 200 * states[0].count('"files"')
        steps.append((epochs[0], list(values), json.loads(states[0])))
    return steps


def sequence(steps):
    """(epoch, value) for each row, in the one order."""
    return [(epoch, value) for epoch, ranks, _ in steps for values in ranks for value in values]


def order(data, epochs=1, column="id", **options):
    """The values of a dataset that has no batch stage."""
    return [value for _, value in sequence(run(data.batch(1000), column, epochs=epochs, **options))]


def seeds(count, quick, on_ray=None):
    """Parameters for a property test, of which `make test` runs the first few. With `on_ray`, each has a mode too."""
    modes = [] if on_ray is None else ["local"]
    local = [pytest.param(*modes, seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]
    return local if on_ray is None else [*local, ("ray", on_ray)]
