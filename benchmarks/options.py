"""The options that the commands share."""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def add_shared(parser: argparse.ArgumentParser, seconds: float) -> None:
    cache = Path(tempfile.gettempdir(), f"raydata-feed-benchmarks-{os.getuid()}")
    add = parser.add_argument
    add("--seconds", type=positive(float), default=seconds, metavar="S", help="least timed (default: %(default)s)")
    add("--scale", type=positive(float), default=1.0, metavar="F", help="multiplies the number of rows")
    add("--json", type=Path, metavar="FILE", help="also write every trial's figure and the library versions here")
    add("--cache", type=Path, default=cache, metavar="FOLDER", help="holds generated data (default: %(default)s)")


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} must be a finite number above 0")
        return kind(text)

    return number
