"""Times a shuffled epoch of compressed JSON Lines beside the fastest plain ways to read the same files in order."""

import bz2
import io
import json
import lzma
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

import raydata_feed as rf

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FILES, ROUNDS = 8, 3
CODECS = {"zst": (zstd, 16), "bz2": (bz2, 1), "xz": (lzma, 2)}  # with the copies of a 3 MB frame in each file


def documents() -> tuple[bytes, int]:
    rng = np.random.default_rng(0)
    words = np.array([rng.bytes(size).hex() for size in rng.integers(1, 5, 20_000)])
    texts = [" ".join(words[rng.zipf(1.2, size) % len(words)]) for size in rng.integers(20, 400, 2400)]
    return "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in enumerate(texts)).encode(), len(texts)


def ours(codec, paths: list[Path]) -> int:
    with rf.load(rf.read_jsonl(paths).shuffle().batch(1024), format="arrow", epochs=1) as loader:
        return sum(batch.num_rows for batch in loader)


def with_orjson(codec, paths: list[Path]) -> int:
    rows = 0
    for path in paths:
        with io.BufferedReader(codec.open(path), 1 << 20) as file:
            rows += sum(1 for _ in map(orjson.loads, file))
    return rows


def with_pyarrow(codec, paths: list[Path]) -> int:
    opened = lzma.open if codec is lzma else pa.input_stream  # pyarrow has no xz
    return sum(pyarrow.json.read_json(opened(path)).num_rows for path in paths)


def main() -> None:
    data, rows = documents()
    for suffix, (codec, copies) in CODECS.items():
        with tempfile.TemporaryDirectory() as folder:
            frame, paths = codec.compress(data), [Path(folder, f"{file}.jsonl.{suffix}") for file in range(FILES)]
            for path in paths:
                path.write_bytes(frame * copies)
            sides = {side.__name__: partial(side, codec, paths) for side in (ours, with_orjson, with_pyarrow)}
            best = dict.fromkeys(sides, float("inf"))
            for name in [*sides] * ROUNDS:
                began = time.perf_counter()
                if sides[name]() != rows * copies * FILES:
                    raise RuntimeError(f"{name} gave another number of rows")
                best[name] = min(best[name], time.perf_counter() - began)
        size = len(data) * copies * FILES / 1e6
        rates = ", ".join(f"{name} {size / seconds:,.0f}" for name, seconds in best.items())
        print(f"{suffix}, {size:,.0f} MB of text, in MB/s: {rates}", flush=True)


if __name__ == "__main__":
    main()
