"""The targets, and the tables that a run prints."""

import operator
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.process import Result
from benchmarks.report import markdown

FEEDS = "clicks", "cifar", "packed tokens"
BOUNDS = {"at least": operator.ge, "at most": operator.le}
VERDICTS = {True: "met", False: "MISSED", None: "not measured"}

Results = dict[str, Result]  # by trial


def fastest_dali(results: Results) -> str | None:
    """The side's name, among those whose images were right."""
    rates = {name: _figure(results, name, "rate") for name in results if name.startswith("images: DALI")}
    best = max(filter(rates.get, rates), key=rates.get, default=None)
    return best and best.removeprefix("images: ")


def judged(results: Results) -> list[dict[str, Any]]:
    """A target whose trials failed or did not run is neither met nor missed."""
    targets = []
    for name, trials, key, combine, bound, limit in _targets(results):
        figures = [_figure(results, trial, key) for trial in trials]
        known = None not in figures and (combine is not operator.truediv or figures[1] > 0)
        figure = combine(*figures) if known else None
        met = BOUNDS[bound](figure, limit) if known else None
        cores = [_figure(results, trial, "cores") for trial in trials] if known else []
        targets.append({"name": name, "figure": figure, "cores": cores, "target": f"{bound} {limit}", "met": met})
    return targets


def _targets(results: Results) -> Iterator[tuple[Any, ...]]:
    """Each one's name, its trials, the figure taken from each, how those are combined, and the bound."""
    for name in FEEDS:
        pair = [f"feeds: {name} with device=", f"feeds: {name}"]
        yield f"{name}: rate with device=, over that without", pair, "rate", operator.truediv, "at least", 0.8
        yield f"{name}: more cores with device=", pair, "cores", operator.sub, "at most", 1
    for name, limit in ("stacked clicks", 0.9), ("clicks", 0.75):
        yield f"click model on {name}: share of unfed", [f"click-model: {name}"], "share", float, "at least", limit
    dali = fastest_dali(results) or "DALI"
    pair = ["images: GPU path", f"images: {dali}"]
    yield f"GPU path: rate over that of {dali}", pair, "rate", operator.truediv, "at least", 1
    yield f"GPU path: cores over those of {dali}", pair, "cores", operator.truediv, "at most", 0.5
    yield "ResNet-18 on the GPU path: share of unfed", ["resnet: GPU path"], "share", float, "at least", 0.9
    for peer, limit in ("dataloader-opencv", 1.5), ("dataloader-pillow", 2.5):
        pair = ["images: CPU path", f"images: {peer}"]
        yield f"CPU path: rate over that of {peer}", pair, "rate", operator.truediv, "at least", limit


def _figure(results: Results, trial: str, key: str) -> float | None:
    result = results.get(trial, {})
    return None if "failed" in result else result.get(key)


def outcome(result: Result) -> str:
    """A trial's result on one line."""
    words = []
    if "rate" in result:
        words.append(f"{result['rate']:,.0f} rows/s on {result['cores']:.1f} busy cores")
    if "share" in result:
        words.append(f"{result['share']:.2f} of the unfed {result['unfed']:,.0f}")
    if "failed" in result:
        words.append(f"FAILED: {result['failed']}")
    elif "not_run" in result:
        words.append(f"not run: {result['not_run']}")
    elif result.get("note"):
        words.append(result["note"])
    return " ".join(", ".join(words).split())


def tables(results: Results) -> str:
    trials = [["Trial", "Result"], *([name, outcome(result)] for name, result in results.items())]
    targets = [["Measure", "Figure", "Busy cores", "Target", "Verdict"]]
    for target in judged(results):
        figure = "" if target["figure"] is None else f"{target['figure']:.3f}"
        cores = " against ".join(f"{each:.1f}" for each in target["cores"])
        targets.append([target["name"], figure, cores, target["target"], VERDICTS[target["met"]]])
    return f"{markdown(trials)}\n\n{markdown(targets)}"
