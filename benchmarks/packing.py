"""The tokens workload packed into rows of 2,048, beside Grain; and the padding that bucketing leaves."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import tokens
from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.measures import Settings
from benchmarks.sides import our_sides
from benchmarks.timing import Figures, summary
from benchmarks.workload import Data, Epochs, Side, cores

LENGTH, BATCH = 2048, 32
PACKERS = {"first fit": "FirstFitPackIterDataset", "best fit": "BestFitPackIterDataset"}
BINS = (8, 128, 1024)  # few are faster, and many pad less
GRAIN_NAMES = {"tokens": "tokens", "segment_ids": "tokens_segment_ids", "positions": "tokens_positions"}


def pipeline(data: Data) -> Any:
    return tokens.source(data).shuffle(seed=0).pack("tokens", LENGTH).batch(BATCH)


def on_grain(packer: str, bins: int, workers: int, data: Data) -> Epochs:
    """One epoch, then an endless one, so that workers start only once. Grain gets the rows decoded and in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source([{"tokens": row["tokens"].copy()} for row in tokens.source(data)]).shuffle(seed=0)
    for source in (rows, rows.repeat()):
        plain = source.to_iter_dataset(grain.ReadOptions(num_threads=0))  # threads only slow down a list
        packed = getattr(grain.experimental, packer)(plain, length_struct={"tokens": LENGTH}, num_packing_bins=bins)
        batches = packed.batch(BATCH)
        if workers:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=8))
        with contextlib.closing(iter(batches)) as epoch:
            yield ({ours: batch[theirs] for ours, theirs in GRAIN_NAMES.items()} for batch in epoch)


def measure(settings: Settings) -> Figures:
    data, figures = settings.data(tokens.TOKENS), {}
    sides = {mode: our_sides(pipeline)[mode] for mode in settings.modes}
    peers: dict[str, Side] = {
        f"Grain, {packer}, {bins} bins, {workers} workers": partial(on_grain, PACKERS[packer], bins, workers)
        for packer, bins, workers in itertools.product(PACKERS, BINS, (0, cores()))
    }
    trials = {name: [_trial(name, side, data, settings.seconds)] for name, side in peers.items()}
    best = max(peers, key=lambda name: trials[name][0][0])
    sides[best], trials[best] = peers[best], []  # timed afresh, in turn with ours
    for _, (name, side) in itertools.product(range(settings.rounds), sides.items()):
        trials.setdefault(name, []).append(_trial(name, side, data, settings.seconds))
    for name, runs in trials.items():
        figures[name] = summary([rate for rate, _ in runs], "tokens/s")
        figures[f"{name}: padding"] = summary([runs[0][1]], "%")
    fastest = max(figures[name]["median"] for name in peers)
    for mode in settings.modes:
        figures[f"{mode} over Grain's fastest"] = summary([figures[mode]["median"] / fastest], "")

    buckets = list(tokens.source(data).shuffle(seed=0).bucket_by_length("tokens", tokens.BATCH))
    require_same_rows("bucket_by_length", digest(tokens.exact(data, batch) for batch in buckets), data.digest)
    return figures | {"bucket_by_length: padding": summary([_padding(buckets)], "%")}


def sequences(batch: Batch) -> Batch:
    """A packed batch's segments, one in each row, laid out by `segment_ids` and `positions`."""
    segments = batch["segment_ids"]
    used = segments > 0
    _, rows = np.unique((segments + np.arange(len(segments))[:, None] * (LENGTH + 1))[used], return_inverse=True)
    apart = np.zeros((rows.max() + 1, batch["positions"].max() + 1), batch["tokens"].dtype)
    apart[rows, batch["positions"][used]] = batch["tokens"][used]
    return {"tokens": apart}


def _trial(name: str, side: Side, data: Data, seconds: float) -> tuple[float, float]:
    """Tokens a second, and padding."""
    with contextlib.closing(side(data)) as epochs:
        checked = [{key: np.array(column) for key, column in batch.items()} for batch in next(epochs)]
        require_same_rows(name, digest(map(sequences, checked)), data.digest)
        batches = itertools.chain.from_iterable(epochs)
        next(batches)
        _rate(batches, seconds / 2)  # uses up what was prefetched
        return _rate(batches, seconds), _padding(checked)


def _rate(batches: Iterator[Batch], seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        count += int(np.count_nonzero(next(batches)["segment_ids"]))
    return count / (time.perf_counter() - start)


def _padding(batches: list[Batch]) -> float:
    """As a percentage of all cells. No token of the workload is 0."""
    used = sum(int(np.count_nonzero(batch["tokens"])) for batch in batches)
    return 100 * (1 - used / sum(batch["tokens"].size for batch in batches))
