"""Runs a case, and sums up its rows in the form in which they are recorded."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice

import numpy as np

import raydata_feed as rf


def plain(value):
    """A value of a batch, ready for JSON."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.decode("latin-1") if isinstance(value, bytes) else value


def rows_of(batch):
    names = sorted(batch)
    return [dict(zip(names, row, strict=True)) for row in zip(*(plain(batch[name]) for name in names), strict=True)]


def run(case, folder, *, size, trainers=1, load=None, steps=None, **options):
    """(epoch, rows of all ranks, checkpoint) for each step. `load` goes to `load_state_dict`."""

    def train(loader):
        with loader:
            if load is not None:
                loader.load_state_dict(load)
            batches = ((epoch, batch) for epoch in loader.epochs() for batch in loader)
            return [(epoch, rows_of(batch), loader.state_dict()) for epoch, batch in islice(batches, steps)]

    data = case.batch(case.rows(folder), size)
    with rf.Feed(data, trainers=trainers, epochs=case.epochs, **options) as feed, ThreadPoolExecutor(trainers) as pool:
        ranks = list(pool.map(train, [feed.loader(rank, timeout=120) for rank in range(trainers)]))
    return [
        (step[0][0], [row for _, rows, _ in step for row in rows], json.loads(json.dumps(step[0][2])))
        for step in zip(*ranks, strict=True)
    ]


def summary(steps):
    """For each epoch, its number of rows, the start of its first three, and a digest of every value."""
    epochs = []
    for epoch, its_steps in groupby(steps, lambda step: step[0]):
        rows = [json.dumps(row) for _, rows, _ in its_steps for row in rows]
        digest = hashlib.sha256("\n".join(rows).encode()).hexdigest()[:32]
        first = [row.replace('"', "")[:70] for row in rows[:3]]
        epochs.append({"epoch": epoch, "rows": len(rows), "first": first, "digest": digest})
    return epochs
