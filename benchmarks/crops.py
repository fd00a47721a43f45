"""What the image workloads share: their JPEGs, the peers' random crop to 224 by 224 with a flip, and its check.

Each side draws its own crops. So that they can be checked, an image's blueness rises from left to right and its redness
from top to bottom, which tells where a crop was taken. The picture is in the brightness.
"""

import io
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.digest import WrongRows

HEIGHT, WIDTH, SIZE = 375, 500, 224
LEAST_AREA, MOST_ASPECT = 0.08, 4 / 3  # of a crop
OPTIONS = {"size": SIZE, "crop": "random", "flip": True}  # of `decode_image`
PHOTOS = 8  # a shard, since they are slow to make. Each image is one of them, rolled to a place of its own
RAMP = 80  # levels of colour from one edge of an image to the other
CHECKED_SIZE, TOLERANCE = 28, 2.5  # a crop is shrunk to this size, since only some libraries antialias
MOST_SHIFT = 24  # pixels by which a crop may lie from where its colours place it

Crop = Callable[[bytes, np.ndarray], None]  # writes a random crop of a JPEG into an array


def jpegs(ids: range) -> Iterator[bytes]:
    import cv2

    rng = np.random.default_rng(ids.start)
    photos = [cv2.imdecode(np.frombuffer(_photo(rng), np.uint8), cv2.IMREAD_GRAYSCALE) for _ in ids[:PHOTOS]]
    ramps = np.meshgrid(*(128 + RAMP * ((np.arange(side) + 0.5) / side - 0.5) for side in (WIDTH, HEIGHT)))
    blue, red = (np.uint8(ramp + rng.random(ramp.shape)) for ramp in ramps)
    for number in ids:
        brightness = np.roll(photos[number % len(photos)], rng.integers((HEIGHT, WIDTH)), (0, 1)).clip(72, 184)
        image = cv2.cvtColor(cv2.merge([brightness, red, blue]), cv2.COLOR_YCrCb2BGR)
        yield cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


def _photo(rng: np.random.Generator) -> bytes:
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


def with_opencv(jpeg: bytes, out: np.ndarray) -> None:
    """By OpenCV's fastest smooth resize, which does not antialias."""
    import cv2

    cv2.setNumThreads(1)
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = _random_box(image.shape[1], image.shape[0])
    cv2.resize(image[top:bottom, left:right], (SIZE, SIZE), dst=out)
    if random.random() < 0.5:
        cv2.flip(out, 1, dst=out)


def with_pillow(jpeg: bytes, out: np.ndarray) -> None:
    from PIL import Image

    with Image.open(io.BytesIO(jpeg)) as file:
        crop = file.resize((SIZE, SIZE), Image.Resampling.BILINEAR, _random_box(*file.size))
    out[...] = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop


PEERS: dict[str, Crop] = {"dataloader-opencv": with_opencv, "dataloader-pillow": with_pillow}


def cropped(crop: Crop, jpegs: Sequence[bytes]) -> np.ndarray:
    images = np.empty((len(jpegs), SIZE, SIZE, 3), np.uint8)
    for jpeg, out in zip(jpegs, images, strict=True):
        crop(jpeg, out)
    return images


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """ImageNet's training crop."""
    while True:
        area, ratio = width * height * random.uniform(LEAST_AREA, 1), MOST_ASPECT ** random.uniform(-1, 1)
        wide, tall = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if wide <= width and tall <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - tall)
            return left, top, left + wide, top + tall


def require_crops(images: np.ndarray, paths: Sequence[Path]) -> None:
    """Each image must be a crop of its file, and the crops must differ."""
    shape = len(paths), SIZE, SIZE, 3
    if (images.shape, images.dtype, images.flags.writeable) != (shape, np.uint8, True):
        raise WrongRows(f"the images are {images.dtype} of {images.shape}, but must be writable uint8 of {shape}")
    areas = [_checked_area(image, path) for image, path in zip(images, paths, strict=True)]
    if len(areas) >= 64 and not (min(areas) < 0 < max(areas) and np.std(np.abs(areas)) > 0.1):
        raise WrongRows("the crops of a batch are all alike in size or in their flip, but must be random")


def _checked_area(image: np.ndarray, path: Path) -> float:
    """The crop's share of the file's image, which is negative if it was flipped."""
    import cv2

    _, red, blue = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
    (left, width), (top, height) = _span(blue.mean(axis=0), WIDTH), _span(red.mean(axis=1), HEIGHT)
    scales = [[width / SIZE, 0, left + (width / SIZE - 1) / 2], [0, height / SIZE, top + (height / SIZE - 1) / 2]]
    whole, transform = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), np.array(scales)
    options = {"flags": cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, "borderMode": cv2.BORDER_REPLICATE}
    expected = cv2.warpAffine(whole, transform, (SIZE, SIZE), **options)
    if _distance(image, expected) > TOLERANCE:  # a decoder whose colours are off by one level moves a ramp by 6 pixels
        middle = image[MOST_SHIFT:-MOST_SHIFT, MOST_SHIFT:-MOST_SHIFT]
        _, _, place, _ = cv2.minMaxLoc(cv2.matchTemplate(expected, middle, cv2.TM_SQDIFF))
        transform[:, 2] += transform[:, :2] @ np.subtract(place, MOST_SHIFT)
        expected = cv2.warpAffine(whole, transform, (SIZE, SIZE), **options)
    if (distance := _distance(image, expected)) > TOLERANCE:
        raise WrongRows(f"the image of {path} is {distance:.2f} levels from its crop, over the limit of {TOLERANCE}")
    return width * height / (WIDTH * HEIGHT)


def _distance(*images: np.ndarray) -> float:
    import cv2

    return cv2.absdiff(*(cv2.resize(each, (CHECKED_SIZE,) * 2, interpolation=cv2.INTER_AREA) for each in images)).mean()


def _span(ramp: np.ndarray, side: int) -> tuple[float, float]:
    """The start and length, in the file's pixels, of the part of a ramp that a crop shows."""
    length, start = np.polyfit((np.arange(SIZE) + 0.5) / SIZE, ((ramp - 128) / RAMP + 0.5) * side, 1)
    return start, length
