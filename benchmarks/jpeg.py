"""The jpeg workload: Examples of an id and a 500 by 375 JPEG, decoded and resized to 224 by 224."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bare, data_loader, ray_data
from benchmarks.digest import Batch, WrongRows
from benchmarks.sides import TF_DATA, our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 64
BUFFER_ROWS = 1000
HEIGHT, WIDTH, SIZE = 375, 500, 224
TOLERANCE = 2.5  # an image's mean distance from OpenCV's, in levels of 255. Decoders round and upsample differently


def photo(rng: np.random.Generator) -> bytes:
    """Detail at every scale, sharp-edged shapes and grain, with less detail in colour than in brightness."""
    import cv2

    image = np.full((2, 2, 3), 128, np.float32)
    for shrink, contrast in (64, 30), (32, 20), (16, 14), (8, 11), (4, 9), (2, 8), (1, 7):
        height, width = HEIGHT // shrink, WIDTH // shrink
        image = cv2.resize(image, (width, height))
        for _ in range(12 if shrink == 2 else 0):
            centre, axes = rng.integers((width, height)).tolist(), rng.integers(4, 40, 2).tolist()
            cv2.ellipse(image, centre, axes, rng.uniform(0, 180), 0, 360, rng.uniform(40, 215, 3).tolist(), -1)
        image += contrast * rng.standard_normal((height, width, 1), np.float32)
        if shrink > 2:
            image += contrast / 2 * rng.standard_normal(image.shape, np.float32)
    return cv2.imencode(".jpg", image.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 94])[1].tobytes()


def decoded(jpegs: Sequence[Any]) -> np.ndarray:
    import cv2

    cv2.setNumThreads(1)
    images = np.empty((len(jpegs), SIZE, SIZE, 3), np.uint8)
    for image, jpeg in zip(images, jpegs, strict=True):
        cv2.resize(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), (SIZE, SIZE), dst=image)
    return images


def write_shard(path: Path, ids: range) -> Batch:
    import raydata_feed as rf

    with rf.TFRecordWriter(path) as writer:
        for number in ids:
            jpeg = photo(np.random.default_rng(number))
            writer.write({"id": number, "image": jpeg})
            np.save(path.with_name(f"reference-{number}.npy"), decoded([jpeg])[0])
    return {"id": np.array(ids, np.int64)}


def exact(data: Data, batch: Batch) -> Batch:
    images, shape = batch["image"], (len(batch["id"]), SIZE, SIZE, 3)
    if (images.shape, images.dtype, images.flags.writeable) != (shape, np.uint8, True):
        raise WrongRows(f"the images are {images.dtype} of {images.shape}, but must be writable uint8 of {shape}")
    for number, image in zip(batch["id"], images, strict=True):
        distance = np.abs(image.astype(np.int16) - np.load(data.folder / f"reference-{number}.npy")).mean()
        if distance > TOLERANCE:
            raise WrongRows(f"image {number} is {distance:.2f} levels from OpenCV's, over the limit of {TOLERANCE}")
    return {"id": batch["id"]}


def source(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_tfrecord(data.shards, {"id": rf.FixedLen("int64"), "image": rf.FixedLen("bytes")})


def pipeline(data: Data) -> Any:
    return source(data).shuffle(seed=0).decode_image("image", size=(SIZE, SIZE)).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    def decode(record: Any) -> Any:
        features = {"id": tf.io.FixedLenFeature((), tf.int64), "image": tf.io.FixedLenFeature((), tf.string)}
        row = tf.io.parse_single_example(record, features)
        image = tf.io.decode_jpeg(row["image"], channels=3, fancy_upscaling=False, dct_method="INTEGER_FAST")
        return row | {"image": tf.cast(tf.image.resize(image, (SIZE, SIZE)), tf.uint8)}

    options = {"parallel_reads": parallel_reads, "buffer_rows": BUFFER_ROWS, "decode": decode}
    return tf_data_epochs(data, tf.data.TFRecordDataset, lambda batch: batch, BATCH, **options)


def on_ray_data(data: Data) -> Epochs:
    def dataset() -> Any:
        rows = ray_data.shuffled(ray_data.read("tfrecords", data))
        return rows.map_batches(lambda batch: {"id": batch["id"], "image": decoded(batch["image"])}, batch_size=BATCH)

    return ray_data.epochs(dataset, BATCH, ray_data.copied)


def collate(examples: list[Any]) -> Batch:
    return {
        "id": np.array([row["id"].int64_list.value[0] for row in examples], np.int64),
        "image": decoded([row["image"].bytes_list.value[0] for row in examples]),
    }


def on_data_loader(data: Data) -> Epochs:
    batches = partial(data_loader.example_batches, collate, BATCH, buffer_rows=BUFFER_ROWS)
    return data_loader.epochs(data, batches, shared_memory=True)


def bare_loop(data: Data) -> Iterator[int]:
    for rows in bare.decoded(source, data):
        for jpeg in rows["image"]:
            yield len(decoded([jpeg.as_buffer()]))


SIDES = our_sides(pipeline) | tf_data_sides(tf_data) | {"ray-data": on_ray_data, "dataloader": on_data_loader}
JPEG = Workload("jpeg", 1, 2048, write_shard, SIDES, ("dataloader", *TF_DATA), bare_loop, exact)
