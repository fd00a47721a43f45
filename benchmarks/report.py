"""Merges the JSON files of runs on one machine into Markdown tables and a chart.

Where several runs timed a side, its figure is the median of their medians, and its range is theirs.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.catalogue import WORKLOADS
from benchmarks.sides import MODES
from benchmarks.timing import Figures, summary
from benchmarks.workload import BARE

Results = dict[str, Figures]  # by workload or measure


def loaded(paths: Sequence[Path]) -> tuple[list[Results], dict[str, Any]]:
    """Each run's results, and the machine that they were taken on."""
    reports = [json.loads(path.read_text()) for path in paths]
    if len(machines := {_hardware(report["machine"]) for report in reports}) > 1:
        raise SystemExit(f"the files come from {' and '.join(sorted(machines))}; merge only runs of one machine")
    return [report["results"] for report in reports], reports[-1]["machine"]


def merged(runs: Sequence[Results]) -> Results:
    found: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for results in runs:
        for name, sides in results.items():
            for side, figures in sides.items():
                found[name, side].append(figures)
    merged: Results = defaultdict(dict)
    for (name, side), (first, *others) in found.items():
        medians = [figures["median"] for figures in (first, *others)]
        merged[name][side] = first | summary(medians, first["unit"]) if others else first
    return dict(merged)


def headline(runs: Sequence[Results], machine: dict[str, Any]) -> str:
    """A line for each workload. A ratio is taken within each run, since a machine's speed drifts between them."""
    lines = [["Workload", "Runs", "Local, rows/s", "Fastest peer, rows/s", "Ratio, local", "Ratio, Ray"]]
    for name, sides in merged(runs).items():
        if name in WORKLOADS and (peer := fastest_peer(sides)):
            paired = [results[name] for results in runs if {"local", peer} <= results.get(name, {}).keys()]
            rates = (_ranged([run[side]["median"] for run in paired]) for side in ("local", peer))
            ratios = ([run[mode]["median"] / run[peer]["median"] for run in paired if mode in run] for mode in MODES)
            lines.append([name, str(len(paired)), next(rates), f"{peer} {next(rates)}", *map(_ranged, ratios)])
    libraries = "".join(f", {name} {version}" for name, version in machine["libraries"].items())
    setting = f"Medians of separate runs, with their range, on {_hardware(machine)}. Python {machine['python']}"
    return f"{markdown(lines)}\n\n{setting}{libraries}."


def fastest_peer(sides: Figures) -> str | None:
    peers = [side for side in sides if side not in (*MODES, BARE)]
    return max(peers, key=lambda side: sides[side]["median"], default=None)


def tables(results: Results, cores: int) -> str:
    speeds = [["Workload", "Side", "Median", "Min to max", "Ratio to the fastest peer", "Share of the limit"]]
    measures = [["Measure", "Case", "Median", "Min to max"]]
    for name, sides in results.items():
        for side, figures in sides.items():
            median = figures["median"]
            spread = f"{_number(figures['min'])} to {_number(figures['max'])}" if len(figures["runs"]) > 1 else ""
            line = [name, side, f"{_number(median)} {figures['unit']}".strip()]
            line.append("check epoch only" if figures.get("one_epoch") else spread)
            if name not in WORKLOADS:
                measures.append(line)
                continue
            peer = fastest_peer(sides)
            ratio = f"{median / sides[peer]['median']:.2f}" if peer else ""
            share = f"{median / (cores * sides[BARE]['median']):.0%}" if BARE in sides else ""
            speeds.append([*line, *(["", ""] if side == BARE else [ratio, share])])
    return "\n\n".join(markdown(lines) for lines in (speeds, measures) if len(lines) > 1)


def draw(results: Results, path: Path) -> None:
    """A bar for each mode's ratio to the fastest peer, with whiskers to its slowest and fastest trial."""
    from matplotlib.figure import Figure

    peers = {name: peer for name in WORKLOADS if (peer := fastest_peer(results.get(name, {})))}
    figure = Figure(figsize=(7.5, 1.2 + 0.55 * len(peers)), layout="constrained")
    axes = figure.subplots()
    for mode, shift, colour in zip(MODES, (-0.19, 0.19), ("#0072b2", "#e69f00"), strict=True):
        label = f"{mode} mode"
        for row, (name, peer) in enumerate(peers.items()):
            if ours := results[name].get(mode):
                low, ratio, high = (ours[key] / results[name][peer]["median"] for key in ("min", "median", "max"))
                whiskers = [[ratio - low], [high - ratio]]
                bars = axes.barh(row + shift, ratio, 0.36, xerr=whiskers, color=colour, label=label)
                axes.bar_label(bars, [f"{ratio:.1f}\N{MULTIPLICATION SIGN}"], padding=4)
                label = None
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(peers)), [f"{name}\nover {peer}" for name, peer in peers.items()])
    axes.set_xlabel("Rows per second, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def _hardware(machine: dict[str, Any]) -> str:
    return f"{machine['cores']} cores of {machine['processor']}"


def _ranged(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(_number, values))
    return f"{_number(statistics.median(values))} ({_number(min(values))} to {_number(max(values))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(lines: list[list[str]]) -> str:
    head, *rows = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the ratios")
    options = parser.parse_args()
    runs, machine = loaded(options.files)
    results = merged(runs)
    print(headline(runs, machine), tables(results, machine["cores"]), sep="\n\n")
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
