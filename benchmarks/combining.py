"""`split`, `zip` and `concat`, each beside the plainest fast way to do the same, which holds all the data in memory.

A figure is the median time from the call to the end of a first shuffled epoch. Run `python -m benchmarks.combining`.
"""

import gzip
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import raydata_feed as rf

ROWS, LINES, IMAGES, BATCH, ROUNDS = 1_000_000, 500_000, 60_000, 1024, 3
Batches = Iterable[dict[str, Any]]


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    table = pa.table({f"c{column}": rng.integers(0, 1 << 20, ROWS) for column in range(8)})
    pq.write_table(table, folder / "a.parquet", row_group_size=100_000)
    pyarrow.csv.write_csv(table, folder / "a.csv")
    for name in ("en", "de"):
        lengths = rng.integers(5, 45, LINES).tolist()
        (folder / name).write_text("".join(f"{line}{' word' * count}\n" for line, count in enumerate(lengths)))
    pixels = rng.integers(0, 256, (IMAGES, 784), np.uint8) * (np.arange(784) % 28 // 6 == 2)
    for name, data in (("images", bytes(16) + pixels.tobytes()), ("labels", bytes(8 + IMAGES))):
        (folder / f"{name}.gz").write_bytes(gzip.compress(data, 1))


def drawn(columns: dict[str, Any], share: float = 1) -> Iterator[dict[str, Any]]:
    count = len(next(iter(columns.values())))
    order = np.random.default_rng(0).permutation(count)[: round(count * share)]
    for first in range(0, len(order), BATCH):
        yield {name: values[order[first : first + BATCH]] for name, values in columns.items()}


def arrays(table: pa.Table) -> dict[str, Any]:
    return {name: table[name].to_numpy() for name in table.column_names}


def plain_lines(folder: Path) -> Batches:
    en, de = ((folder / name).read_text().splitlines() for name in ("en", "de"))
    pairs = list(zip(en, de, strict=True))
    random.Random(0).shuffle(pairs)
    for first in range(0, len(pairs), BATCH):
        yield dict(zip(("en", "de"), zip(*pairs[first : first + BATCH], strict=True), strict=True))


def plain_images(folder: Path) -> Batches:
    images, labels = (gzip.decompress((folder / f"{name}.gz").read_bytes()) for name in ("images", "labels"))
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return drawn({"image": pixels, "label": np.frombuffer(labels, np.uint8, offset=8)})


def cases(folder: Path) -> dict[str, tuple[Callable[[], rf.Dataset], Callable[[], Batches]]]:
    parquet, csv = folder / "a.parquet", folder / "a.csv"
    return {
        "split, Parquet": (
            lambda: rf.read_parquet(parquet).split([0.9, 0.1])[0],
            lambda: drawn(arrays(pq.read_table(parquet)), 0.9),
        ),
        "split, CSV": (
            lambda: rf.read_csv(csv).split([0.9, 0.1])[0],
            lambda: drawn(arrays(pyarrow.csv.read_csv(csv)), 0.9),
        ),
        "zip, text": (
            lambda: rf.zip(en=rf.read_text(folder / "en"), de=rf.read_text(folder / "de")),
            lambda: plain_lines(folder),
        ),
        "zip, gzipped images": (
            lambda: rf.zip(
                image=rf.read_fixed_length(folder / "images.gz", ("u1", (28, 28)), header_bytes=16),
                label=rf.read_fixed_length(folder / "labels.gz", "u1", header_bytes=8),
            ),
            lambda: plain_images(folder),
        ),
        "concat, Parquet and CSV": (
            lambda: rf.concat(rf.read_parquet(parquet), rf.read_csv(csv)),
            lambda: drawn(arrays(pa.concat_tables([pq.read_table(parquet), pyarrow.csv.read_csv(csv)]))),
        ),
    }


def count(batches: Batches) -> int:
    return sum(len(next(iter(batch.values()))) for batch in batches)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for name, (ours, plain) in cases(Path(folder)).items():
            if sys.argv[1:] and name.split(",")[0] not in sys.argv[1:]:
                continue
            rounds = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                data = ours()
                made = time.perf_counter()
                rows = count(data.shuffle().batch(BATCH))
                read = time.perf_counter()
                expected = count(plain())
                rounds.append((made - start, read - start, time.perf_counter() - read))
                assert abs(rows - expected) < expected / 500  # a split of large text has its share only nearly
            call, total, peer = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {total:.3f} s, of which the call {call:.3f}; plain {peer:.3f} s; ratio {peer / total:.2f}")


if __name__ == "__main__":
    main()
