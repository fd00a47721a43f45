"""Runs cases until the time is up or one fails. Before each, its seed and input are saved, since a crash is final."""

import argparse
import faulthandler
import itertools
import secrets
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from fuzz import TARGETS
from fuzz.cases import Case
from raydata_feed import _native

HANG_SECONDS = 300


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the current case is kept")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**12), help="of each target's first case")
    parser.add_argument("--target", choices=TARGETS, help="run this target's first case, and no other")
    parser.add_argument("--sanitized", type=Path, help="the folder that the compiled module must come from")
    options = parser.parse_args()
    if options.sanitized:
        assert Path(_native.__file__).is_relative_to(options.sanitized), _native.__file__
        assert b"__asan_report" in Path(_native.__file__).read_bytes()
        # Arrow pads its buffers to 64 bytes, which would hide a write past the end.
        pa.allocate_buffer = lambda size: pa.py_buffer(np.empty(size, np.uint8))

    print(f"Fuzzing for {options.seconds:g} s from seed {options.seed}", flush=True)
    spent = dict.fromkeys([options.target] if options.target else TARGETS, 0.0)
    seeds, counts = defaultdict(lambda: itertools.count(options.seed)), defaultdict(Counter)
    start = time.monotonic()
    while time.monotonic() - start < options.seconds and not (options.target and counts):
        name = min(spent, key=lambda name: spent[name] / TARGETS[name][1])
        seed, began = next(seeds[name]), time.monotonic()
        (options.folder / "seed").write_text(f"--target {name} --seed {seed}\n")
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        case = Case(name, seed, options.folder)
        TARGETS[name][0](case)
        counts[name].update({"cases": 1, **case.counts})
        spent[name] += time.monotonic() - began
    faulthandler.cancel_dump_traceback_later()
    for name, seconds in spent.items():
        print(f"{name:9}{seconds:6.0f} s  " + ", ".join(f"{count:,} {what}" for what, count in counts[name].items()))
    print(f"No fault in {time.monotonic() - start:.0f} s, of which {time.process_time():.0f} s on a processor")


main()
