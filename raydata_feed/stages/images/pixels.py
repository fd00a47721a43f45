"""From one encoded image to its crops. Importing this needs the `images` extra."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from raydata_feed.formats.image_folder import image_type
from raydata_feed.stages.images.bmp import Bmp
from raydata_feed.stages.images.crops import Cut, Interpolation, around
from raydata_feed.stages.images.gif import Gif
from raydata_feed.stages.images.header import BadImage, Box, Encoded, Pixels
from raydata_feed.stages.images.jpeg import Jpeg
from raydata_feed.stages.images.png import Png
from raydata_feed.stages.images.resizing import drafted, resized
from raydata_feed.stages.images.tiff import Tiff
from raydata_feed.stages.images.webp import WebP

_FORMATS: dict[str, Callable[[memoryview], Encoded]] = {
    "JPEG": Jpeg,
    "PNG": Png,
    "WebP": WebP,
    "GIF": Gif,
    "BMP": Bmp,
    "TIFF": Tiff,
}
# By EXIF orientation, cv2.flip's code for the image after any transposition.
_MIRRORS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def opened(data: memoryview) -> Encoded:
    """The image with its header read. Its format is told by its content."""
    if not data:
        raise BadImage("the image is missing or empty")
    if (format := image_type(data)) in _FORMATS:
        return _FORMATS[format](data)
    found = f"the image is in the {format} format" if format else f"the value starts with {bytes(data[:16])!r}"
    raise BadImage(f"{found}, and only {', '.join(_FORMATS)} can be decoded")


def render(image: Encoded, cuts: Sequence[Cut], channels: int, interpolation: Interpolation) -> list[Pixels]:
    """Each cut of the image, with `channels`, as uint8 or uint16. The image is decoded once, for all of them."""
    if len(cuts) == 1 and cuts[0].keeps_all(*image.upright_size):
        return [_with_channels(mirrored(_upright(image.decode(1), image), cuts[0].flip), channels)]
    if interpolation == "draft":
        shrink = min(min(cut.source.height / cut.height, cut.source.width / cut.width) for cut in cuts)
        pixels = _upright(image.decode(shrink), image)
        views = [drafted(pixels, cut, image.upright_size) for cut in cuts]
    else:
        windows = [cut.window(interpolation) for cut in cuts]
        box = around(windows)
        pixels = _upright(image.decode_part(_as_stored(box, image)), image)
        views = [resized(pixels, window.within(box), interpolation) for window in windows]
    return [_with_channels(mirrored(view, cut.flip), channels) for view, cut in zip(views, cuts, strict=True)]


def mirrored(pixels: Pixels, flip: bool) -> Pixels:
    return cv2.flip(pixels, 1) if flip else pixels


def _upright(pixels: Pixels, image: Encoded) -> Pixels:
    if image.orientation >= 5:
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _MIRRORS[image.orientation]) if image.orientation in _MIRRORS else pixels


def _as_stored(box: Box, image: Encoded) -> Box:
    """Where a box of the upright image lies in the file's."""
    (height, width), mirror = image.upright_size, _MIRRORS.get(image.orientation)
    top = height - box.top - box.height if mirror in (0, -1) else box.top
    left = width - box.left - box.width if mirror in (1, -1) else box.left
    return Box(left, top, box.width, box.height) if image.orientation >= 5 else Box(top, left, box.height, box.width)


def _with_channels(pixels: Pixels, channels: int) -> Pixels:
    have = pixels.shape[2] if pixels.ndim == 3 else 1
    if channels == 1:
        grey = pixels if have == 1 else cv2.transform(pixels, np.array([[0.299, 0.587, 0.114, 0.0][:have]]))
        return grey.reshape(*pixels.shape[:2], 1)
    if have == channels:
        return pixels
    result = np.full((*pixels.shape[:2], channels), np.iinfo(pixels.dtype).max, pixels.dtype)
    cv2.mixChannels([pixels], [result], [0, 0, 0, 1, 0, 2] if have == 1 else [0, 0, 1, 1, 2, 2])
    return result
