"""The folder workload: a folder of JPEGs, each randomly cropped, resized to 224 by 224 and flipped.

Each side draws its own crops. So that they can be checked, an image's blueness rises from left to right and its redness
from top to bottom, which tells where a crop was taken. The picture is in the brightness.
"""

import math
import random
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import jpeg, png
from benchmarks.digest import Batch, WrongRows
from benchmarks.jpeg import HEIGHT, SIZE, WIDTH
from benchmarks.sides import our_sides
from benchmarks.workload import Data, Epochs, Workload, cores

BATCH = 256
PHOTOS = 8  # a shard, since they are slow to make. Each image is one of them, rolled to a place of its own
RAMP = 80  # levels of colour from one edge of an image to the other
CHECKED_SIZE, TOLERANCE = 28, 2.5  # a crop is shrunk to this size, since libraries resize differently


def write_shard(path: Path, ids: range) -> Batch:
    import cv2

    path.mkdir()
    rng = np.random.default_rng(ids.start)
    photos = [cv2.imdecode(np.frombuffer(jpeg.photo(rng), np.uint8), cv2.IMREAD_GRAYSCALE) for _ in ids[:PHOTOS]]
    ramps = np.meshgrid(*(128 + RAMP * ((np.arange(side) + 0.5) / side - 0.5) for side in (WIDTH, HEIGHT)))
    blue, red = (np.uint8(ramp + rng.random(ramp.shape)) for ramp in ramps)
    for number in ids:
        brightness = np.roll(photos[number % len(photos)], rng.integers((HEIGHT, WIDTH)), (0, 1)).clip(72, 184)
        image = cv2.cvtColor(cv2.merge([brightness, red, blue]), cv2.COLOR_YCrCb2BGR)
        cv2.imwrite(str(path / f"{number}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 95])
    return png.labelled_ids(path, ids)


def exact(data: Data, batch: Batch) -> Batch:
    images, shape = batch["image"], (len(batch["label"]), SIZE, SIZE, 3)
    if (images.shape, images.dtype, images.flags.writeable) != (shape, np.uint8, True):
        raise WrongRows(f"the images are {images.dtype} of {images.shape}, but must be writable uint8 of {shape}")
    areas = [_checked_area(image, data.folder / path) for image, path in zip(images, batch["path"], strict=True)]
    if len(areas) >= 64 and not (min(areas) < 0 < max(areas) and np.std(np.abs(areas)) > 0.1):
        raise WrongRows("the crops of a batch are all alike in size or in their flip, but must be random")
    return {name: column for name, column in png.exact(data, batch).items() if name != "image"}


def _checked_area(image: np.ndarray, path: Path) -> float:
    """The crop's share of the file's image, which is negative if it was flipped."""
    import cv2

    _, red, blue = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
    (left, width), (top, height) = _span(blue.mean(axis=0), WIDTH), _span(red.mean(axis=1), HEIGHT)
    scales = [[width / SIZE, 0, left + (width / SIZE - 1) / 2], [0, height / SIZE, top + (height / SIZE - 1) / 2]]
    options = {"flags": cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, "borderMode": cv2.BORDER_REPLICATE}
    expected = cv2.warpAffine(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), np.array(scales), (SIZE, SIZE), **options)
    ours, theirs = (cv2.resize(each, (CHECKED_SIZE,) * 2, interpolation=cv2.INTER_AREA) for each in (image, expected))
    if (distance := cv2.absdiff(ours, theirs).mean()) > TOLERANCE:
        raise WrongRows(f"the image of {path} is {distance:.2f} levels from its crop, over the limit of {TOLERANCE}")
    return width * height / (WIDTH * HEIGHT)


def _span(ramp: np.ndarray, side: int) -> tuple[float, float]:
    """The start and length, in the file's pixels, of the part of a ramp that a crop shows."""
    length, start = np.polyfit((np.arange(SIZE) + 0.5) / SIZE, ((ramp - 128) / RAMP + 0.5) * side, 1)
    return start, length


def pipeline(data: Data) -> Any:
    import raydata_feed as rf

    images = rf.read_images(data.folder).shuffle(seed=0)
    return images.decode_image("image", size=SIZE, crop="random", flip=True).batch(BATCH)


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """ImageNet's training crop."""
    while True:
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        wide, tall = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if wide <= width and tall <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - tall)
            return left, top, left + wide, top + tall


def on_data_loader(data: Data) -> Epochs:
    import torch
    from PIL import Image

    def collate(run: list[tuple[str, int]]) -> tuple[Any, ...]:
        paths, labels = zip(*run, strict=True)
        images = torch.empty((len(run), SIZE, SIZE, 3), dtype=torch.uint8).share_memory_()
        for out, path in zip(images.numpy(), paths, strict=True):
            with Image.open(path) as file:
                crop = file.resize((SIZE, SIZE), Image.Resampling.BILINEAR, _random_box(*file.size))
            out[...] = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
        return images, np.array(labels, np.int64), np.array(paths, object)

    pool = {"num_workers": cores(), "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(png.labelled_paths(data), BATCH, shuffle=True, collate_fn=collate, **pool)
    while True:
        yield ({"image": images.numpy(), "label": labels, "path": paths} for images, labels, paths in loader)


SIDES = our_sides(pipeline) | {"dataloader": on_data_loader}
FOLDER = Workload("folder", 1, 2048, write_shard, SIDES, ("dataloader",), exact=exact)
