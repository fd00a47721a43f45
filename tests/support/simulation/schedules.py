"""What happens in one run: the feed's settings, the trainers' script and the faults, all drawn from a seed."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from raydata_feed.plan.steps import Steps
from simulation.data import DATASETS, Data

HARMLESS = ["kill_reader", "lose_outputs", "lose_node", "resize"]
STOPS = ["driver_stops", "rank_stops", "rank_leaves"]
FAILURES = ["driver_fails", "rank_fails", "rank_dies", "rank_never_connects", "feed_closes"]


class Pass(NamedTuple):
    """One pass over a loader. Every rank makes the same ones."""

    epoch: int
    resumed_at: int | None = None  # the row of the checkpoint that is loaded first, if one is
    steps: int | None = None  # after which the loop breaks


class Fault(NamedTuple):
    time: float
    kind: str
    rank: int


@dataclass(frozen=True)
class Schedule:
    seed: int
    data: Data
    steps: Steps
    epochs: int
    passes: tuple[Pass, ...]
    readers: int = 1
    nodes: int = 1
    prefetch: int | None = None
    local: bool = False
    repeats: float = 0  # the share of calls that run twice
    bad_window: tuple[int, int] | None = None  # (epoch, window), which cannot be read
    lethal: bool = False  # whether that window kills its reader, in place of raising an error
    faults: tuple[Fault, ...] = ()

    def has(self, *kinds):
        return any(fault.kind in kinds for fault in self.faults)


def draw(seed):
    random = Random(seed)
    data, epochs = random.choice(DATASETS), random.choice([1, 1, 2])
    steps = Steps(random.randint(2, 3), random.choice([1, 2, 2, 3]), random.choice(["keep", "keep", "drop", "pad"]))
    kinds = random.choices(HARMLESS, k=random.randint(0, 4))
    kinds += random.choices(STOPS, k=random.choice([0, 0, 0, 1, 1, 2]))
    kinds += random.choices(FAILURES, k=random.choice([0, 0, 0, 0, 0, 0, 1, 1, 2]))
    bad_window = random.randrange(epochs), random.randrange(len(data.windows(0)))
    return Schedule(
        seed,
        data,
        steps,
        epochs,
        tuple(_passes(random, epochs, len(data.rows))),
        readers=random.randint(1, 3),
        nodes=random.randint(1, 2),
        prefetch=random.choice([None, 1, 8 * data.row_bytes]),
        local=random.random() < 0.3,
        repeats=random.choice([0, 0.1, 0.3]),
        bad_window=bad_window if random.random() < 0.1 else None,
        lethal=random.random() < 0.3,
        faults=tuple(Fault(random.uniform(0, 0.2), kind, random.randrange(steps.trainers)) for kind in kinds),
    )


def _passes(random, epochs, rows):
    epoch, resumed_at, seeks = 0, None, random.choice([0, 0, 0, 1])
    while epoch < epochs:
        yield Pass(epoch, resumed_at, random.randint(0, 2) if random.random() < 0.2 else None)
        epoch, resumed_at = epoch + 1, None
        if seeks and (epoch == epochs or random.random() < 0.5):
            epoch, resumed_at, seeks = random.randrange(epochs), random.randrange(rows), seeks - 1
