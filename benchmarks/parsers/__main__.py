"""Prints each parser's CPU time over ours, and what each makes of files that are damaged or easy to misread."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.parsers.contest import OURS, cpu_seconds, outcome


def main() -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"  # polars reads it when it is imported
    from benchmarks.parsers import jpeg, png, tar, text

    contests = {"csv": text.CSV, "jsonl": text.JSONL, "tar": tar.TAR, "png": png.PNG, "jpeg": jpeg.JPEG}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parsers", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(contests)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    options = parser.parse_args()
    if unknown := set(options.names) - set(contests):
        parser.error(f"there is no parser of {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or contests:
            contest, path = contests[name], Path(folder, f"data.{name}")
            for shape, make in contest.shapes.items():
                case = make(options.scale)
                times = cpu_seconds(contest, case, path, options.rounds)
                ours = times.pop(OURS)
                ratios = ", ".join(f"{side} {seconds / ours:.2f}" for side, seconds in times.items())
                print(f"{name}, {shape}: ours {len(case.content) / ours / 1e6:,.0f} MB/s; time over ours: {ratios}")
            for title, case in contest.hard_cases().items():
                outcomes = "; ".join(f"{side} {outcome(contest, side, case, path)}" for side in contest.sides)
                print(f"  {title}: {outcomes}", flush=True)


if __name__ == "__main__":
    main()
