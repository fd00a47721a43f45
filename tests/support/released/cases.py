"""The pipelines of the released checkpoints. Editing one, or a function that it calls, invalidates its recording."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import raydata_feed as rf
from released.data import scramble

RECORD = np.dtype([("id", "<i4"), ("values", "<u2", (6,))])


def batch(data, size):
    return data.batch(size)


@dataclass(frozen=True)
class Case:
    rows: Callable  # from the folder of files to a dataset
    batch: Callable = batch  # from that dataset and a batch size to batches
    keeps: str = "nothing"  # what a resume may not change: "nothing", "step" (size times trainers) or "batch"
    step_rows: int = 12
    epochs: int = 2
    epoch_end: bool = False  # whether a checkpoint after an epoch's last step is recorded too
    shows: str | None = None  # what the recorded checkpoint must hold: a key of SHOWS in record.py


def tokens_of(id):
    return [1 + scramble(id + place) % 99 for place in range(1 + scramble(id) % 13)]


def tokenize(row):
    return {"id": row["id"], "tokens": tokens_of(int(row["id"]))}


def square(row):
    return {**row, "square": row["id"] ** 2}


def enlarge_after_sample(row):
    return {"id": row["id"], "text": "x" * (8 if row["id"] % 1500 < 1100 else 1500)}


def keep_two_thirds(row):
    return scramble(int(row["id"])) % 3 > 0


def repeat_some(columns):
    return {"id": np.repeat(columns["id"], columns["id"] % 3)}


def add_first_of_call(columns):
    return {"id": columns["id"], "first": np.full_like(columns["id"], columns["id"][0])}


def draw(row, rng):
    # Raw bits, since numpy promises no stable stream for the Generator's own methods.
    return {**row, "draw": int(rng.bit_generator.random_raw()) >> 40}


def draw_for_batch(columns, rng):
    return {**columns, "draw": (rng.bit_generator.random_raw(len(columns["id"])) >> 40).astype("int64")}


def items(first, count):
    return rf.from_items([{"id": id, "text": f"item {scramble(id)}"} for id in range(first, first + count)])


def arrays(first, count):
    return rf.from_arrays({"id": np.arange(first, first + count)})


def tfrecord(folder):
    return rf.read_tfrecord(folder / "tfrecord")


def csv(folder):
    return rf.read_csv(folder / "csv")


def jsonl_gzip(folder):
    return rf.read_jsonl(folder / "jsonl_gzip")


def windows(data, buffer_bytes=4000):
    return data.shuffle(seed=7, buffer_bytes=buffer_bytes)


def read(reader, name, folder, **options):
    return reader(folder / name, **options)


READERS = {
    "tfrecord": rf.read_tfrecord,
    "csv": rf.read_csv,
    "jsonl": rf.read_jsonl,
    "text": rf.read_text,
    "webdataset": rf.read_webdataset,
    "fixed_length": partial(rf.read_fixed_length, dtype=RECORD, header_bytes=4),
}
SOURCES = {
    **{name + end: partial(read, reader, name + end) for name, reader in READERS.items() for end in ("", "_gzip")},
    "csv_partly_gzip": partial(read, rf.read_csv, "csv_partly_gzip", key_column="key"),
    "parquet": partial(read, rf.read_parquet, "parquet"),
    "parquet_large_groups": partial(read, rf.read_parquet, "parquet_large_groups"),
    "images": partial(read, rf.read_images, "images"),
    "from_arrays": lambda _: rf.from_arrays({"id": np.arange(300), "grid": np.arange(1200).reshape(300, 2, 2)}),
    "from_items": lambda _: items(0, 300),
    "range": lambda _: rf.range(900),
}
BUFFERS = {"fixed_length": 2500, "fixed_length_gzip": 2500, "text": 2500, "text_gzip": 2500, "parquet": 8000}

CASES = {}
for name, source in SOURCES.items():
    CASES[f"{name}-in_order"] = Case(source, epoch_end=name in ("csv", "tfrecord_gzip"))
    CASES[f"{name}-windows"] = Case(
        lambda folder, name=name: windows(SOURCES[name](folder), BUFFERS.get(name, 4000)),
        epoch_end=name in ("tfrecord", "csv_gzip"),
        shows="segments" if name == "parquet_large_groups" else "later window",
    )
for name in ("tfrecord", "csv_gzip", "parquet", "webdataset", "images", "range"):
    CASES[f"{name}-one_window"] = Case(lambda folder, name=name: SOURCES[name](folder).shuffle(seed=3), epochs=3)


def pictures(folder):
    return rf.read_images(folder / "images")


def sequences(count, first=0):
    return rf.from_items([{"tokens": tokens_of(id)} for id in range(first, first + count)])


def bucket(data, size):
    return data.bucket_by_length("tokens", size, padded_shapes={"tokens": [13]})


def two_sources(folder, until):
    sources = [windows(csv(folder)), items(1000, 70).shuffle(seed=1)]
    return rf.mix(sources, [2, 1], until=until, source_column="source")


def nested(folder):
    inner = rf.mix([items(1000, 40).shuffle(seed=1), items(2000, 90)], [1, 1], until="all")
    return rf.mix([inner, windows(jsonl_gzip(folder))], [0.3, 0.7], until="first")


def packed_sources(folder):
    whole = windows(csv(folder)).map(tokenize).pack("tokens", 32)
    return rf.mix([whole, sequences(90).shuffle(seed=2).pack("tokens", 32, mode="concat")], [3, 2], until="all")


def six_sources(folder):
    sources = [csv(folder), jsonl_gzip(folder), rf.read_parquet(folder / "parquet")]
    sources += [items(1000 * number, 40 * number) for number in (1, 2, 3)]
    return rf.mix([data.shuffle(seed=seed) for seed, data in enumerate(sources)], [6, 5, 4, 3, 2, 1], until="all")


def repeating(small):
    return rf.mix([arrays(0, 200).shuffle(seed=1), small], [1, 1], until="all")


CASES |= {
    "map-in_order": Case(lambda folder: tfrecord(folder).map(square)),
    "map-in_order_gzip": Case(lambda folder: jsonl_gzip(folder).map(square)),
    "map-before_shuffle": Case(lambda folder: windows(tfrecord(folder).map(square)), shows="later window"),
    "map-before_shuffle_gzip": Case(lambda folder: windows(jsonl_gzip(folder).map(square)), shows="later window"),
    "map-after_shuffle": Case(lambda folder: windows(tfrecord(folder)).map(square), epoch_end=True),
    "map-later_part": Case(
        lambda _: windows(rf.range(3000).map(enlarge_after_sample), 60_000), step_rows=120, shows="later part"
    ),
    "filter-in_order": Case(lambda folder: csv(folder).filter(keep_two_thirds)),
    "filter-before_shuffle": Case(lambda folder: windows(csv(folder).filter(keep_two_thirds)), shows="later window"),
    "filter-after_shuffle": Case(lambda folder: windows(csv(folder)).filter(keep_two_thirds)),
    "map_batches-before_shuffle": Case(lambda folder: windows(csv(folder).map_batches(repeat_some), 1200)),
    "map_batches-after_shuffle": Case(lambda folder: windows(csv(folder)).map_batches(repeat_some)),
    "map_batches-sees_its_calls": Case(lambda folder: windows(csv(folder)).map_batches(add_first_of_call)),
    "random_map-in_order": Case(lambda folder: jsonl_gzip(folder).random_map(draw, seed=5)),
    "random_map-before_shuffle": Case(lambda folder: windows(tfrecord(folder).random_map(draw))),
    "random_map-after_shuffle": Case(lambda folder: windows(csv(folder)).random_map(draw)),
    "random_map-after_batch": Case(
        lambda folder: windows(csv(folder)),
        batch=lambda data, size: data.batch(size).random_map(draw_for_batch),
        keeps="batch",
    ),
    "decode_image-random_crops": Case(
        lambda folder: windows(pictures(folder)).decode_image("image", size=(4, 4), crop="random", flip=True)
    ),
    "decode_image-random_places": Case(
        lambda folder: windows(pictures(folder).decode_image("image", size=3, crop="random", resize_shorter=6), 1200)
    ),
    "decode_image-skip_before_take": Case(
        lambda folder: (
            rf.read_images(folder / "images_some_bad").decode_image("image", on_error="skip").take(20).shuffle(seed=2)
        ),
        step_rows=6,
    ),
    "decode_image-skip_before_take_after_shuffle": Case(
        lambda folder: (
            rf.read_images(folder / "images_some_bad").shuffle(seed=2).decode_image("image", on_error="skip").take(20)
        ),
        step_rows=6,
    ),
    "take-in_order": Case(lambda folder: csv(folder).skip(31).take(200)),
    "take-before_shuffle": Case(lambda folder: windows(tfrecord(folder).take(230)), epoch_end=True),
    "take-after_shuffle": Case(lambda folder: windows(tfrecord(folder)).take(230), epoch_end=True),
    "take-after_filter": Case(lambda folder: windows(csv(folder).filter(keep_two_thirds).skip(9).take(150), 2500)),
    "take-steps": Case(
        lambda folder: windows(csv(folder)), batch=lambda data, size: data.batch(size).take(15), keeps="step"
    ),
    "skip-before_shuffle": Case(lambda folder: windows(csv(folder).skip(55))),
    "skip-before_shuffle_gzip": Case(lambda folder: windows(jsonl_gzip(folder).skip(55).take(210))),
    "cache": Case(lambda folder: windows(csv(folder).map(square).cache()).random_map(draw), epochs=3),
    "pack-whole": Case(lambda folder: windows(csv(folder)).map(tokenize).pack("tokens", 32), epoch_end=True),
    "pack-concat": Case(lambda folder: windows(csv(folder)).map(tokenize).pack("tokens", 32, mode="concat", eos=100)),
    "pack-before_shuffle": Case(lambda _: sequences(400).pack("tokens", 32).shuffle(seed=4)),
    "bucket_by_length": Case(lambda folder: windows(csv(folder)).map(tokenize), bucket, "step", epoch_end=True),
    "bucket_by_length-later_group": Case(
        lambda _: sequences(4800).shuffle(seed=4), bucket, "step", step_rows=60, shows="last steps"
    ),
    "mix-until_first": Case(partial(two_sources, until="first"), epoch_end=True),
    "mix-until_all": Case(partial(two_sources, until="all"), epoch_end=True),
    "mix-nested": Case(nested),
    "mix-packed_sources": Case(packed_sources),
    "mix-then_pack": Case(lambda folder: two_sources(folder, "all").map(tokenize).pack("tokens", 32)),
    "mix-six_sources": Case(six_sources),
    "mix-random_map_after": Case(lambda _: repeating(arrays(1000, 17).shuffle(seed=2)).random_map(draw)),
    "mix-random_map_after_unshuffled": Case(lambda _: repeating(arrays(1000, 17)).random_map(draw, seed=9)),
    "mix-random_map_within": Case(
        lambda _: rf.mix([arrays(0, 200).random_map(draw), arrays(1000, 17).random_map(draw)], [1, 1], until="all")
    ),
}


def long_rows(number):
    return rf.from_items([{"tokens": list(range(id, id + 200 + scramble(id) % 800))} for id in range(number)])


LARGE_CASES = {
    "pack-whole_later_group": Case(
        lambda _: long_rows(1200).shuffle(seed=1).pack("tokens", 1024), step_rows=48, shows="last steps"
    ),
    "pack-concat_later_group": Case(
        lambda _: long_rows(1200).shuffle(seed=1).pack("tokens", 1024, mode="concat"), step_rows=48, shows="last steps"
    ),
}
for name, reader in (("large_csv", rf.read_csv), ("large_tfrecord", rf.read_tfrecord)):
    source = partial(read, reader, name)
    LARGE_CASES[f"{name}-in_order"] = Case(source, step_rows=600, shows="boundary sum")
    LARGE_CASES[f"{name}-windows"] = Case(
        lambda folder, source=source: windows(source(folder), 16 << 20), step_rows=600, shows="boundary sum"
    )
    LARGE_CASES[f"{name}-one_window"] = Case(lambda folder, source=source: source(folder).shuffle(), step_rows=600)
