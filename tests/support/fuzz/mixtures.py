"""A target for the compiled loops that shape an order: a mixture's schedule, and packing's first fit."""

from itertools import pairwise

import numpy as np

from raydata_feed import _native
from raydata_feed.ordering import WEIGHT_SUM
from raydata_feed.plan.shares import schedule

EXTREMES = [-(1 << 63), -1, 0, 1, (1 << 48) - 1, 1 << 48, WEIGHT_SUM, (1 << 63) - 1]


def check_mixtures(case):
    check_schedule(case)
    check_first_fit(case)


def check_schedule(case):
    cuts = {case.randrange(1, WEIGHT_SUM >> case.choice([0, 0, 8, 60])) for _ in range(case.choice([0, 1, 2, 9]))}
    weights = [stop - start for start, stop in pairwise([0, *sorted(cuts), WEIGHT_SUM])]
    counts, picks = [0] * len(weights), schedule(weights, [0] * len(weights), 200).tolist()
    for rows, pick in enumerate(picks, 1):
        counts[pick] += 1
        assert all(
            abs(count * WEIGHT_SUM - rows * weight) < WEIGHT_SUM for count, weight in zip(counts, weights, strict=True)
        )
    at = case.randrange(len(picks))
    assert schedule(weights, [picks[:at].count(n) for n in range(len(weights))], 200 - at).tolist() == picks[at:]
    case.counts.update(rows=len(picks))

    # The counts come from a checkpoint, so they may be anything.
    for numbers in case.choices([weights, counts], k=case.randint(1, 4)):
        numbers[case.randrange(len(numbers))] = case.choice(EXTREMES)
    try:
        picks = schedule(weights, counts[case.one_in(9) :], 20)
    except ValueError:
        case.counts.update(refused=1)
    else:
        assert ((picks >= 0) & (picks < len(weights))).all()


def check_first_fit(case):
    room = case.choice([0, 1, 7, 2048, (1 << 63) - 1])
    sizes = [case.randint(0, room // case.choice([1, 1, 5])) for _ in range(case.choice([0, 1, 2, 31, 32, 33]))]
    if sizes and case.one_in(4):
        sizes[case.randrange(len(sizes))] = case.choice(EXTREMES)
    found = np.empty(len(sizes) + case.one_in(9), np.int64)
    sound = len(found) == len(sizes) and all(0 <= size <= room for size in sizes)
    try:
        _native.first_fit(np.array(sizes, np.int64), room, found)
    except ValueError:
        assert not sound
        case.counts.update(refused=1)
        return
    assert sound
    left = [room] * len(sizes)
    for size, row in zip(sizes, found, strict=True):
        assert row == next(row for row, free in enumerate(left) if free >= size)
        left[row] -= size
