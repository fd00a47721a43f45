"""The writers, the command, queues, `cache` and `mix`: each one's time over that of the plainest fast way."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import clicks, png, tables
from benchmarks.digest import WrongRows, count_rows
from benchmarks.measures import Settings
from benchmarks.timing import Figures, summary

EPOCHS = 3  # of `cache` and `mix`


class Case(NamedTuple):
    """Each way is given an empty folder, and returns the number of rows that it handled."""

    name: str
    ours: Callable[[Path], int]
    plain: Callable[[Path], int]


def measure(settings: Settings) -> Figures:
    figures = {}
    for case in (case for group in (_writers, _queues, _readers) for case in group(settings)):
        ratios = []
        for _ in range(settings.rounds):
            (ours, rows), (plain, expected) = _timed(case.ours), _timed(case.plain)
            if rows != expected:
                raise WrongRows(f"{case.name}: we handled {rows} rows, and the plain way {expected}")
            ratios.append(ours / plain)
        figures[case.name] = summary(ratios, "times as long")
    return figures


def _timed(way: Callable[[Path], int]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        start, rows = time.perf_counter(), way(Path(folder))
        return time.perf_counter() - start, rows


def _writers(settings: Settings) -> Iterator[Case]:
    from pyarrow import parquet
    from tfrecord import example_pb2

    import raydata_feed as rf

    shards = settings.data(tables.PARQUET).shards[:2]
    vectors = np.random.default_rng(0).random((max(round(2000 * settings.scale), 1), 768), np.float32)

    def our_parquet(folder: Path) -> int:
        return parquet.read_metadata(*rf.write_parquet(rf.read_parquet(shards), folder, 1)).num_rows

    def plain_parquet(folder: Path) -> int:
        parquet.write_table(parquet.read_table(shards), folder / "rows")
        return parquet.read_metadata(folder / "rows").num_rows

    def our_examples(folder: Path) -> int:
        with rf.TFRecordWriter(folder / "rows") as writer:
            return len([writer.write({"vector": vector}) for vector in vectors])

    def plain_examples(folder: Path) -> int:
        with open(folder / "rows", "wb") as file:
            for vector in vectors:
                example = example_pb2.Example()
                example.features.feature["vector"].float_list.value.extend(vector.tolist())
                file.write(example.SerializeToString())
        return len(vectors)

    yield Case("write_parquet, over pyarrow", our_parquet, plain_parquet)
    yield Case("TFRecordWriter, over protobuf with no framing", our_examples, plain_examples)


def _queues(settings: Settings) -> Iterator[Case]:
    import raydata_feed as rf

    rows = [{"id": number, "x": np.zeros(16, np.float32)} for number in range(max(round(5000 * settings.scale), 1))]

    def passed(put: Callable[[Any], None], get: Callable[[], Any]) -> int:
        return len([get() for _ in list(map(put, rows))])

    ours, plain = rf.FIFOQueue(len(rows)), multiprocessing.Queue(len(rows))
    name = "FIFOQueue, over multiprocessing's queue"
    yield Case(name, lambda _: passed(ours.enqueue, ours.dequeue), lambda _: passed(plain.put, plain.get))


def _readers(settings: Settings) -> Iterator[Case]:
    import cv2

    import raydata_feed as rf
    from raydata_feed.cli import main

    images, shards = settings.data(png.PNG), settings.data(clicks.CLICKS).shards

    def verified(folder: Path) -> int:
        return 0 if main(["verify", str(images.folder)]) else images.rows

    def read_each(folder: Path) -> int:
        return sum(cv2.imread(path) is not None for path, _ in png.labelled_paths(images))

    def epochs(dataset: Any) -> Callable[[Path], int]:
        def read(folder: Path) -> int:
            with rf.load(dataset.batch(clicks.BATCH), epochs=EPOCHS) as loader:
                return sum(count_rows(batch) for _ in range(EPOCHS) for batch in loader)

        return read

    yield Case("verify on small PNGs, over cv2.imread", verified, read_each)
    decoded, whole = rf.read_images(images.folder).decode_image("image", size=png.SIZE), rf.read_tfrecord(shards)
    yield Case("cache of small PNGs, over none", epochs(decoded.cache().shuffle()), epochs(decoded.shuffle()))
    yield Case("cache of clicks, over none", epochs(whole.cache().shuffle()), epochs(whole.shuffle()))
    mixed = rf.mix([rf.read_tfrecord(shards[half::2]).shuffle() for half in (0, 1)], [1, 1], until="all")
    yield Case("mix of two halves of clicks, over the whole", epochs(mixed), epochs(whole.shuffle()))
