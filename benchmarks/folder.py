"""The folder workload: a folder of JPEGs, each randomly cropped, resized to 224 by 224 and flipped."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import crops, png
from benchmarks.digest import Batch
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Workload, cores

BATCH = 256


def write_shard(path: Path, ids: range) -> Batch:
    path.mkdir()
    for number, jpeg in zip(ids, crops.jpegs(ids), strict=True):
        (path / f"{number}.jpg").write_bytes(jpeg)
    return png.labelled_ids(path, ids)


def exact(data: Data, batch: Batch) -> Batch:
    crops.require_crops(batch["image"], [data.folder / path for path in batch["path"]])
    return {name: column for name, column in png.exact(data, batch).items() if name != "image"}


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    return rf.read_images(data.folder).shuffle(seed=0).decode_image("image", **crops.OPTIONS).batch(BATCH)


def data_loader(crop: crops.Crop, files: list[tuple[str, int]], batch: int, **options: Any) -> Any:
    """A worker a core, which crops straight into shared memory."""
    import torch

    def collate(run: list[tuple[str, int]]) -> tuple[Any, ...]:
        paths, labels = zip(*run, strict=True)
        images = torch.empty((len(run), crops.SIZE, crops.SIZE, 3), dtype=torch.uint8).share_memory_()
        for out, path in zip(images.numpy(), paths, strict=True):
            crop(Path(path).read_bytes(), out)
        return images, np.array(labels, np.int64), np.array(paths, object)

    pool = {"num_workers": cores(), "persistent_workers": True, "multiprocessing_context": "fork"}
    return torch.utils.data.DataLoader(files, batch, collate_fn=collate, **pool, **options)


def on_data_loader(crop: crops.Crop, data: Data) -> Epochs:
    loader = data_loader(crop, png.labelled_paths(data), BATCH, shuffle=True)
    while True:
        yield ({"image": images.numpy(), "label": labels, "path": paths} for images, labels, paths in loader)


SIDES = our_sides(pipeline) | {name: partial(on_data_loader, crop) for name, crop in crops.PEERS.items()}
FOLDER = Workload("folder", 1, 2048, write_shard, SIDES, tuple(crops.PEERS), exact=exact)
