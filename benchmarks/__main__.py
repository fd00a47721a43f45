"""Times raydata_feed beside its peers, and prints a Markdown table."""

import argparse
import json
import math
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks import harness
from benchmarks.catalogue import WORKLOADS
from benchmarks.digest import WrongRows

FIRST_BATCH = "first-batch"
LIBRARIES = {"raydata-feed", "ray", "numpy", "pyarrow", "tensorflow", "tensorflow-cpu"}


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    results = {}
    try:
        for name in options.workloads:
            workload = WORKLOADS["clicks" if name == FIRST_BATCH else name]
            data = workload.data(options.cache, options.scale)
            if name == FIRST_BATCH:
                results[name] = harness.first_batch(workload.name, data, options.rounds)
            else:
                sides = [side for side in workload.sides if side in options.sides]
                results[name] = harness.throughput(name, data, sides, options.rounds, options.seconds)
    except (WrongRows, harness.TrialFailed) as error:
        sys.exit(str(error))
    print(_table(results))
    if options.json:
        settings = {name: getattr(options, name) for name in ("rounds", "seconds", "scale")}
        report = {"machine": _machine(), "settings": settings, "results": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    names = [*WORKLOADS, FIRST_BATCH]
    sides = sorted({side for workload in WORKLOADS.values() for side in workload.sides})
    cache = Path(tempfile.gettempdir(), f"raydata-feed-benchmarks-{os.getuid()}")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=names, metavar="workload", help=f"{', '.join(names)} (default: all)")
    add("--sides", nargs="+", choices=sides, default=sides, help="default: all")
    add("--rounds", type=_positive(int), default=3, metavar="N", help="trials of each side (default: %(default)s)")
    add("--seconds", type=_positive(float), default=4.0, metavar="S", help="least timed seconds (default: %(default)s)")
    add("--scale", type=_positive(float), default=1.0, metavar="F", help="multiplies the number of rows")
    add("--json", type=Path, metavar="FILE", help="also write every trial's figure and the library versions here")
    add("--cache", type=Path, default=cache, metavar="FOLDER", help="holds generated data (default: %(default)s)")
    options = parser.parse_args(arguments)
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


def _table(results: dict[str, harness.Figures]) -> str:
    lines = ["| Workload | Side | Median | Min to max | Ratio to the fastest peer |", "|---|---|---|---|---|"]
    for name, sides in results.items():
        for side, figures in sides.items():
            style = ".2f" if figures["unit"] == "s" else ",.0f"
            median, low, high = (format(figures[key], style) for key in ("median", "min", "max"))
            ratio = "" if figures["ratio"] is None else f"{figures['ratio']:.2f}"
            lines.append(f"| {name} | {side} | {median} {figures['unit']} | {low} to {high} | {ratio} |")
    return "\n".join(lines)


def _machine() -> dict[str, object]:
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in sorted(LIBRARIES & installed.keys())},
    }


if __name__ == "__main__":
    main()
