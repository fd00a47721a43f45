"""From one encoded image to the pixels asked for. Importing this needs the `images` extra."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from raydata_feed.formats.image_folder import image_type
from raydata_feed.stages.images.bmp import Bmp
from raydata_feed.stages.images.crops import Box, Cropping, Cut
from raydata_feed.stages.images.gif import Gif
from raydata_feed.stages.images.header import BadImage, Encoded, Pixels, check_size
from raydata_feed.stages.images.jpeg import Jpeg
from raydata_feed.stages.images.png import Png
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


def render(image: Encoded, cropping: Cropping, draws: Sequence[float], channels: int, out: Pixels | None) -> Pixels:
    """The cropped image with `channels`, as uint8 or uint16. It is written to `out`, and is `out`, where that fits."""
    height, width = image.upright_size
    cut = cropping.cut(height, width, draws)
    check_size(cut.height, cut.width, "resized, the image would have")
    pixels = image.decode(min(cut.source.height / cut.height, cut.source.width / cut.width))
    if image.orientation >= 5:
        pixels = cv2.transpose(pixels)
    if image.orientation in _MIRRORS:
        pixels = cv2.flip(pixels, _MIRRORS[image.orientation])
    if cut.source == cut.kept == (0, 0, cut.height, cut.width) == (0, 0, height, width):
        return _with_channels(pixels, channels)
    pixels = pixels[_span(cut.source, pixels.shape[0] / height, pixels.shape[1] / width)]
    fits = out is not None and out.dtype == pixels.dtype and out.shape == (cut.height, cut.width, *pixels.shape[2:])
    pixels = _resized(pixels, cut, out if fits else None)
    return _with_channels(pixels if fits else pixels[_span(cut.kept)], channels)


def finish(pixels: Pixels, flip: bool, out: Pixels) -> None:
    """Puts what `render` gave into `out`, scaled to the range of its dtype."""
    if flip:
        pixels = cv2.flip(pixels, 1, dst=out if pixels is out else None).reshape(out.shape)
    if out.dtype.kind == "f":
        np.divide(pixels, np.iinfo(pixels.dtype).max, out=out, dtype=np.promote_types(out.dtype, np.float32))
    elif out.itemsize > pixels.itemsize:
        np.multiply(pixels, np.uint16(257), out=out)
    elif out.itemsize < pixels.itemsize:
        out[...] = (pixels + np.uint32(128)) // 257
    else:
        out[...] = pixels  # free where they are the same memory


def _span(box: Box, down: float = 1, across: float = 1) -> tuple[slice, slice]:
    """The box's rows and columns in an image that was scaled by these factors: at least one of each."""
    bottom, right = max(1, round((box.top + box.height) * down)), max(1, round((box.left + box.width) * across))
    return slice(min(round(box.top * down), bottom - 1), bottom), slice(min(round(box.left * across), right - 1), right)


def _resized(pixels: Pixels, cut: Cut, out: Pixels | None) -> Pixels:
    height, width = pixels.shape[:2]
    # Bilinear sampling alone would pass over most pixels of a much larger image, and turn fine detail into noise.
    if (factor := min(height // cut.height, width // cut.width)) >= 2:
        pixels = cv2.resize(pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
    if out is None and pixels.shape[:2] == (cut.height, cut.width):
        return pixels
    return cv2.resize(pixels, (cut.width, cut.height), dst=out, interpolation=cv2.INTER_LINEAR)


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
