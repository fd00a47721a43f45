"""Times raydata_feed beside its peers, and prints a Markdown table."""

import argparse
import contextlib
import json
import math
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks import harness, report
from benchmarks.catalogue import MEASURES, WORKLOADS
from benchmarks.digest import WrongRows
from benchmarks.measures import Settings
from benchmarks.sides import MODES
from benchmarks.timing import Figures
from benchmarks.workload import BARE, cores

FIRST_BATCH = "first-batch"
LIBRARIES = {"raydata-feed", "ray", "numpy", "pyarrow", "tensorflow", "tensorflow-cpu", "torch", "tfrecord"}
LIBRARIES |= {"opencv-python-headless", "simplejpeg", "grain", "pillow", "webdataset", "orjson"}
LIBRARIES |= {"tokenizers", "fastokens", "zephon"}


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
            saved = {"machine": _machine(), "settings": settings, "results": results}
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
    cache = Path(tempfile.gettempdir(), f"raydata-feed-benchmarks-{os.getuid()}")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = parser.add_mutually_exclusive_group().add_argument
    peers("--fastest", action="store_true", help="leave out each workload's slower peers")
    peers("--slower", action="store_true", help="run only the peers that --fastest leaves out")
    add = parser.add_argument
    add("workloads", nargs="*", default=names, metavar="name", help=f"{', '.join(names)} (default: all)")
    add("--sides", nargs="+", choices=sides, default=sides, help="default: all")
    add("--on", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="the workloads of trainer-share and scaling")
    add("--rounds", type=_positive(int), default=3, metavar="N", help="trials of each side (default: %(default)s)")
    add("--seconds", type=_positive(float), default=4.0, metavar="S", help="least timed seconds (default: %(default)s)")
    add("--scale", type=_positive(float), default=1.0, metavar="F", help="multiplies the number of rows")
    add("--json", type=Path, metavar="FILE", help="also write every trial's figure and the library versions here")
    add("--cache", type=Path, default=cache, metavar="FOLDER", help="holds generated data (default: %(default)s)")
    options = parser.parse_args(arguments)
    if (options.fastest or options.slower) and options.workloads is names:
        options.workloads = list(WORKLOADS)
    for name in options.workloads:
        if name not in names:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(names)}")
    return options


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} must be a finite number above 0")
        return kind(text)

    return number


def _machine() -> dict[str, object]:
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    return {
        "platform": platform.platform(),
        "processor": _processor(),
        "cores": cores(),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in sorted(LIBRARIES & installed.keys())},
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()


if __name__ == "__main__":
    main()
