"""One format's parsers, and the two ways in which they are compared."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from benchmarks.digest import WrongRows
from raydata_feed.formats.source import Block, Report

OURS = "ours"


class Case(NamedTuple):
    content: bytes
    values: Any  # None for a file that must be refused
    schema: Any = None


class Contest(NamedTuple):
    """A side takes a file and its schema, does its set-up, and returns the call that is timed."""

    sides: dict[str, Callable[[Path, Any], Callable[[], Any]]]
    shapes: dict[str, Callable[[float], Case]]  # each takes the scale
    hard_cases: Callable[[], dict[str, Case]]
    same: Callable[[Any, Any], bool]  # whether a side's result holds a case's values


def decoder(dataset: Any) -> Callable[[], list[Any]]:
    """Reads a dataset's one file as a reader would, with every check."""
    source = dataset.pipeline.source
    source.prepare()
    whole = [Block(0, 0, int(source.shards.sizes[0]))]
    return lambda: list(source.read(whole, Report()))


def cpu_seconds(contest: Contest, case: Case, path: Path, rounds: int) -> dict[str, float]:
    """Each side's best time. A round runs each in turn, after one that checks their values."""
    path.write_bytes(case.content)
    calls = {name: side(path, case.schema) for name, side in contest.sides.items()}
    for name, call in calls.items():
        if not contest.same(call(), case.values):
            raise WrongRows(f"{name} did not give the values that were written")
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.process_time()
            call()
            best[name] = min(best[name], time.process_time() - began)
    return best


def outcome(contest: Contest, side: str, case: Case, path: Path) -> str:
    path.write_bytes(case.content)
    with _stderr() as printed:
        try:
            result = contest.sides[side](path, case.schema)()
        except Exception as error:
            verdict = f"{'right' if case.values is None else 'REFUSES'} ({type(error).__name__})"
        else:
            verdict = "ACCEPTS" if case.values is None else "right" if contest.same(result, case.values) else "WRONG"
        return verdict + ", PRINTS" * bool(printed.tell())


@contextmanager
def _stderr() -> Iterator[IO[bytes]]:
    """Catches what C libraries print too."""
    with tempfile.TemporaryFile(buffering=0) as file, os.fdopen(os.dup(2), "wb") as before:
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(before.fileno(), 2)
