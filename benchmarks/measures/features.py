"""The writers, the command, queues, `cache`, `mix` and text stages: each one's time over the plainest fast way's."""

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
    for case in (case for group in (_writers, _queues, _readers, _text) for case in group(settings)):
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


def _text(settings: Settings) -> Iterator[Case]:
    import pyarrow as pa

    import raydata_feed as rf

    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6, 1, max(round(150_000 * settings.scale), 16)).astype(np.int64) + 1
    tokens = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(0, 50_000, lengths.sum(), "i4"))

    def epoch(dataset: Any, column: str) -> Callable[[Path], int]:
        def read(folder: Path) -> int:
            with rf.load(dataset, epochs=1) as loader:
                return sum(len(batch[column]) for batch in loader)

        return read

    def cut(table: Any) -> Any:
        import pyarrow.compute as pc

        return pa.table({"tokens": pc.list_slice(table["tokens"], 0, 2048)})

    def counted(dataset: Any) -> Callable[[Path], int]:
        return lambda folder: sum(int(np.count_nonzero(batch["segment_ids"])) for batch in dataset.batch(8))

    def labelled(batch: dict[str, Any]) -> dict[str, Any]:
        ids, positions = batch["tokens"].astype(np.int64), batch["positions"].astype(np.int64)
        return {"input_ids": ids, "labels": np.where(positions == 0, -100, ids), "position_ids": positions}

    with tempfile.TemporaryDirectory() as folder:
        rf.write_parquet(rf.from_arrays(pa.table({"tokens": tokens})), f"{folder}/parquet", 4)
        with pa.ipc.new_file(f"{folder}/tokens.arrow", pa.schema([("tokens", tokens.type)])) as writer:
            writer.write_table(pa.table({"tokens": tokens}), 512)
        documents = rf.read_arrow(f"{folder}/tokens.arrow")
        truncated, packed = (
            documents.pack("tokens", 2048, too_long="truncate"),
            documents.shuffle().pack("tokens", 2048).batch(8),
        )
        by_hand = documents.map_batches(cut, format="arrow").pack("tokens", 2048)
        yield Case("pack that truncates, over pyarrow's list_slice and pack", counted(truncated), counted(by_hand))
        ours, plain = epoch(packed.causal_lm(), "labels"), epoch(packed.map(labelled), "labels")
        yield Case("causal_lm, over numpy after batch", ours, plain)

        def shuffled(dataset: Any) -> Callable[[Path], int]:
            return epoch(dataset.shuffle().batch(256), "tokens")

        stored = rf.read_parquet(f"{folder}/parquet")
        yield Case(
            "filling a named cache, over no cache",
            lambda empty: shuffled(stored.cache(name="tokens", folder=empty))(empty),
            shuffled(stored),
        )
        (cached := shuffled(stored.cache(name="tokens", folder=folder)))(Path(folder))
        yield Case("a later run from it, over one with no cache", cached, shuffled(stored))
        yield Case("a later run from it, over read_arrow of the same rows", cached, shuffled(documents))
