"""Measures how well a GPU is fed, beside DataLoader and DALI, and checks the values that arrive there."""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Sequence
from functools import partial

from benchmarks.gpu import process, targets
from benchmarks.gpu.settings import Settings, generate
from benchmarks.machine import machine
from benchmarks.options import add_shared

GROUPS = "checks", "feeds", "click-model", "images", "resnet"
DEFAULTS = {"cuda": {"scale": 1.0, "seconds": 3.0}, "cpu": {"scale": 0.0005, "seconds": 0.02}}
START_SECONDS = 75  # set aside for imports and for generating the data
DATA_LIMIT = 150  # seconds, at full scale
OVERRUN = 3  # the most that a trial may take, as a multiple of its allowance


def main(arguments: Sequence[str]) -> None:
    started, options = time.monotonic(), _parse(arguments)
    if not importlib.util.find_spec("torch"):
        sys.exit("this benchmark needs torch: pip install '.[bench-gpu]'")
    from benchmarks.gpu import device, trials

    settings = Settings(options.device, options.cache.resolve(), options.scale, options.seconds)
    found = _required("looking for a GPU", process.run(lambda: {"name": device.name(settings.device)}, START_SECONDS))
    if not found["name"]:
        sys.exit("torch finds no GPU here. To try the benchmark itself at a tiny scale, add --device cpu")
    device.prepare(settings.device)
    rows = _required(
        "generating the data", process.run(partial(generate, settings), DATA_LIMIT * max(settings.scale, 1))
    )
    sizes = {"device": settings.device, "scale": settings.scale, "seconds": settings.seconds, "rows": rows}
    saved = {"machine": machine() | {"device": found["name"]}, "settings": sizes}

    results: targets.Results = {}
    chosen = [trial for trial in trials.trials(settings.seconds, results) if trial.name.split(":")[0] in options.groups]
    deadline = started + START_SECONDS * max(settings.scale, 1) + sum(trial.allowance for trial in chosen)
    for number, trial in enumerate(chosen):
        begun = time.monotonic()
        limit = time_limit([each.allowance for each in chosen[number:]], deadline - begun)
        result = process.run(partial(trial.run, settings), limit)
        results[trial.name] = result | {"seconds": time.monotonic() - begun}
        line = f"[{time.monotonic() - started:3.0f} s] {trial.name}: {targets.outcome(result)}"
        print(result.get("log", "") + line, file=sys.stderr, flush=True)
        if options.json:  # after each, so that an interrupted run keeps what it has
            saved |= {"results": results, "targets": targets.judged(results)}
            options.json.write_text(json.dumps(saved, indent=2) + "\n")

    print(targets.tables(results))
    print(f"\nOn {found['name']}, with {saved['machine']['cores']} cores, in {time.monotonic() - started:.0f} s.")
    if settings.device == "cpu":
        print("This run only tries the benchmark: its figures and verdicts say nothing about a GPU.")
    if failed := [name for name, result in results.items() if "failed" in result]:
        sys.exit(f"failed: {'; '.join(failed)}")


def time_limit(allowances: list[float], left: float) -> float:
    """For the first of the remaining trials. It leaves half of their allowances to the others, so a slow machine
    loses only the last trials, which have no targets."""
    own, total = allowances[0], sum(allowances)
    return min(OVERRUN * own, max(left - (total - own) / 2, left * own / total, 1))


def _required(task: str, result: process.Result) -> process.Result:
    if "failed" in result:
        sys.exit(f"{result['log']}{task} failed: {result['failed']}")
    return result


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=GROUPS, metavar="group", help=f"{', '.join(GROUPS)} (default: all)"
    )
    parser.add_argument("--device", choices=DEFAULTS, default="cuda", help="cpu runs the same code, tiny by default")
    add_shared(parser, DEFAULTS["cuda"]["seconds"])
    parser.set_defaults(**DEFAULTS[parser.parse_args(arguments).device])
    options = parser.parse_args(arguments)
    for group in options.groups:
        if group not in GROUPS:
            parser.error(f"there is no group {group!r}; choose from {', '.join(GROUPS)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options
