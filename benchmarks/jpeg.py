"""The jpeg workload: Examples of an id and a JPEG, which is randomly cropped, resized to 224 by 224 and flipped."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bare, crops, data_loader, ray_data
from benchmarks.digest import Batch
from benchmarks.sides import TF_DATA, our_sides, tf_data_epochs, tf_data_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH = 64
BUFFER_ROWS = 1000
DRAWS = 10  # of a box, for tf.data. The first that fits the image is taken


def write_shard(path: Path, ids: range) -> Batch:
    import raydata_feed as rf

    with rf.TFRecordWriter(path) as writer:
        for number, jpeg in zip(ids, crops.jpegs(ids), strict=True):
            writer.write({"id": number, "image": jpeg})
            path.with_name(f"reference-{number}.jpg").write_bytes(jpeg)
    return {"id": np.array(ids, np.int64)}


def exact(data: Data, batch: Batch) -> Batch:
    crops.require_crops(batch["image"], [data.folder / f"reference-{number}.jpg" for number in batch["id"]])
    return {"id": batch["id"]}


def source(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_tfrecord(data.shards, {"id": rf.FixedLen("int64"), "image": rf.FixedLen("bytes")})


def pipeline(data: Data) -> Any:
    return source(data).shuffle(seed=0).decode_image("image", **crops.OPTIONS).batch(BATCH)


def tf_data(data: Data, parallel_reads: bool) -> Epochs:
    import tensorflow as tf

    def random_box(jpeg: Any) -> Any:
        """TensorFlow's own `sample_distorted_bounding_box` draws smaller crops than the other sides do."""
        whole = tf.cast(tf.image.extract_jpeg_shape(jpeg)[:2], tf.float32)
        areas = tf.reduce_prod(whole) * tf.random.uniform((DRAWS, 1), crops.LEAST_AREA, 1)
        sizes = tf.sqrt(areas * crops.MOST_ASPECT ** (tf.random.uniform((DRAWS, 1), -1, 1) * [-1, 1]))
        size = tf.minimum(sizes[tf.argmax(tf.reduce_all(sizes <= whole, 1))], whole)
        return tf.cast(tf.concat([(whole - size) * tf.random.uniform([2]), size], 0), tf.int32)

    def decode(record: Any) -> Any:
        features = {"id": tf.io.FixedLenFeature((), tf.int64), "image": tf.io.FixedLenFeature((), tf.string)}
        row = tf.io.parse_single_example(record, features)
        fast = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"}
        crop = tf.io.decode_and_crop_jpeg(row["image"], random_box(row["image"]), channels=3, **fast)
        image = tf.cast(tf.image.resize(crop, (crops.SIZE, crops.SIZE)), tf.uint8)
        return row | {"image": tf.image.random_flip_left_right(image)}

    options = {"parallel_reads": parallel_reads, "buffer_rows": BUFFER_ROWS, "decode": decode}
    return tf_data_epochs(data, tf.data.TFRecordDataset, lambda batch: batch, BATCH, **options)


def on_ray_data(data: Data) -> Epochs:
    def decode(batch: Batch) -> Batch:
        return {"id": batch["id"], "image": crops.cropped(crops.with_opencv, batch["image"])}

    def dataset() -> Any:
        return ray_data.shuffled(ray_data.read("tfrecords", data)).map_batches(decode, batch_size=BATCH)

    return ray_data.epochs(dataset, BATCH, ray_data.copied)


def collate(crop: crops.Crop, examples: list[Any]) -> Batch:
    return {
        "id": np.array([row["id"].int64_list.value[0] for row in examples], np.int64),
        "image": crops.cropped(crop, [row["image"].bytes_list.value[0] for row in examples]),
    }


def on_data_loader(crop: crops.Crop, data: Data) -> Epochs:
    batches = partial(data_loader.example_batches, partial(collate, crop), BATCH, buffer_rows=BUFFER_ROWS)
    return data_loader.epochs(data, batches, shared_memory=True)


def bare_loop(data: Data) -> Iterator[int]:
    for rows in bare.decoded(source, data):
        for jpeg in rows["image"]:
            yield len(crops.cropped(crops.with_opencv, [jpeg.as_buffer()]))


SIDES = our_sides(pipeline) | tf_data_sides(tf_data) | {"ray-data": on_ray_data}
SIDES |= {name: partial(on_data_loader, crop) for name, crop in crops.PEERS.items()}
JPEG = Workload("jpeg", 2, 2048, write_shard, SIDES, (*crops.PEERS, *TF_DATA), bare_loop, exact)
