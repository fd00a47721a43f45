"""Times raydata_feed beside its peers, and prints a Markdown table. `python -m benchmarks gpu` times a GPU's feed."""

import argparse
import json
import sys
from collections.abc import Sequence

from benchmarks import harness, report
from benchmarks.catalogue import MEASURES, WORKLOADS
from benchmarks.digest import WrongRows
from benchmarks.machine import machine
from benchmarks.measures import Settings
from benchmarks.options import add_shared, positive
from benchmarks.sides import MODES
from benchmarks.timing import Figures
from benchmarks.workload import BARE, cores

FIRST_BATCH = "first-batch"


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    settings = {name: getattr(options, name) for name in ("rounds", "seconds", "scale")}
    results: report.Results = {}
    failed = []
    for name in options.workloads:
        try:
            results[name] = _run(name, options)
        except (WrongRows, harness.TrialFailed) as error:
            print(error, file=sys.stderr)
            failed.append(name)
        if options.json:  # after each, so that an interrupted run keeps what it has
            saved = {"machine": machine(), "settings": settings, "results": results}
            options.json.write_text(json.dumps(saved, indent=2) + "\n")
    print(report.tables(results, cores()))
    if failed:
        sys.exit(f"failed, and left out: {', '.join(failed)}")


def _run(name: str, options: argparse.Namespace) -> Figures:
    if name in MEASURES:
        sizes = options.scale, options.rounds, options.seconds
        return harness.measure(name, Settings(str(options.cache.resolve()), *sizes, options.sides, options.on))
    workload = WORKLOADS["clicks" if name == FIRST_BATCH else name]
    data = workload.data(options.cache, options.scale)
    if name == FIRST_BATCH:
        return harness.first_batch(workload.name, data, options.rounds)
    sides = [side for side in workload.sides if side in options.sides]
    if workload.bare and BARE in options.sides:
        sides.append(BARE)
    if options.fastest or options.slower:
        sides = [side for side in sides if (side in (*MODES, *workload.fastest, BARE)) == options.fastest]
    return harness.throughput(name, data, sides, options.rounds, options.seconds)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    names = [*WORKLOADS, FIRST_BATCH, *MEASURES]
    sides = sorted({side for workload in WORKLOADS.values() for side in workload.sides} | {BARE})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = parser.add_mutually_exclusive_group().add_argument
    peers("--fastest", action="store_true", help="leave out each workload's slower peers")
    peers("--slower", action="store_true", help="run only the peers that --fastest leaves out")
    add = parser.add_argument
    add("workloads", nargs="*", default=names, metavar="name", help=f"{', '.join(names)} (default: all)")
    add("--sides", nargs="+", choices=sides, default=sides, help="default: all")
    add("--on", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="the workloads of trainer-share and scaling")
    add("--rounds", type=positive(int), default=3, metavar="N", help="trials of each side (default: %(default)s)")
    add_shared(parser, seconds=4.0)
    options = parser.parse_args(arguments)
    if (options.fastest or options.slower) and options.workloads is names:
        options.workloads = list(WORKLOADS)
    for name in options.workloads:
        if name not in names:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(names)}")
    return options


if __name__ == "__main__":
    if sys.argv[1:2] == ["gpu"]:
        from benchmarks.gpu import command

        command.main(sys.argv[2:])
    else:
        main()
