"""The png workload: a folder of 32 by 32 images, with a folder for each class."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Workload

BATCH, SIZE = 128, 32


def write_shard(path: Path, ids: range) -> Batch:
    """Smooth colours with some noise, as Pillow writes them."""
    import cv2
    from PIL import Image

    path.mkdir()
    rng, images = np.random.default_rng(ids.start), []
    for number in ids:
        smooth = cv2.resize(rng.integers(240, size=(6, 6, 3), dtype=np.uint8), (SIZE, SIZE))
        images.append(smooth + rng.integers(16, size=smooth.shape, dtype=np.uint8))
        Image.fromarray(images[-1]).save(path / f"{number}.png")
    return labelled_ids(path, ids) | {"image": np.stack(images)}


def labelled_ids(shard: Path, ids: range) -> Batch:
    return {"id": np.array(ids, np.int64), "label": np.full(len(ids), int(shard.name.removeprefix("shard-")))}


def labelled_paths(data: Data) -> list[tuple[str, int]]:
    return [(str(path), label) for label, shard in enumerate(data.shards) for path in sorted(Path(shard).iterdir())]


def exact(data: Data, batch: Batch) -> Batch:
    ids = np.array([int(Path(path).stem) for path in batch["path"]], np.int64)
    return {"id": ids, "label": batch["label"], "image": batch["image"]}


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_images(data.folder).shuffle(seed=0).decode_image("image", size=SIZE).batch(BATCH)


def on_imread(data: Data) -> Epochs:
    import cv2

    def batch(run: list[tuple[str, int]]) -> Batch:
        paths, labels = zip(*run, strict=True)
        images = np.stack([cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths])
        return {"image": images, "label": np.array(labels, np.int64), "path": np.array(paths, object)}

    cv2.setNumThreads(1)
    files = labelled_paths(data)
    while True:
        random.shuffle(files)
        yield (batch(files[start : start + BATCH]) for start in range(0, len(files), BATCH))


PNG = Workload("png", 1, 16_000, write_shard, our_sides(pipeline) | {"imread": on_imread}, ("imread",), exact=exact)
