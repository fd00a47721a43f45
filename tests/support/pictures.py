"""Small images for tests, and Pillow as the independent decoder."""

import io

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

import raydata_feed as rf


def picture(height=48, width=64):
    """Red grows to the right and green downwards, so that a crop shows where it was taken."""
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.dstack([x * 255 / width, y * 255 / height, 128 + 100 * np.sin(x / 30)]).astype("u1"))


def photo(height=45, width=61):
    """A picture with grain, so that its coded data is as varied as a photograph's."""
    grain = np.random.default_rng(0).normal(0, 20, (height, width, 3))
    return Image.fromarray((np.asarray(picture(height, width)) + grain).clip(0, 255).astype("u1"))


def noise(height, width, seed=0):
    """Every value is black or white at random, so that any difference between two resizers shows."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 2, (height, width, 3), np.uint8) * 255)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def holding(values):
    return rf.from_arrays(pa.table({"image": pa.array(values, pa.large_binary()), "id": range(len(values))}))


def decoded(values, **options):
    return [row["image"] for row in holding(values).decode_image("image", **options)]


def accepted(values, **options):
    """The indices of the images that are not refused."""
    data = holding(values).decode_image("image", on_error="skip", **options)
    with rf.load(data.batch(len(values)), max_skipped_share=1) as loader:
        return [id for batch in loader for id in batch["id"].tolist()]


def pillow(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def distance(ours, theirs):
    theirs = np.atleast_3d(theirs)
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs)
