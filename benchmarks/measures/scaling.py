"""How the rate follows the number of readers and of trainers, and the CPU time of the parts that do not multiply."""

import contextlib
import itertools
import multiprocessing
import time
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks.digest import count_rows, digest, require_same_rows
from benchmarks.measures import Settings, cluster_for
from benchmarks.measures.control_bytes import ACTORS
from benchmarks.timing import Figures, rows_per_second, summary
from benchmarks.workload import Data, Workload, cores

DEFAULT_WORKLOADS = ("clicks", "cifar")
READERS = (2, 8, 16)
START_SECONDS = 300.0  # for every trainer to have had its check epoch


def measure(settings: Settings) -> Figures:
    from benchmarks.catalogue import WORKLOADS

    figures = {}
    for name in settings.workloads or DEFAULT_WORKLOADS:
        cases = {}
        for mode in settings.modes:
            cases |= _by_readers(WORKLOADS[name], mode, settings)
        if "ray" in settings.modes:
            cases |= _by_trainers(WORKLOADS[name], settings)
        figures |= {f"{name}, {case}": figure for case, figure in cases.items()}
    return figures


def _by_readers(workload: Workload, mode: str, settings: Settings) -> Figures:
    data, rates = settings.data(workload), {readers: [] for readers in READERS}
    with cluster_for(mode):
        for _, readers in itertools.product(range(settings.rounds), READERS):
            with contextlib.closing(workload.sides[mode](data, readers=readers)) as epochs:
                require_same_rows(mode, digest(workload.exact(data, batch) for batch in next(epochs)), data.digest)
                rows_per_second(epochs, data.rows, settings.seconds / 2)  # readers start, and prefetched rows go
                rates[readers].append(rows_per_second(epochs, data.rows, settings.seconds))
    figures, (fewest, *more) = {}, READERS
    figures[f"{mode}, {fewest} readers"] = summary(rates[fewest], "rows/s")
    for readers in more:
        figures[f"{mode}, {readers} readers over {fewest}"] = summary(_ratios(rates[readers], rates[fewest]), "")
    return figures


class Round(NamedTuple):
    rows: int
    cpu_seconds: float  # of a trainer's process


def _by_trainers(workload: Workload, settings: Settings) -> Figures:
    """Trainers that share a feed on Ray, beside as many with a local feed of two readers each."""
    import raydata_feed as rf

    data, count = settings.data(workload), min(max(cores() // 2, 2), 8)
    with multiprocessing.get_context("spawn").Manager() as manager:
        ready = manager.Barrier(count + 1, timeout=START_SECONDS)
        with _pool(count) as pool:
            trainers = [pool.submit(_train_alone, workload.name, data, settings, ready) for _ in range(count)]
            _wait(ready, trainers)
            separate = _totals(trainers)
        for trainer in trainers:
            require_same_rows("a separate feed", trainer.result()[0], data.digest)
        with rf.Feed(workload.sides["ray"].pipeline(data), mode="ray", trainers=count) as feed, _pool(count) as pool:
            loaders = map(feed.loader, range(count))
            trainers = [pool.submit(_train, workload.name, data, settings, ready, loader) for loader in loaders]
            _wait(ready, trainers)
            coordinator = _coordinator_cpu(settings)
            shared = _totals(trainers)
    require_same_rows("the shared feed", _joined([trainer.result()[0] for trainer in trainers]), data.digest)
    rows, separate_rows = ([each.rows for each in rounds] for rounds in (shared, separate))
    return {
        f"{count} separate feeds": summary([each / settings.seconds for each in separate_rows], "rows/s"),
        f"{count} trainers on Ray over those": summary(_ratios(rows, separate_rows), ""),
        "the coordinator's CPU": summary(_ratios([1e9 * each for each in coordinator], rows), "ns a row"),
        "a loader's CPU": summary([1e9 * each.cpu_seconds / each.rows for each in shared], "ns a row"),
    }


def _train_alone(name: str, data: Data, settings: Settings, ready: Any) -> tuple[str, list[Round]]:
    import raydata_feed as rf
    from benchmarks.catalogue import WORKLOADS

    return _train(name, data, settings, ready, rf.load(WORKLOADS[name].sides["local"].pipeline(data), readers=2))


def _train(name: str, data: Data, settings: Settings, ready: Any, loader: Any) -> tuple[str, list[Round]]:
    """The digest of the first epoch, and then the rounds, which all trainers begin and end together."""
    from benchmarks.catalogue import WORKLOADS

    with loader:
        delivered, rounds = digest(WORKLOADS[name].exact(data, batch) for batch in loader), []
        ready.wait()
        batches = iter(loader)
        for end in _round_ends(settings):
            rows, cpu = 0, time.process_time()
            while time.monotonic() < end:
                if (batch := next(batches, None)) is None:
                    batches = iter(loader)
                else:
                    rows += count_rows(batch)
            rounds.append(Round(rows, time.process_time() - cpu))
    return delivered, rounds[1:]


def _coordinator_cpu(settings: Settings) -> list[float]:
    import psutil

    ends, totals, children = _round_ends(settings), [], psutil.Process().children(recursive=True)
    found = [child for child in children if child.name().startswith(ACTORS["coordinator"])]
    if len(found) != 1:
        raise RuntimeError(f"{len(found)} coordinators were found, and there must be one. This needs an embedded cluster")
    for end in ends:
        time.sleep(max(end - time.monotonic(), 0))
        totals.append(sum(found[0].cpu_times()[:2]))
    return [new - old for old, new in itertools.pairwise(totals)]


def _round_ends(settings: Settings) -> list[float]:
    """The first ends a lead-in, which uses up what was prefetched."""
    start = time.monotonic() + settings.seconds / 2
    return [start + settings.seconds * number for number in range(settings.rounds + 1)]


def _pool(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _wait(ready: Any, trainers: list[Future[Any]]) -> None:
    """Returns as the rounds begin, or raises the error of a trainer that has failed."""
    while ready.n_waiting < len(trainers):
        for trainer in filter(Future.done, trainers):
            ready.abort()
            trainer.result()
        time.sleep(0.01)
    ready.wait()


def _totals(trainers: list[Future[tuple[str, list[Round]]]]) -> list[Round]:
    by_round = zip(*(trainer.result()[1] for trainer in trainers), strict=True)
    return [Round(*map(sum, zip(*rounds, strict=True))) for rounds in by_round]


def _joined(digests: list[str]) -> str:
    rows, hashes = sum(int(each.split()[0]) for each in digests), sum(int(each.split()[-1], 16) for each in digests)
    return f"{rows} rows, hash {hashes % 2**64:016x}"


def _ratios(values: list[float], bases: list[float]) -> list[float]:
    return [value / base for value, base in zip(values, bases, strict=True)]
