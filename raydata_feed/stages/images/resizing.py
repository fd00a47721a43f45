"""From decoded pixels to a crop of the size asked for. Importing this needs the `images` extra."""

from __future__ import annotations

import cv2
import numpy as np
from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

from raydata_feed.stages.images.crops import Axis, Cut, Interpolation, Window
from raydata_feed.stages.images.header import Box, Pixels

_FILTERS = {"bilinear": FilterType.bilinear, "bicubic": FilterType.catmull_rom}
_ALGORITHMS = {name: ResizeAlg.convolution(filter) for name, filter in _FILTERS.items()}
_TYPES = {  # by the bytes of a value, and the channels
    (1, 1): PixelType.U8,
    (1, 3): PixelType.U8x3,
    (1, 4): PixelType.U8x4,
    (2, 1): PixelType.U16,
    (2, 3): PixelType.U16x3,
    (2, 4): PixelType.U16x4,
}


def resized(pixels: Pixels, window: Window, interpolation: Interpolation) -> Pixels:
    """As Pillow resizes, with a filter that widens as the image shrinks. Alpha is a channel like the others."""
    down, across = window
    pixels = pixels[down.start : down.stop, across.start : across.stop]
    height, width = pixels.shape[:2]
    if down.is_whole and across.is_whole:
        if (height, width) == (down.size, across.size):
            return pixels
        if interpolation == "bilinear" and height <= down.size and width <= across.size:
            # Where nothing shrinks OpenCV has the same filter, and is three times as fast.
            return cv2.resize(pixels, (across.size, down.size), interpolation=cv2.INTER_LINEAR)
    type = _TYPES[pixels.itemsize, pixels.size // (height * width)]
    image = ImageData(width, height, type, pixels.tobytes())
    if interpolation == "bicubic":
        # It overshoots, and each pass is clipped, so their order shows. A GPU, like Pillow for most shapes,
        # goes across first, and the library down.
        image = _pass(image, type, Window(Axis(0, height, 0, height, height), across), interpolation)
        window = Window(down, Axis(0, across.size, 0, across.size, across.size))
    made = _pass(image, type, window, interpolation).get_buffer()
    return np.frombuffer(made, pixels.dtype).reshape(down.size, across.size, *pixels.shape[2:])


def _pass(image: ImageData, type: PixelType, window: Window, interpolation: Interpolation) -> ImageData:
    down, across = window
    box = CropBox(across.offset, down.offset, across.length, down.length)
    result = ImageData(across.size, down.size, type)
    Resizer().resize(image, result, ResizeOptions(_ALGORITHMS[interpolation], use_alpha=False, crop_box=box))
    return result


def drafted(pixels: Pixels, cut: Cut, upright_size: tuple[int, int]) -> Pixels:
    """The cut of an image that may have been decoded at a smaller scale, by averaging and then bilinear sampling."""
    pixels = pixels[_span(cut.source, pixels.shape[0] / upright_size[0], pixels.shape[1] / upright_size[1])]
    height, width = pixels.shape[:2]
    # Bilinear sampling alone would pass over most pixels of a much larger image, and turn fine detail into noise.
    if (factor := min(height // cut.height, width // cut.width)) >= 2:
        pixels = cv2.resize(pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
    if pixels.shape[:2] != (cut.height, cut.width):
        pixels = cv2.resize(pixels, (cut.width, cut.height), interpolation=cv2.INTER_LINEAR)
    return pixels[_span(cut.kept)]


def _span(box: Box, down: float = 1, across: float = 1) -> tuple[slice, slice]:
    """The box's rows and columns in an image that was scaled by these factors: at least one of each."""
    bottom, right = max(1, round((box.top + box.height) * down)), max(1, round((box.left + box.width) * across))
    return slice(min(round(box.top * down), bottom - 1), bottom), slice(min(round(box.left * across), right - 1), right)
